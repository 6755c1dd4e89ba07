"""`agentgpuctl cluster import` and `export` take runs from a folder to a cluster and back."""

import json
import lzma
import os
import shutil
import signal
import sqlite3
import subprocess
import threading
from contextlib import closing, contextmanager
from itertools import count

import pytest
from agentgpu import Agent, Runtime
from agentgpu._daemon.discovery import Daemon
from agentgpu.client import Client
from clusters import PASSWORD, Machine, schema_of
from fixtures import cluster, shop
from operated import Operator, asked, refunder
from scripted import CTL, PATIENCE_S, Script, until
from test_migration import FIRST_RELEASE, FIXTURES, OLD_STORE, files, go_on, unpack
from test_worker import JOB

OWN = f"uid:{os.geteuid()}"
COUNTS = "program_versions", "sessions", "keys", "payloads", "runs"
LARGE = "large " * 100_000  # It is stored in pieces.
ctl = Operator()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "state"
    with Runtime(folder) as runtime:
        assert Agent(Script(LARGE), name="wordy", runtime=runtime).run("go", key="finished").ok
        for key in "first", "second":
            asked(refunder(runtime).start("go", key=key))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "state", ignore=shutil.ignore_patterns("*.sock"))


def counts(report):
    return [report[name] for name in COUNTS]


def finish(runtime, key):
    (run,) = refunder(runtime).recover(key)
    assert runtime.approvals(key)[0].approve()
    assert run.result(PATIENCE_S).ok


@contextmanager
def locked(postgres, url, table):
    """Holds up whoever writes to it."""
    command = postgres.command("psql", "-qAtX", *postgres.as_admin(), "-d", "app")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=postgres.folder, text=True, **pipes) as psql:
        print(f"BEGIN; LOCK {schema_of(url)}.{table}; SELECT 1;", file=psql.stdin, flush=True)
        assert psql.stdout.readline() == "1\n"
        yield lambda: until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))


def test_runs_go_to_a_cluster_and_back(folder, join, tmp_path):
    before, verified = files(folder), ctl("journal", "verify", folder)
    history = ctl("history", "second", "--state-dir", folder)["steps"]
    imported = ctl("cluster", "import", folder, join.url)
    assert counts(imported) == counts(verified) and imported["names"] == {OWN: "shared:default"}
    assert files(folder) == before and PASSWORD not in json.dumps(imported)

    machine = join()
    with Runtime(socket=machine.socket) as runtime:
        assert Agent(Script(), name="wordy", runtime=runtime).run("go", key="finished").text == LARGE
        finish(runtime, "first")
    machine.stop()

    back = tmp_path / "back"
    exported = ctl("cluster", "export", join.url, back)
    assert exported["names"] == {"shared:default": OWN} and "is running" not in exported["warning"]
    assert ctl("history", "second", "--state-dir", back)["steps"][: len(history)] == history
    assert {path.stat().st_mode & 0o077 for path in (back, *back.iterdir())} == {0}
    with Runtime(back) as runtime:
        finish(runtime, "second")
        assert {run.key: run.ending for run in runtime.runs()} == dict.fromkeys(
            ("finished", "first", "second"), "done"
        )


@pytest.mark.parametrize("name", [FIRST_RELEASE, "shop-2.tar.xz", "shop-3.tar.xz"])
def test_a_folder_of_each_format_goes_on_in_a_cluster(name, join, tmp_path):
    before = files(unpack(name, tmp_path))
    imported = ctl("cluster", "import", tmp_path / "state", join.url)
    assert imported["names"] == {"shared:shop": "shared:shop"} and imported["clients"] == 0
    assert files(tmp_path) == before and "No namespace became shared:default" in imported["warning"]
    with Runtime(socket=join("--namespace=shop").socket) as runtime:
        go_on(runtime, tmp_path, lost=shop.BUDGET.reserve if name == "shop-3.tar.xz" else 0)


