"""An operator's commands and the metrics, on a machine that does not lead."""

import json
import os
import re
import select
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import pytest
from agentgpu import Agent, Runtime, flow, receive
from clusters import PASSWORD, Machine, Postgres, schema_of
from operated import AWKWARD, Operator, asked, refunder
from scripted import CTL, PATIENCE_S, Script, until
from tally import SHARDS

ROOT = Path(__file__).parents[2]
HOUR_S = 3600
METRICS = "--metrics=127.0.0.1:0"
AN_HOUR_BEHIND = {
    "LD_PRELOAD": "/usr/$LIB/faketime/libfaketimeMT.so.1",
    "FAKETIME": f"-{HOUR_S}",
    "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    "FAKETIME_FORCE_MONOTONIC_FIX": "0",
}
ctl = Operator()


def at(machine):
    return Operator("--socket", machine.socket)


def booted_an_hour_earlier():
    """Where a time namespace is not allowed, the machines share their clock."""
    prefix = "unshare", "--user", "--map-current-user", "--time", f"--monotonic={HOUR_S}"
    return prefix if subprocess.call([*prefix, "true"]) == 0 else ()


@pytest.fixture(scope="module")
def machines(postgres):
    url = postgres.url()
    with ExitStack() as stack:

        def start(*flags, prefix):
            machine = Machine(url, SHARDS, METRICS, *flags, lease_ms=5000, prefix=prefix)
            return stack.enter_context(machine).await_leader()

        leader = start(prefix=booted_an_hour_earlier())
        relay = start("--never-lead", prefix=("env", *map("=".join, AN_HOUR_BEHIND.items())))
        until(lambda: all(at(one)("status")["cluster"]["machines"] == 2 for one in (leader, relay)))
        until(lambda: all(one["in_touch"] for one in ctl("cluster", "status", url)["machines"]))
        yield leader, relay


@pytest.fixture
def operator(machines, monkeypatch):
    """On the relay, whose date is wrong."""
    for name, value in AN_HOUR_BEHIND.items():
        monkeypatch.setenv(name, value)
    return at(machines[1])


@pytest.fixture
def runtime(machines):
    with Runtime(socket=machines[1].socket) as opened:
        yield opened


def scrape(machine):
    url = re.search(r"serving metrics at (\S+)", machine.log())[1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE_S) as answer:
        lines = [line.rpartition(" ") for line in answer.read().decode().splitlines() if line[0] != "#"]
    return {name: float(value) for name, _, value in lines}


def grades(machine, code=0):
    return {one["check"]: one["grade"] for one in at(machine)("doctor", code=code)["findings"]}


def test_status_is_the_same_by_url_environment_and_daemon(machines, monkeypatch):
    leader, relay = machines
    reports = [ctl("cluster", "status", leader.url), at(relay)("cluster", "status")]
    monkeypatch.setenv("AGENTGPU_CLUSTER", leader.url)
    reports += ctl("cluster", "status"), ctl("cluster", "status", "-")
    address = re.search(r", as (\S+)", leader.log())[1]
    for report in reports:
        assert (report["leader"], report["term"], report["lease_ms"]) == (address, 1, 5000)
        assert 0 < report["lease_left_ms"] <= 5000 and min(report["journal_bytes"], report["store_bytes"]) > 0
        rows = [(one["role"], one["address"], one["in_touch"], one["problem"]) for one in report["machines"]]
        assert rows == [("leader", address, True, None), ("relay", None, True, None)]
        assert {one["version"] for one in report["machines"]} == {ctl.text("--version").split()[1]}
        assert ["only one machine may lead" in warning for warning in report["warnings"]] == [True]
        assert PASSWORD not in json.dumps(report)


