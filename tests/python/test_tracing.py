"""The spans of runs, as the real OpenTelemetry SDK exports them."""

import asyncio
import contextvars
import gc
import json
import subprocess
import sys
import threading
import time
import weakref
from dataclasses import replace
from pathlib import Path

import agentgpu
import pytest
from agentgpu import (
    Agent,
    Budget,
    ClosedError,
    Image,
    Limits,
    ModelError,
    Rate,
    Reply,
    Runtime,
    ToolCall,
    TryAgainError,
    tool,
)
from agentgpu.models import Fallback
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode
from provider_wires import Messages
from scripted import PATIENCE_S, PNG, Script, calls, echo, until
from traced import shop, span, tree

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
QUICK = Limits(backoff=0.001, time=PATIENCE_S)


def tokens(one):
    return one.attributes.get("gen_ai.usage.input_tokens"), one.attributes.get("gen_ai.usage.output_tokens")


def errors(spans):
    assert all(
        (one.status.status_code is StatusCode.ERROR) == ("error.type" in one.attributes) for one in spans
    )
    return [(one.name, one.attributes["error.type"]) for one in spans if "error.type" in one.attributes]


def test_a_run_nests_under_its_request_and_what_it_calls_under_it(any_runtime, spans):
    with span("request"):
        result = shop(any_runtime).run("Refund it.", key="nested", labels={"user": "u7"})
    billing = ["invoke_agent billing", "chat", ["execute_tool refund", "work in refund"], "chat"]
    steps = ["chat", ["execute_tool look_up", "work in look_up"], ["chat", "work in model"]]
    assert tree(spans()) == [
        ["request", ["invoke_agent clerk", *steps, ["execute_tool billing", billing], "chat"]]
    ]
    shared = {"gen_ai.agent.name": "clerk", "gen_ai.conversation.id": "nested"}
    assert spans("invoke_agent clerk")[0].attributes == shared | {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.usage.input_tokens": 60,
        "gen_ai.usage.output_tokens": 6,
        "agentgpu.run.key": "nested",
        "agentgpu.run.ending": "done",
        "agentgpu.label.user": "u7",
    }
    assert spans("chat")[0].kind is SpanKind.CLIENT
    assert spans("chat")[0].attributes == shared | {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "custom",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 1,
        "gen_ai.response.finish_reasons": ("tool_call",),
        "agentgpu.response.tool_names": ("look_up",),
        "agentgpu.step": 1,
    }
    assert spans("execute_tool billing")[0].attributes == shared | {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "billing",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": result.messages[3].tool_calls[0].id,
        "gen_ai.transfer.mode": "return_to_caller",
        "gen_ai.transfer.target.name": "billing",
        "agentgpu.tool.outcome": "succeeded",
    }
    assert not errors(spans())

    count = len(spans())
    assert shop(any_runtime).run("Refund it.", key="nested").ok and len(spans()) == count


def test_runs_side_by_side_keep_their_own_requests_and_context_variables(runtime, tracer_provider, spans):
    tenant = contextvars.ContextVar("tenant")

    class Tagger(SpanProcessor):
        def on_start(self, span, parent_context=None):
            span.set_attribute("tenant", tenant.get())

    async def work():
        await asyncio.sleep(0)
        with span("work"):
            await asyncio.sleep(0)

    def check(request):
        with span("hook"):
            return request

    async def serve(number):
        tenant.set(number)
        with span("request"):
            await agent.arun("go")

    async def main():
        await asyncio.gather(*map(serve, range(20)))

    tracer_provider.add_span_processor(Tagger())
    agent = Agent(Script(calls("work", "work"), "ok"), [work], before_model=check, name="a", runtime=runtime)
    asyncio.run(main())
    steps = ["hook", "chat", *[["execute_tool work", "work"]] * 2, "hook", "chat"]
    for number in range(20):
        own = [one for one in spans() if one.attributes["tenant"] == number]
        assert tree(own) == [["request", ["invoke_agent a", *steps]]]


