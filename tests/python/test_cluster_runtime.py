"""`Runtime(url)`: this machine's daemon, who shares it, and what is refused."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from agentgpu import Agent, Client, InvalidError, NoDaemonError, Runtime, SqliteStore
from agentgpu._daemon import discovery
from clusters import PASSWORD, free_port
from scripted import PATIENCE_S, daemon_pid, kill_daemon, outcomes, until
from serving import ALL_DEEDS, Shop
from tally import PACKAGE

HOST = """
import sys
from agentgpu import Agent

print(Agent(lambda request: "hello", name="host").run("?", key="first").text, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def url(postgres, monkeypatch, tmp_path):
    monkeypatch.setenv("AGENTGPU_ADVERTISE", "127.0.0.1:0")
    monkeypatch.chdir(tmp_path)
    yield postgres.url()
    assert not list(tmp_path.iterdir())


def answer(runtime, key=None):
    return Agent(lambda _: "fine", name="plain", runtime=runtime).run("?", key=key).text


def command_of(runtime):
    return Path(f"/proc/{daemon_pid(runtime.socket)}/cmdline").read_text().split("\0")


def test_runs_outlast_the_daemon_and_the_url_is_only_in_its_environment(url, monkeypatch):
    monkeypatch.setenv("AGENTGPU_SOCKET", "elsewhere.sock")
    with Runtime(url, lease=2.5, advertise="127.0.0.2:0") as runtime:
        assert answer(runtime, "k") == "fine"
        command = command_of(runtime)
        assert {"--cluster=-", "--lease-ms=2500", "--advertise=127.0.0.2:0"} <= set(command)
        assert PASSWORD not in f"{command} {runtime.socket}" and "AGENTGPU_CLUSTER" not in os.environ
        pid = daemon_pid(runtime.socket)
    assert not os.path.exists(f"/proc/{pid}")
    with Runtime(url.replace("postgresql:", "postgresql+psycopg:") + "\n") as runtime:
        assert runtime.get("k").text == "fine"


def test_only_runtimes_that_join_alike_share_a_daemon(url):
    with Runtime(url) as first, Runtime(url) as second:
        assert first.socket == second.socket and answer(first, "k")
        with Runtime(url, namespace="other", never_lead=True) as other:
            assert "--never-lead" in command_of(other)
            assert second.get("k") and not other.get("k")
        with pytest.raises(NoDaemonError, match="password authentication failed") as refused:
            Runtime(url.replace(PASSWORD, "wrong-guess"))
        assert "wrong-guess" not in str(refused.value)


def test_the_default_runtime_joins_and_the_end_of_its_process_fails_no_run_of_another(url):
    shop = Shop()
    environment = os.environ | {"AGENTGPU_CLUSTER": url, "PYTHONPATH": str(PACKAGE.parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOST], env=environment, **pipes) as host:
        assert host.stdout.readline() == "hello\n"
        with Runtime(url) as runtime:
            pid = daemon_pid(runtime.socket)
            with shop.holding("refund"):
                run = shop.agent(runtime, "guest").start("?")
                until(lambda: "refund" in shop.of("guest"))
                host.stdin.close()
                assert host.wait(PATIENCE_S) == 0
            assert outcomes(run.result(PATIENCE_S)) == ["succeeded", "succeeded"]
            assert daemon_pid(runtime.socket) != pid and runtime.get("first").text == "hello"
    assert shop.of("guest") == ALL_DEEDS


def test_a_forked_child_goes_on_once_its_parent_has_closed(url):
    with Runtime(url) as runtime:
        assert answer(runtime)
        closed, closing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.close(closing)
                os.read(closed, 1)
                answer(runtime, "child")
                runtime.close()
            finally:
                os._exit(0)
    os.close(closing)
    os.close(closed)
    os.waitpid(child, 0)
    with Runtime(url) as runtime:
        assert runtime.get("child").text == "fine"


def test_a_daemon_that_is_killed_is_started_again(url):
    shop = Shop()
    with Runtime(url, lease=1) as runtime:
        with shop.holding("refund"):
            run = shop.agent(runtime, "here").start("?")
            until(lambda: "refund" in shop.of("here"))
            kill_daemon(runtime.socket)
        assert outcomes(run.result(PATIENCE_S)) == ["succeeded", "succeeded"]


def test_the_daemon_says_what_is_wrong(url, postgres):
    for wrong, options, cause in [
        (postgres.url(port=free_port()), {}, "Connection refused"),
        (url.replace("/app?", "/absent?"), {}, '"absent" does not exist'),
        (url + "&colour=red", {}, "URL is not valid"),
        (url, {"advertise": "127.0.0.1:port"}, "--advertise"),
    ]:
        with pytest.raises(NoDaemonError, match=cause) as refused:
            Runtime(wrong, **options)
        assert PASSWORD not in str(refused.value)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda url: Runtime(Path(url)), "a folder is a path"),
        (lambda url: Runtime(url.replace("postgresql", "mysql")), "begins with postgresql://"),
        (lambda url: Runtime(f'"{url}"'), "a folder is a path"),
        (lambda url: Runtime(f"jdbc:{url}"), "a folder is a path"),
        (lambda _: Runtime(f"host=127.0.0.1 password={PASSWORD}"), "a folder is a path"),
        (lambda url: Runtime(socket=url), "a socket is a path"),
        (Client, "a socket is a path"),
        (SqliteStore, "file is a path"),
        (lambda url: Runtime(url, socket="s"), "not both"),
        (lambda _: Runtime("state", namespace="a"), "need a cluster's URL"),
        (lambda url: Runtime(url, lease=5000), "0.2 to 60 seconds"),
        (lambda url: Runtime(url, never_lead="no"), "True or False"),
        (lambda url: Runtime(url, namespace=""), "not empty"),
        (lambda url: Runtime(url + "\0"), "NUL"),
    ],
)
def test_a_misplaced_url_or_a_bad_option_is_refused(url, make, cause):
    with pytest.raises(InvalidError, match=cause) as refused:
        make(url)
    assert PASSWORD not in str(refused.value)


@pytest.mark.parametrize("name", ["AGENTGPU_CLUSTER", "AGENTGPU_NEVER_LEAD", "AGENTGPU_LEASE_MS"])
def test_a_bad_variable_is_named(url, monkeypatch, name):
    monkeypatch.setenv("AGENTGPU_CLUSTER", url)
    monkeypatch.setenv(name, "rubbish")
    with pytest.raises(InvalidError, match=name):
        discovery.Daemon()


def test_a_folder_that_others_can_open_is_not_used(url, monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("run")
    (home / "agentgpu-clusters").mkdir()
    (home / "agentgpu-clusters").chmod(0o777)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
    with pytest.raises(NoDaemonError, match="only this user can open"):
        Runtime(url)


def test_the_environments_cluster_takes_options_and_is_found_by_agentgpuctl(url, monkeypatch):
    monkeypatch.setenv("AGENTGPU_CLUSTER", url.replace("postgresql:", "postgresql+psycopg:"))
    script = "from agentgpu._daemon import commands; commands.agentgpuctl()"
    with Runtime() as usual, Runtime(namespace="other") as other:
        Agent(lambda _: "hello", runtime=usual).run("?", key="of-the-usual")
        assert other.get("of-the-usual") is None
        for command, words in (["runs"], "of-the-usual"), (["cluster", "status"], "leader"):
            assert words in subprocess.check_output([sys.executable, "-c", script, *command], text=True)
