import asyncio
import contextvars
import dataclasses
import datetime
import functools
import itertools
import threading
from typing import Annotated, Literal

import pydantic
import pytest
from agentgpu import (
    Agent,
    Client,
    Ending,
    InvalidError,
    Limits,
    Reply,
    Retry,
    Runtime,
    ToolCall,
    ToolError,
    ToolResult,
    TryAgainError,
    tool,
)
from scripted import PATIENCE_S, Script, calls, ctl, echo, outcomes, results, sessions, until

QUICK = Limits(backoff=0.001)


def call(runtime, function, arguments=None):
    """The result that the model is shown for one call."""
    function = tool(function)
    model = Script(Reply(tool_calls=[ToolCall(function.schema.name, arguments or {})]), "done")
    assert Agent(model, [function], limits=QUICK, runtime=runtime).start("go").result(PATIENCE_S).ok
    return model.requests[-1].messages[-1]


class Address(pydantic.BaseModel):
    city: str


def ship(
    to: Address,
    on: datetime.date,
    idempotency_key: str,
    speed: Literal["slow", "fast"] = "slow",
    boxes: Annotated[int, pydantic.Field(gt=0, description="How many")] = 1,
    schema: str = pydantic.Field("plain", description="A name that models reserve"),
):
    """Ships an order."""
    return {"to": to, "year": on.year, "speed": speed, "boxes": boxes, "schema": schema}


def test_the_schema_comes_from_the_type_hints():
    schema = tool(ship).schema
    assert (schema.name, schema.description) == ("ship", "Ships an order.")
    properties = schema.parameters["properties"]
    assert list(properties) == ["to", "on", "speed", "boxes", "schema"]
    assert schema.parameters["required"] == ["to", "on"]
    assert properties["speed"]["enum"] == ["slow", "fast"]
    assert properties["boxes"].items() >= {"description": "How many", "default": 1}.items()


def test_arguments_are_converted_and_results_become_json(runtime):
    result = call(runtime, ship, {"to": {"city": "Porto"}, "on": "2030-01-02", "boxes": "2"})
    assert result.text == '{"to":{"city":"Porto"},"year":2030,"speed":"slow","boxes":2,"schema":"plain"}'


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"on": "2030-01-02"}, "to: Field required"),
        ({"to": {"city": "a"}, "on": "2030-01-02", "boxes": 0}, "boxes: Input should be greater than 0"),
        ({"to": {"city": "a"}, "on": "2030-01-02", "idempotency_key": "mine"}, "idempotency_key: Extra"),
        ('{"to": ', "not a JSON object"),
    ],
)
def test_bad_arguments_go_back_to_the_model_and_nobody_is_asked_to_approve_them(runtime, arguments, words):
    result = call(runtime, tool(ship, needs_approval=True), arguments)
    assert result.outcome == "failed" and words in result.text


def test_an_unknown_tool_is_answered_with_the_known_ones(runtime):
    result = Agent(Script(calls("ecko"), "done"), [echo], runtime=runtime).run("go")
    assert "no tool 'ecko'; the tools are: echo" in results(result.messages)[0].text


def test_methods_partials_objects_and_lambdas_are_tools(runtime):
    @dataclasses.dataclass
    class Till:
        cash: int

        @tool(safe_to_repeat=True)
        def count(self, plus: int):
            return self.cash + plus

        async def __call__(self):
            return self.cash

    def query(text: str, password: str, **more):
        return [text, password, more]

    assert call(runtime, Till(3).count, {"plus": 4}).text == "7"
    assert call(runtime, Till(3)).text == "3"
    assert call(runtime, tool(lambda: echo(5), name="later")).text == "5"
    fixed = functools.partial(query, password="secret")
    assert "secret" not in str(tool(fixed).schema)
    assert call(runtime, fixed, {"text": "a", "b": 1}).text == '["a","secret",{"b":1}]'
    assert call(runtime, fixed, {"text": "a", "password": "guess"}).outcome == "failed"