def test_each_turn_is_a_span_of_its_own_request_with_its_own_usage(any_runtime, spans):
    model = Script(Reply("one", (), 10, 1, 0.1), Reply("two", (), 20, 2, 0.2))
    chat = Agent(model, name="a", runtime=any_runtime).chat(key="talk of spans")
    for request in "first", "second":
        with span(request):
            chat.say("hello")
    assert tree(spans()) == [[request, ["invoke_agent a", "chat"]] for request in ("first", "second")]
    turns = spans("invoke_agent a")
    assert [(*tokens(one), one.attributes["agentgpu.usage.cost"]) for one in turns] == [
        (10, 1, 0.1),
        (20, 2, 0.2),
    ]
    assert [one.attributes["agentgpu.run.turn"] for one in turns] == [1, 2]
    assert {one.attributes["gen_ai.conversation.id"] for one in spans("chat")} == {"talk of spans"}


def test_a_call_covers_its_attempts_with_a_span_for_each_retry_and_approval(runtime, spans):
    def model(request):
        if len(request.messages) == 1 and request.attempt < 3:
            raise ModelError("busy") if request.attempt == 1 else ConnectionError()
        return calls("pay") if len(request.messages) == 1 else "paid"

    failures = [TryAgainError("later")]

    @tool(needs_approval=True)
    def pay():
        if failures:
            raise failures.pop()

    assert Agent(model, [pay], name="a", limits=QUICK, approver=lambda _: True, runtime=runtime).run("go").ok
    paying = ["execute_tool pay", "wait_for_approval", "retry"]
    assert tree(spans()) == [["invoke_agent a", ["chat", "retry", "retry"], paying, "chat"]]
    assert errors(spans()) == [("retry", kind) for kind in ("ModelError", "ConnectionError", "TryAgainError")]
    assert [one.attributes["agentgpu.attempt"] for one in spans("retry")] == [1, 2, 1]


def test_failures_are_errors_and_denials_are_not(runtime, spans):
    def broken():
        raise json.JSONDecodeError("bad", "", 0)

    @tool(timeout=0.01, attempts=1)
    async def slow():
        await asyncio.Event().wait()

    @tool(needs_approval=True)
    def pay(): ...

    def refuse(_):
        raise ModelError("no", retry=False)

    model = Script(calls("broken"), calls("slow"), calls("pay"), calls("made_up"), refuse)
    Agent(model, [broken, slow, pay], name="a", limits=QUICK, approver=lambda _: False, runtime=runtime).run(
        "go"
    )
    assert errors(spans()) == [
        ("execute_tool broken", "json.decoder.JSONDecodeError"),
        ("execute_tool slow", "timeout"),
        ("execute_tool _OTHER", "failed"),
        ("chat", "ModelError"),
        ("invoke_agent a", "failed"),
    ]
    assert spans("execute_tool pay")[0].attributes["agentgpu.tool.outcome"] == "denied"


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_a_run_that_nobody_can_finish_ends_all_its_spans(how, spans):
    started = threading.Event()

    async def hang(request):
        started.set()
        await asyncio.Event().wait()

    with Runtime() as runtime:
        inner = Agent(hang, name="inner")
        run = Agent(Script(calls("inner", task="go")), [inner], name="a", runtime=runtime).start("go")
        assert started.wait(PATIENCE_S)
        if how == "cancel":
            run.cancel()
            run.result()
    if how == "close":
        with pytest.raises(ClosedError):
            run.result()
    assert tree(spans()) == [
        ["invoke_agent a", "chat", ["execute_tool inner", ["invoke_agent inner", "chat"]]]
    ]
    failed = {name for name, _ in errors(spans())}
    assert failed == ({"chat"} if how == "cancel" else {one.name for one in spans()})


