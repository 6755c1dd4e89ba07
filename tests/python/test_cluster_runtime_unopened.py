"""Runs whose process stops after the store has them, and before they have a session."""

from contextlib import contextmanager

import pytest
from agentgpu import Agent, ClosedError, FullError, RunError, Runtime, flow
from agentgpu._runs import control, listing, opening, sessions
from agentgpu._runs.scope import suspend
from agentgpu._runs.unopened import Sweeper
from operated import Operator
from scripted import PATIENCE_S, until
from serving import leave_orphans
from test_cluster_runtime_faults import frozen

KINDS = ["keyed", "keyless", "turn", "flow"]


@pytest.fixture(autouse=True)
def hasty(monkeypatch, in_a_hurry):
    monkeypatch.setattr(listing, "_STARTING_MS", 0)
    monkeypatch.setattr(opening, "PATIENCE_S", 0.05)


class Application:
    def __init__(self, runtime, calls):
        self.runtime = runtime
        self.agent = Agent(lambda _: calls.append(runtime) or "fine", name="plain", runtime=runtime)

        @flow(name="errand", runtime=runtime)
        def errand():
            calls.append(runtime)

        self.flow = errand
        self.both = [self.agent, self.flow]

    def start(self, kind):
        if kind == "turn":
            return self.agent.chat(key=kind)._say("?", {}, blocking=False)
        if kind == "flow":
            return self.flow.start(key=kind)
        return self.agent.start("?", key=None if kind == "keyless" else kind)

    def endings(self):
        return {one.key: one.ending for one in self.runtime.runs()}


@contextmanager
def stalled(application, kinds):
    """Gives the runs once they are stored. They ask for their sessions when the block ends."""
    held, open_new = [], sessions.open_new

    async def open_later(scope, variables):
        if scope.runtime is application.runtime:
            await suspend(lambda then: scope.send(held.append, (scope, then)))
        return await open_new(scope, variables)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sessions, "open_new", open_later)
        runs = [application.start(kind) for kind in kinds]
        until(lambda: len(held) == len(runs))
        yield runs
    for scope, then in held:
        scope.link.do(scope, then, None)


def test_serve_finishes_what_a_frozen_machine_had_only_stored(join):
    leader, relay, calls = join(), join("--never-lead"), []
    with Runtime(socket=leader.socket) as safe, Runtime(socket=relay.socket) as cut_off:
        survivor = Application(safe, calls)
        with stalled(Application(cut_off, calls), KINDS) as runs, frozen(relay), safe.serve(survivor.both):
            until(lambda: survivor.endings() == {run.key: "done" for run in runs})
    assert calls == [safe] * len(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_recover_finishes_what_a_process_on_a_folder_had_only_stored(workers, kind):
    calls = []
    gone, survivor = Application(workers(), calls), Application(workers(), calls)
    with stalled(gone, [kind]) as (run,):
        assert [one for runner in gone.both for one in runner.recover()] == []
        gone.runtime.close()
    with pytest.raises(ClosedError):
        run.result(PATIENCE_S)
    assert Agent(lambda _: "", name="other", runtime=survivor.runtime).recover() == []
    assert [one for runner in survivor.both for one in runner.recover("another key")] == []
    (recovered,) = (one for runner in survivor.both for one in runner.recover())
    assert recovered.key == run.key and recovered.result(PATIENCE_S).ok
    assert calls == [survivor.runtime] and survivor.endings() == {run.key: "done"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_process_that_had_only_stalled_does_not_repeat_the_run(workers, kind):
    calls = []
    slow, other = Application(workers(), calls), Application(workers(), calls)
    with stalled(slow, [kind]) as (run,):
        (recovered,) = (one for runner in other.both for one in runner.recover(run.key))
        assert recovered.result(PATIENCE_S).ok
    if kind == "keyless":
        with pytest.raises(RunError, match="another process"):
            run.result(PATIENCE_S)
    else:
        assert run.result(PATIENCE_S).ok
    assert calls == [other.runtime] and other.runtime._control.sessions(ownerless=False) == []


@pytest.mark.parametrize("goes_on", ["in its own process", "elsewhere"])
@pytest.mark.parametrize("by", ["python", "agentgpuctl"])
def test_a_run_that_is_only_stored_can_be_cancelled(workers, monkeypatch, goes_on, by):
    monkeypatch.setattr(control, "_LATE_MS", 50)
    calls = []
    slow, other = Application(workers(), calls), Application(workers(), calls)
    operator = Operator("--socket", other.runtime.socket)
    with stalled(slow, KINDS) as runs:
        keys = [run.key for run in runs]
        for key in keys:
            assert other.runtime.cancel(key) if by == "python" else operator("cancel", key)["cancelled"]
            assert not other.runtime.cancel(key)
        if goes_on == "elsewhere":
            slow.runtime.close()
    if goes_on == "elsewhere":
        runs = [one for runner in other.both for one in runner.recover()]
    assert [run.result(PATIENCE_S).ending for run in runs] == ["cancelled"] * len(KINDS)
    assert calls == [] and other.endings() == dict.fromkeys(keys, "cancelled")


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_the_daemon_refused_begins_only_if_it_is_started_again(service, operator, kind):
    calls = []
    application = Application(service, calls)
    operator("drain", "--no-wait")
    with pytest.raises(FullError, match="draining"):
        application.start(kind).result(PATIENCE_S)
    operator("drain", "--cancel")
    assert [one for runner in application.both for one in runner.recover()] == [] and calls == []
    assert [*application.endings().values()] == ([] if kind == "keyless" else ["failed"])
    assert application.start(kind).result(PATIENCE_S).ok and calls == [service]
    assert next(service.runs()).ending == "done"


def test_services_inspect_a_long_run_only_once_between_them(workers, monkeypatch):
    runtime, inspected = workers(), []
    leave_orphans(workers, ["long"], name="plain")
    seeing, plans = runtime._control, [Application(runtime, []).agent._plan]
    inspect_all = seeing.inspect_all
    monkeypatch.setattr(seeing, "inspect_all", lambda keys: inspected.extend(keys) or inspect_all(keys))
    until(lambda: Sweeper(seeing, plans).sweep() or inspected)
    assert Sweeper(seeing, plans).sweep() == [] and inspected == ["long"]
