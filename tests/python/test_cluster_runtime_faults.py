"""What a Python process sees of a takeover, an outage of the database, an eviction and lost commits."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from agentgpu import Agent, Client, ClosedError, NoDaemonError, Result, Runtime, Worker, flow, receive
from agentgpu._daemon import cluster, discovery
from agentgpu._runs import executor
from clusters import Machine, Postgres
from scripted import PATIENCE_S, daemon_pid, kill_daemon, outcomes, until
from serving import ALL_DEEDS, Shop, ended, leave_orphans
from test_worker import JOB

pytestmark = pytest.mark.usefixtures("in_a_hurry")


@pytest.fixture(scope="module")
def database():
    """These tests may stop it."""
    with Postgres() as server:
        yield server


@contextmanager
def stopped(database):
    database.kill()
    try:
        yield
    finally:
        database.start()


@contextmanager
def frozen(machine):
    machine.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        machine.process.send_signal(signal.SIGCONT)


def plain(runtime):
    return Agent(lambda _: "fine", name="plain", runtime=runtime)


def test_calls_that_are_made_during_a_takeover_wait_for_it(join):
    leader, relay = join(), join()
    shop = Shop(needs_approval=True)
    with Runtime(socket=relay.socket) as runtime, Client(relay.socket) as client:

        @flow(runtime=runtime)
        def listener():
            return receive("word")

        def open_another():
            with Runtime(socket=relay.socket) as other:
                return plain(other).run("?").text

        leave_orphans(lambda: Runtime(socket=relay.socket), ["orphan"], name="plain")
        listening, run = listener.start(key="listener"), shop.agent(runtime, "here").start("?", key="k")
        (approval,) = until(runtime.approvals)
        calls = {
            "recover": lambda: [one.result(PATIENCE_S).text for one in plain(runtime).recover()] == ["fine"],
            "runs": lambda: "k" in {one.key for one in runtime.runs()},
            "sessions": client.sessions,
            "approve": approval.approve,
            "signal": lambda: runtime.signal("listener", "word", "hello"),
            "watch": lambda: isinstance(list(runtime.watch("k"))[-1][1], Result),
            "open": open_another,
        }
        with ThreadPoolExecutor(len(calls)) as pool, frozen(leader):
            made = {name: pool.submit(call) for name, call in calls.items()}
            assert [name for name, one in made.items() if not one.result(PATIENCE_S)] == []
        assert listening.result(PATIENCE_S).output == "hello"
        assert outcomes(run.result(PATIENCE_S)) == ["succeeded", "succeeded"]
    assert shop.of("here") == ALL_DEEDS


def test_a_runtime_waits_for_a_leader_longer_than_its_daemon_does(join, monkeypatch):
    def lead_once_refused(error):
        join()
        return cluster.has_no_leader(error)

    monkeypatch.setattr(discovery, "has_no_leader", lead_once_refused)
    with Runtime(join.url, never_lead=True) as runtime:
        assert plain(runtime).run("?").ok


def test_a_run_rides_out_an_outage_in_which_its_daemon_cannot_start(database, caplog, monkeypatch):
    monkeypatch.setattr("agentgpu._daemon.hosts.RESTART_PAUSE_S", 0.001)
    monkeypatch.setattr("agentgpu._daemon.hosts.FAILURES_MAX", 1)
    shop = Shop()
    with Runtime(database.url(), advertise="127.0.0.1:0", lease=1) as runtime, ThreadPoolExecutor() as pool:
        with shop.holding("refund"):
            run = shop.agent(runtime, "here").start("?", key="k")
            until(lambda: "refund" in shop.of("here"))
            with stopped(database):
                kill_daemon(runtime.socket)
                shop.open("refund")
                until(lambda: "cannot join the cluster" in caplog.text)
                listed = pool.submit(runtime.approvals)
        assert listed.result(PATIENCE_S) == []
        assert outcomes(run.result(PATIENCE_S)) == ["succeeded", "succeeded"]
    assert shop.of("here") == ALL_DEEDS


def test_neither_a_limited_wait_nor_closing_outlasts_an_outage(database, monkeypatch):
    monkeypatch.setattr(executor, "_CLOSE_PATIENCE_S", 0)
    url = database.url()
    with Machine(url) as machine:
        patient = Runtime(socket=machine.await_leader().socket)
        chat = plain(patient).chat()  # Closing would have it forgotten.
        assert chat.say("?").ok
        monkeypatch.setenv("AGENTGPU_RECONNECT_MS", "100")
        with Runtime(socket=machine.socket) as hasty, stopped(database):
            machine.stop(signal.SIGKILL)
            with pytest.raises(NoDaemonError):
                hasty.approvals()
            monkeypatch.delenv("AGENTGPU_RECONNECT_MS")
            patient.close()


def test_an_evicted_process_fails_its_runs_starts_no_tool_and_rejoins(join, caplog):
    leader, relay = join(), join("--never-lead")
    shop, copies, go_on = Shop(), [], threading.Event()

    def make(work):
        copies.append(work.redelivered)
        assert go_on.wait(PATIENCE_S)
        return "made", {"amount": 1}

    with ExitStack() as stack:
        safe, evicted = (stack.enter_context(Runtime(socket=one.socket)) for one in (leader, relay))
        client = stack.enter_context(Client(leader.socket))
        client.load(JOB)
        client.open("job", "job")
        worker = Worker("makers", make, socket=relay.socket)
        working = stack.enter_context(ThreadPoolExecutor()).submit(worker.run)
        stack.callback(worker.stop)
        stack.callback(go_on.set)
        agent = shop.agent(evicted, "evicted")
        stack.enter_context(evicted.serve([agent]))
        chat = plain(evicted).chat(key="chat")
        assert chat.say("?").ok and evicted.get("chat")
        with shop.holding("look_up"):
            run = agent.start("?", key="k")
            until(lambda: copies and "look_up" in shop.of("evicted"))
            with frozen(relay), safe.serve([shop.agent(safe, "safe")]):
                answer = ended(safe, "k")
                shop.open("look_up")
        with pytest.raises(ClosedError, match="evicted"):
            run.result(PATIENCE_S)
        assert "this process has lost its runs" in caplog.text
        assert outcomes(answer) == ["unknown", "succeeded"] and shop.of("evicted") == ALL_DEEDS[:2]

        assert evicted.get("k").messages == tuple(answer.messages)
        assert evicted.send("chat", "once") and chat.say("?").ok
        assert [one.text for one in safe.get("chat").messages].count("once") == 1
        leave_orphans(lambda: Runtime(socket=leader.socket), ["next"])
        assert ended(safe, "next").ok and shop.of("evicted") == ALL_DEEDS[:2] + ALL_DEEDS
        until(lambda: "has lost its copies" in caplog.text)
        go_on.set()
        assert until(lambda: next((one for one in client.wait(0.1) if one.final), None)).values["sum"] == 1
        assert copies == [False, True] and not working.done()


def test_lost_commits_fail_the_runs_and_the_process_goes_on(database):
    shop = Shop()
    with Runtime(database.url(), advertise="127.0.0.1:0", lease=1) as runtime:
        assert plain(runtime).run("?", key="kept").ok
        backup = database.folder / "backup"
        database.run("pg_basebackup", "-D", backup, "-N", "-c", "fast", *database.as_admin())
        pid = daemon_pid(runtime.socket)
        with shop.holding("look_up"):
            run = shop.agent(runtime, "here").start("?", key="lost")
            until(lambda: "look_up" in shop.of("here"))
            with stopped(database):
                shutil.rmtree(database.data)
                os.rename(backup, database.data)
            with pytest.raises(ClosedError, match="lost commits"):
                run.result(PATIENCE_S)
        assert runtime.get("kept").text == "fine" and runtime.get("lost") is None
        assert plain(runtime).run("?").ok and daemon_pid(runtime.socket) == pid
    assert shop.of("here") == ALL_DEEDS[:2]
