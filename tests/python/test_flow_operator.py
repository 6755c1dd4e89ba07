"""What agentgpuctl says of flows, and does to them."""

import asyncio
import json
import math
import resource
import threading
from contextlib import suppress
from dataclasses import asdict
from itertools import count

import pytest
from agentgpu import (
    Budget,
    DeniedError,
    Ending,
    Limits,
    ModelError,
    Runtime,
    StepTimeoutError,
    ToolError,
    TryAgainError,
    Usage,
    flow,
    receive,
    sleep,
    step,
)
from agentgpu._flows import functions
from agentgpu._flows.calls import here
from agentgpu._runs import idleness
from agentgpu._storage.flow_log import INTERNAL
from flow_support import states
from operated import AWKWARD, QUICK, Operator, asked, refund, refunder
from scripted import PATIENCE_S, echo, inspect, sessions, until
from test_operator import as_row, kinds
from test_run_report import check_page

DAY_S = 86_400


@pytest.fixture
def idle(monkeypatch):
    """A semaphore that rises whenever the daemon is told that a run needs no process."""
    told, mark = threading.Semaphore(0), idleness._mark
    monkeypatch.setattr(idleness, "_mark", lambda *arguments: mark(*arguments) or told.release())
    return told


def used(_):
    return Usage(input_tokens=100, output_tokens=7, cost=0.25)


async def never():
    await asyncio.Event().wait()


def names(steps):
    return [one["call"]["tool"] if "call" in one else one["kind"] for one in steps]


def eventful(runtime):
    """A step and a model call each fail once. It sleeps, asks for approval twice, and waits for a signal."""
    lookups, calls = count(), count()

    def lookup(order):
        if next(lookups) == 0:
            raise TryAgainError("the database is busy")
        return {"state": "shipped"}

    def summarize(text):
        if next(calls) == 0:
            raise ModelError("overloaded")
        return text.upper()

    async def desk(order):
        found = await step(lookup, order)
        summary = await step(summarize, found["state"], usage=used)
        await sleep(0.02)
        paid = await step(refund, 250)
        clerk = await refunder(runtime, name="clerk").arun("pay it back")
        return [summary, paid, clerk.text, await receive("review", timeout=DAY_S)]

    return flow(desk, runtime=runtime, limits=QUICK)


def next_approval(runtime, key, earlier=None):
    return until(lambda: next((one for one in runtime.approvals(key) if one.id != earlier), None))


