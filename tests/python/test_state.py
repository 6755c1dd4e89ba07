"""All state has one owner: a run is paid for once through forks, new homes, backups and a failing disk."""

import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from agentgpu import (
    Agent,
    Budget,
    Client,
    ClosedError,
    Error,
    InvalidError,
    Limits,
    MemoryStore,
    NoDaemonError,
    Reply,
    Runtime,
    SqliteStore,
    tool,
)
from agentgpu._daemon import commands, presets
from scripted import (
    CTL,
    PATIENCE_S,
    Script,
    calls,
    ctl,
    daemon_pid,
    echo,
    kill_daemon,
    outcomes,
    query,
    sessions,
    until,
)

TEAM = Budget("team", tokens=10_000, reserve=10)


class Till:
    """An agent whose tool is not safe to repeat, and notes each payment in a file."""

    def __init__(self, folder):
        self.log = folder / "paid"
        self.log.touch()

    def agent(self, runtime, **options):
        def pay(order: str, idempotency_key: str):
            with self.log.open("a") as log:
                log.write(f"{order} {idempotency_key}\n")

        def model(request):
            if len(request.messages) > 1:
                return Reply("paid", input_tokens=1)
            return calls("pay", order=request.messages[0].text)

        limits = Limits(shared=TEAM)
        return Agent(model, [tool(pay, **options)], name="till", limits=limits, runtime=runtime)

    def pay(self, runtime, *orders):
        assert all(self.agent(runtime).run(order, key=order).ok for order in orders)

    def column(self, number=0):
        return sorted(line.split()[number] for line in self.log.read_text().splitlines())


@pytest.fixture
def till(tmp_path):
    return Till(tmp_path)


def in_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        except BaseException as error:
            print(repr(error), file=sys.stderr, flush=True)
        finally:
            os._exit(1)
    return child


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["inherited", "new", "SqliteStore"])
def test_a_forked_child_loses_no_run_when_its_parent_closes(tmp_path, till, kind):
    def open_runtime():
        return Runtime(
            tmp_path / "state", store=SqliteStore(tmp_path / "own") if kind == "SqliteStore" else None
        )

    def work():
        own = open_runtime() if kind == "new" else runtime
        till.pay(own, "b")
        until((tmp_path / "closed").exists)
        till.pay(own, "a", "c", "d")

    with open_runtime() as runtime:
        till.pay(runtime, "a")
        child = in_child(work)
        until(lambda: "b" in till.column())
    (tmp_path / "closed").touch()
    assert os.waitpid(child, 0)[1] == 0
    with open_runtime() as runtime:
        till.pay(runtime, *"abcd")
        assert till.column() == list("abcd") and runtime.balance(TEAM).spent == 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_run_under_way_at_a_fork_stays_the_parents(runtime):
    def work():
        with pytest.raises(ClosedError, match="forked"):
            run.result(PATIENCE_S)
        assert Agent(Script("hello"), runtime=runtime).run("go").ok

    release = threading.Event()
    run = Agent(lambda _: release.wait(PATIENCE_S) and "done", runtime=runtime).start("go")
    assert os.waitpid(in_child(work), 0)[1] == 0
    release.set()
    assert run.result(PATIENCE_S).text == "done"


def test_a_new_home_folder_finds_the_daemons_results(tmp_path, till, serve, monkeypatch):
    socket = serve("--state-dir", tmp_path / "state")
    for home in "first", "second":
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / home))
        with Runtime(socket=socket) as runtime:
            till.pay(runtime, "a")
    with Runtime(tmp_path / "state") as runtime:
        assert runtime.socket == str(socket)
        till.pay(runtime, "a")
    assert till.column() == ["a"] and not (tmp_path / "first").exists()


