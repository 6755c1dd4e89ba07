"""What an earlier release stored opens whole. `fixtures/shop.py` writes the fixture of a new format."""

import hashlib
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from agentgpu import (
    Agent,
    Approval,
    Balance,
    Reply,
    RunError,
    Runtime,
    SqliteStore,
    StoreError,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    VersionError,
    tool,
)
from agentgpu._storage import transcripts
from fixtures import shop, upgrader
from scripted import PATIENCE_S, Script, calls, echo, outcomes, results, sessions

FIXTURES = Path(__file__).with_name("fixtures")
FIRST_RELEASE = "shop-1.tar.xz"  # Written by commit 5bd92ef.
OLD_STORE = "state/payloads.sqlite"
TEXT = '"text"'  # In every message's payload.
REPLY_TOKENS = shop.INPUT_TOKENS + shop.OUTPUT_TOKENS


@pytest.fixture
def sharing(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", shop.SharingPopen)


@pytest.fixture
def old(tmp_path, sharing):
    return unpack(FIRST_RELEASE, tmp_path)


def unpack(name, root):
    with tarfile.open(FIXTURES / name) as archive:
        archive.extractall(root, filter="data")
    return root


def deeds(root):
    return [tuple(line.split("\t")) for line in (root / "deeds").read_text().splitlines()]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def payloads(path, table="payloads"):
    with closing(sqlite3.connect(path)) as database:
        return sorted(database.execute(f"SELECT key, name, data FROM {table}"))


def into_home(store, socket, home, monkeypatch):
    """Where the first release kept the payloads for a configured daemon."""
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    name = f"payloads-{hashlib.sha256(bytes(socket.resolve())).hexdigest()[:16]}.sqlite"
    (home / "agentgpu").mkdir(parents=True)
    for file in store.parent.glob(f"{store.name}*"):
        file.rename(home / "agentgpu" / file.name.replace(store.name, name))
    return home / "agentgpu" / name


def check_emptied(store):
    assert not any(TEXT.encode() in file.read_bytes() for file in store.parent.glob(f"{store.name}*"))
    with pytest.raises(VersionError):  # As the first release does, which would else pay for each key again.
        SqliteStore(store)


def usage(steps, tool_calls, delegated=0):
    replies = steps + delegated
    return Usage(
        steps, tool_calls, replies * shop.INPUT_TOKENS, replies * shop.OUTPUT_TOKENS, replies * shop.COST
    )


def check(result, texts, used, outcome=None):
    assert [message.text for message in result.messages] == texts
    assert (result.ok, result.text, result.usage) == (True, texts[-1], used)
    assert outcomes(result) == ([outcome] if outcome else [])


def said(*tasks):
    return [text for task in tasks for text in (f"say {task}", f"did say {task}")]


def called(prompt, result=None):
    return [prompt, f"did plan {prompt}", result or f"did {prompt}", f"did report {prompt}"]


def go_on(runtime, root, lost=0):
    """Takes all that is in a shop's folder to its end."""
    agent, before = shop.open_shop(runtime, root / "deeds"), deeds(root)
    assert runtime.balance(shop.BUDGET).spent == 15 * REPLY_TOKENS + lost
    assert runtime.stranded() == []

    check(agent.run("pay a", key="finished"), called("pay a"), usage(2, 1), "succeeded")
    check(agent.chat(key="closed chat").resume(), said("g"), usage(1, 0))
    with pytest.raises(RunError, match="the chat is over"):
        agent.chat(key="closed chat").say("say more")
    (approval,) = runtime.approvals()
    assert (approval.id, approval.key) == ((root / "approval").read_text(), "waiting")
    assert (approval.tool, approval.arguments) == ("refund", {"task": "k"})
    assert deeds(root) == before

    runs = {run.key: run for run in agent.recover()}
    assert runtime.approve(approval.id)
    ended = {key: run.result(PATIENCE_S) for key, run in runs.items()}
    check(ended.pop("waiting"), called("refund k"), usage(2, 1), "succeeded")
    check(ended.pop("in a safe tool"), called("look c"), usage(2, 1), "succeeded")
    delegated = called("clerk look d", "did report look d")
    check(ended.pop("in a sub-agent"), delegated, usage(2, 1, delegated=2), "succeeded")
    check(ended.pop("cut chat"), said("i", "j"), usage(2, 0))
    for key, prompt, outcome, words in (
        ("denied", "refund f", "denied", "too late"),
        ("in an unsafe tool", "pay b", "unknown", "effect"),
    ):
        (result,) = results(ended[key].messages)
        assert words in result.text
        check(ended.pop(key), called(prompt, result.text), usage(2, 1), outcome)
    (keyless,) = ended.values()
    check(keyless, called("look e"), usage(2, 1), "succeeded")

    with agent.chat(key="open chat") as chat:
        check(chat.say("say l"), said("h") + called("pay h") + said("l"), usage(4, 1), "succeeded")
    with agent.chat(key="cut chat") as chat:
        check(chat.say("say m"), said("i", "j", "m"), usage(3, 0))

    since = deeds(root)[len(before) :]
    repeats = [(deed, key) for deed, key in before if deed in ("look c", "look d", "look e", "say j")]
    assert Counter(since) >= Counter(repeats)  # Under their idempotency keys.
    reports = "refund f", "refund k", "pay b", "look c", "look d", "clerk look d", "look e"
    firsts = ["refund k", "say l", "say m", *(f"report {one}" for one in reports)]
    assert sorted(deed for deed, _ in (Counter(since) - Counter(repeats)).elements()) == sorted(firsts)
    assert dict(since)["refund k"] not in dict(before).values()

    spent = 25 * REPLY_TOKENS
    assert runtime.balance(shop.BUDGET) == Balance(spent, 0, shop.BUDGET.tokens - spent)
    assert [session.key for session in sessions(runtime)] == [shop.BUDGET._key]


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("shop-*.tar.xz")))
def test_a_folder_of_each_format_opens_and_goes_on(tmp_path, sharing, name):
    has_claims = name not in (FIRST_RELEASE, "shop-2.tar.xz")  # Only a claim records that a call was sent.
    with Runtime(unpack(name, tmp_path) / "state") as runtime:
        go_on(runtime, tmp_path, lost=shop.BUDGET.reserve if has_claims else 0)