@pytest.mark.parametrize("name", ["cluster-1.sql.xz"])
def test_a_dump_of_each_version_of_the_schema_goes_on(name, postgres, tmp_path):
    unpack(cluster.SHOP, tmp_path)  # For the log of what its tools have done.
    dump = lzma.decompress((FIXTURES / name).read_bytes())
    url = postgres.url(cluster.SCHEMA)
    subprocess.run(["psql", "-qX", "-v", "ON_ERROR_STOP=1", url.partition("?")[0]], input=dump, check=True)
    with (
        Machine(url, "--namespace=shop") as machine,
        Runtime(socket=machine.await_leader().socket) as runtime,
    ):
        assert runtime.store.read_all("note") == cluster.NOTE
        go_on(runtime, tmp_path, lost=shop.BUDGET.reserve)


def test_old_payloads_are_taken_in_as_a_runtime_takes_them(postgres, tmp_path, monkeypatch):
    def contents(folder):
        with closing(sqlite3.connect(folder / "store.sqlite")) as database:
            runs = "key, agent, ending, reason, turn, steps, tool_calls, input_tokens, output_tokens, cost"
            return [
                sorted(database.execute(query))
                for query in (
                    f"SELECT {runs} FROM runs",
                    "SELECT key, head.name, coalesce(piece.name, ''), coalesce(piece.data, head.data)"
                    " FROM keys JOIN payloads AS head ON head.owner = keys.id"
                    " LEFT JOIN payloads AS piece ON piece.owner = head.pieces",
                )
            ]

    folder, url = unpack(FIRST_RELEASE, tmp_path) / "state", postgres.url()
    with closing(sqlite3.connect(tmp_path / OLD_STORE)) as database, database:
        rows = ("large", "data", LARGE.encode()), ("damaged", "start", b"{")
        database.executemany("INSERT INTO payloads VALUES (?, ?, ?)", rows)
    ctl("cluster", "import", folder, url)
    ctl("cluster", "export", url, tmp_path / "back")
    monkeypatch.setattr(subprocess, "Popen", shop.SharingPopen)
    Runtime(folder).close()
    runs, payloads = contents(folder)
    assert len(runs) == 10 and contents(tmp_path / "back") == [runs, payloads]


def test_what_a_worker_held_in_a_backup_is_handed_out_again(join, tmp_path):
    def take_work(client):
        client.serve("makers", 1)
        return until(lambda: [one.effect for one in client.wait(PATIENCE_S) if one.call])

    with Daemon(folder=tmp_path / "state") as daemon, Client(daemon) as owner, Client(daemon) as worker:
        daemon.load("job.toml", JOB)
        owner.open("a", "job", keep=True)
        assert take_work(worker) == ["make"]
        assert ctl("--folder", tmp_path / "state", "backup", tmp_path / "copy")["clients"] == 2
    assert ctl("cluster", "import", tmp_path / "copy", join.url)["clients"] == 0
    with Client(join().socket) as worker:
        assert take_work(worker) == ["make"]


def test_namespaces_are_never_merged(folder, postgres, tmp_path):
    daemon = [CTL.with_name("agentgpud"), "--engine=cpu", "--until-stdin-closes", "--state-dir", folder]
    daemon += ["--socket", tmp_path / "socket", f"--share=default={os.geteuid()}"]
    with subprocess.Popen(daemon, stdin=subprocess.PIPE):
        until((tmp_path / "socket").exists)
        ctl("--socket", tmp_path / "socket", "load", "budget")
    url = postgres.url()
    assert "would both become shared:default" in ctl.text("cluster", "import", folder, url, code=1)
    assert "is not a name" in ctl.text("cluster", "import", folder, url, "--namespace", "a b", code=2)

    others = f"shared:uid-{os.geteuid()}"
    names = ctl("cluster", "import", folder, url, "--namespace", "mine", "--user", "54321")["names"]
    assert names == {OWN: others, "shared:default": "shared:default"}
    names = ctl("cluster", "export", url, tmp_path / "a", "--namespace", "mine")["names"]
    assert names == {others: OWN, "shared:default": "shared:default"}
    assert ctl("cluster", "export", url, tmp_path / "b")["names"] == {others: others, "shared:default": OWN}


