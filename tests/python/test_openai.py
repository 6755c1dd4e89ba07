"""What is particular to Chat Completions."""

import asyncio
import json

import pytest
from agentgpu.errors import ModelError
from agentgpu.messages import Reply, Request, ToolCall, ToolResult, ToolSchema, UserMessage
from provider_server import PATIENCE_S, ChatCompletions, Server

ADD = ToolSchema("add", "Adds.", {"type": "object"})
HELLO = UserMessage("hello")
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
        (error(429, code="project_spend_limit_exceeded"), False),
        (error(429, kind="rate_limit_error", code="slow_down"), True),
        (error(400, code="context_length_exceeded"), False),
        (reply("hal", stop="abort"), True),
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
