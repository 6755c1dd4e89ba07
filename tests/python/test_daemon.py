"""Which daemon a program gets, and the life of a private one."""

import os
import select
import signal
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from agentgpu import _native
from agentgpu._daemon import commands, discovery, hosts, presets
from agentgpu._daemon.commands import BIN
from agentgpu._daemon.discovery import Daemon, _conventional_socket, default_daemon
from agentgpu.client import Client
from agentgpu.errors import ClosedError, InvalidError, NoDaemonError

PATIENCE_S = 60
COUNTER = """
name = "counter"
start = "counting"
vars = { count = 0 }
events = { tick = [] }
states.counting.rules = [{ on = "tick", set = { count = "count + 1" } }]
"""
PRELUDE = """
import os, signal, sys, time
from agentgpu._daemon import discovery
discovery._conventional_socket = lambda: os.environ["XDG_RUNTIME_DIR"] + "/none.sock"
daemon = discovery.Daemon(folder=sys.argv[1] or None)
print(daemon.socket, flush=True)
"""


@pytest.fixture(autouse=True)
def place(monkeypatch):
    """Holds all that a test makes, and the conventional socket. Its path is short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (Path(name) / "tmp").mkdir()
        monkeypatch.delenv("AGENTGPU_SOCKET", raising=False)
        monkeypatch.setenv("XDG_RUNTIME_DIR", name)
        monkeypatch.setenv("TMPDIR", f"{name}/tmp")
        monkeypatch.setenv("PYTHONPATH", str(BIN.parents[1]))
        monkeypatch.setattr(tempfile, "tempdir", f"{name}/tmp")
        monkeypatch.setattr(discovery, "_conventional_socket", lambda: f"{name}/agentgpu.sock")
        monkeypatch.setattr(discovery, "_default", None)
        yield Path(name)


class Listener:
    """The process that listens at a socket. It holds a pidfd, so a signal can't reach any other."""

    def __init__(self, path):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(str(path))
            self.pid, _, _ = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self._fd = os.pidfd_open(self.pid)

    def __del__(self):
        os.close(self._fd)

    def send(self, number):
        signal.pidfd_send_signal(self._fd, number)

    def ends(self, within_s=PATIENCE_S):
        return bool(select.select([self._fd], [], [], within_s)[0])

    def kill(self):
        self.send(signal.SIGKILL)
        assert self.ends()


@contextmanager
def program(code="sys.stdin.read()", folder=""):
    """Runs a program that has made a `daemon`, and gives it and the daemon's socket."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", PRELUDE + code, folder]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as child:
        try:
            path = child.stdout.readline().strip()
            assert path, child.stderr.read()
            yield child, path
        finally:
            child.kill()


@contextmanager
def by_hand(path, *flags):
    command = [BIN / "agentgpud", "--engine", "cpu", "--socket", path, "--until-stdin-closes", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert any(b"listening on" in line for line in child.stderr)
        yield child


def answer(client):
    (decision,) = client.wait(PATIENCE_S)
    assert decision.status == "applied", decision.reason
    return decision


def start_counting(daemon):
    daemon.load("counter.toml", COUNTER)
    client = Client(daemon)
    client.open("key", "counter", keep=True)
    answer(client)
    return client


def tick(client):
    client.event("key", "tick")
    answer(client)
    client.inspect("key")
    return answer(client).inspection.vars["count"]


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_the_daemon_stops_when_its_input_ends_and_not_before(place):
    with by_hand(place / "a.sock") as child:
        child.stdin.write(b"ignored\n" * 100_000)
        child.stdin.flush()
        assert tick(start_counting(Daemon(place / "a.sock"))) == 1
        child.stdin.close()
        assert child.wait(PATIENCE_S) == 0
    assert not (place / "a.sock").exists()


def test_a_configured_daemon_is_used_and_left_running(place, monkeypatch):
    with by_hand(place / "a.sock", "--state-dir", place / "theirs"):
        monkeypatch.chdir(place)
        monkeypatch.setenv("AGENTGPU_SOCKET", "a.sock")
        with Daemon(folder="state") as daemon:
            monkeypatch.chdir("/")
            assert not daemon.is_private
            client = start_counting(daemon)
        assert tick(client) == 1
    assert list((place / "state").iterdir()) == []


def test_a_configured_daemon_that_does_not_answer_is_an_error(place, monkeypatch):
    monkeypatch.setenv("AGENTGPU_SOCKET", str(place / "variable.sock"))
    with pytest.raises(NoDaemonError, match=r"variable\.sock"):
        Daemon(folder=place / "state")
    with pytest.raises(NoDaemonError, match=r"argument\.sock"):
        Daemon(place / "argument.sock")


def test_the_conventional_daemon_is_used_while_it_answers_unless_there_is_a_folder(place):
    with by_hand(place / "agentgpu.sock") as child:
        with Daemon() as daemon, Daemon(folder=place / "state") as durable:
            assert (daemon.socket, daemon.is_private) == (str(place / "agentgpu.sock"), False)
            assert durable.is_private
        child.kill()
    with Daemon() as daemon:
        assert daemon.is_private


def test_the_conventional_socket_is_where_the_daemon_puts_it(place, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert _conventional_socket() == f"{place}/agentgpu/agentgpu.sock"
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert _conventional_socket() == "/run/agentgpu/agentgpu.sock"


def test_a_private_daemon_is_silent_and_private_and_leaves_nothing(place, capfd):
    descriptors = set(os.listdir("/proc/self/fd"))
    with Daemon() as daemon:
        daemon.load("counter.toml", COUNTER)
        assert mode_of(daemon.socket) == 0o600
        listener = Listener(daemon.socket)
    assert listener.ends(within_s=0)
    del listener
    assert list((place / "tmp").iterdir()) == []
    assert set(os.listdir("/proc/self/fd")) <= descriptors
    assert capfd.readouterr() == ("", "")
    with pytest.raises(ClosedError):
        daemon.load("counter.toml", COUNTER)


def test_threads_share_one_default_daemon_until_it_is_closed():
    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(lambda _: default_daemon(), range(4)))
    with first:  # The thread that started it has ended.
        assert tick(start_counting(first)) == 1
    with default_daemon() as second:
        assert tick(start_counting(second)) == 1


def test_ctrl_c_leaves_the_program_its_daemon_until_it_exits(place):
    code = f"""
