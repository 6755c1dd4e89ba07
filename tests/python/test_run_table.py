"""Listing runs, forgetting them by label, and retention."""

import asyncio
import os
import signal
import subprocess
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from agentgpu import (
    Agent,
    Client,
    Ending,
    InvalidError,
    MemoryStore,
    RunError,
    Runtime,
    Usage,
    tool,
)
from agentgpu._runs import listing
from agentgpu._runs.sessions import LOCK_PROGRAM
from agentgpu._storage import memory_runs
from fixtures import labelled, shop
from scripted import PATIENCE_S, Script, calls, ctl, echo, query, sessions, stored_keys, until

ONE_REPLY = Usage(1, 0, 10, 3, 0.25)


@pytest.fixture(params=["memory", "durable"])
def folder(request, tmp_path):
    return tmp_path / "state" if request.param == "durable" else None


@pytest.fixture
def fresh(folder):
    with Runtime(folder) as runtime:
        yield runtime


def support(runtime, name="support"):
    return Agent(labelled.model, name=name, runtime=runtime)


def asker(runtime):
    """Its sub-agent waits for an approval."""
    inner = Agent(Script(calls("echo"), "done"), [tool(echo, needs_approval=True)], name="inner")
    return Agent(Script(calls("inner", task="SECRET task"), "done"), [inner], name="asker", runtime=runtime)


def keys(runtime, **selected):
    return [run.key for run in runtime.runs(**selected)]


def run_many(runtime, count, **options):
    async def run_all():
        agent = support(runtime)
        await asyncio.gather(*(agent.arun("hi", key=f"run {n}", **options) for n in range(count)))

    asyncio.run(run_all())


def leave_orphans(folder, names):
    with Runtime(folder) as runtime:
        runs = [asker(runtime).start("SECRET", key=key, labels={"user": "SECRET user"}) for key in names]
        until(lambda: len(runtime.approvals()) == len(runs))


def test_runs_are_listed_newest_first_with_what_their_results_say(fresh):
    began = datetime.now(UTC) - timedelta(milliseconds=1)
    results = [
        support(fresh).run("guess", key="a", labels={"tenant": "acme", "user": "u1"}),
        support(fresh, "billing").run("fail", key="b", labels={"tenant": "acme"}),
        support(fresh).run("fail", labels={"tenant": "other"}),
    ][::-1]
    support(fresh).run("guess", key="a")
    runs = list(fresh.runs())
    for name in "key", "ending", "reason", "usage", "labels":
        assert [getattr(run, name) for run in runs] == [getattr(result, name) for result in results]
    assert runs[0].ending is Ending.FAILED and "it broke" in runs[0].reason and runs[2].usage.estimated
    assert [run.agent for run in runs] == ["support", "billing", "support"]
    assert all(run.state == "ended" and began <= run.began <= run.ended <= datetime.now(UTC) for run in runs)

    keyless = results[0].key
    assert keys(fresh, ending="failed") == [keyless, "b"]
    assert keys(fresh, ending=Ending.FAILED, agent="support") == keys(fresh, key=keyless) == [keyless]
    assert keys(fresh, labels={"tenant": "acme"}, agent=None) == ["b", "a"]
    assert keys(fresh, labels={"tenant": "acme", "user": "u1"}) == ["a"]
    assert keys(fresh, labels={"tenant": "acm"}) == keys(fresh, under_way=True) == keys(fresh, limit=0) == []
    date = runs[1].began
    assert keys(fresh, since=date) == [run.key for run in runs if run.began >= date]
    assert keys(fresh, until=date.astimezone().replace(tzinfo=None)) == [
        run.key for run in runs if run.began < date
    ]
    assert (
        keys(fresh, until=0) == keys(fresh, since=time.time() + 60) == keys(fresh, since=datetime.max) == []
    )
    assert len(keys(fresh, since=datetime.min, until=float("inf"))) == 3


def test_pages_miss_and_repeat_nothing_while_runs_begin(fresh):
    run_many(fresh, 320)
    listed = keys(fresh)
    assert sorted(listed) == sorted(f"run {n}" for n in range(320))
    paged, cursor = [], None
    while page := list(fresh.runs(limit=130, after=cursor)):
        paged += [run.key for run in page]
        cursor = page[-1].cursor
        support(fresh).run("hi")
    assert paged == listed

    async def list_all():
        return [run.key async for run in fresh.aruns()]

    assert asyncio.run(list_all())[3:] == listed