def test_the_databases_text_stays_text_and_a_loss_is_shown_everywhere(join, postgres):
    machine, schema = join(METRICS), schema_of(join.url)
    postgres.sql(
        f"INSERT INTO {schema}.machines SELECT 7, t, t, t, now(), now(), 0, t FROM text($${AWKWARD}$$) t",
        f"UPDATE {schema}.cluster SET lost_commits = now()",
    )
    text = ctl.text("cluster", "status", join.url)
    assert text.count("\\u001b") == 4 and not set(text) & set("\x1b\x07\x9b\u202e")
    assert "lost commits" in text
    report = ctl("cluster", "status", join.url)
    assert (report["machines"][-1]["role"], report["machines"][-1]["problem"]) == ("gone", AWKWARD)

    until(lambda: at(machine)("status")["cluster"]["lost_commits_ms"] == report["lost_commits_ms"])
    assert grades(machine)["lost_commits"] == "warning"
    assert "has lost commits" in at(machine).text("top", "--interval", "100ms")
    seconds = scrape(machine)["agentgpu_cluster_lost_commits_timestamp_seconds"]
    assert seconds == pytest.approx(report["lost_commits_ms"] / 1000, abs=1)


def test_a_url_shows_in_no_process_list_or_error(postgres, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        process = ctl.start("cluster", "status", postgres.url(port=silent.getsockname()[1]))
        silent.settimeout(PATIENCE_S)
        with silent.accept()[0]:
            arguments = Path(f"/proc/{process.pid}/cmdline").read_text()
    assert "status" in arguments and PASSWORD not in arguments + process.communicate()[0]

    url = postgres.url()
    for code, cause, *arguments in (
        (1, "there is no cluster at", "cluster", "status", url),
        (1, "password authentication failed", "cluster", "status", url.replace(PASSWORD, PASSWORD * 2)),
        (1, "must begin with postgresql://", "cluster", "status", f"host=127.0.0.1 password={PASSWORD}"),
        (2, "FOLDER is a URL", "cluster", "import", url, tmp_path),
        (2, "FOLDER is a URL", "cluster", "export", tmp_path, url),
        (2, "is not set", "cluster", "export", "-", tmp_path),
        (2, "not expected", "cluster", "status", url, url),
        (2, "unknown command", "cluster", url),
        (2, "One of status", "cluster"),
        (2, "--socket of any", "runs", f"--folder={url}"),
        (2, "--socket of any", "--socket", url, "status"),
        (2, "--socket of any", "backup", url),
    ):
        error = ctl.text(*arguments, code=code)
        assert cause in error and PASSWORD not in error


def test_a_relay_shows_the_leaders_figures_on_its_own_clock(machines, runtime):
    leader, relay = machines
    assert Agent(Script("done"), name="counted", runtime=runtime).run("go").ok
    status = until(lambda: (found := at(relay)("status"))["counters"]["applied"] and found)
    assert status["pid"] == relay.process.pid and "state_dir" not in status
    assert 0 <= status["uptime_ms"] < HOUR_S * 500 and -100 < status["heartbeat_age_ms"] < HOUR_S * 500
    assert (status["cluster"]["is_leader"], at(leader)("status")["cluster"]["is_leader"]) == (False, True)
    clients = at(relay)("clients")["clients"]
    assert clients and all(-100 < one["attached_ms"] < HOUR_S * 500 and not one["process"] for one in clients)
    assert "2 machines  1 may lead" in at(relay).text("top", "--interval", "100ms")
    assert "2, of which 1 may lead" in at(relay).text("status")
    found = grades(relay)
    assert (found["daemon"], found["leader"], found["candidates"]) == ("ok", "ok", "warning")
    assert "disk" not in found


def test_only_the_leader_serves_the_engines_metrics(machines):
    leader, relay = map(scrape, machines)
    own = {name for name in relay if name.startswith("agentgpu_") and not name.startswith("agentgpu_info")}
    assert own == {name for name in leader if name.startswith("agentgpu_cluster_")}
    assert "agentgpu_sessions" in leader and "agentgpu_journal_bytes" in leader
    assert [one["agentgpu_cluster_is_leader"] for one in (leader, relay)] == [1, 0]
    assert [one["agentgpu_cluster_machines"] for one in (leader, relay)] == [2, 2]

    def named_in(*paths):
        return set(re.findall(r"agentgpu_cluster_\w+", "".join((ROOT / path).read_text() for path in paths)))

    assert named_in("docs/reference/metrics.md") == own
    assert named_in("packaging/monitoring/alerts.yml", "packaging/monitoring/dashboard.json") <= own


def test_runs_are_listed_and_answered_by_the_databases_date(operator, runtime):
    approved, denied, cancelled = (refunder(runtime).start("go", key=key) for key in "abc")
    ids = [asked(run).id for run in (approved, denied, cancelled)]
    assert sorted(one["id"] for one in operator("approvals")["approvals"]) == sorted(ids)
    assert operator("approve", ids[0])["approved"] and operator("deny", ids[1])["denied"]
    assert operator("cancel", "c")["cancelled"]
    endings = [run.result(PATIENCE_S).ending for run in (approved, denied, cancelled)]
    assert endings == ["done", "done", "cancelled"]
    assert "refunded 250" in operator.text("run", "a")
    assert operator("runs", "--key", "a", "--until", "0s")["count"] == 1
    assert operator("runs", "--key", "a", "--until", "30min")["count"] == 0
    assert operator("runs", "--key", "a", "--until", "0s", "--sum", "agent")["total"]["runs"] == 1

    waiting = flow(name="waiting", runtime=runtime)(lambda: receive("word")).start(key="flow")
    until(lambda: operator("run", "flow")["steps"])
    assert operator("signal", "flow", "other")["sent"]
    assert operator("signal", "flow", "word", '"postgresql://data"')["sent"]
    assert waiting.result(PATIENCE_S).output == "postgresql://data"
    stamp = json.loads(runtime.store.read("flow", "message 1"))["at"]
    assert stamp / 1000 == pytest.approx(time.time(), abs=HOUR_S / 2)


def test_programs_and_sessions_are_managed_from_a_relay(operator, tmp_path):
    def send(**line):
        command = [CTL, *operator._target, "send"]
        return json.loads(
            subprocess.run(command, input=json.dumps(line).encode(), capture_output=True, check=False).stdout
        )

    def programs():
        return [one["program"] for one in operator("programs")["programs"] if one["current"]]

    source = (ROOT / "program/presets/tool_loop.toml").read_text()
    (tmp_path / "mine.toml").write_text(source.replace('name = "tool_loop"', 'name = "mine"'))
    assert operator("load", tmp_path / "mine.toml")["new"] and "mine" in programs()
    assert operator("graph", "--loaded", "mine")["program"] == "mine"
    assert send(session="s", open="mine")["status"] == "applied"
    assert [one["session"] for one in operator("sessions", "--prefix", "s")["sessions"]] == ["s"]
    assert operator("session", "s")["program"] == "mine"
    assert operator.text("sessions", "--prefix", "none") == "no sessions\n"
    assert operator("budgets")["budgets"] == [] and "queues" in operator("queues")

    assert operator("drain", "--no-wait")["programs"]["mine"] == 1
    assert send(session="t", open="mine")["status"] == "refused"
    assert operator("drain", "--cancel") == {"draining": False}

    tail = operator.start("tail", "s", "--limit", "1", "--json")
    until(lambda: send(session="s", resume=True) and select.select([tail.stdout], [], [], 0)[0])
    seen = datetime.fromisoformat(json.loads(tail.communicate()[0])["time"])
    assert seen.timestamp() == pytest.approx(time.time(), abs=HOUR_S / 2)
    assert operator("unload", "mine")["version"] == 1 and "mine" not in programs()
    assert operator("bench", "--sessions", "10", "--seconds", "0.05")["events"] > 0

    assert "cluster export" in operator.text("history", "s", code=1)
    assert "cluster export" in operator.text("backup", tmp_path / "copy", code=1)
    assert not (tmp_path / "copy").exists()


def test_a_machine_without_a_leader_says_so(join):
    with Machine(join.url, METRICS, "--never-lead") as relay:
        until(lambda: at(relay)("status")["cluster"]["machines"] == 1)
        assert "yet to hear from a leader" in at(relay).text("status")
        assert "yet to hear from a leader" in at(relay).text("top", code=3)
        assert "yet to hear from a leader" in at(relay).text("programs", code=3)
        assert at(relay)("cluster", "status", code=1)["leader"] is None
        assert grades(relay, code=1)["leader"] == "problem"
        assert scrape(relay)["agentgpu_cluster_has_leader"] == 0

        leader = join()
        until(lambda: "engine" in at(relay)("status"))
        leader.stop(signal.SIGKILL)
        until(lambda: "no leader" in at(relay)("status").get("warning", ""))
        assert "NO LEADER" in at(relay).text("top", "--interval", "100ms")
        assert "no leader" in at(relay)("programs")["warning"]
        assert grades(relay, code=1)["daemon"] == "ok"


def test_an_asynchronous_standby_and_a_lost_database_are_found():
    with Postgres() as primary, Postgres(primary=primary), Machine(primary.url(), METRICS) as machine:
        until(lambda: at(machine)("status")["cluster"]["asynchronous_standby"])
        assert grades(machine.await_leader())["standby"] == "warning"
        assert at(machine)("cluster", "status")["asynchronous_standby"]
        primary.kill()
        until(lambda: scrape(machine)["agentgpu_cluster_has_database"] == 0)
        assert grades(machine, code=1)["database"] == "problem"
        assert "NO DATABASE" in at(machine).text("top", "--interval", "100ms")
        assert "Connection refused" in at(machine).text("cluster", "status", code=1)


def test_doctor_finds_that_libpq_is_missing(tmp_path, monkeypatch):
    def found(code):
        findings = ctl("doctor", "--socket", tmp_path / "none", code=code)["findings"]
        return [(one["grade"], "libpq5" in one["advice"]) for one in findings if one["check"] == "libraries"]

    assert found(0) == []
    (tmp_path / "libpq.so.5").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert found(0) == [("note", True)]
    monkeypatch.setenv("AGENTGPU_CLUSTER", "postgresql://127.0.0.1:1/app")
    assert found(1) == [("problem", True)]
    assert "libpq5" in ctl.text("cluster", "status", code=1)


def test_the_drop_in_starts_a_machine_with_the_shipped_config(postgres, tmp_path):
    unit = (ROOT / "systemd/cluster.conf").read_text().replace("\\\n", "").replace("$$", "$")
    url = postgres.url()
    (tmp_path / "cluster-url").write_text(url + "\n")
    (tmp_path / "programs").mkdir()
    config = (ROOT / "systemd/agentgpud.toml").read_text()
    config = re.sub("/etc/agentgpu|/var/lib", str(tmp_path), config)
    (tmp_path / "agentgpud.toml").write_text(config + f'socket = "{tmp_path}/socket"\nengine = "cpu"\n')
    unit = re.sub("/etc/agentgpu|/run/credentials/agentgpu.service", str(tmp_path), unit)
    flags = re.search('Environment="CLUSTER=(.*)"', unit)[1].replace(":7447", "127.0.0.1:0")
    environment = os.environ | {"CLUSTER": flags, "PATH": f"{CTL.parent}:{os.environ['PATH']}"}
    start, check = (re.search(f"{key}=(.+)", unit)[1] for key in ("ExecStart", "ExecReload"))
    subprocess.run(check, shell=True, env=environment, check=True)
    with subprocess.Popen(f"exec {start}", shell=True, env=environment) as service:
        try:
            until(lambda: subprocess.call([CTL, "cluster", "status", url]) == 0)
        finally:
            service.terminate()
    assert service.returncode == 0 and not (tmp_path / "agentgpu").exists()