try:
    print("waiting", flush=True)
    time.sleep(600)
except KeyboardInterrupt:
    print(daemon.load("counter.toml", {COUNTER!r}))
"""
    with program(code) as (child, path):
        listener = Listener(path)
        assert os.getsid(listener.pid) == listener.pid
        child.stdout.readline()
        os.killpg(child.pid, signal.SIGINT)
        assert child.communicate(timeout=PATIENCE_S) == ("('counter', 1)\n", "")
    assert listener.ends(within_s=0)
    assert list((place / "tmp").iterdir()) == []


@pytest.mark.parametrize("folder", ["", "state"])
def test_forked_children_neither_stop_the_daemon_nor_keep_it_alive(place, folder):
    code = """
if (pid := os.fork()) == 0:
    sys.exit()
os.waitpid(pid, 0)
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
"""
    with program(code, folder and place / folder) as (child, path):
        assert child.stdout.readline() == "forked\n"
        assert tick(start_counting(Daemon(path))) == 1
        listener = Listener(path)
        child.kill()
        assert listener.ends()
        if folder:
            with Daemon(folder=place / folder) as daemon:  # The child holds no lock either.
                assert tick(Client(daemon)) == 2


def test_a_forked_child_takes_over_a_folder_that_it_uses(place):
    code = """
if os.fork() == 0:
    daemon.connect(lambda socket: print("forked", flush=True))