def test_a_wait_for_a_shared_budget_is_a_span(runtime, spans):
    started, may_answer = threading.Event(), threading.Event()

    def slow(request):
        started.set()
        assert may_answer.wait(PATIENCE_S)
        return "ok"

    limits = Limits(shared=Budget("room for one", cost=1, reserve=1), backoff=0.01)
    first = Agent(slow, limits=limits, runtime=runtime).start("go")
    assert started.wait(PATIENCE_S)
    second = Agent(Script("ok"), name="second", limits=limits, runtime=runtime).start("go")
    until(lambda: second._feed.is_attached)
    threading.Timer(0.1, may_answer.set).start()
    assert first.result().ok and second.result().ok
    own = [one for one in spans() if one.attributes["gen_ai.agent.name"] == "second"]
    assert tree(own) == [["invoke_agent second", "wait_for_limits", "chat"]]


def test_the_time_in_a_hook_is_no_wait_for_limits(runtime, spans):
    def think(request):
        with span("hook"):
            time.sleep(0.03)
        return request

    limits = Limits(shared=Budget("room for all", cost=100, reserve=1))
    assert Agent(Script("ok"), before_model=think, limits=limits, runtime=runtime).run("go").ok
    (hook,) = spans("hook")
    for wait in spans("wait_for_limits"):  # On a busy machine, even asking takes long enough for one.
        assert wait.end_time <= hook.start_time or wait.start_time >= hook.end_time


def test_a_429_is_a_retry(runtime, spans):
    failures = [ModelError("slow down", status=429, retry_after=0.03) for _ in range(2)]

    def model(request):
        if failures:
            raise failures.pop()
        return "ok"

    limits = replace(QUICK, shared=Rate("traced", per_minute=60_000))
    assert Agent(model, limits=limits, runtime=runtime).run("go").ok
    (chat,) = spans("chat")
    retries = [(one.attributes["agentgpu.attempt"], one.parent.span_id) for one in spans("retry")]
    assert retries == [(1, chat.context.span_id), (2, chat.context.span_id)]
    assert errors(spans()) == [("retry", "429")] * 2


@pytest.mark.parametrize("deltas", [False, True])
def test_a_built_in_model_says_what_it_called(wire, wire_server, runtime, spans, deltas):
    model = wire_server.model(wire.error(408), wire.reply("hi"), price=(1000, 2000))
    assert Agent(model, name="a", limits=QUICK, runtime=runtime).run("go", deltas=deltas).ok
    library = "anthropic.messages.create"
    inside = [library, "retry", library] if wire is Messages else ["retry"]
    assert tree(spans()) == [["invoke_agent a", ["chat m", *inside]]]
    assert spans("retry")[0].attributes["error.type"] == "408"
    (chat,) = spans("chat m")
    assert tokens(chat) == (10, 3) and chat.attributes["agentgpu.usage.cost"] == pytest.approx(0.016)
    assert chat.attributes.items() >= {
        ("gen_ai.provider.name", wire.library),
        ("gen_ai.request.model", "m"),
        ("gen_ai.response.model", "m"),
        ("server.address", "127.0.0.1"),
        ("server.port", wire_server.server_port),
    }
    assert "gen_ai.response.id" in chat.attributes
    assert chat.attributes.get("gen_ai.request.stream", False) is deltas


def test_models_in_wrappers_and_hooks_have_spans_and_no_token_counts_twice(wire, wire_server, runtime, spans):
    script = wire.reply("summary"), wire.error(408), wire.reply("hi")
    summariser = wire_server.model(*script, name="small")

    async def summarise(request):
        await summariser(replace(request))
        return request

    model = Fallback(wire_server.model(name="first"), wire_server.model(name="second"))
    result = Agent(model, name="a", before_model=summarise, runtime=runtime).run("go")
    ours = [one for one in spans() if one.instrumentation_scope.name == "agentgpu"]
    assert tree(ours) == [["invoke_agent a", "chat small", ["chat", "chat first", "chat second"]]]
    assert errors(ours) == [("chat first", "408")]
    counted = [tokens(one)[0] or 0 for one in ours if one.name.startswith("chat")]
    assert sum(counted) == result.usage.input_tokens == 20