def test_what_is_in_use_or_has_state_is_refused(folder, join, tmp_path):
    def refusal(*arguments):
        return ctl.text("cluster", *arguments, code=1)

    assert "is not a state folder" in refusal("import", tmp_path, join.url)
    with Runtime(folder):
        assert "a daemon is using" in refusal("import", folder, join.url)
    assert "there is no cluster" in refusal("export", join.url, tmp_path / "back")
    machine = join()
    assert "Stop all its machines" in refusal("import", folder, join.url)
    machine.stop()
    imported = ctl("cluster", "import", folder, join.url)
    assert "already has sessions" in refusal("import", folder, join.url)

    before = files(folder)
    assert "is not empty" in refusal("export", join.url, folder) and files(folder) == before
    assert counts(ctl("cluster", "export", join.url, tmp_path / "back")) == counts(imported)
    (folder / "own-store").touch()
    assert "store of its own" in refusal("import", folder, join.url)


def test_an_interrupted_copy_opens_nowhere_and_can_be_made_again(
    folder, join, postgres, tmp_path, monkeypatch
):
    join().stop()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with locked(postgres, join.url, "store_pages IN SHARE MODE") as await_writer:
        killed = ctl.start("cluster", "import", folder, join.url)
        await_writer()

        def expiry():
            return postgres.sql(f"SELECT expires FROM {schema_of(join.url)}.lease")

        first = expiry()
        until(lambda: expiry() != first)
        assert "an import holds the lease" in ctl.text("cluster", "status", join.url, code=1)
        killed.kill()
        killed.communicate()
    postgres.sql(f"UPDATE {schema_of(join.url)}.lease SET expires = now()")

    assert "import was interrupted" in ctl.text("cluster", "status", join.url, code=1)
    assert "has not finished" in ctl.text("cluster", "export", join.url, tmp_path / "back", code=1)
    with Machine(join.url) as machine:
        assert machine.process.wait(PATIENCE_S) == 1 and "cluster import` again" in machine.log()
    imported = ctl("cluster", "import", folder, join.url)

    with locked(postgres, join.url, "store_log") as await_reader:
        killed = ctl.start("cluster", "export", join.url, tmp_path / "back")
        await_reader()
        killed.send_signal(signal.SIGKILL)
        killed.communicate()
    assert "interrupted" in ctl.text("journal", "verify", tmp_path / "back", code=1)
    assert counts(ctl("cluster", "export", join.url, tmp_path / "back")) == counts(imported)


def test_an_export_of_a_running_cluster_is_of_one_moment(join, postgres, tmp_path):
    """The store is rewritten between the export's first reading of the pages and its last statement."""
    with Runtime(socket=join("--journal-slack-kb=4", lease_ms=10_000).socket) as runtime:
        numbers, finished = count(), []

        def run_some():
            for _ in range(8):
                key = str(next(numbers))
                assert Agent(Script(key + LARGE), name="wordy", runtime=runtime).run("go", key=key).ok
                finished.append(key)

        run_some()
        back = tmp_path / "back"
        with locked(postgres, join.url, "store_pages") as await_reader:
            export = ctl.start("cluster", "export", join.url, back)
            until(back.exists)
            await_reader()
            export.send_signal(signal.SIGSTOP)
        run_some()
        before = list(finished)
        busy = threading.Thread(target=run_some)
        busy.start()
        export.send_signal(signal.SIGCONT)
        assert "the cluster is running" in export.communicate(timeout=PATIENCE_S)[0]
        busy.join()
    assert len(finished) == 24
    with Runtime(back) as runtime:
        agent = Agent(Script(), name="wordy", runtime=runtime)
        assert all(agent.run("go", key=key).text == key + LARGE for key in before)
