"""The low level, against real daemons."""

import ast
import asyncio
import ctypes
import enum
import os
import re
import signal
import subprocess
import sys
import threading
import time
import types
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from agentgpu import _daemon, _native
from agentgpu.client import Client
from agentgpu.errors import ClosedError, FullError, InvalidError, NoDaemonError

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(_native.__file__).parent
PATIENCE = 60
OVERFLOW = 30_000  # More inputs than both rings hold.
BACKLOG_MAX = 1 << 20
NINE_NAMES = ["add", "part", "fold", "finish", "other", "total", "width", "count", "done"]

TALLY = """
name = "tally"
start = "counting"

[vars]
total = 0
width = 1
patience_ms = 3_600_000

[events]
add = ["amount"]
part = ["amount"]
fold = ["amount"]
finish = []
other = ["unrelated"]

[states.counting]
call = "count"
count = "width"
args = { total = "total" }
timeout = "patience_ms"
rules = [
  { on = "add", set = { total = "total + event.amount" }, goto = "counting" },
  { on = "fold", set = { total = "(total * 31 + event.amount) % 1000003" } },
  { on = "part", set = { total = "total + event.amount * (index + 1)" } },
  { on = "finish", goto = "done" },
  { on = "timeout", goto = "late" },
  { when = "pending == 0", goto = "done" },
]

[states.done]
final = true
args = { total = "total" }

[states.late]
final = true
"""


@pytest.fixture
def daemon(monkeypatch, tmp_path):
    monkeypatch.delenv("AGENTGPU_SOCKET", raising=False)
    monkeypatch.setattr(_daemon, "_conventional_socket", lambda: str(tmp_path / "none"))
    with _daemon.Daemon() as private:
        private.load("tally.toml", TALLY)
        yield private


@pytest.fixture
def client(daemon):
    with Client(daemon.socket) as connected:
        yield connected