def test_an_answer_that_was_rejected_counts_too(runtime, spans):
    def model(request):
        return Reply("many" if request.attempt == 1 else '{"value": 3}', (), 10, 1)

    result = Agent(model, output=dict[str, int], limits=QUICK, runtime=runtime).run("go")
    assert tokens(spans("chat")[0]) == (result.usage.input_tokens, result.usage.output_tokens) == (20, 2)


def tell_secrets(runtime):
    @tool(needs_approval=True)
    def look(word: str):
        """SECRET description"""
        if word != "SECRET argument":
            raise ValueError("SECRET tool error")
        return "SECRET result"

    def fail(_):
        raise ModelError("SECRET model error")

    asks = [ToolCall("look", {"word": "SECRET argument"}), ToolCall("look", {"word": ""}), ToolCall("SECRET")]
    agent = Agent(
        Script(Reply("SECRET reply \udc80", asks), fail),
        [look],
        instructions="SECRET instructions",
        name="a",
        limits=replace(QUICK, attempts=2),
        approver=lambda approval: approval.approve(by="SECRET approver"),
        runtime=runtime,
    )
    agent.run(["SECRET prompt", Image(PNG)])


@pytest.mark.parametrize("setting", ["", "NO_CONTENT", "EVENT_ONLY", "false"])
def test_content_is_left_out(runtime, spans, monkeypatch, setting):
    monkeypatch.setenv(CAPTURE, setting)
    tell_secrets(runtime)
    assert len(errors(spans())) == 5
    assert "SECRET" not in "".join(one.to_json() for one in spans())


def test_content_is_there_if_asked_for(runtime, spans, monkeypatch):
    monkeypatch.setenv(CAPTURE, "SPAN_ONLY")
    tell_secrets(runtime)
    first, second = (dict(one.attributes) for one in spans("chat"))
    prompt = [{"type": "text", "content": "SECRET prompt"}, {"type": "attachment", "mime_type": "image/png"}]
    assert json.loads(first["gen_ai.input.messages"]) == [{"role": "user", "parts": prompt}]
    assert json.loads(first["gen_ai.system_instructions"]) == [
        {"type": "text", "content": "SECRET instructions"}
    ]
    assert json.loads(first["gen_ai.tool.definitions"])[0]["description"] == "SECRET description"
    (reply,) = json.loads(first["gen_ai.output.messages"].encode())
    call = {"type": "tool_call", "id": "call_1_0", "name": "look", "arguments": {"word": "SECRET argument"}}
    assert (reply["role"], reply["finish_reason"], reply["parts"][1]) == ("assistant", "tool_call", call)
    result = {"type": "tool_call_response", "id": "call_1_0", "response": "SECRET result"}
    assert json.loads(second["gen_ai.input.messages"])[2] == {"role": "tool", "parts": [result]}
    failed, succeeded = sorted(spans("execute_tool look"), key=lambda one: one.status.is_ok)
    assert succeeded.attributes["gen_ai.tool.call.arguments"] == '{"word":"SECRET argument"}'
    assert succeeded.attributes["gen_ai.tool.call.result"] == "SECRET result"
    assert succeeded.attributes["agentgpu.approval.answered_by"] == "SECRET approver"
    assert "SECRET tool error" in failed.status.description
    assert "SECRET model error" in spans("invoke_agent a")[0].status.description

    # The conventions' package lacks only their latest additions.
    known = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert {name for one in spans() for name in one.attributes if name.startswith("gen_ai.")} <= known


def test_long_content_is_cut_and_stays_json(runtime, spans, monkeypatch):
    monkeypatch.setenv(CAPTURE, "true")
    asks = Reply(tool_calls=[ToolCall("echo", {"n": "7" * 100_000})])
    Agent(Script(asks, "ok"), [echo], runtime=runtime).run(
        [f"{number}" + "x" * 100_000 for number in range(50)]
    )
    assert max(len(str(value)) for one in spans() for value in one.attributes.values()) < 140_000
    last = json.loads(spans("chat")[0].attributes["gen_ai.input.messages"])[-1]["parts"][0]["content"]
    assert last.startswith("49x") and last.endswith("… [83,618 more characters]")
    assert json.loads(spans("chat")[0].attributes["gen_ai.output.messages"])


