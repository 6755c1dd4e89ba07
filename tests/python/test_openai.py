"""What is particular to Chat Completions."""

import asyncio
import json

import pytest
from agentgpu.errors import ModelError
from agentgpu.messages import Reply, Request, ToolCall, ToolResult, UserMessage
from provider_server import ADD, HELLO, PATIENCE_S, Server
from provider_wires import Answer, ChatCompletions

reply, error = ChatCompletions.reply, ChatCompletions.error


@pytest.fixture
def server():
    with Server(ChatCompletions) as server:
        yield server


def ask(model, *later):
    return asyncio.run(model(Request("Be brief.", [HELLO, *later], [ADD], timeout=PATIENCE_S)))


def call(arguments, call_id="one", **fields):
    return {"id": call_id, "type": "function", "function": {"name": "add", "arguments": arguments}} | fields


def test_a_request_on_the_wire(server):
    one, two = ToolCall("add", {"a": "é"}, "one"), ToolCall("add", {}, "two")
    results = ToolResult(two, "too slow", "timed_out"), ToolResult(one, "1")
    ask(server.model(reply("hi")), Reply("", [one, two]), *results, UserMessage("and"), UserMessage("more"))
    function = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
    assert server.last == {
        "model": "m",
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "hello"},
            {"role": "assistant", "content": None, "tool_calls": [call('{"a": "é"}'), call("{}", "two")]},
            {"role": "tool", "tool_call_id": "two", "content": "[timed_out] too slow"},
            {"role": "tool", "tool_call_id": "one", "content": "1"},
            {"role": "user", "content": "and\n\nmore"},
        ],
    }


@pytest.mark.parametrize(
    ("answer", "text", "stop"),
    [
        (reply("half", stop="length"), "half", "cut_off"),
        (reply(stop="content_filter"), "", "refused"),
        (reply("It was", stop="content_filter: RECITATION"), "It was", "refused"),
        (reply(refusal="I won't."), "I won't.", "refused"),
        (
            error(400, "The prompt was filtered.", code="content_filter"),
            "The prompt was filtered.",
            "refused",
        ),
        (reply("done", stop="eos"), "done", "finished"),
        (reply(content=[{"type": "thinking"}, {"type": "text", "text": "parts"}]), "parts", "finished"),
    ],
)
def test_how_a_reply_stops(server, answer, text, stop):
    got = ask(server.model(answer))
    assert (got.text, got.stop) == (text, stop)


@pytest.mark.parametrize(
    ("answer", "retry"),
    [
        (error(429, kind="insufficient_quota"), False),
        (error(429, "Request too large for m on tokens per min", code="rate_limit_exceeded"), False),
        (error(429, code="project_spend_limit_exceeded"), False),
        (error(429, kind="rate_limit_error", code="slow_down"), True),
        (error(400, code="context_length_exceeded"), False),
        (reply("hal", stop="abort"), True),
        (reply("hal", stop="function_call_filter: MALFORMED_FUNCTION_CALL"), True),
        (Answer({"choices": [{"message": {"content": "no reason"}}]}), True),
        (Answer({"error": {"code": 502, "message": "upstream failed"}}), True),
        (Answer({"choices": [{"error": {"code": 402, "message": "no credit"}}]}), False),
    ],
)
def test_which_errors_are_retried(server, answer, retry):
    with pytest.raises(ModelError) as raised:
        ask(server.model(answer))
    assert raised.value.retry == retry