def test_each_turn_of_a_chat_has_its_own_labels_ending_and_usage(fresh):
    for text, user in ("guess", "u1"), ("fail", "u2"), ("three", "u1"):
        support(fresh).chat(key="chat").say(text, labels={"user": user})
    assert [(run.turn, run.ending, run.labels["user"], run.usage) for run in fresh.runs(key="chat")] == [
        (3, "done", "u1", ONE_REPLY),
        (2, "failed", "u2", Usage()),
        (1, "done", "u1", Usage(1, 0, 10, 3, 0.25, estimated=True)),
    ]
    assert fresh.forget(labels={"user": "u2"}) == 1
    assert keys(fresh) == stored_keys(fresh) == []
    assert len(support(fresh).chat(key="chat").say("anew").messages) == 2


def test_a_run_that_is_retried_keeps_its_one_row(fresh):
    failed = support(fresh).run("fail", key="k", labels={"user": "u1"})
    (before,) = fresh.runs()
    during = []

    def mended(request):
        during.extend((run.state, run.ending) for run in fresh.runs(labels=failed.labels))
        return "done"

    result = Agent(mended, name="support", runtime=fresh).retry("k")
    (after,) = fresh.runs(labels=failed.labels)
    assert during == [("running", None)] and keys(fresh, ending="failed") == []
    assert (after.ending, after.reason, after.usage, after.cursor) == (
        "done",
        "",
        result.usage,
        before.cursor,
    )


def test_labels_of_any_text_come_back_and_select_exactly(fresh):
    texts = ["", "a\0b", "a", "\ud800", "😀" * 200, "' OR 1=1 --", "%"]
    for number, text in enumerate(texts):
        support(fresh, "a\0" + "é" * 300).run("hi", key=str(number), labels={text: text})
    for number, text in enumerate(texts):
        (run,) = fresh.runs(labels={text: text}, agent="a\0" + "é" * 300)
        assert (run.key, run.labels) == (str(number), {text: text})


def test_a_run_that_another_one_pays_for_is_nested_and_a_sub_agent_is_not_listed(fresh):
    async def consult():
        return (await support(fresh).arun("hi", key="nested")).text

    helper = Agent(labelled.model, name="helper")
    model = Script(calls("consult"), calls("helper", task="hi"), "done")
    Agent(model, [consult, helper], runtime=fresh).run("go", key="outer")
    assert [(run.key, run.nested, run.usage.cost) for run in fresh.runs()] == [
        ("nested", True, 0.25),
        ("outer", False, 0.5),
    ]


def test_a_run_under_way_shows_its_state(tmp_path, monkeypatch):
    is_called, may_answer = threading.Event(), threading.Event()

    def slow(request):
        is_called.set()
        may_answer.wait(PATIENCE_S)
        return "done"

    def states():
        return {run.key: run.state for run in runtime.runs(under_way=True)}

    with Runtime(tmp_path) as runtime:
        with Runtime(tmp_path) as other:
            started = [
                Agent(slow, runtime=other).start("go", key="slow"),
                asker(other).start("go", key="asks"),
            ]
            until(lambda: is_called.is_set() and runtime.approvals())
            assert states() == {"slow": "running", "asks": "waiting"} and len(started) == 2
            assert all(run.ending is run.ended is None for run in runtime.runs())
        may_answer.set()
        until(lambda: states()["slow"] == "orphaned")
        runtime._executor.client.ask(Client.close, "slow")
        for patience_ms, state in (10**9, "starting"), (0, "lost"):
            monkeypatch.setattr(listing, "_STARTING_MS", patience_ms)
            assert states()["slow"] == state