def test_a_flow_shows_its_steps_attempts_waits_and_nested_runs(service, operator):
    run = eventful(service).start(17, key="job", labels={"tenant": "acme"})
    first = asked(run)
    shown = operator("run", "job")
    assert (shown["flow"], shown["agent"], shown["state"]) == (True, "desk", "waiting")
    assert (shown["usage"]["steps"], shown["usage"]["tool_calls"], shown["usage"]["cost"]) == (1, 2, 0.25)
    assert (shown["steps"][-1]["state"], kinds(shown["steps"][-1])) == ("asking", ["approval"])
    assert operator("runs")["runs"] == [as_row(one) for one in service.runs()]
    assert f'waiting for approval  {{"euros": 250}}  id {first.id}' in operator.text("run", "job")
    for found in operator("approvals"), operator("approvals", "job"):
        assert [(one["id"], one["key"], one["tool"]) for one in found["approvals"]] == [
            (first.id, "job", "refund")
        ]
    assert operator("approve", first.id, "--by", "billing", "--arguments", '{"euros": 20}')["approved"]

    second = next_approval(service, "job", first.id)
    assert [one["id"] for one in operator("approvals", "job")["approvals"]] == [second.id]
    assert operator("run", "job")["steps"][-1]["sub_agent"]["steps"][-1]["state"] == "asking"
    origins = {
        (one["program"][:4], one.get("tool"), one.get("of")) for one in operator("sessions")["sessions"]
    }
    assert origins == {("flow", None, None), ("tool", "clerk", "job"), ("tool", "refund", "job")}
    assert operator("run", second.id)["key"] == "job"
    assert operator("deny", second.id, "--reason", "Paid already.")["denied"]

    until(lambda: "due_ms" in operator("run", "job")["steps"][-1])
    waiting = operator("run", "job")["steps"][-1]
    assert (waiting["kind"], waiting["state"], waiting["spans"][0]["to_ms"]) == ("receive", "receiving", None)
    assert abs(waiting["due_ms"] - waiting["spans"][0]["from_ms"] - 1000 * DAY_S) < 1000 * PATIENCE_S
    assert 'waiting for a signal  {"name": "review"}  until 20' in operator.text("run", "job")
    assert operator("signal", "job", "review", '{"ok": true}') == {
        "key": "job",
        "name": "review",
        "sent": True,
    }

    result = run.result(PATIENCE_S)
    assert result.output == ["SHIPPED", "refunded 20", "done", {"ok": True}]
    shown = operator("run", "job")
    assert shown["usage"] == asdict(result.usage) and "incomplete" not in shown
    user, lookup, model, slept, paid, clerk, received, end = shown["steps"]
    assert [one["text"] for one in (user, lookup, model, paid, clerk, received)] == [
        one.text for one in result.messages if one.text != "null"
    ]
    assert (kinds(lookup), lookup["call"]["arguments"]) == (["failed", "backoff", "tool"], {"order": 17})
    assert (model["kind"], model["cost"], kinds(model)) == ("reply", 0.25, ["failed", "backoff", "model"])
    assert (slept["kind"], slept["outcome"], kinds(slept)) == ("sleep", "succeeded", ["sleep"])
    assert (kinds(paid), paid["answered_by"], paid["edits"]) == (
        ["approval", "tool"],
        "billing",
        {"euros": 20},
    )
    assert (clerk["run"]["ending"], clerk["sub_agent"]["steps"][2]["outcome"]) == ("done", "denied")
    assert (kinds(received), json.loads(end["output"])) == (["receive"], result.output)
    spans = [span for one in shown["steps"] for span in one.get("spans", ())]
    dates = [span[edge] for span in spans for edge in ("from_ms", "to_ms")]
    assert dates == sorted(dates)
    assert 'answered by billing  {"euros": 250}  edited to {"euros": 20}' in operator.text("run", "job")


def test_steps_come_after_the_step_that_made_them(service, operator):
    async def outer(n):
        await step(echo, n)
        await both.wait()
        return await step(middle, n)

    async def middle(n):
        return await step(echo, 10 * n)

    async def parallel():
        return await asyncio.gather(step(outer, 1), step(outer, 2))

    both = asyncio.Barrier(2)
    assert flow(parallel, runtime=service).run(key="job").output == [10, 20]
    steps = operator("run", "job")["steps"][1:-1]
    assert names(steps) == ["outer", "echo", "middle", "echo"] * 2
    assert [one["text"] for one in steps] == ["10", "1", "10", "10", "20", "2", "20", "20"]
    assert [one.get("in") for one in steps[4:]] == [
        None,
        steps[4]["step"],
        steps[4]["step"],
        steps[6]["step"],
    ]
    lines = operator.text("run", "job").splitlines()[-9:-5]
    columns = [line.index(name) for line, name in zip(lines, names(steps), strict=False)]
    assert [one - columns[0] for one in columns] == [0, 2, 2, 4]


def test_an_internal_step_is_not_counted_and_is_shown_only_if_it_fails(service, operator):
    def internal(function):
        spec = functions.spec_of(function, (), {})
        spec.kind = INTERNAL
        return here().take(spec)

    def save():
        raise ToolError("disk full")

    def adapted():
        internal(lambda: step(echo, 1))
        internal(save)

    result = flow(adapted, runtime=service).run(key="job")
    shown = operator("run", "job")
    assert names(shown["steps"]) == ["user", "echo", "save", "end"] and "in" not in shown["steps"][1]
    assert shown["usage"] == asdict(result.usage) == asdict(Usage(tool_calls=1))