def test_a_backup_opens_as_a_runtime_and_gives_no_call_a_used_id(tmp_path, till):
    def finish(runtime):
        run = Agent(model, [tool(echo, needs_approval=True)], name="a", runtime=runtime).start("go", key="k")
        for _ in range(2):
            (approval,) = until(lambda: runtime.approvals("k"))
            ids.append(approval.id)
            if len(ids) == 1:
                ctl("--folder", tmp_path / "state", "backup", tmp_path / "copy")
            approval.approve()
        assert outcomes(run.result(PATIENCE_S)) == ["succeeded"] * 2

    ids, model = [], Script(calls("echo", n=1), calls("echo", n=2), "done")
    for folder in "state", "copy":
        with Runtime(tmp_path / folder) as runtime:
            till.pay(runtime, "a")
            finish(runtime)
            assert runtime.balance(TEAM).spent == 1
    assert till.column() == ["a"] and ids[0] == ids[2] and ids[1] != ids[3]


def test_a_backup_is_refused_where_the_payloads_are_the_users(tmp_path):
    Runtime(tmp_path / "state", store=MemoryStore()).close()
    done = subprocess.run(
        [CTL, "--folder", tmp_path / "state", "backup", tmp_path / "copy"], capture_output=True, check=False
    )
    assert done.returncode == 1 and b"own" in done.stderr


@pytest.mark.parametrize("moment", ["the model's call", "the approval", "an empty folder"])
def test_an_older_journal_is_refused_and_its_salvage_redoes_no_stored_result(tmp_path, moment):
    def snapshot(now):
        if now == moment and not (tmp_path / "old").exists():
            ctl("--folder", state, "backup", tmp_path / "old")

    def agent(runtime):
        def model(request):
            snapshot("the model's call")
            return next(replies)

        def pay(n: int):
            paid.append(n)

        def approver(approval):
            snapshot("the approval")
            return approval.arguments["n"] == 1 or runtime is not first or threading.Event().wait()

        tools, limits = [tool(pay, needs_approval=True)], Limits(shared=TEAM)
        return Agent(model, tools, name="a", approver=approver, limits=limits, runtime=runtime)

    state, paid = tmp_path / "state", []
    replies = iter(
        [*(Reply(tool_calls=calls("pay", n=n).tool_calls, input_tokens=1) for n in (1, 2)), "done"]
    )
    with Runtime(state) as first:
        snapshot("an empty folder")
        agent(first).start("go", key="k")
        until(lambda: [one.arguments for one in first.approvals()] == [{"n": 2}])
    for file in state.glob("journal-*"):
        file.unlink()
    for file in (tmp_path / "old").glob("journal-*"):
        shutil.copy(file, state)
    with pytest.raises(NoDaemonError, match="journal is older than the payload store"):
        Runtime(state)
    ctl("journal", "salvage", state, tmp_path / "new")
    with Runtime(tmp_path / "new") as runtime:
        if moment == "an empty folder":
            with pytest.raises(Error, match="no longer has"):
                agent(runtime).run("go", key="k")
            assert paid == [1] and runtime.forget("k")
        else:
            assert outcomes(agent(runtime).run("go", key="k")) == ["succeeded"] * 2 and paid == [1, 2]
        assert runtime.balance(TEAM).spent == 2


def test_a_run_whose_payloads_were_lost_can_be_forgotten(tmp_path, till):
    with Runtime(tmp_path / "state") as runtime:
        till.agent(runtime, needs_approval=True).start("a", key="a")
        until(runtime.approvals)
    (tmp_path / "state/store.sqlite").unlink()
    with pytest.raises(NoDaemonError, match="payload store is missing"):
        Runtime(tmp_path / "state")
    ctl("journal", "salvage", tmp_path / "state", tmp_path / "new")
    with Runtime(tmp_path / "new") as runtime:
        assert runtime.forget("a")
        till.pay(runtime, "a")


def test_no_run_succeeds_once_its_folder_is_removed(tmp_path, till):
    with Runtime(tmp_path / "state") as runtime:
        till.pay(runtime, "a")
        shutil.rmtree(tmp_path / "state")
        for _ in range(2):
            with pytest.raises(NoDaemonError, match="removed"):
                till.pay(runtime, "b")
    assert till.column() == ["a"] and not (tmp_path / "state").exists()


