"""What must not wait while a cluster has no leader: an event loop, and the closing of a runtime."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from agentgpu import Agent, Client, ClosedError, MemoryStore, NoDaemonError, RunError, Runtime, Worker, flow
from agentgpu._daemon import discovery
from agentgpu._runs import executor
from scripted import PATIENCE_S, daemon_pid, until
from serving import leave_orphans, orphaned
from test_cluster_runtime_faults import frozen, plain

pytestmark = pytest.mark.usefixtures("in_a_hurry")


@pytest.fixture
def lone(join, monkeypatch):
    """A leader, and a machine that can't take its place."""
    monkeypatch.setenv("AGENTGPU_RECONNECT_MS", str(1000 * PATIENCE_S))
    return join(), join("--never-lead")


@contextmanager
def absent(leader):
    leader.stop(signal.SIGKILL)
    try:
        yield
    finally:
        leader.start()


@pytest.mark.parametrize("has_own_store", [False, True])
def test_an_event_loop_goes_on_while_its_first_runs_wait_for_a_leader(lone, has_own_store):
    async def main(runtime):
        agent = plain(runtime)
        errand = flow(name="errand", runtime=runtime)(lambda: "fine")
        dropped = agent.chat()
        await asyncio.to_thread(dropped.say, "?")
        key = dropped.key
        del dropped
        until(lambda: key in runtime._executor.dropped_chats and key not in runtime._executor.queues)
        with absent(lone[0]):  # Only this loop can end the outage.
            async with runtime.serve([errand], drain=0):
                pass
            calls = [agent.arun("?"), agent.arun("?", key="k"), agent.chat().asay("?"), errand.arun()]
            tasks = [asyncio.create_task(one) for one in calls]
            cancelled = agent.start("?")
            cancelled.cancel()
            await asyncio.sleep(0)
            assert not any(task.done() for task in tasks)
        assert [one.ending for one in await asyncio.gather(*tasks, cancelled)] == ["done"] * 4 + ["cancelled"]
        await asyncio.to_thread(until, lambda: not runtime.store.read_all(key))

    with Runtime(socket=lone[1].socket, store=MemoryStore() if has_own_store else None) as runtime:
        asyncio.run(main(runtime))


def test_a_worker_that_is_cancelled_disconnects_beside_its_event_loop(lone, monkeypatch):
    """With answers left to hand over, that waits for a leader."""
    threads, disconnect = [], Client.disconnect

    def note_thread(client):
        disconnect(client)
        threads.append(threading.current_thread())

    async def main(worker):
        serving = asyncio.create_task(worker.arun())
        await asyncio.sleep(0)
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)

    monkeypatch.setattr(Client, "disconnect", note_thread)
    asyncio.run(main(Worker("makers", print, socket=lone[1].socket)))
    assert threading.current_thread() not in until(lambda: threads)


def test_runs_that_find_no_leader_in_time_raise_and_later_ones_connect_anew(lone, monkeypatch):
    def refuse(_):
        raise NoDaemonError("the cluster has no leader")

    async def main(agent):
        with monkeypatch.context() as patch:
            patch.setenv("AGENTGPU_RECONNECT_MS", "0")
            patch.setattr("agentgpu._link.link.Connection", refuse)
            with pytest.raises(NoDaemonError, match="no leader"):
                await agent.arun("?")
        assert (await agent.arun("?")).ok

    with Runtime(socket=lone[1].socket) as runtime:
        asyncio.run(main(plain(runtime)))


def test_closing_does_not_wait_for_a_call_that_gets_no_answer(lone, monkeypatch):
    """The call stands for any that is held up in native code, where it can't be told to stop."""
    is_calling, may_return, returned = threading.Event(), threading.Event(), []

    def hang(*_):
        is_calling.set()
        returned.append(may_return.wait(PATIENCE_S))
        raise NoDaemonError("the cluster has no leader")

    monkeypatch.setattr(executor, "_CLOSE_PATIENCE_S", 0.2)
    runtime = Runtime(socket=lone[1].socket)
    chat = plain(runtime).chat()  # Closing has it forgotten.
    assert chat.say("?").ok
    monkeypatch.setattr(discovery.Daemon, "_connect_once", hang)

    async def main():
        run = plain(runtime).start("?")
        assert await asyncio.to_thread(is_calling.wait, PATIENCE_S)
        await runtime.aclose()
        with pytest.raises(ClosedError):
            await run

    try:
        asyncio.run(main())
        assert returned == []
    finally:
        may_return.set()


def test_closing_kills_a_private_daemon_that_does_not_stop_in_time(join, monkeypatch):
    monkeypatch.setattr(executor, "_CLOSE_PATIENCE_S", 0.2)
    monkeypatch.setattr("agentgpu._daemon.process._STOP_PATIENCE_S", 100 * PATIENCE_S)
    runtime = Runtime(join.url, advertise="127.0.0.1:0")
    assert plain(runtime).run("?").ok
    pid = daemon_pid(runtime.socket)
    os.kill(pid, signal.SIGSTOP)
    runtime.close()
    assert not os.path.exists(f"/proc/{pid}")


def test_survivors_that_recover_at_once_during_a_takeover_carry_out_each_run_once(join):
    leader, *others = join(), join(), join("--never-lead")
    keys, asked = [f"orphan-{n}" for n in range(12)], []
    leave_orphans(lambda: Runtime(socket=others[0].socket), keys, name="plain")

    def recover(runtime):
        agent = Agent(lambda _: asked.append(1) or "fine", name="plain", runtime=runtime)
        finished = set()
        for run in agent.recover():
            try:
                assert run.result(PATIENCE_S).text == "fine"
                finished.add(run.key)
            except RunError as error:
                assert "another process" in str(error)
        return finished

    with ExitStack() as stack:
        survivors = [stack.enter_context(Runtime(socket=one.socket)) for one in others * 2]
        until(lambda: orphaned(survivors[0]) == set(keys))
        with ThreadPoolExecutor(len(survivors)) as pool, frozen(leader):
            assert set().union(*pool.map(recover, survivors)) == set(keys)
    assert len(asked) == len(keys)