def test_a_nested_flow_is_shown_and_its_approval_is_found(service, operator):
    @flow(runtime=service)
    async def inner():
        await step(refund, 5)
        raise ValueError("no stock")

    @flow(runtime=service)
    async def keyed():
        return 7

    async def outer():
        return [(await inner.arun()).ok, (await keyed.arun(key="own")).output]

    run = flow(outer, runtime=service).start(key="job")
    approval = next_approval(service, "job")
    assert [one["id"] for one in operator("approvals", "job")["approvals"]] == [approval.id]
    shown = operator("run", approval.id)
    nested = shown["steps"][-1]["sub_agent"]
    assert (shown["key"], nested["agent"], nested["steps"][-1]["state"]) == ("job", "inner", "asking")
    operator("approve", approval.id)

    assert run.result(PATIENCE_S).output == [False, 7]
    _, failed, own, _ = operator("run", "job")["steps"]
    assert (failed["run"]["ending"], own["run"]["key"]) == ("failed", "own")
    assert names(failed["sub_agent"]["steps"]) == ["user", "refund", "end"]
    text = operator.text("run", "job")
    assert "the flow raised ValueError: no stock" in text and 'run "own"' in text


def test_a_retried_flow_shows_each_ending_and_each_try(service, operator):
    tries = count()

    def fetch():
        if next(tries) == 0:
            raise ToolError("down")
        return "up"

    def fragile():
        return [step(echo, 1), step(fetch, safe_to_repeat=True)]

    retried = flow(fragile, runtime=service)
    assert retried.run(key="job").ending is Ending.FAILED
    result = retried.retry("job")
    shown = operator("run", "job")
    steps = shown["steps"][1:]
    assert names(steps) == ["echo", "fetch", "end", "fetch", "end"]
    assert [(one["turn"], one.get("outcome") or one["ending"]) for one in steps] == [
        (0, "succeeded"),
        (0, "failed"),
        (0, "failed"),
        (1, "succeeded"),
        (1, "done"),
    ]
    assert (shown["ending"], shown["usage"]) == ("done", asdict(result.usage))


def test_steps_under_way_show_what_they_wait_for_and_a_cancel_ends_them(service, operator):
    def busy():
        raise TryAgainError("busy", retry_after=DAY_S)

    async def hold():
        is_holding.set()
        await never()

    async def stuck():
        holder = asyncio.ensure_future(step(hold, usage=used))
        await step(is_holding.wait)
        await asyncio.gather(holder, step(echo, usage=used), step(busy), sleep(DAY_S), receive("go"))

    is_holding, limits = threading.Event(), Limits(shared=Budget("acme", cost=1, reserve=1))
    run = flow(stuck, runtime=service, limits=limits).start(key="job")
    until(lambda: states(operator, "job") == ["running", "reserving", "backing_off", "sleeping", "receiving"])
    under_way = [one for one in operator("run", "job")["steps"] if "state" in one]
    assert list(map(kinds, under_way)) == [
        ["model"],
        ["limit"],
        ["failed", "backoff"],
        ["sleep"],
        ["receive"],
    ]
    assert ["due_ms" in one for one in under_way] == [False, False, False, True, False]
    assert [operator("run", one["session"])["key"] for one in under_way[:4]] == ["job"] * 4

    assert operator("cancel", "job")["cancelled"]
    result = run.result(PATIENCE_S)
    shown = operator("run", "job")
    assert (shown["ending"], shown["usage"]) == ("cancelled", asdict(result.usage))
    assert [(one["outcome"], one["text"]) for one in shown["steps"][-3:-1]] == [("cancelled", "")] * 2


def test_timeouts_lost_races_and_signals_that_nobody_took_are_shown(service, operator):
    async def impatient():
        with suppress(StepTimeoutError):
            await receive("late", timeout=0.01)
        with suppress(TimeoutError):
            await asyncio.wait_for(sleep(DAY_S), 0.01)
        return await receive("go")

    run = flow(impatient, runtime=service).start(key="job")
    until(lambda: inspect(service, "job").inspection)
    for _ in range(2):
        operator("signal", "job", "other", "1", "--id", "once")
    assert service.send("job", "hello")
    unreceived = [("other", "1"), ("message", "hello")]
    assert [(one["name"], one["text"]) for one in operator("run", "job")["steps"][-2:]] == unreceived
    operator("signal", "job", "go")

    assert run.result(PATIENCE_S).ok
    _, late, lost, taken, *signals, end = operator("run", "job")["steps"]
    assert (late["outcome"], lost["outcome"], lost["abandoned"]) == ("timed_out", "cancelled", True)
    assert (taken["text"], end["ending"]) == ("null", "done")
    assert [(one["name"], one["text"]) for one in signals] == unreceived
    assert 'not received  {"name": "other"}  1' in operator.text("run", "job")


