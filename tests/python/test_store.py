import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from agentgpu import (
    Agent,
    MemoryStore,
    Runtime,
    SqliteStore,
    StoreError,
    VersionError,
)
from scripted import Script, calls, echo


@pytest.mark.parametrize("make", [lambda path: MemoryStore(), SqliteStore])
def test_a_store_replaces_in_order_and_then_forgets(tmp_path, make):
    store = make(tmp_path / "store.sqlite")
    rows = [("a", str(n), b"old") for n in range(300)]
    store.write([*rows, ("a", "7", b"new"), ("b", "7", b""), ("07", "7", b"x")], forget=["b", "7"])
    assert store.read("a", "7") == b"new" and len(store.read_all("a")) == 300
    assert store.read_all("b") == {} and store.read("b", "7") is None
    assert not store.add("07", "7", b"y") and store.read("07", "7") == b"x"


def test_of_those_who_make_a_store_and_add_to_it_at_once_one_wins(tmp_path):
    def add(number):
        with closing(SqliteStore(tmp_path / "store.sqlite")) as store:
            return store.add("key", "name", bytes([number]))

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(8))) == [False] * 7 + [True]
    assert stat.S_IMODE((tmp_path / "store.sqlite").stat().st_mode) == 0o600


def test_a_file_that_is_no_store_is_refused_and_left_as_it_is(tmp_path):
    def refused(kind, words):
        before = path.read_bytes()
        with pytest.raises(kind, match=words):
            SqliteStore(path)
        assert path.read_bytes() == before
        path.unlink()

    def execute(statement):
        with closing(sqlite3.connect(path)) as database:
            database.execute(statement)

    path = tmp_path / "store.sqlite"
    path.write_text("a shopping list, " * 100)
    refused(StoreError, "store.sqlite.*not a database")
    execute("CREATE TABLE customers (name)")
    refused(StoreError, "another program's")
    SqliteStore(path).close()
    execute("PRAGMA user_version = 2")
    refused(VersionError, "format 2, and a SqliteStore reads 1")


def test_no_event_goes_out_before_its_payload_is_stored(serve):
    def look(name):
        session = runtime._control.inspect("k")
        seen.append((name, session.state, session.inspection and session.inspection.vars["steps"]))

    class Slow(MemoryStore):
        def write(self, payloads, forget=(), defaults=()):
            for _, name, _ in payloads:
                look(name)
            super().write(payloads, forget, defaults)

        def add(self, key, name, data):
            look(name)
            return super().add(key, name, data)

    seen, store = [], Slow()
    store.blocks = True
    with Runtime(socket=serve(), store=store) as runtime:
        assert Agent(Script(calls("echo"), "done"), [echo], runtime=runtime).run("go", key="k").ok
    assert seen == [
        ("start", None, None),
        ("reply 1", "thinking", 0),
        ("result 1 0", "acting", 1),
        ("reply 2", "thinking", 1),
        ("end", "done", 2),
    ]


def test_a_damaged_payload_stops_only_its_own_run(runtime):
    agent = Agent(Script("hello"), runtime=runtime)
    agent.run("go", key="damaged")
    runtime.store.write([("damaged", "reply 1", b'{"text"')])
    with pytest.raises(StoreError, match="'damaged' is damaged"):
        agent.run("go", key="damaged")
    assert runtime.forget("damaged") and agent.run("go", key="damaged").ok