def explode(*_, **__):
    raise RuntimeError("the SDK is broken")


@pytest.mark.parametrize("broken", ["exporter", "on_start", "on_end", "sampler", "provider", "span"])
def test_a_broken_sdk_fails_no_run(durable, tracer_provider, monkeypatch, broken):
    monkeypatch.setenv(CAPTURE, "true")
    exporter = type("Exporter", (SpanExporter,), {"export": explode})()
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    if broken.startswith("on_"):  # Where the SDK itself catches nothing.
        monkeypatch.setattr(tracer_provider._active_span_processor, broken, explode)
    elif broken == "sampler":
        tracer_provider.sampler = type("Sampler", (), {"should_sample": explode})()
    elif broken == "provider":
        monkeypatch.setattr(tracer_provider, "get_tracer", explode)
    elif broken == "span":
        monkeypatch.setattr("opentelemetry.sdk.trace.Span.set_attributes", explode)
    inner = Agent(Script(calls("echo"), "ok"), [echo], name="inner")
    result = Agent(Script(calls("inner", task="go"), "ok"), [inner], runtime=durable).run("go")
    assert result.ok and result.messages[2].text == "ok"


def test_a_run_that_is_not_sampled_exports_nothing(durable, tracer_provider, spans):
    tracer_provider.sampler = sampling.ParentBased(sampling.ALWAYS_OFF)
    assert shop(durable).run("go").ok and not spans()


def test_the_environment_can_turn_the_spans_off(runtime, spans, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "redis, agentgpu")
    assert shop(runtime).run("go").ok
    assert {one.instrumentation_scope.name for one in spans()} == {"test"}


def test_other_tracers_keep_their_own_ids(runtime, tracer_provider, spans):
    generator = tracer_provider.id_generator
    assert shop(runtime).run("go").ok and isinstance(trace.get_tracer_provider(), TracerProvider)
    assert tracer_provider.id_generator is trace.get_tracer("test").id_generator is generator


def test_without_a_provider_nothing_is_imported_for_spans():
    program = """
import sys, agentgpu
agent = agentgpu.Agent(lambda request: "ok")
assert agent.run("go").ok and not [name for name in sys.modules if name.startswith("opentelemetry")]
import opentelemetry.trace
assert agent.run("go").ok and "agentgpu._tracing.span" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(agentgpu.__file__).parents[1])


def test_a_retry_is_a_new_span_below_its_own_caller(durable, spans):
    failures = [ModelError("no", retry=False)]

    def answer(_):
        if failures:
            raise failures.pop()
        return Reply("ok", (), 7, 1)

    agent = Agent(Script(Reply("", [ToolCall("echo")], 5, 1), answer), [echo], name="a", runtime=durable)
    with span("request"):
        assert not agent.run("go", key="again").ok
    with span("morning"):
        assert agent.retry("again").ok
    assert tree(spans()) == [
        ["request", ["invoke_agent a", "chat", "execute_tool echo", "chat"]],
        ["morning", ["invoke_agent a", "chat"]],
    ]
    assert [tokens(one) for one in spans("invoke_agent a")] == [(5, 1), (7, 1)]


def test_a_run_that_a_tool_starts_nests_under_the_tool(runtime, spans):
    async def consult():
        return await Agent(Script("advice"), name="inner", runtime=runtime).arun("go")

    assert Agent(Script(calls("consult"), "ok"), [consult], name="a", runtime=runtime).run("go").ok
    assert tree(spans()) == [
        ["invoke_agent a", "chat", ["execute_tool consult", ["invoke_agent inner", "chat"]], "chat"]
    ]


def test_spans_keep_no_runtime_alive(spans):
    runtime = Runtime()
    dropped = weakref.ref(runtime)
    gc.disable()
    try:
        assert shop(runtime).run("go", deltas=True).ok
        del runtime
        until(lambda: dropped() is None)
    finally:
        gc.enable()