def test_among_several_budgets_an_old_run_goes_only_to_an_agent_that_names_it(old, caplog):
    with Runtime(old / "state") as runtime:
        limits = replace(shop.LIMITS, shared=replace(shop.BUDGET, name="another tenant"))
        other = Agent(Script("done"), name="shop", limits=limits, runtime=runtime)
        assert other.run("go").ok
        agent = shop.open_shop(runtime, old / "deeds")
        assert other.recover() == agent.recover() == [] and "pass its key to recover()" in caplog.text
        stranded = {one.key for one in runtime.stranded()}
        (keyless,) = (key for key in stranded if key.startswith("agentgpu/"))
        runs = agent.recover(keyless, "in a safe tool")
        assert {run.result(PATIENCE_S).text for run in runs} == {"did report look c", "did report look e"}
        assert {one.key for one in runtime.stranded()} == stranded - {keyless, "in a safe tool"}


def test_runs_that_were_taken_in_have_their_rows_and_leave_no_text_behind(old):
    Runtime(old / "state").close()
    columns = "key, agent, began_ms > 0, ending, steps, tool_calls, input_tokens, output_tokens, cost"
    with closing(sqlite3.connect(old / "state/store.sqlite")) as database:
        rows = database.execute(f"SELECT {columns} FROM runs").fetchall()
    assert sorted(row for row in rows if row[3]) == [
        ("closed chat", "shop", True, "done", 1, 0, 10, 1, 0.25),
        ("finished", "shop", True, "done", 2, 1, 20, 2, 0.5),
    ]
    assert [row[1:3] for row in rows if not row[3]] == [("shop", True)] * 8
    check_emptied(old / OLD_STORE)


def upgrade_until(processes, root, phase, step):
    """Returns whether it was killed."""
    process = processes.Process(target=upgrader.upgrade_until, args=[root, phase, step])
    process.start()
    process.join(PATIENCE_S)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def finish_upgrade(root):
    with Runtime(root / "state") as runtime:
        upgrader.convert(runtime, root)
        go_on(runtime, root)
    check_emptied(root / OLD_STORE)


LONGEST_STRIDES = {upgrader.waits_for_daemon: 3, upgrader.moves_payloads: 1, upgrader.converts_sessions: 12}