class Server:
    """A daemon that a test may kill, and that nothing else starts again."""

    def __init__(self, folder):
        self.socket = str(folder / "s")
        self.process = None

    def start(self, *options):
        command = [PACKAGE / "bin/agentgpud", "--engine", "cpu", "--socket", self.socket, *options]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return _native.load(self.socket, "tally.toml", TALLY)
            except NoDaemonError:
                assert time.monotonic() < deadline and self.process.poll() is None
                time.sleep(0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def server(tmp_path_factory):
    started = Server(tmp_path_factory.mktemp("d"))
    yield started
    started.kill()


def drain(client):
    decisions = []
    while client.unanswered:
        batch = client.wait(PATIENCE)
        assert batch
        decisions.extend(batch)
    return decisions


def one(client):
    [decision] = client.wait(PATIENCE)
    return decision


def opened(client, keys, **vars):
    """One batch with the decision for each key's open."""
    for attempt in range(1, 100):
        client.open_many(keys, "tally", vars)
        time.sleep(0.01 * attempt)
        if len(batch := client.wait(PATIENCE)) == len(keys):
            return batch
        client.close_many(keys)
        drain(client)
    raise AssertionError("the decisions never came together")


def total_of(client, key):
    client.inspect(key)
    return drain(client)[-1].inspection.vars["total"]


def total_at_the_end(client):
    """Of the only session, which another client has left to end."""
    deadline = time.monotonic() + PATIENCE
    while not (session := client.sessions()[0]).final and time.monotonic() < deadline:
        time.sleep(0.01)
    return total_of(client, session.key)


def fold_many(client, key):
    """Sends more events than the rings hold, and gives the total that only this order leads to."""
    client.open(key, "tally")
    total = 0
    for amount in range(OVERFLOW):
        client.event(key, "fold", {"amount": amount})
        total = (total * 31 + amount) % 1000003
    assert client.backlog > 0
    return total


def python(daemon, source):
    environment = {**os.environ, "AGENTGPU_SOCKET": daemon.socket, "PYTHONPATH": str(PACKAGE.parent)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", source], env=environment, cwd=ROOT, text=True, **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return output


def test_a_session_runs_to_its_result(client):
    client.open("é\0 a", "tally", {"total": 5}, tag=7)
    call = one(client)
    assert (call.key, call.tag, call.status, call.state) == ("é\0 a", 7, "applied", "counting")
    assert (call.call, call.effect, call.count, call.open_indexes) == (1, "count", 1, [0])
    assert call.values == {"total": 5}
    assert not (call.final or call.notice or call.elsewhere or call.redelivered or call.work)

    client.answer(call, "part", {"amount": -(2**63) + 1})
    end = one(client)
    assert (end.run, end.tag, end.final, end.values) == (call.run, 7, True, {"total": -(2**63) + 6})
    assert (end.call, end.effect, end.reason, end.open_indexes) == (0, None, None, [])
    assert end.state is sys.intern("done")
    assert client.unanswered == 0 and client.poll_list() == []


def test_each_status_and_reason(client):
    client.open("a", "tally")
    call = one(client)
    client.open("a", "tally")
    client.event("a", "add", seq=4)
    client.event("a", "add", seq=4)
    client.answer(call, "add")
    client.event("a", "add", run=call.run + 1)
    client.event("a", "other")
    client.event("a", "add", {"unrelated": 1})
    client.event("a", "add", call=2, index=1)
    client.close("a")
    client.resume("a")
    assert [(decision.status, decision.reason) for decision in drain(client)] == [
        ("duplicate", None),
        ("applied", None),
        ("duplicate", None),
        ("stale", None),
        ("stale", None),
        ("ignored", None),
        ("refused", "unknown field 'unrelated'"),
        ("refused", "index outside the call's count"),
        ("applied", None),
        ("refused", "no such session"),
    ]


def test_notices_carry_the_key(daemon, client):
    client.open("timed", "tally", {"patience_ms": 1}, tag=3)
    decisions = drain(client)
    timer = decisions[1] if len(decisions) == 2 else one(client)
    assert (timer.key, timer.tag, timer.status, timer.notice) == ("timed", 3, "timer", True)

    client.open("moved", "tally")
    client.open("moved", "tally")
    drain(client)
    with Client(daemon) as other:
        other.event("moved", "add", {"amount": 2})
        assert one(other).elsewhere
    notice = one(client)
    assert (notice.key, notice.notice, notice.values, client.unanswered) == ("moved", True, {"total": 2}, 0)


def test_another_client_lists_inspects_and_resumes(daemon, client):
    with Client(daemon) as first:
        first.open("a", "tally", {"width": 200}, keep=True)
        call = one(first)
        for index in set(range(200)) - {3, 130}:
            first.answer(call, "part", index=index)
    deadline = time.monotonic() + PATIENCE
    while not (listed := client.sessions(ownerless=True)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [(s.key, s.run, s.program, s.version, s.state, s.final, s.owned) for s in listed] == [
        ("a", call.run, "tally", 1, "counting", False, False)
    ]

    client.inspect("a")
    client.resume("a")
    inspected, resumed = drain(client)
    seen = inspected.inspection
    assert (seen.program, seen.version, seen.vars["width"], seen.kept) == ("tally", 1, 200, True)
    assert (seen.owned, seen.queue, seen.seq, seen.deadline_in_ms) == (False, None, None, None)
    assert 0 < seen.timeout_in_ms <= 3_600_000 - seen.age_ms + 1
    assert (resumed.redelivered, resumed.open_indexes, resumed.inspection) == (True, [3, 130], None)
    client.answer(resumed, "part", {"amount": 1})
    assert total_of(client, "a") == 4


class Index:
    def __index__(self):
        return 40


def test_what_stands_for_a_name_an_integer_or_a_mapping(client):
    words = enum.StrEnum("Words", ["add", "amount", "key"])
    client.open(words.key, "tally", types.MappingProxyType({"total": True}))
    client.event("key", words.add, {words.amount: Index()})
    assert drain(client)[-1].values == {"total": 41}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("", "add"), "1 to 200 bytes, not 0"),
        (("é" * 101, "add"), "1 to 200 bytes, not 202"),
        (("\ud800", "add"), "key must be UTF-8"),
        ((b"a", "add"), "key must be a str, not b'a'"),
        (("a", "ad"), "unknown event 'ad'"),
        (("a", "add\0"), r"unknown event 'add\\x00'"),
        (("a", "add", {"amuont": 1}), "unknown field 'amuont'"),
        (("a", "add", {1: 1}), "must be a str, not 1"),
        (("a", "add", {"amount": 1.0}), "field 'amount' must be a 64-bit integer, not 1.0"),
        (("a", "add", {"amount": None}), "64-bit integer, not None"),
        (("a", "add", {"amount": 2**63}), "64-bit integer, not 9223372036854775808"),
        (("a", "add", {"amount": 10**5000}), "64-bit integer, not this int"),
        (("a", "add", [1]), r"must be a mapping, not \[1\]"),
        (
            (
                "a",
                "add",
                dict.fromkeys(
                    ["add", "part", "fold", "finish", "other", "total", "width", "count", "done"], 1
                ),
            ),
            "8 fields",
        ),
        (("a", "add", None, -1), "a run must be an integer from 0"),
        (("a", "add", None, 0, 0, 0, 2**32), "a tag must be an integer from 0 to 4294967295"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_is_refused_with_its_cause(client, arguments, cause):
    with pytest.raises(InvalidError, match=cause):
        client.event(*arguments)
    assert client.unanswered == 0


def test_a_name_works_once_its_program_is_loaded(client):
    with pytest.raises(InvalidError, match="unknown program 'tool_loop'"):
        client.open("a", "tool_loop")
    assert client.load("tool_loop") == ("tool_loop", 1)
    client.open("a", "tool_loop")
    assert one(client).effect == "call_model"


def test_load_takes_text_and_files_as_they_are_saved(client, tmp_path):
    path = tmp_path / "tally.toml"
    path.write_bytes(TALLY.replace("\n", "\r\n").encode("utf-8-sig"))
    assert client.load(path) == client.load(str(path)) == client.load(TALLY) == ("tally", 1)
    assert client.load(TALLY.replace("31", "37")) == ("tally", 2)

    for content, cause in [
        (TALLY.replace('goto = "late"', 'goto = "lat"').encode(), r"tally\.toml:27.*'lat'"),
        (b"\n# \xe9\n", r"tally\.toml:2: a program must be UTF-8"),
        (b"#" * 2**20 + b"\n", "at most 1048576 bytes"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InvalidError, match=cause):
            client.load(path)
    with pytest.raises(InvalidError, match=r"'tool_lop' is no preset \(.*tool_loop.*No such file"):
        client.load("tool_lop")


def test_a_socket_without_a_daemon_is_an_error(tmp_path):
    with pytest.raises(NoDaemonError, match="nothing-here"):
        Client(tmp_path / "nothing-here")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (-7, [-7, -7, -7]),
        (Index(), [40, 40, 40]),
        ([True, Index(), -(2**63)], [1, 40, -(2**63)]),
        (range(3), [0, 1, 2]),
        (array("b", [-1, 0, 1]), [-1, 0, 1]),
        (array("H", [65535, 0, 1]), [65535, 0, 1]),
        (array("Q", [2**63 - 1, 0, 1]), [2**63 - 1, 0, 1]),
        (memoryview(array("i", [1, 2, 3, 4, -5]))[::-2], [-5, 3, 1]),
        ((ctypes.c_int64 * 3)(4, 5, 6), [4, 5, 6]),
        ((ctypes.c_int32.__ctype_be__ * 3)(4, 5, 6), [4, 5, 6]),
    ],
)
def test_a_column_is_an_integer_a_sequence_or_a_buffer(client, column, expected):
    client.open_many(iter("abc"), "tally", {"width": 2, "total": column}, tags=[10, 11, 12])
    got = sorted((decision.key, decision.tag, decision.values["total"]) for decision in drain(client))
    assert got == list(zip("abc", [10, 11, 12], expected, strict=True))


@pytest.mark.parametrize(
    ("keys", "column", "cause"),
    [
        (["a", "b", ""], 1, "item 2: a session's key has 1 to 200"),
        ("abc", 1, "many keys, not the one 'abc'"),
        (["a", "b"], [1, 2, 3], "var 'total' has 3 values for a batch of 2"),
        (["a", "b"], [1], "var 'total' has 1 values for a batch of 2"),
        (["a", "b"], [1, "2"], "item 1: var 'total' must be a 64-bit integer, not '2'"),
        (["a", "b"], "12", "must be a 64-bit integer, not '12'"),
        (["a", "b"], array("d", [1, 2]), "item 0: .* not 1.0"),
        (["a", "b"], array("Q", [1, 2**63]), "item 1: .* not 9223372036854775808"),
        (["a", "b"], memoryview(b"abcd").cast("B", [2, 2]), "one dimension, not 2"),
    ],
)
def test_a_bad_item_refuses_its_whole_batch(client, keys, column, cause):
    with pytest.raises(InvalidError, match=cause):
        client.open_many(keys, "tally", {"total": column})
    client.inspect("a")
    assert [decision.reason for decision in drain(client)] == ["no such session"]


def test_where_and_the_columns(client):
    batch = opened(client, ["a", "b", "c"], width=[2, 0, 3], total=[10, 11, 12])
    client.disconnect()  # A batch needs no connection.
    calls = batch.where(effect="count")
    assert sorted(zip(calls.keys, calls.copies, calls.calls, calls.values("total"), strict=True)) == [
        ("a", 2, 1, 10),
        ("c", 3, 1, 12),
    ]
    assert batch.where(final=True).keys == batch.where(state="done", status="applied").keys == ["b"]
    assert batch.where(final=False).keys == calls.keys
    assert not batch.where(status="stale") and not batch.where(state="done", final=False)
    assert list(batch.runs) == [decision.run for decision in batch] and batch[-1].key == batch.keys[2]
    with pytest.raises(IndexError):
        batch[3]
    with pytest.raises(InvalidError, match="has no value 'width'"):
        batch.values("width")


@pytest.mark.parametrize("wrong", [{"effect": "cuont"}, {"state": "dnoe"}, {"status": "aplied"}])
def test_where_refuses_a_misspelling(client, wrong):
    with pytest.raises(InvalidError, match=f"unknown {next(iter(wrong))}"):
        client.poll().where(**wrong)


def test_answer_many_takes_a_value_for_each_decision_or_each_copy(client):
    def totals():
        return {decision.key: decision.values["total"] for decision in drain(client) if decision.final}

    batch = opened(client, ["a", "b"], width=2)
    client.answer_many(batch, "part", {"amount": [1, 10]})
    assert totals() == dict(zip(batch.keys, [1 + 2, 10 + 20], strict=True))

    batch = opened(client, ["c", "d"], width=2)
    with pytest.raises(InvalidError, match="has 3 values for a batch of 2"):
        client.answer_many(batch, "part", {"amount": [1, 2, 3]})
    client.answer_many(batch, "part", {"amount": [1, 10, 100, 1000]})
    assert totals() == dict(zip(batch.keys, [1 + 20, 100 + 2000], strict=True))

    with pytest.raises(InvalidError, match="for 'f' has no call"):
        client.answer_many(opened(client, ["e", "f"], width=[1, 0]), "part")
    assert client.unanswered == 0


def test_events_and_closes_for_a_batch_name_its_runs(client):
    batch = opened(client, ["a", "b"])
    client.close_many(["a"])
    client.open("a", "tally")
    drain(client)
    client.event_many(batch, "add", {"amount": 3}, tags=1)
    client.close_many(batch, tags=2)
    assert sorted((decision.key, decision.tag, decision.status) for decision in drain(client)) == [
        ("a", 1, "stale"),
        ("a", 2, "stale"),
        ("b", 1, "applied"),
        ("b", 2, "applied"),
    ]


def test_the_backlog_keeps_the_order_of_single_and_batch_calls(client):
    total = fold_many(client, "a")
    client.event_many(["a", "a"], "fold", {"amount": [5, 6]})
    client.event("a", "fold", {"amount": 7})
    assert client.unanswered == OVERFLOW + 4
    assert total_of(client, "a") == (((total * 31 + 5) * 31 + 6) * 31 + 7) % 1000003
    assert client.backlog == 0


def test_the_backlog_has_a_limit(server):
    server.start()
    client = Client(server.socket)
    with pytest.raises(FullError, match=str(BACKLOG_MAX)):
        client.event_many(["a"] * (BACKLOG_MAX + 1), "add")
    client.event_many(["a"] * BACKLOG_MAX, "add")
    with pytest.raises(FullError, match=str(BACKLOG_MAX)):
        for _ in range(OVERFLOW):
            before = client.unanswered
            client.event("a", "add")
    assert (client.unanswered, client.backlog) == (before, BACKLOG_MAX)
    server.kill()
    with pytest.raises(ClosedError, match=r"\d+ inputs were never sent: the daemon has gone"):
        client.disconnect()


@pytest.mark.parametrize("is_explicit", [True, False])
def test_leaving_sends_the_backlog(daemon, client, is_explicit):
    leaver = Client(daemon)
    total = fold_many(leaver, "a")
    leaver.event("a", "finish")
    if is_explicit:
        leaver.disconnect()
    del leaver
    assert total_at_the_end(client) == total


def test_the_end_of_the_program_sends_the_backlog(daemon, client):
    source = f"""
import threading, time, agentgpu.client
client = agentgpu.client.Client()
threading.Thread(target=lambda held: time.sleep(600), args=[client], daemon=True).start()
client.open("a", "tally")
client.event_many(["a"] * {OVERFLOW}, "add", {{"amount": 1}})
client.event("a", "finish")
assert client.backlog
"""
    finish(python(daemon, source))
    assert total_at_the_end(client) == OVERFLOW


def test_a_key_is_let_go_when_no_decision_can_come_for_it(client):
    keys = [f"{name}-{os.getpid()}" for name in ("ended", "closed", "absent", "owned")]
    before = [sys.getrefcount(key) for key in keys]
    client.open_many([keys[0], keys[1], keys[3]], "tally")
    client.event(keys[0], "finish")
    client.close(keys[1])
    client.resume(keys[2])
    drain(client)
    assert [sys.getrefcount(key) for key in keys] == [*before[:3], before[3] + 1]
    client.disconnect()
    assert [sys.getrefcount(key) for key in keys] == before


def test_keys_stay_right_while_many_come_and_go(client):
    keys = [f"key-{i}" for i in range(5000)]
    client.open_many(keys, "tally", tags=range(5000))
    decisions = drain(client)
    with Client(client.socket) as other:
        for first in range(5):
            other.event_many(keys[first::5], "finish")
            wanted = len(decisions) + 1000
            while len(decisions) < wanted and (batch := client.wait(PATIENCE)):
                decisions += batch
    assert len(decisions) == 10_000 and all(decision.key == keys[decision.tag] for decision in decisions)


def test_a_durable_restart_loses_and_repeats_nothing(server, tmp_path):
    options = ["--state-dir", tmp_path / "state"]
    server.start(*options)
    with Client(server.socket) as client:
        total = fold_many(client, "a")
        decisions = list(client.wait(PATIENCE))
        server.kill()
        with ThreadPoolExecutor() as pool:
            rest = pool.submit(drain, client)
            server.start(*options)
            decisions += rest.result()
        assert [(decision.key, decision.status) for decision in decisions] == [("a", "applied")] * (
            OVERFLOW + 1
        )
        assert total_of(client, "a") == total


def test_a_forked_child_starts_afresh_and_leaves_the_parent_alone(client):
    total = fold_many(client, "parent's")
    if (child := os.fork()) == 0:
        try:
            assert (client.unanswered, client.backlog) == (0, 0)
            client.open("child's", "tally")
            assert [decision.key for decision in drain(client)] == ["child's"]
            client.disconnect()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(drain(client)) == OVERFLOW + 1
    assert total_of(client, "parent's") == total


def test_threads_share_a_client(client):
    def send_and_read(name):
        keys = []
        for i in range(2000):
            client.open(f"{name}{i}", "tally", {"total": Sleepy()} if i % 50 == 0 else None)
            keys += client.poll().keys
        return keys

    class Sleepy:
        def __index__(self):
            time.sleep(0.0001)  # Lets the others in, half way through a call.
            return 1

    with ThreadPoolExecutor(4) as pool:
        keys = [key for some in pool.map(send_and_read, "abcd") for key in some]
    keys += [decision.key for decision in drain(client)]
    assert sorted(keys) == sorted(f"{name}{i}" for name in "abcd" for i in range(2000))


def test_use_after_a_disconnect_is_an_error(client):
    class Leaving:
        def __index__(self):
            client.disconnect()
            return 1

    client.open("a", "tally")
    call = one(client)
    uses = [lambda: client.answer(call, "add", {"amount": Leaving()}), lambda: client.close_many(["a"])]
    for use in [*uses, client.poll, client.poll_list, client.arm, client.fileno, client.wait]:
        with pytest.raises(ClosedError, match="has disconnected"):
            use()
    assert (call.key, call.state, call.values) == ("a", "counting", {"total": 0})


WAITS = pytest.mark.parametrize(
    "wait",
    [Client.wait, lambda client, timeout: asyncio.run(client.async_wait(timeout))],
    ids=["plain", "asyncio"],
)


def asleep(pool, wait, client):
    """Starts a wait in a thread, and returns once that sleeps in the kernel."""
    thread = pool.submit(threading.get_native_id).result()
    waiting = pool.submit(wait, client, PATIENCE)
    deadline = time.monotonic() + PATIENCE
    while not client._bells or "State:\tS" not in Path(f"/proc/self/task/{thread}/status").read_text():
        assert time.monotonic() < deadline and not waiting.done()
        time.sleep(0.01)
    return waiting, thread


@WAITS
def test_a_wait_uses_no_processor_and_holds_no_gil(client, wait):
    def switches():
        status = Path(f"/proc/self/task/{thread}/status").read_text()
        return re.findall(r"ctxt_switches:\s(\d+)", status), "State:\tS" in status

    with ThreadPoolExecutor(1) as pool:
        waiting, thread = asleep(pool, wait, client)
        # This thread runs Python meanwhile. The other one, once settled, is never scheduled.
        for _ in range(100):
            before = switches()
            time.sleep(0.2)
            if before[1] and switches() == before:
                break
        else:
            pytest.fail("the waiting thread keeps waking")
        assert not waiting.done()
        client.open("a", "tally")
        assert waiting.result().keys == ["a"]


@WAITS
def test_a_wait_ends_at_its_timeout(client, wait):
    start = time.monotonic()
    assert not wait(client, 0.05) and time.monotonic() - start >= 0.05
    assert not wait(client, 0) and not wait(client, -1)
    with pytest.raises(InvalidError, match="not a number"):
        wait(client, float("nan"))


@WAITS
def test_a_disconnect_ends_a_wait(client, wait):
    with ThreadPoolExecutor(1) as pool:
        waiting, _ = asleep(pool, wait, client)
        client.disconnect()
        assert isinstance(waiting.exception(PATIENCE / 2), ClosedError)


@WAITS
def test_the_death_of_a_daemon_in_memory_ends_a_wait(server, wait):
    server.start()
    with Client(server.socket) as client, ThreadPoolExecutor(1) as pool:
        waiting, _ = asleep(pool, wait, client)
        server.kill()
        assert isinstance(waiting.exception(), ClosedError)


def test_async_waits_share_a_client_and_may_be_cancelled(client):
    async def main():
        cancelled, kept = (asyncio.create_task(client.async_wait()) for _ in range(2))
        while len(client._bells) < 2:
            await asyncio.sleep(0.001)
        client.open("a", "tally")
        cancelled.cancel()
        return await asyncio.wait_for(kept, PATIENCE)

    assert asyncio.run(main()).keys == ["a"]


def test_ctrl_c_ends_a_wait_and_the_exit_is_quiet(daemon):
    source = """
import threading, agentgpu.client
threading.Thread(target=agentgpu.client.Client().wait, daemon=True).start()
client = agentgpu.client.Client()
client.open("a", "tally")
kept = client.wait()
try:
    print("waiting", flush=True)
    client.wait()
except KeyboardInterrupt:
    print("interrupted")
"""
    process = python(daemon, source)
    assert process.stdout.readline() == "waiting\n"
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert finish(process) == "interrupted\n"


def test_the_stub_matches_the_module():
    def parameters(function):
        arguments = function.args
        return [a.arg for a in arguments.args], [a.arg for a in arguments.kwonlyargs], len(arguments.defaults)

    def compare(nodes, real):
        stubbed = {node.name: node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)}
        assert {name for name in stubbed if name[0] != "_"} == {name for name in vars(real) if name[0] != "_"}
        for name, node in stubbed.items():
            if isinstance(node, ast.ClassDef):
                if name[0] != "_":
                    compare(node.body, getattr(real, name))
            elif node.decorator_list:
                assert isinstance(getattr(real, name), property), name
            else:
                [(signature, *_)] = getattr(real, name).__nb_signature__
                [bound] = ast.parse(re.sub(r"\\=?\d+", "...", signature) + ": ...").body
                assert parameters(bound) == parameters(node), name

    compare(ast.parse((PACKAGE / "_native.pyi").read_text()).body, _native)


def test_the_examples_of_the_manual_run(daemon):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python-client.md").read_text(), re.DOTALL)
    assert len(examples) == 3
    finish(python(daemon, "\n".join(examples)))