def positional(*values: int): ...
def opaque(lock: threading.Event): ...


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tool(lambda: 1), "tool name '<lambda>'"),
        (lambda: tool(positional), "can't fill 'values'"),
        (lambda: tool(opaque), "'opaque' has no schema"),
        (lambda: tool(echo, retries=3), "no option 'retries'"),
        (lambda: tool(echo, timeout=-1), "timeout must be"),
        (lambda: Agent(Script(), [echo, echo]), "two tools are named 'echo'"),
        (lambda: Agent(Script(), ["echo"]), "a tool is a function"),
        (lambda: Agent(Script(), echo), "a list of functions"),
        (lambda: Agent(Script(), [Agent(Script())]), "needs a `name`"),
        (lambda: Agent("gpt"), "a model is a callable"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_at_once(make, words):
    with pytest.raises(InvalidError, match=words):
        make()


@pytest.mark.parametrize(
    ("options", "error", "attempts"),
    [
        ({}, OSError("broken"), 1),
        ({}, SystemExit(1), 1),
        ({}, asyncio.CancelledError(), 1),
        ({}, TryAgainError("busy"), 3),
        ({"safe_to_repeat": True}, OSError("broken"), 3),
        ({"safe_to_repeat": True, "attempts": 5}, OSError("broken"), 5),
        ({"safe_to_repeat": True}, ToolError("no such order"), 1),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_runs_again_only_where_that_is_safe(runtime, options, error, attempts, is_async):
    keys = []

    def fail(idempotency_key):
        keys.append(idempotency_key)
        raise error

    async def fail_later(idempotency_key):
        fail(idempotency_key)

    result = call(runtime, tool(fail_later if is_async else fail, **options))
    assert result.outcome == "failed" and str(error) in result.text
    assert keys == keys[:1] * attempts


@pytest.mark.parametrize("order", ["".join(order) for order in itertools.permutations("abc")])
def test_of_three_parallel_tools_only_the_one_that_failed_runs_again(runtime, order):
    started = []

    async def main():
        gates = {name: asyncio.Event() for name in order}

        @tool(safe_to_repeat=True)
        async def work(name: str):
            started.append(name)
            await gates[name].wait()
            if name == "b" and started.count("b") == 1:
                raise OSError("flaky")
            return name

        run = Agent(model, [work], limits=QUICK, runtime=runtime).start("go")
        steps = aiter(run)
        for name in order:
            gates[name].set()
            async for step in steps:
                if isinstance(step, Retry | ToolResult) and step.call.arguments["name"] == name:
                    break
        return await run

    model = Script(Reply(tool_calls=[ToolCall("work", {"name": name}) for name in "abc"]), "done")
    result = asyncio.run(asyncio.wait_for(main(), PATIENCE_S))
    assert sorted(started) == ["a", "b", "b", "c"]
    assert len(model.requests) == 2
    assert [one.text for one in results(result.messages)] == ["a", "b", "c"]


def test_a_cancel_does_not_wait_for_tools_and_leaves_a_history_that_can_go_on(runtime):
    release, started = threading.Event(), []

    def blocked():
        started.append("blocked")
        release.wait(PATIENCE_S)

    async def endless():
        started.append("endless")
        try:
            await asyncio.Event().wait()
        finally:
            started.append("unwound")

    model = Script(calls("blocked", "echo", "endless"), "done")
    agent = Agent(model, [blocked, echo, endless], runtime=runtime)
    run = agent.start("go")
    next(step for step in run if isinstance(step, ToolResult))
    until(lambda: len(started) == 2)
    run.cancel()
    result = run.result(PATIENCE_S / 2)  # While `blocked` still is.
    release.set()
    assert result.ending is Ending.CANCELLED
    assert outcomes(result) == ["cancelled", "succeeded", "cancelled"]
    until(lambda: "unwound" in started)
    assert len(model.requests) == 1
    assert agent.run("go on", history=result.messages).text == "done"


@pytest.mark.parametrize("how", ["timed_out", "cancelled"])
def test_a_result_that_comes_too_late_is_stale(runtime, how):
    release, returned, keys = threading.Event(), threading.Event(), []

    @tool(timeout=1 if how == "timed_out" else None)
    def slow(idempotency_key):
        keys.append(idempotency_key)
        release.wait(PATIENCE_S)
        returned.set()
        return "late"

    model = Script(calls("slow"), "done")
    agent = Agent(model, [slow], runtime=runtime)
    chat = agent.chat()
    threading.Thread(target=chat.say, args=["go"]).start()
    until(lambda: keys)
    # The process that carries the run out drops a late result. The daemon does, too, whoever sends it.
    with Client(runtime.socket) as client:
        client.inspect(chat.key)
        (acting,) = client.wait(PATIENCE_S)
        if how == "cancelled":
            chat.run.cancel()
        next(step for step in chat.run if isinstance(step, ToolResult))
        release.set()
        returned.wait(PATIENCE_S)
        client.event(chat.key, "result", run=acting.run, call=2)
        (late,) = client.wait(PATIENCE_S)
    assert late.status == "stale" or late.reason == "no such session"
    chat.close()
    assert outcomes(chat.run.result(PATIENCE_S)) == [how]
    assert len(model.requests) == (2 if how == "timed_out" else 1)
    assert len(keys) == 1


def test_a_success_that_races_with_its_timeout_is_kept(runtime):
    async def hog():
        """Keeps the loop from hearing of the timeout until the result is on its way."""
        until(lambda: any(one.state == "timed_out" for one in sessions(runtime, "tool_call")))
        return "late"

    def stale():
        return ctl("status", "--socket", runtime.socket)["counters"]["stale"]

    before = stale()
    assert call(runtime, tool(hog, timeout=1)).text == "late"
    until(lambda: stale() > before)


def test_results_of_10_mb_make_nothing_larger_that_crosses_the_rings(tmp_path):
    def journal_bytes(size):
        def dump():
            return "x" * size

        with Runtime(tmp_path / str(size)) as runtime:
            agent = Agent(Script(calls("dump", "dump"), "done"), [dump], runtime=runtime)
            agent.run("go", key="big")
            assert [len(one.text) for one in results(agent.run("go", key="big").messages)] == [size] * 2
        # The journal has every decision, and every session as each input left it.
        return ctl("journal", "verify", tmp_path / str(size))["bytes"]

    assert journal_bytes(10_000_000) < journal_bytes(1) * 1.5 < 1_000_000


def test_a_result_that_cannot_be_sent_is_explained_and_the_tool_is_not_run_again(runtime, monkeypatch):
    runs = []

    @tool(safe_to_repeat=True)
    def huge():
        runs.append(1)
        return "x" * 2000

    def file_name():
        return "caf\udce9"

    assert call(runtime, file_name).text == "caf\\udce9"
    monkeypatch.setattr("agentgpu._storage.records.BYTES_MAX", 1000)
    assert "the limit is 1,000" in call(runtime, huge).text and runs == [1]


def test_tools_see_the_callers_context(runtime):
    tenant = contextvars.ContextVar("tenant")
    tenant.set("north")
    assert call(runtime, tool(lambda: tenant.get("none"), name="whose")).text == "north"