BUSY_PEER = """
import sys
from agentgpu import Agent, Runtime
agent = Agent(lambda request: "ok", runtime=Runtime(sys.argv[1]))
print(flush=True)
while True:
    agent.run("go")
"""


def test_a_process_that_is_stopped_holds_up_no_other(tmp_path):
    with subprocess.Popen([sys.executable, "-c", BUSY_PEER, tmp_path], stdout=subprocess.PIPE) as peer:
        try:
            peer.stdout.readline()
            with Runtime(tmp_path) as runtime:
                for _ in range(20):
                    time.sleep(0.01)
                    peer.send_signal(signal.SIGSTOP)
                    assert Agent(Script("ok"), runtime=runtime).start("go").result(PATIENCE_S).ok
                    peer.send_signal(signal.SIGCONT)
        finally:
            peer.kill()


def test_only_the_daemon_has_the_store_open(durable, tmp_path):
    Agent(Script("ok"), runtime=durable).run("go", key="k")
    ours = [os.path.realpath(one) for one in Path("/proc/self/fd").iterdir()]
    assert not [path for path in ours if "sqlite" in path and str(tmp_path) in path]
    assert sorted(one.name for one in tmp_path.glob("state/*sqlite*")) == ["store.sqlite", "store.sqlite-wal"]


@pytest.mark.parametrize("then", ["it runs on", "it is killed", "it is closed"])
def test_what_is_forgotten_leaves_every_file_and_the_store_shrinks(tmp_path, then):
    def contents():
        files = [one for one in tmp_path.iterdir() if one.is_file()]
        try:
            return b"".join(one.read_bytes() for one in files)
        except FileNotFoundError:
            return b"SECRET"

    with Runtime(tmp_path) as runtime:
        agent = Agent(Script("SECRET answer " * 100_000), runtime=runtime)
        agent.run("SECRET prompt", key="SECRET key")
        assert contents().count(b"SECRET key") >= 2 and runtime.forget("SECRET key")
        if then == "it is killed":
            kill_daemon(runtime.socket)
        if then != "it is closed":
            until(lambda: b"SECRET" not in contents())
    assert b"SECRET" not in contents() and (tmp_path / "store.sqlite").stat().st_size < 200_000


def test_the_store_has_a_row_for_each_run_and_only_that_of_one_without_a_key(durable, tmp_path):
    began_ms = time.time() * 1000 - 1
    helper = Agent(Script(Reply("helped", output_tokens=5)), name="helper")
    model = Script(calls("helper", task="a"), Reply("done", input_tokens=3, cost=0.5))
    agent = Agent(model, [helper], name="a", runtime=durable)
    agent.run("go", key="kept")
    keyless = agent.run("go").key
    for text in "one", "two":
        Agent(Script(Reply("hi", input_tokens=1)), name="b", runtime=durable).chat(key="chat").say(text)
    waiting = Agent(Script(calls("echo")), [tool(echo, needs_approval=True)], name="c", runtime=durable)
    waiting.start("go", key="waiting")
    until(durable.approvals)
    columns = "key, agent, ending, steps, tool_calls, input_tokens, output_tokens, cost"
    assert query(tmp_path / "state", f"SELECT {columns} FROM runs ORDER BY id") == [
        ("kept", "a", "done", 2, 1, 3, 5, 0.5),
        (keyless, "a", "done", 2, 1, 3, 5, 0.5),
        *[("chat", "b", "done", 1, 0, 1, 0, 0)] * 2,
        ("waiting", "c", None, 0, 0, 0, 0, 0),
    ]
    times = query(tmp_path / "state", "SELECT began_ms, ended_ms, expires_ms FROM runs ORDER BY id LIMIT 3")
    assert all(began_ms <= began <= ended <= time.time() * 1000 for began, ended, _ in times)
    assert [expires for _, _, expires in times] == [None, 2**63 - 1, None]
    assert durable.store.read_all(keyless) == {}


