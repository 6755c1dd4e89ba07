"""The low level, against real daemons."""

import ast
import enum
import inspect
import os
import re
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentgpu import _native
from agentgpu.client import Client
from agentgpu.errors import ClosedError, InvalidError, NoDaemonError
from tally import (
    OVERFLOW,
    PACKAGE,
    PATIENCE,
    TALLY,
    Index,
    drain,
    fold_many,
    one,
    total_of,
)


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
                assert inspect.isdatadescriptor(getattr(real, name)), name
            else:
                [(signature, *_)] = getattr(real, name).__nb_signature__
                [bound] = ast.parse(re.sub(r"\\=?\d+", "...", signature) + ": ...").body
                assert parameters(bound) == parameters(node), name

    compare(ast.parse((PACKAGE / "_native.pyi").read_text()).body, _native)
