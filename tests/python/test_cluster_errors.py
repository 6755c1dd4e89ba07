"""Wrong settings and a database in trouble get a clear error, and lose nothing."""

import os
import random
import re
import resource
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from agentgpu import Client, Runtime
from clusters import PASSWORD, Machine, free_port, schema_of
from scripted import CTL, PATIENCE_S, until
from tally import SHARDS, TALLY, drain, one, total_of


def counter(machine):
    """With a total of 7."""
    client = Client(machine.socket)
    client.load(TALLY)
    client.open("count", "tally", {"total": 7})
    one(client)
    return client


def stored_total(machine):
    with Client(machine.socket) as client:
        return total_of(client, "count")


def refusal(url):
    with Machine(url) as machine:
        assert machine.process.wait(PATIENCE_S) > 0
        assert "tide" not in machine.log() and "table-7" not in machine.log()
        return machine.log()


@pytest.fixture
def guest(postgres):
    """The URL of a role that has nothing but a schema, and the name of both."""
    name = schema_of(url := postgres.url())
    postgres.sql(
        f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'",
        f"CREATE SCHEMA {name}",
        f"GRANT USAGE, CREATE ON SCHEMA {name} TO {name}",
    )
    return url.replace("//app:", f"//{name}:"), name


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("postgresql:", "mysql:", "must begin with postgresql://"),
        (PASSWORD, "tide-table-8", "password authentication failed"),
        (PASSWORD, "tide@table-7", "write @ as %40"),
        (PASSWORD, "tide/table-7", "/ as %2F"),
        (PASSWORD, "tide%table-7", "invalid percent-encoded token"),
        ("/app?", "/nothing?", 'database "nothing" does not exist'),
        ("/app?", "x/app?", "a port is no number"),
        ("?", "?colour=blue&", "invalid URI query parameter"),
        ("schema=", 'schema=";', "a schema's name has"),
    ],
)
def test_a_wrong_url_is_refused_with_its_cause(postgres, right, wrong, cause):
    assert cause in refusal(postgres.url().replace(right, wrong))


def test_a_database_that_is_not_there(postgres):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        assert re.search(f"127.0.0.1:{port}/app.*Connection refused", refusal(postgres.url(port=port)))


def test_another_schema_version_is_refused_and_left_alone(join, postgres):
    counter(first := join()).disconnect()
    first.stop()
    postgres.sql(f"UPDATE {schema_of(join.url)}.cluster SET version = version + 100")
    assert re.search(r"has cluster schema version 10\d; this agentgpu reads version \d", refusal(join.url))
    postgres.sql(f"UPDATE {schema_of(join.url)}.cluster SET version = version - 100")
    assert stored_total(join()) == 7


def test_a_machine_with_another_key_is_told_so(join, postgres):
    counter(leader := join()).disconnect()
    postgres.sql(f"UPDATE {schema_of(join.url)}.cluster SET key = sha256(key)")
    with Machine(join.url, SHARDS, "--never-lead") as stranger:
        for machine in leader, stranger:
            until(lambda machine=machine: "does not speak TLS with this cluster's key" in machine.log())
        assert stored_total(leader) == 7
        leader.stop()
        join()
        assert stored_total(stranger.await_leader()) == 7
    postgres.sql(f"UPDATE {schema_of(join.url)}.cluster SET key = 'short'")
    assert "key must have 32 bytes" in refusal(join.url)


def test_a_role_needs_only_a_schema(guest):
    url, name = guest
    with Machine(url, SHARDS) as first, Machine(url, SHARDS) as second, counter(second.await_leader()):
        first.stop(signal.SIGKILL)
        assert stored_total(second) == 7
    assert "permission denied for database app" in refusal(url.replace(f"={name}", "=another"))


def test_a_read_only_database_holds_inputs_up_until_it_can_write(postgres, guest):
    url, name = guest
    with Machine(url, SHARDS) as machine, counter(machine.await_leader()) as client:
        postgres.sql(
            f"ALTER ROLE {name} SET default_transaction_read_only = on",
            f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE usename = '{name}'",
        )
        client.event("count", "add", {"amount": 1})
        until(lambda: "read-only" in machine.log())
        assert "read-only" in refusal(url)
        assert not client.poll()
        postgres.sql(f"ALTER ROLE {name} RESET ALL")
        assert one(client).values["total"] == 8


