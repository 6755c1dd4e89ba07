"""What holds for all three APIs, through their real client libraries."""

import asyncio
import gc
import json
import os
import re
import subprocess
import sys
import time
from email.utils import formatdate

import pytest
from agentgpu.errors import InvalidError
from agentgpu.messages import Reply, ToolCall, ToolResult, UserMessage
from agentgpu.models._errors import retry_after_s
from provider_server import DRIP, HANG, HANG_UP, HELLO, PATIENCE_S, Server, ask, failure, request
from provider_wires import Answer, ChatCompletions, Messages, Responses

ONE, TWO = ToolCall("add", {"a": 1}, "one"), ToolCall("add", {"a": 2}, "two")


def users_client(wire_server, is_async):
    return wire_server.client(is_async, max_retries=5, timeout=0.000001)


def answered(*calls, text="done", outcome="succeeded"):
    return [Reply("", calls), *(ToolResult(call, text, outcome) for call in calls)]


def test_a_reply_has_its_text_calls_and_usage(wire, wire_server):
    model = wire_server.model(wire.reply("Adding é.", [("one", "add", {"a": 1}), ("two", "add", {"a": 2})]))
    assert ask(model) == Reply("Adding é.", [ONE, TWO], input_tokens=10, output_tokens=3, priced=False)
    assert not model.priced


@pytest.mark.parametrize(
    ("statuses", "retry"),
    [((408, 409, 429, 500, 502, 503, 504, 529), True), ((400, 401, 402, 403, 404, 413, 422), False)],
)
def test_the_status_says_whether_to_retry(wire, wire_server, statuses, retry):
    model = wire_server.model(*(wire.error(status, "the cause") for status in statuses))
    for sent, status in enumerate(statuses, 1):
        error = failure(model)
        assert (error.retry, len(wire_server.received)) == (retry, sent)
        assert str(error).endswith(f"HTTP {status}: the cause")


def test_x_should_retry_overrules_the_status(wire, wire_server):
    advice = [(500, "false"), (400, "true"), (500, "perhaps")]
    model = wire_server.model(
        *(wire.error(status, headers={"x-should-retry": word}) for status, word in advice)
    )
    assert [failure(model).retry for _ in advice] == [False, True, True]


def test_a_rate_limit_is_retried_after_its_wait_and_spent_credit_never(wire, wire_server):
    model = wire_server.model(wire.error(429, headers={"Retry-After": "30"}), wire.out_of_credit())
    limited = failure(model)
    assert (limited.retry, limited.retry_after) == (True, 30)
    assert not failure(model).retry


@pytest.mark.parametrize(
    ("milliseconds", "standard", "wait_s"),
    [
        ("1500", "2", 1.5),
        ("", "0.25", 0.25),
        ("soon", "2", 2),
        ("-1", "2", 2),
        ("nan", "inf", 0),
        ("", "-5", 0),
        ("", "1e30", 86_400),
        ("", "tomorrow", 0),
        ("", "Wed, 21 Oct 2015 07:28:00 GMT", 0),
        ("", "Wed, 21 Oct 99999999999999999999 07:28:00 GMT", 0),
    ],
)
def test_retry_after(milliseconds, standard, wait_s):
    assert retry_after_s({"retry-after-ms": milliseconds, "retry-after": standard}) == wait_s


def test_retry_after_as_a_date(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000)
    assert retry_after_s({"retry-after": formatdate(1_800_000_090, usegmt=True)}) == 90


def test_a_proxys_error_page_gives_one_short_printable_line(wire_server):
    page = Answer(b"<html>\r\n\x1b[2JBad gateway" + b"." * 100_000, 502, {"content-type": "text/html"})
    error = failure(wire_server.model(page))
    assert error.retry and "Bad gateway" in str(error)
    assert str(error).isprintable() and len(str(error)) < 1100