def doctors_finding(operator):
    process = operator.start("doctor", "--json")
    findings = json.loads(process.communicate(timeout=PATIENCE_S)[0])["findings"]
    return next(str(one) for one in findings if "runs" in one.values())


def test_a_flow_without_a_process_is_orphaned_only_once_it_can_go_on(socket, service, operator, idle):
    async def patient():
        await receive("first")
        return await receive("second", timeout=DAY_S)

    with Runtime(socket=socket) as first:
        flow(patient, runtime=first).start(key="job")
        assert idle.acquire(timeout=PATIENCE_S)
    until(lambda: not any(one.owned for one in sessions(service)))
    assert operator("run", "job")["state"] == "waiting" and operator("runs", "--orphaned")["runs"] == []
    assert "lacks a process" in doctors_finding(operator)

    assert "it goes on when a process" in operator.text("signal", "job", "first")
    assert operator("runs", "--orphaned")["runs"] == [as_row(one) for one in service.runs()]
    assert "nobody carries out 1 run, such as job" in doctors_finding(operator)

    with Runtime(socket=socket) as second:
        flow(patient, runtime=second).recover()
        assert idle.acquire(timeout=PATIENCE_S)
    # Its timer has an id from the second process, which has made no step.
    (timer,) = [one for one in operator("sessions")["sessions"] if one["state"] == "sleeping"]
    assert (timer["tool"], timer["of"]) == ("receive", "job")
    operator("signal", "job", "second", '"at last"')
    (run,) = flow(patient, runtime=service).recover()
    assert run.result(PATIENCE_S).output == "at last"


def test_a_step_whose_process_has_gone_waits_for_another(socket, operator):
    async def hangs():
        await step(never)

    with Runtime(socket=socket) as first:
        flow(hangs, runtime=first).start(key="job")
        until(lambda: states(operator, "job") == ["running"])
    until(lambda: states(operator, "job") == ["no_process"])
    assert operator("run", "job")["state"] == "orphaned"


def test_a_flow_can_be_shown_while_its_log_grows(service, operator):
    async def busy():
        while not is_seen.is_set():
            await step(echo)
            await step(asyncio.sleep, 0.001)

    is_seen = threading.Event()
    run = flow(busy, runtime=service).start(key="job")
    until(lambda: service.store.read("job", "step 9"))
    looks = [operator("run", "job") for _ in range(5)]
    is_seen.set()
    assert run.result(PATIENCE_S).ok
    for shown in looks:
        assert "incomplete" not in shown
        assert {one.get("outcome") for one in shown["steps"][1:-1]} == {"succeeded"}


def test_unusual_values_and_damaged_records(service, operator):
    def odd(a, b, c):
        return [a, b, c]

    def unusual():
        step(odd, math.nan, -math.inf, 10**30)
        step(lambda: {"answer": 1}, name="model", usage=used)
        return step(str, "half \ud800 😀", name="half")

    assert flow(unusual, runtime=service).run(key="job").ok
    _, first, model, half, end = operator("run", "job")["steps"]
    assert first["call"]["arguments"] == {"a": "NaN", "b": "-Infinity", "c": str(10**30)}
    assert (first["text"], model["text"]) == (f"[NaN,-Infinity,{10**30}]", '{"answer":1}')
    assert half["text"] == end["output"] == "half \\ud800 😀"

    for damaged in b'{"of": ', b'{"of": 2}', b'{"call": 1}':
        service.store.write([("job", "step 4", damaged)], (), ())
        shown = operator("run", "job")
        assert "'step 4'" in shown["incomplete"] and shown["ending"] == "done"
        assert names(shown["steps"]) == ["user", "odd", "model"]