def test_arguments_that_are_no_object_stay_text_and_go_back_inside_one(server):
    texts = ['{"a": ', "[1]", "null", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', '{"a":' * 5000]
    model = server.model(reply(tool_calls=[call(text, str(n)) for n, text in enumerate(texts)]), reply("ok"))
    first = ask(model)
    assert [made.arguments for made in first.tool_calls] == texts
    assert ask(model, first, *(ToolResult(made, "bad", "failed") for made in first.tool_calls)).text == "ok"
    sent = [json.loads(made["function"]["arguments"]) for made in server.last["messages"][2]["tool_calls"]]
    assert sent == [{"invalid_json": text} for text in texts]


def test_other_servers_ways_to_write_arguments(server):
    got = ask(server.model(reply(tool_calls=[call(""), call(None), call({"a": 1}, None)])))
    assert got.tool_calls == [ToolCall("add", {}, "one")] * 2 + [ToolCall("add", {"a": 1}, "")]


def test_reasoning_goes_back_only_to_the_model_that_wrote_it(server):
    calls = [call("{}", extra_content={"google": {"thought_signature": "signed"}}), call("{}", "two")]
    first = ask(server.model(reply(tool_calls=calls, reasoning_content="Let me add.")))
    first.extra = json.loads(json.dumps(first.extra))
    later = [first, *(ToolResult(made, "1") for made in first.tool_calls)]
    plain = {"role": "assistant", "content": None, "tool_calls": [call("{}"), call("{}", "two")]}
    ask(server.model(reply("ok")), *later)
    assert server.last["messages"][2] == plain | {"tool_calls": calls, "reasoning_content": "Let me add."}
    ask(server.model(reply("ok"), name="another"), *later)
    assert server.last["messages"][2] == plain


@pytest.mark.parametrize(
    "fields", [{}, {"reasoning_details": [{"type": "reasoning.encrypted", "id": "signed" * 10, "data": "x"}]}]
)
def test_a_long_id_goes_back_unchanged_only_to_the_model_that_wrote_it(server, fields):
    first = ask(server.model(reply("", [("signed" * 10, "add", {})], **fields)))
    for name, call_id in ("m", "signed" * 10), ("another", "call00000"):
        ask(server.model(reply("ok"), name=name), first, ToolResult(first.tool_calls[0], "1"))
        *_, asked, answered = server.last["messages"]
        assert asked["tool_calls"][0]["id"] == answered["tool_call_id"] == call_id


def test_reasoning_that_the_first_release_stored_still_goes_back(server):
    extra = {"openai": {"model": "m", "reasoning": {"reasoning": "Hmm."}, "signatures": []}}
    ask(server.model(reply("ok")), Reply("hi", extra=extra), HELLO)
    assert server.last["messages"][2] == {"role": "assistant", "content": "hi", "reasoning": "Hmm."}


RETRY_INFO = {"details": [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "14s"}]}


@pytest.mark.parametrize(
    ("answer", "wait_s"),
    [
        (Answer([{"error": {"code": 429, "message": "Too many."} | RETRY_INFO}], 429), 14),
        (Answer({"error": {"message": "Failed.", "metadata": {"raw": json.dumps(RETRY_INFO)}}}, 429), 14),
        (error(429, "Please try again in 1m2.5s."), 62.5),
        (error(429, "Please try again in 250ms."), 0.25),
        (error(429, "Please retry in 20 seconds."), 20),
        (error(429, "Please try again in a while."), 0),
        (error(429, "Please try again in 9s.", {"retry-after": "3"}), 3),
    ],
)
def test_a_wait_in_the_body_of_an_error(server, answer, wait_s):
    with pytest.raises(ModelError) as raised:
        ask(server.model(answer))
    assert (raised.value.retry, raised.value.retry_after) == (True, wait_s)


def test_the_cause_behind_a_gateways_error_is_shown(server):
    body = {"error": {"code": 400, "message": "Provider returned error", "metadata": {"raw": "bad schema"}}}
    with pytest.raises(ModelError, match="HTTP 400: Provider returned error: bad schema"):
        ask(server.model(Answer(body, 400)))


@pytest.mark.parametrize(
    ("choice", "later"),
    [
        ({"type": "function", "function": {"name": "add"}}, "auto"),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}},
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}},
        ),
        ("none", "none"),
    ],
)
def test_what_a_tool_choice_becomes_after_the_first_call(server, choice, later):
    made = ToolCall("add", {}, "one")
    ask(server.model(reply("ok"), tool_choice=choice), Reply("", [made]), ToolResult(made, "1"))
    assert server.last["tool_choice"] == later