sys.stdin.read()
"""
    with program(code, place / "state") as (child, path):
        child.stdout.readline()
        client = start_counting(Daemon(path))
        listener = Listener(path)
        child.kill()
        assert listener.ends()
        assert tick(client) == 1
        listener = Listener(path)
        child.stdin.close()
        assert listener.ends()


@pytest.mark.parametrize("name", ["new/state", "é -" * 50])
def test_a_folder_keeps_its_sessions(place, name):
    folder = place / name
    with Daemon(folder=folder) as daemon:
        assert tick(start_counting(daemon)) == 1
        assert (mode_of(folder), mode_of(folder / "agentgpu.sock")) == (0o700, 0o600)
    assert any(folder.glob("journal-*"))
    with Daemon(folder=folder) as daemon:
        assert tick(Client(daemon)) == 2


def test_a_killed_daemon_is_started_again_and_its_clients_go_on(place):
    with Daemon(folder=place / "state") as daemon:
        client = start_counting(daemon)
        for kills in range(1, 2 * hosts.FAILURES_MAX):
            Listener(daemon.socket).kill()
            assert tick(client) == kills


def test_those_who_share_a_folder_take_over_in_turn(place):
    with program(folder=place / "state") as (host, path), ExitStack() as stack:
        first = Listener(path)
        daemons = [stack.enter_context(Daemon(folder=place / "state")) for _ in range(3)]
        assert {Listener(daemon.socket).pid for daemon in daemons} == {first.pid}
        client = start_counting(daemons[-1])
        host.kill()
        assert first.ends()
        for count, daemon in enumerate(daemons, 1):
            assert tick(client) == count
            daemon.close()
        assert not os.path.exists(path)


def test_many_may_start_on_a_new_folder_at_once(place):
    with ThreadPoolExecutor(6) as pool, ExitStack() as stack:
        daemons = pool.map(lambda _: stack.enter_context(Daemon(folder=place / "state")), range(6))
        assert len({Listener(daemon.socket).pid for daemon in daemons}) == 1


def test_a_start_goes_on_when_the_daemon_of_a_killed_program_has_gone(place):
    with program(folder=place / "state") as (host, path), ThreadPoolExecutor(1) as pool:
        start_counting(Daemon(path))
        old = Listener(path)
        old.send(signal.SIGSTOP)
        try:
            host.kill()
            host.wait()
            starting = pool.submit(Daemon, folder=place / "state")
            wait([starting], timeout=0.2)
        finally:
            old.send(signal.SIGCONT)
        with starting.result(PATIENCE_S) as daemon:
            assert old.ends() and tick(Client(daemon)) == 1


def test_a_host_that_is_stopped_keeps_nobody_from_starting_the_next_daemon(place):
    with program(folder=place / "state") as (host, path), Daemon(folder=place / "state") as guest:
        client = start_counting(guest)
        host.send_signal(signal.SIGSTOP)
        Listener(path).kill()
        assert tick(client) == 1


def test_connect_rides_out_a_daemon_that_is_just_going(place):
    with Daemon(folder=place / "state") as host, Daemon(folder=place / "state") as guest:
        start_counting(host)

        def list_too_late(path):
            host.close()
            return _native.sessions(path, False)

        assert [session.key for session in guest.connect(list_too_late)] == ["key"]


def test_a_daemon_that_cannot_start_is_quoted_and_the_folder_stays_usable(place):
    (place / "state/clients").mkdir(parents=True)
    with pytest.raises(NoDaemonError, match=r"exit code 1:\n(.*\n)*agentgpud: .* has lost its journal"):
        Daemon(folder=place / "state")
    (place / "state/clients").rmdir()
    with Daemon(folder=place / "state") as daemon:
        assert tick(start_counting(daemon)) == 1


def test_a_daemon_that_keeps_failing_is_given_up_until_it_is_asked_for(place, monkeypatch, caplog):
    (place / "agentgpud").write_text("#!/bin/sh\necho >>starts\necho 'agentgpud: no luck' >&2\nexit 1\n")
    (place / "agentgpud").chmod(0o755)
    threads = set(threading.enumerate())
    with Daemon(folder=place / "state") as daemon:
        (keeper,) = set(threading.enumerate()) - threads
        client = start_counting(daemon)
        monkeypatch.setattr(commands, "BIN", place)
        Listener(daemon.socket).kill()
        keeper.join(PATIENCE_S)
        assert (place / "state/starts").read_text() == "\n" * hosts.FAILURES_MAX
        assert "no luck" in caplog.text
        with pytest.raises(NoDaemonError, match="exit code 1:\nagentgpud: no luck"):
            daemon.load("counter.toml", COUNTER)

        monkeypatch.setattr(commands, "BIN", BIN)
        assert daemon.load("counter.toml", COUNTER) == ("counter", 1)
        Listener(daemon.socket).kill()
        assert tick(client) == 1


def test_a_missing_program_is_named(place, monkeypatch):
    monkeypatch.setattr(commands, "BIN", place)
    with pytest.raises(NoDaemonError, match=f"{place}/agentgpud"):
        Daemon()
    assert list((place / "tmp").iterdir()) == []


def test_what_cannot_be_a_folder_or_an_engine_is_refused(place):
    (place / "file").write_text("kept")
    with pytest.raises(InvalidError, match=f"cannot use '{place}/file' as a folder"):
        Daemon(folder=place / "file")
    with pytest.raises(InvalidError, match="empty"):
        Daemon(folder="")
    with pytest.raises(InvalidError, match="no engine 'gpu'; choose from auto, cuda, cpu"):
        Daemon(engine="gpu")


def test_presets_load_under_their_names():
    with Daemon() as daemon:
        for name in ("budget", "tool_call", "tool_loop"):
            assert daemon.load(name, presets.text(name))[0] == name
    with pytest.raises(InvalidError, match="choose from budget, claim, flow, rate, tool_call, tool_loop"):
        presets.text("../presets/budget")


@pytest.mark.parametrize("name", ["agentgpud", "agentgpuctl"])
def test_a_console_script_becomes_its_program(name):
    command = [sys.executable, "-c", f"from agentgpu._daemon.commands import {name}; {name}()", "--version"]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE_S).startswith(f"{name} ")