def awkward(runtime):
    """With `AWKWARD` wherever a text can be."""

    def send(note: str):
        raise ValueError(note)

    @flow(name=AWKWARD, runtime=runtime)
    def inner():
        raise ValueError(AWKWARD)

    def outer(text):
        with suppress(ValueError, DeniedError):
            step(send, text, name=AWKWARD, needs_approval=True)
        step(lambda: text, name=AWKWARD, usage=used)
        inner.run(key=f"{AWKWARD} inner")
        return receive(AWKWARD)

    run = flow(outer, name=AWKWARD, runtime=runtime).start(AWKWARD, key=AWKWARD)
    operator = Operator("--socket", runtime.socket)
    operator("approve", asked(run).id, "--by", AWKWARD, "--arguments", json.dumps({"note": f"{AWKWARD}!"}))
    sent = [operator.text("signal", AWKWARD, name, json.dumps(AWKWARD)) for name in (f"{AWKWARD}?", AWKWARD)]
    assert run.result(PATIENCE_S).output == AWKWARD
    return "".join(sent)


def test_a_terminal_gets_no_control_characters(service, operator):
    printed = awkward(service) + operator.text("run", AWKWARD) + operator.text("runs")
    assert printed.replace("\n", "").isprintable()
    assert len(operator.text("run", AWKWARD).split("\n\n")[1].splitlines()) == 9
    assert operator("run", AWKWARD)["steps"][-1]["output"] == AWKWARD


def test_reports_in_a_browser(service, operator, tmp_path, browser):
    run = eventful(service).start(17, key="job")
    (first := asked(run)).approve(arguments={"euros": 20})
    next_approval(service, "job", first.id).approve()
    until(lambda: states(operator, "job") == ["receiving"])
    operator("run", "job", "--report", tmp_path / "waiting.html")
    service.signal("job", "review", "fine")
    assert run.result(PATIENCE_S).ok
    operator("run", "job", "--report", tmp_path / "ended.html")
    awkward(service)
    operator("run", AWKWARD, "--report", tmp_path / "awkward.html")

    with browser() as page:
        check_page(page, tmp_path / "waiting.html")
        assert "so far" in page.get_attribute(".row .receive", "title")

        check_page(page, tmp_path / "ended.html")
        rows = page.evaluate(
            "[...document.querySelectorAll('.row')].map(row => [row.firstChild.textContent, "
            "...[...row.querySelectorAll('i')].map(bar => bar.className)].join(' '))"
        )
        assert rows == [
            "lookup failed backoff tool",
            "summarize failed backoff model",
            "sleep sleep",
            "refund approval tool",
            "clerk tool delegated",
            "model model",
            "refund approval tool",
            "model model",
            "receive receive",
        ]
        for bar in page.locator(".row i").all():
            assert bar.evaluate("bar => getComputedStyle(bar).getPropertyValue('--hue')")
        page.click(".row:has-text('refund')")
        assert 'edited to {"euros": 20}' in page.inner_text(":target")

        page.set_viewport_size({"width": 400, "height": 800})
        check_page(page, tmp_path / "awkward.html")
        lines = AWKWARD.replace("\x1b", r"\u001b").replace("\x07", r"\u0007").replace("\x9b", r"\u009b")
        assert page.locator(".step .text").all_text_contents()[-3:] == [lines] * 3


def test_the_work_for_a_long_flow_grows_no_faster_than_its_steps(service, operator, tmp_path):
    async def long(steps):
        for first in range(0, steps, 100):
            await asyncio.gather(*(step(echo, n) for n in range(first, first + 100)))
        return await receive("go")

    def look(steps):
        key = str(steps)
        run = flow(long, runtime=service).start(steps, key=key)
        until(lambda: service.store.read(key, f"step {2 * steps + 1}"))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        shown = operator("run", key, "--report", tmp_path / "long.html")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert [one.get("text") for one in shown["steps"][1:]] == [*map(str, range(steps)), None]
        assert (tmp_path / "long.html").read_text().count("<article") == steps + 2
        operator("signal", key, "go")
        assert run.result(PATIENCE_S).ok
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    # In time on a core, which a loaded machine doesn't add to.
    assert look(10_000) < 30 * look(1000)
    text = operator.text("run", "10000")
    assert "also have the 9,903 before these" in text and len(text.splitlines()) < 120