def test_a_200_that_holds_no_reply_is_retried(wire_server):
    bodies = [b"", b'{"id": ', b"\xff\xfe\xfd", b"null", [], {}, {"choices": [], "content": None}]
    bodies += [{"choices": [{"message": None}], "content": [7]}, {"error": {"message": "upstream failed"}}]
    model = wire_server.model(Answer(b"<html>", headers={"content-type": "text/html"}), *map(Answer, bodies))
    errors = [failure(model) for _ in range(len(bodies) + 1)]
    assert all(error.retry for error in errors)
    assert "upstream failed" in str(errors[-1])


def test_a_reply_with_no_answer_or_an_unknown_stop_is_retried(wire, wire_server):
    script = wire.reply(), wire.reply(" \n"), wire.reply("half", stop="repetition")
    model = wire_server.model(*script, wire.reply("I'll add.", stop="tool_calls"))
    for cause in "neither text nor", "neither text nor", "'repetition'", "holds no tool call":
        error = failure(model)
        assert error.retry and cause in str(error)


def test_a_lost_connection_is_retried(wire_server):
    error = failure(wire_server.model(HANG_UP))
    assert error.retry and f"127.0.0.1:{wire_server.server_port}" in str(error)
    assert len(wire_server.received) == 1


@pytest.mark.parametrize("answer", [HANG, DRIP], ids=["silent", "dripping"])
def test_the_requests_timeout_ends_it(wire_server, answer):
    error = failure(wire_server.model(answer), timeout=0.15)
    assert error.retry and "timed out" in str(error)


@pytest.mark.parametrize("own_client", [True, False])
def test_cancelling_drops_the_request(wire, wire_server, own_client):
    wire_server.script.append(HANG)
    model = (
        wire_server.model()
        if own_client
        else wire.model("m", client=users_client(wire_server, is_async=True))
    )

    async def cancel():
        call = asyncio.create_task(model(request(timeout=None)))
        assert await asyncio.to_thread(wire_server.asked.acquire, timeout=PATIENCE_S)
        call.cancel()
        assert await asyncio.to_thread(wire_server.disconnected.acquire, timeout=PATIENCE_S)
        await asyncio.wait([call])
        assert call.cancelled()

    asyncio.run(cancel())


def test_each_loop_reuses_a_connection_of_its_own_and_closes_it(wire, wire_server):
    model = wire_server.model(*[wire.reply("hi")] * 4)

    async def twice():
        return [(await model(request())).text for _ in range(2)]

    for _ in range(2):
        assert asyncio.run(twice()) == ["hi", "hi"]
        assert wire_server.disconnected.acquire(timeout=PATIENCE_S)
    first, second, third, fourth = (received.port for received in wire_server.received)
    assert (first, third) == (second, fourth)


def test_a_dropped_model_closes_its_connection_while_the_loop_lives(wire, wire_server):
    async def drop():
        await wire_server.model(wire.reply("hi"))(request())
        gc.collect()
        assert await asyncio.to_thread(wire_server.disconnected.acquire, timeout=PATIENCE_S)

    asyncio.run(drop())


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_users_client_loses_its_retries_and_timeout_and_serves_any_loop(wire, wire_server, is_async):
    client = users_client(wire_server, is_async)
    model = wire.model("m", client=client)
    wire_server.script.extend([wire.reply("first"), wire.reply("second"), wire.error(500)])
    assert [ask(model).text, ask(model).text, failure(model).retry] == ["first", "second", True]
    assert len(wire_server.received) == 3 and "theirs" in str(wire_server.received[0].headers)
    assert client.max_retries == 5


def test_calls_of_a_sync_client_run_side_by_side_and_can_be_cancelled(wire, wire_server):
    model = wire.model("m", client=users_client(wire_server, is_async=False))
    wire_server.script.extend([HANG] * 40)

    async def cancel():
        calls = [asyncio.create_task(model(request())) for _ in range(40)]
        for _ in calls:
            assert await asyncio.to_thread(wire_server.asked.acquire, timeout=PATIENCE_S)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        assert all(call.cancelled() for call in calls)

    asyncio.run(cancel())