def test_a_runtime_in_memory_keeps_only_the_latest_runs_without_a_key(monkeypatch):
    monkeypatch.setattr(memory_runs, "KEYLESS_ROWS_MAX", 3)
    with Runtime() as runtime:
        support(runtime).run("hi", key="kept")
        with support(runtime).chat() as chat:
            chat.say("one"), chat.say("two")
        latest = [support(runtime).run("hi").key for _ in range(3)]
        assert keys(runtime) == [*latest[::-1], "kept"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda runtime: runtime.runs(ending="faild"), "an ending is one of done"),
        (lambda runtime: runtime.runs(agent=""), "the name of an agent"),
        (lambda runtime: runtime.runs(key=""), "key"),
        (lambda runtime: runtime.runs(labels={"user": 7}), "labels are texts"),
        (lambda runtime: runtime.runs(since="yesterday"), "`since` is a datetime"),
        (lambda runtime: runtime.aruns(until=float("nan")), "`until` is a datetime"),
        (lambda runtime: runtime.runs(after="0-1"), "the `cursor` of a listed run"),
        (lambda runtime: runtime.runs(limit=-1), "limit"),
        (lambda runtime: runtime.forget(labels={}), "would select every run"),
        (lambda runtime: runtime.forget(labels={"user": None}), "labels are texts"),
        (lambda runtime: runtime.forget(labels=None), "either a key or"),
        (lambda runtime: runtime.forget("k", labels={"a": "b"}), "either a key or"),
        (lambda _: Runtime(retention=0), "seconds above 0"),
        (lambda _: Runtime(retention="30d"), "seconds above 0"),
        (lambda _: Runtime(store=MemoryStore(), retention=1), "a store of your own"),
    ],
)
def test_bad_arguments_are_refused_at_once(runtime, call, cause):
    with pytest.raises(InvalidError, match=cause):
        call(runtime)


def test_a_store_of_the_users_has_no_table_of_runs():
    with Runtime(store=MemoryStore()) as runtime:
        for call in runtime.runs, runtime.forget:
            with pytest.raises(InvalidError, match="a store of your own"):
                call(labels={"user": "u1"})


def test_forgetting_by_label_takes_many_runs_and_leaves_those_with_a_process(fresh):
    run_many(fresh, 300, labels={"user": "u7", "tenant": "acme"})
    support(fresh).run("hi", key="other", labels={"user": "u7", "tenant": "other"})
    keyless = support(fresh).run("hi", labels={"user": "u8"}).key
    busy = asker(fresh).start("go", key="busy", labels={"user": "u7", "tenant": "acme"})
    until(fresh.approvals)
    with pytest.raises(RunError, match=r"carrying out 1 of these runs, such as 'busy'.* other 300 have"):
        fresh.forget(labels={"user": "u7", "tenant": "acme"})
    assert keys(fresh) == ["busy", keyless, "other"]
    busy.cancel(), busy.result()
    assert asyncio.run(fresh.aforget(labels={"user": "u7"})) == 2
    assert [fresh.forget(keyless), fresh.forget(keyless), fresh.forget(labels={"user": "u8"})] == [
        True,
        False,
        0,
    ]
    assert keys(fresh) == stored_keys(fresh) == sessions(fresh) == []


def test_forgetting_by_label_leaves_no_text_in_any_file(tmp_path):
    leave_orphans(tmp_path, ["SECRET orphan"])
    with Runtime(tmp_path) as runtime:
        labels = {"user": "SECRET user"}
        Agent(Script(lambda _: {}["SECRET reason"]), runtime=runtime).run("SECRET", labels=labels)
        support(runtime).chat(key="SECRET chat").say("SECRET", labels=labels)
        with Client(runtime.socket) as killed:  # As a `forget` leaves it that died after its last write.
            killed.open("SECRET lock", LOCK_PROGRAM, keep=True)
            killed.wait()
        until(lambda: not any(one.owned for one in sessions(runtime)))
        assert "SECRET reason" in next(runtime.runs(ending="failed")).reason
        assert runtime.forget(labels=labels) == 3
        assert stored_keys(runtime) == sessions(runtime) == []
    assert not [file for file in tmp_path.iterdir() if file.is_file() and b"SECRET" in file.read_bytes()]


def test_of_several_that_forget_a_key_at_once_one_does_and_none_raises(tmp_path):
    orphans = [f"orphan {n}" for n in range(6)]
    leave_orphans(tmp_path, orphans)
    with Runtime(tmp_path) as one, Runtime(tmp_path) as other, ThreadPoolExecutor(4) as threads:
        run_many(one, 3)
        for key in *orphans, "run 0", "run 1", "run 2":
            assert sum(threads.map(Runtime.forget, [one, other] * 2, [key] * 4)) == 1
        assert stored_keys(one) == sessions(one) == []