@pytest.mark.parametrize("phase", LONGEST_STRIDES)
def test_an_upgrade_that_is_killed_again_and_again_loses_nothing(old, processes, phase):
    with closing(sqlite3.connect(old / OLD_STORE)) as database:  # Most builds of SQLite leave deleted text.
        database.executescript(
            f"PRAGMA secure_delete = OFF; INSERT INTO payloads VALUES ('gone', 'start', '{TEXT * 5000}');"
            "DELETE FROM payloads WHERE key = 'gone'"
        )
    strides, step = random.Random(1), 1
    while upgrade_until(processes, old, phase, step):
        step += strides.randint(1, LONGEST_STRIDES[phase])
    assert step > 1
    finish_upgrade(old)


@pytest.mark.skipif("AGENTGPU_TEST_EVERY_KILL" not in os.environ, reason="it takes a minute")
@pytest.mark.parametrize("phase", LONGEST_STRIDES)
def test_an_upgrade_that_is_killed_at_any_one_step_loses_nothing(tmp_path, sharing, processes, phase):
    step = 1
    while upgrade_until(processes, root := unpack(FIRST_RELEASE, tmp_path / str(step)), phase, step):
        finish_upgrade(root)
        step += 1
    assert step > 1


def test_processes_that_start_on_an_old_folder_at_once_all_find_it_whole(old, processes):
    barrier = processes.Barrier(4, timeout=PATIENCE_S)
    rivals = [processes.Process(target=upgrader.upgrade_with, args=[old, barrier]) for _ in range(4)]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join(PATIENCE_S)
    assert [rival.exitcode for rival in rivals] == [0] * 4
    finish_upgrade(old)