NAMELESS = ToolCall("add", {"a": 3})
HISTORIES = {
    "parallel calls": answered(ONE, TWO),
    "results out of order": [Reply("", [ONE, TWO]), ToolResult(TWO, "2"), ToolResult(ONE, "1")],
    "empty results": [*answered(ONE, text=""), *answered(TWO, text="", outcome="cancelled")],
    "empty texts": [Reply(""), UserMessage(""), Reply(" \n"), UserMessage(" ")],
    "a user after results": [*answered(ONE, TWO), UserMessage("and")],
    "two users in a row": [UserMessage("and"), UserMessage("more")],
    "two replies in a row": [Reply("a", stop="paused"), Reply("b"), HELLO],
    "arguments that are text": answered(ToolCall("add", '{"a": ', "one"), ToolCall("add", "[1]", "two")),
    "an id in two replies": [*answered(ONE), *answered(ONE), *answered(ToolCall("add", {}, "call00001"))],
    "no ids": answered(NAMELESS, NAMELESS),
    "foreign ids": answered(ToolCall("add", {}, "functions.add:0"), ToolCall("add", {}, "x" * 300)),
    "made-up names": answered(ToolCall("multi.use", {}, "one"), ToolCall("", {}, "two")),
    "a lone surrogate": answered(ToolCall("add", {"a": "\ud800"}, "one"), text="caf\udce9.txt"),
}


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_an_awkward_history_is_accepted(wire, wire_server, history):
    assert ask(wire_server.model(wire.reply("fine")), HELLO, *history).text == "fine"
    assert len(wire.results(wire_server.last)) == sum(isinstance(message, ToolResult) for message in history)


def test_the_server_rejects_a_call_without_exactly_one_result(wire, wire_server):
    model = wire_server.model(wire.reply("fine"))
    reply, first, second = answered(ONE, TWO)
    for broken in [first], [first, second, second], [first, HELLO, second]:
        assert "HTTP 400" in str(failure(model, HELLO, reply, *broken))


def test_a_history_moves_between_the_apis():
    secrets = {
        ChatCompletions: {"reasoning_content": "secret 0"},
        Responses: {"before": [{"type": "reasoning", "id": "rs_1", "encrypted_content": "secret 1"}]},
        Messages: {"before": [{"type": "thinking", "thinking": "secret 2"}]},
    }
    history = [HELLO]
    with Server(ChatCompletions) as chat, Server(Responses) as responses, Server(Messages) as messages:
        for number, wire_server in enumerate([chat, responses, messages] * 2):
            call_id = f"toolu_{number}" if wire_server is messages else f"a.b:{number}"
            answer = wire_server.wire.reply("", [(call_id, "add", {})], **secrets[wire_server.wire])
            reply = ask(wire_server.model(answer, name=wire_server.wire.__name__), *history)
            history += [reply, ToolResult(reply.tool_calls[0], "done")]
    for number, wire_server in enumerate([chat, responses, messages]):
        assert re.findall(r"secret \d", json.dumps(wire_server.last)) == [f"secret {number}"]


def test_a_forced_tool_choice_holds_only_for_the_first_call_of_a_turn(wire, wire_server):
    model = wire_server.model(*[wire.reply("fine")] * 3, tool_choice=wire.any_tool)
    turn = [HELLO, *answered(ONE)]
    for history in [HELLO], turn, [*turn, Reply("3"), HELLO]:
        ask(model, *history)
    choices = [received.body["tool_choice"] for received in wire_server.received]
    assert choices == [wire.any_tool, wire.own_choice, wire.any_tool]


def test_a_wrap_up_keeps_the_tools_forbids_them_and_stays_in_the_history(wire, wire_server):
    model = wire_server.model(wire.reply("so far"), wire.reply("more"))
    history = [HELLO, *answered(ONE)]
    reply = ask(model, *history, wrap_up=True)
    sent = wire_server.last
    assert len(sent["tools"]) == 1 and sent["tool_choice"] == wire.no_tools
    assert "Answer now with what you have" in json.dumps(sent[wire.history][-1])
    ask(model, *history, reply, HELLO)
    assert wire_server.last[wire.history][:-2] == sent[wire.history] and "tool_choice" not in wire_server.last


