"""The low level's batch calls, and its backlog."""

import ctypes
import os
import sys
from array import array

import pytest
from agentgpu.client import Client
from agentgpu.errors import ClosedError, FullError, InvalidError
from tally import (
    BACKLOG_MAX,
    OVERFLOW,
    PATIENCE,
    Index,
    drain,
    finish,
    fold_many,
    opened,
    python,
    total_at_the_end,
    total_of,
)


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