@pytest.mark.parametrize("table", ["journal_writes", "store_log"])
def test_a_full_database_holds_writes_up_until_it_has_room(join, postgres, table):
    """A trigger gives the error that a full disk would."""
    machine, schema = join(), schema_of(join.url)
    with counter(machine) as client, Runtime(socket=machine.socket) as runtime:
        runtime.store.add("note", "before", b"kept")
        postgres.sql(
            f"CREATE FUNCTION {schema}.no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
            " RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device'; END $$",
            f"CREATE TRIGGER no_room BEFORE INSERT ON {schema}.{table} EXECUTE FUNCTION {schema}.no_room()",
        )
        with ThreadPoolExecutor() as threads:
            try:
                adding = threads.submit(runtime.store.add, "note", "during", b"kept too")
                client.event("count", "add", {"amount": 1})
                until(lambda: "No space left on device" in machine.log())
                assert not (client.poll() if table == "journal_writes" else adding.done())
            finally:
                postgres.sql(f"DROP TRIGGER no_room ON {schema}.{table}")
            assert adding.result(PATIENCE_S)
        assert one(client).values["total"] == 8
        assert runtime.store.read_all("note") == {"before": b"kept", "during": b"kept too"}


def test_rubbish_on_the_peers_port_is_logged_and_harms_nobody(join):
    leader = join(f"--advertise=127.0.0.1:{(port := free_port())}")
    noise = random.Random(1).randbytes(100_000)
    with counter(join()) as client, socket.create_connection(("127.0.0.1", port), PATIENCE_S) as silent:
        for rubbish in b"GET / HTTP/1.1\r\n\r\n", noise, b"\x16\3\1\x10\0" + noise, b"\x16\3\1":
            with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as stranger:
                with suppress(OSError):
                    stranger.sendall(rubbish)
                    stranger.shutdown(socket.SHUT_WR)
                with suppress(ConnectionError):
                    assert len(stranger.recv(1000)) < 10  # At most an alert.
        assert silent.recv(1) == b""
        client.event("count", "add", {"amount": 1})
        assert one(client).values["total"] == 8
    assert re.search("connection from 127.0.0.1.*does not speak TLS with this cluster's key", leader.log())


def test_connections_without_the_key_keep_no_machine_out(join):
    leader = join(f"--advertise=127.0.0.1:{(port := free_port())}", lease_ms=60_000)  # None times out.
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with ExitStack() as strangers:
        for _ in range(2048 + 10):
            strangers.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE_S))
        until(lambda: "it is the oldest of 2048 that have not shown the key" in leader.log())
        with counter(join("--never-lead", lease_ms=60_000)) as client:
            assert total_of(client, "count") == 7


def test_the_password_shows_nowhere(join, postgres, tmp_path):
    leader, path = join(), tmp_path / "socket"
    command = [CTL.with_name("agentgpud"), "--engine=cpu", "--until-stdin-closes", SHARDS, "--socket", path]
    command += ["--advertise=127.0.0.1:0", "--cluster", join.url]
    with (
        (tmp_path / "log").open("wb") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as daemon,
    ):
        until(lambda: "in touch with the leader" in (tmp_path / "log").read_text())
        shown = [Path(f"/proc/{process.pid}/cmdline").read_bytes() for process in (daemon, leader.process)]
        for arguments in ["status"], ["--json", "status"], ["doctor"], ["cluster", "status"]:
            answer = subprocess.run([CTL, "--socket", path, *arguments], capture_output=True, check=False)
            assert answer.stdout, answer.stderr
            shown += answer.stdout, answer.stderr
        with Runtime(socket=path) as runtime:
            shown.append(repr([runtime, runtime.store]).encode())
        files = [*tmp_path.rglob("*"), *leader.folder.rglob("*"), postgres.folder / "log"]
        shown += [file.read_bytes() for file in files if file.is_file()]
    assert schema_of(join.url).encode() in b"".join(shown)
    assert not [text[:200] for text in shown if PASSWORD.encode() in text]


def test_the_tables_do_not_grow_with_what_has_been_done(join, postgres):
    machine, schema = join("--journal-slack-kb=16", lease_ms=5000), schema_of(join.url)
    tables = postgres.sql(f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'").split()
    sizes = (f"(SELECT coalesce(sum(length(one::text)), 0) / 2 FROM {schema}.{name} one)" for name in tables)
    journal = f"SELECT sum(length(bytes)) FROM {schema}.journal_writes"
    with counter(machine) as client, Runtime(socket=machine.socket) as runtime:
        for _ in range(100):  # 10 MB for the store, and 600 KB of keys for the journal.
            runtime.store.write([("note", "text", os.urandom(100_000))])
            client.open_many(keys := [os.urandom(30).hex() for _ in range(100)], "tally")
            client.close_many(keys)
            drain(client)
        until(lambda: int(postgres.sql(journal)) < 300_000)
        assert int(postgres.sql("SELECT " + " + ".join(sizes))) < 4_000_000
    for _ in range(2):
        join().stop()
    assert postgres.sql(f"SELECT count(*) FROM {schema}.machines") == "1"


def test_a_machine_that_could_not_take_over_smoothly_says_so_beforehand(join):
    join("--max-sessions=1000")
    smaller = join("--max-sessions=10")
    until(lambda: "room for 10 sessions and the leader for 1000" in smaller.log())