@contextmanager
def held_open(store):
    """As by a process of the first release that has nothing to do."""
    code = (
        "import sqlite3, sys; (db := sqlite3.connect(sys.argv[1])).execute('PRAGMA user_version'); input(1)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, store], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.read(1) == b"1"
        try:
            yield
        finally:
            holder.kill()


def test_a_folder_that_an_old_process_has_open_is_refused_and_left_as_it_is(old, monkeypatch):
    def lasting_files():
        return {path: data for path, data in files(old).items() if not path.name.endswith("-shm")}

    monkeypatch.setattr("agentgpu._storage.migration._BUSY_PATIENCE_S", 0.1)
    before = lasting_files()
    with held_open(old / OLD_STORE):
        with pytest.raises(StoreError, match="a process of an earlier release has"):
            Runtime(old / "state")
        assert lasting_files() == before
    finish_upgrade(old)


def test_an_old_process_that_has_yet_to_lock_its_new_store_cannot_write_to_it_afterwards(tmp_path):
    with closing(SqliteStore(tmp_path / "payloads.sqlite")) as store:
        Runtime(tmp_path).close()
        with pytest.raises(StoreError):
            store.add("key", "start", b"that no later release would look for")


@pytest.mark.parametrize("place", ["home", "folder"])
def test_a_store_beside_a_configured_daemon_is_merged_into_its_own(old, serve, monkeypatch, place):
    socket = serve("--state-dir", (old / "state/journal").rename(old / "daemon"))
    with Runtime(socket=socket) as runtime:
        theirs = Agent(Script("theirs"), runtime=runtime).run("go", key="newer")
    store = old / OLD_STORE
    if place == "home":
        store = into_home(store, socket, old / "home", monkeypatch)
    with Runtime(store.parent if place == "folder" else None, socket=socket) as runtime:
        go_on(runtime, old)
        assert Agent(Script("again"), runtime=runtime).run("go", key="newer") == theirs
    check_emptied(store)


def test_of_two_homes_with_one_key_the_second_keeps_its_run_in_its_file(old, serve, monkeypatch, caplog):
    second = unpack(FIRST_RELEASE, old / "second") / OLD_STORE
    with closing(sqlite3.connect(second)) as database, database:
        # Of the closed chat it has only the beginning, which is no conflict.
        database.execute(
            "DELETE FROM payloads WHERE key != 'finished' AND (key, name) != (?, ?)", ("closed chat", "start")
        )
        database.execute("UPDATE payloads SET data = CAST(replace(data, 'pay a', 'pay z') AS BLOB)")
        database.execute(
            "INSERT INTO payloads SELECT 'only here', name, data FROM payloads WHERE key = 'finished'"
        )
    conflicting = [row for row in payloads(second) if row[0] == "finished"]
    socket = serve("--state-dir", old / "state/journal")
    into_home(old / OLD_STORE, socket, old / "home 1", monkeypatch)
    Runtime(socket=socket).close()

    second = into_home(second, socket, old / "home 2", monkeypatch)
    with Runtime(socket=socket) as runtime:
        result = shop.open_shop(runtime, old / "deeds").run("pay z", key="only here")
        check(result, called("pay z"), usage(2, 1), "succeeded")
        go_on(runtime, old)
    assert payloads(second, "conflicts") == conflicting
    assert "'finished'" in caplog.text and str(second) in caplog.text


def test_a_daemon_without_a_state_folder_gets_a_copy_in_each_of_its_lives(old, serve, monkeypatch):
    store, stored, before = old / OLD_STORE, payloads(old / OLD_STORE), deeds(old)
    for life in "12":
        store = into_home(store, socket := serve(), old / life, monkeypatch)
        with Runtime(socket=socket) as runtime:
            result = shop.open_shop(runtime, old / "deeds").run("pay a", key="finished")
            check(result, called("pay a"), usage(2, 1), "succeeded")
            assert runtime.forget("finished")
        with Runtime(socket=socket) as runtime:
            assert not runtime.forget("finished")
    SqliteStore(store).close()
    assert (payloads(store), deeds(old)) == (stored, before)


def test_a_journal_that_never_had_payloads_opens(old):
    for file in (old / "state").glob("payloads.sqlite*"):
        file.unlink()
    with Runtime(old / "state") as runtime:
        assert {"waiting", "open chat"} < {session.key for session in sessions(runtime)}
        assert runtime.balance(shop.BUDGET).spent == 15 * REPLY_TOKENS
        assert Agent(Script("hello"), runtime=runtime).run("go", key="new").text == "hello"


def test_a_store_of_the_users_own_goes_on_where_it_is(old):
    with closing(SqliteStore(old / OLD_STORE)) as store, Runtime(old / "state", store=store) as runtime:
        go_on(runtime, old)
        assert "end" in store.read_all("waiting")


HISTORY = (
    UserMessage("earlier"),
    Reply("", [ToolCall("echo", {"n": 1}, "a")]),
    ToolResult(ToolCall("echo", {"n": 1}, "a"), "1"),
)


def stored_agent(runtime):
    helper = Agent(Script(Reply("helped", output_tokens=7)), name="helper")
    first = Reply(
        "é", [ToolCall("helper", {"task": "a"}), ToolCall("echo", "{")], 3, 4, 0.5, extra={"a": [1]}
    )
    model = Script(None, first, calls("echo", n=2), "done")
    return Agent(model, [tool(echo, needs_approval=True), helper], name="stored", runtime=runtime)


@pytest.mark.skipif(os.geteuid() != 0, reason="this fixture's sessions are in root's namespace")
def test_a_history_messages_and_odd_replies_of_format_1_open_whole(tmp_path):
    with Runtime(shutil.copytree(FIXTURES / "format-1", tmp_path / "state")) as runtime:
        agent = stored_agent(runtime)
        ended = agent.run("go", key="ended", history=HISTORY)
        (approval,) = runtime.approvals()
        assert (approval.key, approval.arguments) == ("waiting", {"n": 2}) and approval.deny("no")
        (run,) = agent.recover()
        assert run.result(PATIENCE_S).messages == ended.messages
        assert outcomes(ended) == ["succeeded", "succeeded", "failed", "denied"]
        assert ended.messages[4].extra == {"a": [1]} and ended.messages[-2] == UserMessage("by the way")
        assert (ended.ok, ended.usage.tokens, ended.usage.cost) == (True, 14, 0.5)
        assert run.result().usage == ended.usage


def test_runs_of_the_first_release_are_watched_as_they_go_on(old):
    keys = "finished", "closed chat", "waiting", "denied", "in a sub-agent", "open chat", "cut chat"
    with Runtime(old / "state") as runtime:
        before = {key: runtime.get(key) for key in keys}
        assert before["waiting"].approvals == runtime.approvals()
        assert [one.text for one in before["cut chat"].messages] == [*said("i"), "say j"]
        watches = {key: runtime.watch(key) for key in keys}
        steps = {key: [next(watch)] for key, watch in watches.items()}
        go_on(runtime, old)
        for key in keys:
            steps[key] += watches[key]
            assert [one for one in steps[key] if not isinstance(one[1], Approval)] == [*runtime.watch(key)]
            messages = runtime.get(key).messages
            assert messages[: len(before[key].messages)] == before[key].messages
            assert list(messages) == transcripts.load(key, runtime.store.read_all(key)).messages