def test_without_tools_there_is_no_tool_choice(wire, wire_server):
    model = wire_server.model(wire.reply("fine"), tool_choice=wire.no_tools)
    assert ask(model, tools=(), wrap_up=True).text == "fine"


def test_options_reach_the_server(wire, wire_server):
    ask(
        wire_server.model(
            wire.reply("hi"),
            metadata={"user_id": "7"},
            extra_body={"top_k": 3},
            extra_headers={"x-team": "a"},
        )
    )
    assert (wire_server.last["model"], wire_server.last["metadata"], wire_server.last["top_k"]) == (
        "m",
        {"user_id": "7"},
        3,
    )
    assert wire_server.received[0].headers["x-team"] == "a"


def test_the_environments_key_is_not_sent_to_a_base_url(wire, wire_server, monkeypatch):
    monkeypatch.setenv(f"{wire.library.upper()}_API_KEY", "from-the-environment")
    ask(wire_server.model(wire.reply("hi")))
    ask(wire_server.model(wire.reply("hi"), api_key="given"))
    monkeypatch.setenv(f"{wire.library.upper()}_BASE_URL", wire_server.url)
    wire_server.script.append(wire.reply("hi"))
    ask(wire.model("m"))
    keyless, given, configured = (str(received.headers) for received in wire_server.received)
    assert "from-the-environment" not in keyless + given
    assert "given" in given and "from-the-environment" in configured


def test_nothing_else_from_the_environment_is_sent_to_a_base_url(wire, wire_server, monkeypatch):
    headers = "X-Gateway: private\nAuthorization: Bearer private\nX-Api-Key: private"
    for name in "ORG_ID", "PROJECT_ID", "ADMIN_KEY", "AUTH_TOKEN", "WORKSPACE_ID":
        monkeypatch.setenv(f"{wire.library.upper()}_{name}", "private")
    monkeypatch.setenv(f"{wire.library.upper()}_CUSTOM_HEADERS", headers)
    ask(wire_server.model(wire.reply("hi")))
    ask(wire_server.model(wire.reply("hi"), api_key="given"), emit=len)
    keyless, given = (str(received.headers) for received in wire_server.received)
    assert "private" not in keyless + given and "given" in given


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_client_gets_one_more_request_after_a_401(wire, wire_server, is_async):
    model = wire.model("m", client=wire_server.client(is_async))
    wire_server.script.extend([wire.error(401), wire.reply("hi"), wire.error(401), wire.error(401)])
    assert (ask(model).text, failure(model).retry, len(wire_server.received)) == ("hi", False, 4)


def test_a_missing_key_is_named_at_once(wire, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    with pytest.raises(InvalidError, match=f"set {wire.library.upper()}_API_KEY"):
        wire.model("m")


def test_mistakes_are_named_at_once(wire, wire_server):
    for cause, arguments in {
        "no option 'temprature'": {"temprature": 0},
        "Limits.attempts": {"max_retries": 3},
        "takes no stream": {"stream": True},
        "must start with http": {"base_url": "localhost:8080"},
        "either it or them": {"client": users_client(wire_server, is_async=True)},
        "a client of the .* package, not str": {"client": "text", "base_url": None},
        "stall_timeout must be": {"stall_timeout": 0},
        "price must be": {"price": 3},
        "price's output": {"price": (1, float("nan"))},
        "price's cache_read": {"price": (1, 2, -1)},
    }.items():
        with pytest.raises(InvalidError, match=cause):
            wire.model("m", **{"base_url": wire_server.url} | arguments)


def test_a_missing_library_names_its_extra(wire, monkeypatch):
    monkeypatch.setitem(sys.modules, wire.library, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'agentgpu\[{wire.library}\]'"):
        wire.model("m")


def test_importing_the_models_imports_no_library():
    libraries = {"openai", "anthropic", "genai_prices"}
    code = f"import sys, agentgpu.models; sys.exit(len(sys.modules.keys() & {libraries}))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.call([sys.executable, "-c", code], env=environment, timeout=PATIENCE_S) == 0
