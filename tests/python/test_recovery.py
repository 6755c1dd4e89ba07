"""Crashes. A real one is a SIGKILL of a child process; `Runtime.close` leaves the daemon in that state."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from agentgpu import (
    Agent,
    Approval,
    Balance,
    Budget,
    Client,
    Ending,
    Limits,
    MemoryStore,
    ModelError,
    Reply,
    Retry,
    RunError,
    Runtime,
    StoreError,
    tool,
)
from agentgpu._runs.scope import Scope
from agentgpu._runs.shared_limits import SharedLimit
from scripted import (
    PATIENCE_S,
    Script,
    calls,
    echo,
    inspect,
    kill_daemon,
    outcomes,
    results,
    sessions,
    stored_keys,
    until,
)

VICTIM = Path(__file__).with_name("victim.py")


async def forever():
    await asyncio.Event().wait()


def victim(folder, *arguments):
    done = subprocess.run(
        [sys.executable, VICTIM, folder, *arguments], capture_output=True, check=False, timeout=PATIENCE_S
    )
    assert done.returncode in (0, -signal.SIGKILL), done.stderr.decode()
    return json.loads(done.stdout) if done.returncode == 0 else None


def deeds(folder):
    return [line.split() for line in (folder / "deeds").read_text().splitlines()]


@pytest.mark.parametrize("with_daemon", ["alone", "with the daemon"])
def test_after_a_kill_an_unsafe_tool_is_unknown_and_a_safe_one_runs_under_the_same_key(tmp_path, with_daemon):
    assert victim(tmp_path, with_daemon) is None
    assert victim(tmp_path, "survive") == {
        "ending": "done",
        "outcomes": ["succeeded", "unknown", "succeeded"],
    }
    done = deeds(tmp_path)
    assert sorted(name for name, _ in done) == ["model", "model", "quick", "safe", "safe", "unsafe"]
    assert len({key for name, key in done if name == "safe"}) == 1
    assert len({key for name, key in done if name != "model"}) == 3


class Fuse:
    """A store that breaks for good at one write: before it, or after it and before its event."""

    blocks = False

    def __init__(self, store, writes, stores_last):
        self.add, self.read, self.read_all = store.add, store.read, store.read_all
        self.store, self.writes, self.stores_last = store, writes, stores_last

    def write(self, payloads, forget=(), defaults=()):
        self.writes -= 1
        if self.writes >= 0 or (self.writes == -1 and self.stores_last):
            self.store.write(payloads, forget, defaults)
        if self.writes < 0:
            raise StoreError("the disk is full")


@pytest.mark.parametrize("stores_last", [False, True])
def test_a_run_that_breaks_off_at_any_write_goes_on_and_repeats_nothing_unsafe(serve, stores_last):
    socket = serve()

    async def pay(idempotency_key):
        paid.append(idempotency_key)
        return "paid"

    def finish(store):
        tools = [tool(pay, needs_approval=True), tool(echo, safe_to_repeat=True)]
        tools.append(Agent(inner, [pay], name="helper"))
        with Runtime(socket=socket, store=store) as runtime:
            result = Agent(model, tools, approver=lambda _: True, runtime=runtime).run("go", key=f"k{writes}")
            assert sessions(runtime) == []
            return result

    for writes in itertools.count():
        paid, store = [], MemoryStore()
        inner = Script(calls("pay"), "helped")
        model = Script(calls("pay", "echo"), calls("helper", task="a"), calls("wrong"), "done")
        try:
            finish(Fuse(store, writes, stores_last))
            break
        except StoreError:
            result = finish(store)
        assert result.text == "done" and (result.usage.steps, result.usage.tool_calls) == (4, 4)
        assert outcomes(result) in (
            ["succeeded"] * 3 + ["failed"],
            ["unknown", "succeeded", "succeeded", "failed"],
        )
        assert len(paid) == len(set(paid)) <= 2
        assert len(model.requests) + len(inner.requests) <= (6 if stores_last else 7)
        assert stored_keys(store) == [f"k{writes}"]
    assert writes > 15


@pytest.mark.parametrize("first", ["approve", "deny"])
def test_two_approvals_are_each_asked_once_across_a_restart(tmp_path, first):
    ran, asked = [], []

    @tool(needs_approval=True)
    def approve():
        ran.append("approve")

    @tool(needs_approval=True)
    def deny():
        ran.append("deny")

    def answer_from_another_process(name):
        (approval,) = [one for one in asked if one.tool == name]
        code = "import agentgpu, sys; runtime = agentgpu.Runtime(sys.argv[1]); "
        code += f"assert runtime.{name}(*sys.argv[2:])"
        reason = ["too dear"] if name == "deny" else []
        subprocess.run([sys.executable, "-c", code, tmp_path, approval.id, *reason], check=True)

    def start(runtime):
        return Agent(Script(calls("approve", "deny"), "done"), [approve, deny], runtime=runtime).start(
            "go", key="k"
        )

    second = {"approve": "deny", "deny": "approve"}[first]
    with Runtime(tmp_path) as runtime:
        steps = iter(start(runtime))
        asked += itertools.islice((step for step in steps if isinstance(step, Approval)), 2)
        kill_daemon(runtime.socket)
        answer_from_another_process(first)
        assert next(steps).call.name == first
    with Runtime(tmp_path) as runtime:
        assert runtime.approvals() == [one for one in asked if one.tool == second]
        answer_from_another_process(second)
        run = start(runtime)
        assert not [step for step in run if isinstance(step, Approval)]
    assert ran == ["approve"]
    assert outcomes(run.result()) == ["succeeded", "denied"]
    assert "too dear" in results(run.result().messages)[1].text


@pytest.fixture
def restart(serve):
    """Gives runtimes that share a store and a daemon, which outlives them."""
    socket, store = serve(), MemoryStore()
    return lambda: Runtime(socket=socket, store=store)


def test_a_tool_that_waits_for_an_absent_owner_is_not_timed_and_not_unknown(restart):
    guarded = tool(echo, needs_approval=True, timeout=1)
    model = Script(calls("echo"), "done")
    with restart() as runtime:
        run = Agent(model, [guarded], runtime=runtime).start("go")
        approval = next(step for step in run if isinstance(step, Approval))
    with restart() as runtime:
        until(lambda: not any(one.owned for one in sessions(runtime)))
        assert runtime.approve(approval.id)
        then_ms = inspect(runtime, run.key).inspection.age_ms
        until(lambda: inspect(runtime, run.key).inspection.age_ms > then_ms + 1200)
        assert Agent(model, [guarded], instructions="Another agent.", runtime=runtime).recover() == []
        (recovered,) = Agent(model, [guarded], runtime=runtime).recover()
        assert outcomes(recovered.result(PATIENCE_S)) == ["succeeded"]


def test_a_model_call_that_waits_for_an_absent_owner_uses_no_attempts(restart):
    async def model(request):
        if request.attempt == 1:
            raise ModelError("busy", retry_after=1)
        return f"attempt {request.attempt}"

    limits = Limits(attempts=2, model_timeout=1, backoff=0.001)
    with restart() as runtime:
        run = Agent(model, limits=limits, runtime=runtime).start("go", key="k")
        assert isinstance(next(iter(run)), Retry)
    with restart() as runtime:
        until(lambda: inspect(runtime, "k").inspection.age_ms > 2700)
        assert Agent(model, limits=limits, runtime=runtime).run("go", key="k").text == "attempt 2"


def test_the_reservation_of_a_holder_that_has_left_is_released(restart):
    limits = Limits(shared=Budget("team", tokens=100, reserve=100, hold=0.2), backoff=0.01)
    with restart() as runtime:
        Agent(lambda request: forever(), limits=limits, runtime=runtime).start("go")
        until(lambda: runtime.balance(limits.shared).reserved)
    with restart() as runtime:
        assert Agent(Script(Reply("done", input_tokens=30)), limits=limits, runtime=runtime).run("go").ok
        assert runtime.balance(limits.shared).free == 70


@pytest.mark.parametrize("lost", ["the charge and the reply", "the reply"])
@pytest.mark.parametrize("is_own", [False, True])
def test_a_reply_that_a_crash_kept_from_its_run_is_charged_once(serve, monkeypatch, lost, is_own):
    socket, store = serve(), MemoryStore() if is_own else None
    limits = Limits(shared=Budget("team", tokens=1000, reserve=400))
    model = Script(Reply("done", input_tokens=100))
    send = Scope._send_in_order

    def send_no_reply(scope, action, *arguments):
        if "reply" not in arguments:
            send(scope, action, *arguments)

    with Runtime(socket=socket) as other:
        Agent(lambda request: forever(), limits=limits, runtime=other).start("go")
        until(lambda: other.balance(limits.shared).reserved)
        with monkeypatch.context() as crash, Runtime(socket=socket, store=store) as runtime:
            crash.setattr(Scope, "_send_in_order", send_no_reply)
            if lost != "the reply":
                crash.setattr(SharedLimit, "tell_sum", lambda *_: None)
            Agent(model, limits=limits, runtime=runtime).start("go", key="k")
            until(lambda: other.balance(limits.shared).spent)
        with Runtime(socket=socket, store=store) as runtime:
            assert Agent(model, limits=limits, runtime=runtime).run("go", key="k").text == "done"
        assert other.balance(limits.shared) == Balance(spent=100, reserved=400, free=500)
        assert len(model.requests) == 1


def test_a_cancel_and_a_message_reach_a_run_that_has_no_process(restart):
    helper = Agent(Script(calls("forever")), [forever], name="helper")
    tools = [helper, tool(echo, needs_approval=True)]
    model = Script(Reply(tool_calls=[*calls("helper", task="a").tool_calls, *calls("echo").tool_calls]))
    with restart() as runtime:
        Agent(model, tools, runtime=runtime).start("go", key="k")
        until(lambda: len(sessions(runtime)) == 5 and runtime.approvals())
    with restart() as runtime:
        assert runtime.send("k", "stop") and runtime.cancel("k")
        assert runtime.approvals() == []
        result = Agent(model, tools, runtime=runtime).run("go", key="k")
        assert (result.ending, outcomes(result)) == (Ending.CANCELLED, ["cancelled", "not_run"])
        assert result.messages[-1].text == "stop"
        until(lambda: not sessions(runtime))
        until(lambda: stored_keys(runtime) == ["k"])


@pytest.mark.parametrize("is_closed", [False, True])
def test_forgetting_a_broken_off_run_leaves_nothing(restart, is_closed):
    helper = Agent(Script(calls("echo")), [tool(echo, needs_approval=True)], name="helper")
    with restart() as runtime:
        Agent(Script(calls("helper", task="a")), [helper], runtime=runtime).start("go", key="k")
        until(runtime.approvals)
        with pytest.raises(RunError, match="cancel it first"):
            runtime.forget("k")
    with restart() as runtime:
        until(lambda: not any(one.owned for one in sessions(runtime)))
        if is_closed:
            with Client(runtime.socket) as operator:
                operator.close("k")
                operator.wait(PATIENCE_S)
        assert runtime.forget("k")
        assert sessions(runtime) == [] and stored_keys(runtime) == []


def test_a_run_is_not_taken_from_a_process_that_lives(restart, monkeypatch):
    monkeypatch.setattr("agentgpu._runs.opening._OWNER_LOOKS", 2)
    release = threading.Event()
    model, tools = Script(calls("wait"), "done"), [tool(release.wait, name="wait")]
    with restart() as one, restart() as other:
        run = Agent(model, tools, runtime=one).start("go", key="k")
        next(iter(run))
        rival = Agent(model, tools, runtime=other)
        assert rival.recover() == []
        with pytest.raises(RunError, match="another process"):
            rival.run("go", key="k")
        release.set()
        assert run.result(PATIENCE_S) == rival.run("go", key="k")


def test_a_daemon_that_has_lost_a_run_is_no_reason_to_start_it_again(serve):
    store, model = MemoryStore(), Script(calls("forever"))
    with Runtime(socket=serve(), store=store) as runtime:
        next(iter(Agent(model, [forever], runtime=runtime).start("go", key="k")))
    with Runtime(socket=serve(), store=store) as runtime, pytest.raises(RunError, match="no longer has"):
        Agent(model, [forever], runtime=runtime).run("go", key="k")


def test_a_chat_goes_on_in_the_next_program(tmp_path):
    def model(request):
        return " ".join(message.text for message in request.messages[::2])

    for text, answer in ("one", "one"), ("two", "one two"), ("three", "one two three"):
        with Runtime(tmp_path) as runtime:
            agent = Agent(model, runtime=runtime)
            assert agent.recover() == []
            assert agent.chat(key="talk").say(text).text == answer


def test_runs_ride_out_kills_of_their_daemon(durable):
    paid = []

    async def pay(n: int, idempotency_key):
        paid.append(idempotency_key)
        if len(paid) in (50, 300):
            await asyncio.to_thread(kill_daemon, durable.socket)

    script = [calls("pay", n=n) for n in range(20)]
    agent = Agent(Script(*script, "done"), [pay], runtime=durable)
    runs = [agent.start("go") for _ in range(20)]
    assert all(outcomes(run.result(PATIENCE_S)) == ["succeeded"] * 20 for run in runs)
    assert len(set(paid)) == len(paid) == 400


def nested_agent(runtime, model):
    return Agent(
        Script(calls("inner", task="a")), [Agent(model, name="inner")], name="outer", runtime=runtime
    )


def die_in_a_sub_agent(folder):
    nested_agent(Runtime(folder), lambda _: os.kill(os.getpid(), signal.SIGKILL)).run("go", key="k")


def test_a_cancelled_sub_agent_that_was_forgotten_but_not_closed_leaves_no_session(tmp_path, processes):
    with Runtime(tmp_path) as runtime, Client(runtime.socket) as client:
        process = processes.Process(target=die_in_a_sub_agent, args=[tmp_path])
        process.start()
        process.join()
        until(lambda: not any(one.owned for one in client.sessions()))
        # As far as a process had got with a cancel.
        (inner,) = (one.key for one in client.sessions() if one.key.startswith("agentgpu/agent/"))
        assert runtime.cancel("k") and runtime.cancel(inner)
        runtime._control.store.write((), (inner,), ())

        (run,) = nested_agent(runtime, Script("done")).recover()
        assert run.result(PATIENCE_S).ending is Ending.CANCELLED and not client.sessions()