def test_a_folder_is_never_silently_without_its_state(tmp_path, serve, monkeypatch):
    Runtime(tmp_path / "used").close()
    monkeypatch.setenv("AGENTGPU_SOCKET", str(serve()))
    with pytest.raises(InvalidError, match="has no state folder"):
        Runtime(tmp_path / "new")
    monkeypatch.setenv("AGENTGPU_SOCKET", str(serve("--state-dir", tmp_path / "other")))
    with pytest.raises(InvalidError, match="holds runs of its own"):
        Runtime(tmp_path / "used")
    Runtime(tmp_path / "other").close()


def test_a_tilde_is_the_home_folder_and_new_folders_are_synced_into_their_parents(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append(Path(f"/proc/self/fd/{fd}").resolve()) or fsync(fd)
    )
    Runtime("~/a/b").close()
    assert (tmp_path / "a/b/store.sqlite").exists() and sorted(synced) == [tmp_path, tmp_path / "a"]


def test_runs_go_on_when_a_full_disk_has_room_again(tmp_path, till, monkeypatch, caplog):
    full, starts = tmp_path / "full", tmp_path / "starts"
    script = f'#!/bin/sh\necho >>{starts}\n[ -e {full} ] && ulimit -f 1\nexec {commands.BIN}/agentgpud "$@"\n'
    (tmp_path / "agentgpud").write_text(script)
    (tmp_path / "agentgpud").chmod(0o755)
    monkeypatch.setattr(commands, "BIN", tmp_path)
    with Runtime(tmp_path / "state") as runtime, ThreadPoolExecutor() as pool:
        till.pay(runtime, "a")
        full.touch()
        resource.prlimit(daemon_pid(runtime.socket), resource.RLIMIT_FSIZE, (512, 512))
        paying = pool.submit(till.pay, runtime, "b")
        until(lambda: len(starts.read_text()) > 8)
        full.unlink()
        paying.result(PATIENCE_S)
    assert till.column() == ["a", "b"] and "exit code 4" in caplog.text


@pytest.mark.parametrize("folder", [None, "state"])
@pytest.mark.parametrize("fate", ["SIGTERM", "its socket is removed"])
def test_new_runs_have_a_daemon_whatever_became_of_the_private_one(tmp_path, folder, fate):
    with Runtime(folder and tmp_path / folder) as runtime:
        agent = Agent(Script("hello"), runtime=runtime)
        assert agent.run("go").ok
        if fate == "SIGTERM":
            pid = daemon_pid(runtime.socket)
            os.kill(pid, signal.SIGTERM)
            until(lambda: not Path(f"/proc/{pid}/exe").exists())
        else:
            os.unlink(runtime.socket)
        assert agent.run("go").ok and not runtime.cancel("none")


def test_each_package_runs_its_own_presets_and_leaves_a_users_alone(serve):
    socket = serve()
    mine = (
        presets.text("tool_loop").replace("max_steps = 50", "max_steps = 7").replace('"call_model"', '"ask"')
    )
    with Client(socket) as client:
        client.load(mine)
        with Runtime(socket=socket) as runtime:
            client.load(
                presets.own_text("tool_call").replace(presets.own_name("tool_call"), "tool_call@next")
            )
            assert Agent(Script(calls("echo"), "done"), [echo], runtime=runtime).run("go").ok
            client.open("mine", "tool_loop")
            client.open("plain", "tool_call")
            until(lambda: len(sessions(runtime)) == 2)
        assert sorted(one.effect for one in client.wait(PATIENCE_S)) == ["ask", "run_tool"]


def test_a_runtime_that_is_dropped_finishes_its_runs_and_leaves_nothing(tmp_path):
    def used():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    before, release = used(), threading.Event()
    for _ in range(5):
        assert Agent(lambda _: "ok", runtime=Runtime(tmp_path)).run("go").ok
    Agent(lambda _: release.wait(PATIENCE_S) and "late", name="a", runtime=Runtime(tmp_path)).start(
        "go", key="k"
    )
    gc.collect()
    release.set()
    until(lambda: all(now <= then for now, then in zip(used(), before, strict=True)))
    with Runtime(tmp_path) as runtime:
        assert Agent(Script("again"), name="a", runtime=runtime).run("go", key="k").text == "late"
