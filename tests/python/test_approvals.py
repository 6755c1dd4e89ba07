"""What an approver sees, and what becomes of a tool call when the code changes under it."""

import asyncio
import gc
import threading
import uuid
from datetime import date
from typing import Annotated

import pydantic
import pytest
from agentgpu import Agent, Runtime, Stranded, _native, tool
from scripted import PATIENCE_S, Script, calls, echo, outcomes, results, sessions, until


class Order(pydantic.BaseModel):
    day: date
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


@pytest.fixture
def restart(serve):
    socket = serve()
    return lambda: Runtime(socket=socket)


def recover(restart, model, tools):
    with restart() as runtime:
        until(lambda: not any(one.owned for one in sessions(runtime)))
        for approval in runtime.approvals():
            approval.approve()
        (run,) = Agent(model, tools, name="a", runtime=runtime).recover()
        result = run.result(PATIENCE_S)
        until(lambda: not sessions(runtime))
        return result


def test_an_approver_sees_what_the_tool_will_get(runtime):
    @tool(needs_approval=True)
    def purge(order: Order, dry_run: bool, idempotency_key: str, cascade: bool = True):
        got.append({"order": order.model_dump(mode="json"), "dry_run": dry_run, "cascade": cascade})

    def approver(approval):
        shown.append(dict(approval.arguments))
        return runtime.approvals(approval.key) == [approval]

    got, shown = [], []
    model = Script(calls("purge", order={"day": "2030-01-02"}, dry_run="false"), "done")
    assert Agent(model, [purge], approver=approver, runtime=runtime).run("go").ok
    assert got == shown and (got[0]["dry_run"], got[0]["cascade"]) == (False, True)


def test_a_default_that_changes_after_the_approval_is_the_one_that_was_shown(restart):
    def before(table: str, cascade: bool = False):
        raise AssertionError

    def after(table: str, cascade: bool = True):
        return cascade

    model = Script(calls("purge", table="logs"), "done")
    with restart() as runtime:
        Agent(model, [tool(before, name="purge", needs_approval=True)], name="a", runtime=runtime).start("go")
        until(runtime.approvals)
    result = recover(restart, model, [tool(after, name="purge", needs_approval=True)])
    assert results(result.messages)[0].text == "false"


def as_text(euros: str, route: list[str]):
    raise AssertionError


def in_cents(euros: Annotated[int, pydantic.AfterValidator(lambda euros: 100 * euros)], route: list[str]):
    raise AssertionError


def reversed_route(
    euros: int, route: Annotated[list[str], pydantic.AfterValidator(lambda route: route[::-1])]
):
    raise AssertionError


def with_a_new_default(euros: int, route: list[str], close_account: bool = True):
    raise AssertionError


@pytest.mark.parametrize("after", [as_text, in_cents, reversed_route, with_a_new_default])
def test_a_tool_that_would_now_get_other_arguments_is_not_run(restart, after):
    def before(euros: int, route: list[str]):
        raise AssertionError

    model = Script(calls("pay", euros=7, route=["a", "b"]), "done")
    with restart() as runtime:
        Agent(model, [tool(before, name="pay", needs_approval=True)], name="a", runtime=runtime).start("go")
        until(runtime.approvals)
    result = recover(restart, model, [tool(after, name="pay", needs_approval=True)])
    assert "other arguments than those that were approved" in results(result.messages)[0].text


@pytest.mark.parametrize("options", [{}, {"safe_to_repeat": True, "needs_approval": True}])
def test_a_tool_that_is_no_longer_safe_or_now_needs_approval_is_not_run_again(restart, options):
    async def work():
        started.append(1)
        await asyncio.Event().wait()

    started, model = [], Script(calls("work"), "done")
    with restart() as runtime:
        Agent(model, [tool(work, safe_to_repeat=True)], name="a", runtime=runtime).start("go")
        until(lambda: started)
    assert outcomes(recover(restart, model, [tool(work, **options)])) == ["unknown"] and started == [1]


@pytest.mark.parametrize("kind", ["unsafe", "safe", "sub-agent"])
def test_a_tool_that_was_running_and_has_been_renamed_is_unknown(restart, kind):
    async def work(task: str):
        started.set()
        await asyncio.Event().wait()

    started, model = threading.Event(), Script(calls("work", task="a"), "done")
    old = Agent(work, name="work") if kind == "sub-agent" else tool(work, safe_to_repeat=kind == "safe")
    with restart() as runtime:
        Agent(model, [old], name="a", runtime=runtime).start("go")
        assert started.wait(PATIENCE_S)
    assert outcomes(recover(restart, model, [echo])) == ["unknown"]


def test_a_run_whose_agent_has_changed_is_logged_once_and_listed(restart, caplog):
    def agent(instructions):
        guarded = tool(echo, needs_approval=True)
        return Agent(Script(calls("echo")), [guarded], instructions=instructions, runtime=runtime)

    with restart() as runtime:
        name = agent("Be brief.")._plan.name
        agent("Be brief.").start("go", key="k")
        until(runtime.approvals)
    with restart() as runtime:
        gc.collect()
        until(lambda: not any(one.owned for one in sessions(runtime)))
        changed = agent("Be brief, please.")
        assert changed.recover() == changed.recover() == []
        assert caplog.text.count("'k' is stranded") == 1
        assert runtime.stranded() == [Stranded("k", name, None)]
        assert runtime.forget("k") and runtime.stranded() == []


def test_the_approvals_of_one_key_need_no_listing(runtime, monkeypatch):
    agent = Agent(Script(calls("echo", "echo"), "done"), [tool(echo, needs_approval=True)], runtime=runtime)
    ours, theirs = agent.start("go"), agent.start("go")
    until(lambda: len(runtime.approvals()) == 4)
    monkeypatch.delattr(_native, "sessions")
    assert [one.key for one in runtime.approvals(ours.key)] == [ours.key] * 2
    assert runtime.approvals("no such key") == []
    for run in ours, theirs:
        run.cancel()
        run.result(PATIENCE_S)