def test_retention_forgets_what_has_ended_and_spares_what_is_under_way(folder):
    with Runtime(folder, retention=0.05) as runtime:
        waiting = asker(runtime).start("go", key="waiting")
        support(runtime).run("hi", key="ended")
        support(runtime).run("hi")
        support(runtime).chat(key="idle").say("hi")
        (approval,) = until(runtime.approvals)
        until(lambda: keys(runtime) == ["waiting"])
        assert not runtime.store.read_all("ended") and not runtime.store.read_all("idle")
        assert len(support(runtime).chat(key="idle").say("anew").messages) == 2
        approval.approve()
        assert waiting.result().ok
        until(lambda: not keys(runtime) and not stored_keys(runtime) and not sessions(runtime))


def test_retention_covers_earlier_runs_and_ends_with_its_runtime(tmp_path):
    leave_orphans(tmp_path, ["orphan"])
    with Runtime(tmp_path) as plain:
        support(plain).run("hi", key="earlier")
        with Runtime(tmp_path, retention=100 * 86_400) as patient:
            support(patient).run("hi")
        assert len(keys(plain)) == 3
        with Runtime(tmp_path, retention=0.001):
            until(lambda: keys(plain) == ["orphan"])
        support(plain).run("hi", key="later")
        time.sleep(0.3)
        assert keys(plain) == ["later", "orphan"]


def test_a_chat_without_a_key_that_has_been_forgotten_does_not_start_anew(folder):
    with Runtime(folder) as runtime, support(runtime).chat() as chat:
        chat.say("hi")
        assert runtime.forget(chat.key)
        with pytest.raises(RunError, match="the chat is over: it has been forgotten"):
            chat.say("and then?")


def test_a_run_can_be_forgotten_as_soon_as_it_is_cancelled(durable):
    async def model(_):
        time.sleep(0.2)  # Its process is slow to hear of the cancel.
        await asyncio.Event().wait()

    Agent(model, runtime=durable).start("go", key="k")
    until(lambda: durable.cancel("k"))
    assert durable.forget("k") and not stored_keys(durable)


def test_a_chat_whose_turns_race_with_retention_is_whole_or_new(folder):
    with Runtime(folder, retention=0.001) as runtime:
        lengths, deadline = [], time.monotonic() + PATIENCE_S
        while lengths.count(2) < 4 and time.monotonic() < deadline:
            lengths.append(len(support(runtime).chat(key="chat").say("hi").messages))
            assert lengths[-1] == 2 or lengths[-1] == lengths[-2] + 2
            time.sleep(0.002)
        assert lengths.count(2) == 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_retention_goes_on_in_a_forked_child():
    with Runtime(retention=0.05) as runtime:
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE_S)
            try:
                support(runtime).run("hi", key="k")
                until(lambda: not stored_keys(runtime))
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("is_salvaged", [False, True])
def test_runs_in_a_store_of_format_2_get_their_labels_reasons_and_turns(tmp_path, monkeypatch, is_salvaged):
    monkeypatch.setattr(subprocess, "Popen", shop.SharingPopen)
    with tarfile.open(Path(labelled.__file__).with_name("labelled-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "state"
    ctl("journal", "verify", folder)
    if is_salvaged:
        ctl("journal", "salvage", folder, folder := tmp_path / "salvaged")
    with Runtime(folder) as runtime:
        # The row of the run without a key expires, by the date.
        runs = [run for run in runtime.runs() if not run.key.startswith("agentgpu/")]
        assert [(run.key, run.turn, run.labels["user"], run.ending, run.usage) for run in runs] == [
            ("chat", 3, "u3", "done", ONE_REPLY),
            ("chat", 2, "u4", "failed", Usage()),
            ("chat", 1, "u3", "done", ONE_REPLY),
            ("failed", 0, "u2", "failed", Usage()),
            ("large", 0, "u2", "done", ONE_REPLY),
            ("plain", 0, "ü1", "done", Usage(1, 0, 10, 3, 0.25, estimated=True)),
        ]
        assert all(("it broke" in run.reason) == (run.ending == "failed") for run in runs)
        assert runtime.forget(labels={"user": "u2"}) == 2
        assert sorted(stored_keys(runtime)) == ["chat", "plain"]
    ctl("journal", "verify", folder)
    layout = "SELECT name, rootpage FROM sqlite_master ORDER BY name"  # A salvage counts on it.
    Runtime(tmp_path / "new").close()
    assert query(folder, layout) == query(tmp_path / "new", layout)
