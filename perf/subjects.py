"""Starts what compare.py measures: each subject is a server on one core and a driver on another."""

import json
import os
import select
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

PATIENCE_SECONDS = 300  # For any one answer. Redis takes longest, to open its sessions.
STOP_SECONDS = 10

REDIS_SETTINGS = {
    "port": "0",
    "unixsocketperm": "700",
    "save": "",
    "appendonly": "no",
    "latency-tracking": "no",
    "slowlog-log-slower-than": "-1",
}


class MeasurementError(Exception):
    """The run can't go on. The text says why."""


@dataclass(frozen=True)
class Setup:
    """What all subjects of a run have in common."""

    programs: Path
    folder: Path  # Private, for sockets and logs.
    sessions: int
    server_cpu: int
    client_cpu: int

    def program(self, name: str) -> Path:
        """Find one of our programs."""
        path = self.programs / name
        if not os.access(path, os.X_OK):
            hint = ", with hiredis installed" if name == "perf_redis" else ""
            raise MeasurementError(f"{path} is missing: build it{hint}, or name its folder with --bin")
        return path


@contextmanager
def running(command: Sequence[object], cpu: int, output: int) -> Iterator[subprocess.Popen[str]]:
    """Run a process with all of its threads on one core, and stop it afterwards."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})  # The child inherits it.
    try:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=None if output == subprocess.PIPE else output,
            text=True,
        )
    finally:
        os.sched_setaffinity(0, allowed)
    with process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def listens(path: Path) -> bool:
    """Tell whether a connection to the socket succeeds."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@contextmanager
def serving(command: Sequence[object], cpu: int, path: Path) -> Iterator[int]:
    """Run a server, wait until it listens at `path`, and give its process id."""
    log = path.with_suffix(".log")
    with log.open("w") as output, running(command, cpu, output.fileno()) as server:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not listens(path):
            if server.poll() is not None or time.monotonic() > deadline:
                raise MeasurementError(f"{command[0]} did not start:\n{log.read_text().strip()}")
            time.sleep(0.01)
        yield server.pid


class Driver:
    """A client program that measures when asked to; see driver.hpp."""

    def __init__(self, stack: ExitStack, setup: Setup, name: str, *arguments: object) -> None:
        """Start the program, and wait until its sessions are open."""
        command = [setup.program(name), setup.sessions, *arguments]
        self._name = name
        self._process = stack.enter_context(running(command, setup.client_cpu, subprocess.PIPE))
        self.greeting = self._answer()

    def ask(self, figure: str, seconds: float) -> dict[str, int]:
        """Take one measurement."""
        print(figure, seconds, file=self._process.stdin, flush=True)
        return self._answer()

    def finish(self) -> None:
        """Let the program make its last checks and end."""
        self._process.communicate(timeout=PATIENCE_SECONDS)
        if self._process.returncode != 0:
            raise MeasurementError(f"{self._name} failed")

    def _answer(self) -> dict[str, int]:
        output = self._process.stdout
        if output is None or not select.select([output], [], [], PATIENCE_SECONDS)[0]:
            raise MeasurementError(f"{self._name} gave no answer in {PATIENCE_SECONDS} s")
        line = output.readline()
        if not line:
            raise MeasurementError(f"{self._name} failed")
        answer: dict[str, int] = json.loads(line)
        return answer


@dataclass(frozen=True)
class Subject:
    """A server with its sessions open, and the driver that loads it."""

    driver: Driver
    server_pid: int


def cpu_seconds(pid: int) -> float:
    """Give the user and system time of all of a process's threads."""
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = after_name[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def memory_bytes(pid: int, kind: str) -> int:
    """Give one kind of a process's memory, such as `Rss`, summed over its mappings."""
    lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:"))


def start_floor(stack: ExitStack, setup: Setup) -> Subject:
    """Start the bare rings. Their driver forks its own server."""
    driver = Driver(stack, setup, "perf_floor", setup.server_cpu)
    return Subject(driver, driver.greeting["server_pid"])


@contextmanager
def daemon(setup: Setup, engine: str, sessions_max: int, path: Path) -> Iterator[int]:
    """Run a private agentgpud, and give its process id."""
    command = [setup.program("agentgpud"), "--socket", path, "--engine", engine]
    limits = ["--max-sessions", sessions_max, "--engine-cpu", setup.server_cpu]
    with serving([*command, *limits], setup.server_cpu, path) as pid:
        yield pid


def empty_daemon_bytes(setup: Setup) -> int:
    """Give the resident memory of a daemon with the smallest table, so that all of a real one counts."""
    with daemon(setup, "cpu", 1, setup.folder / "empty.sock") as pid:
        return memory_bytes(pid, "Rss")


def start_agentgpud(stack: ExitStack, setup: Setup, engine: str) -> Subject:
    """Start a daemon, and fill its table."""
    path = setup.folder / "agentgpud.sock"
    pid = stack.enter_context(daemon(setup, engine, setup.sessions, path))
    return Subject(Driver(stack, setup, "perf_agentgpud", path), pid)


def find_redis() -> str:
    """Give the path of redis-server."""
    path = shutil.which("redis-server")
    if path is None:
        raise MeasurementError("redis-server is not installed: install it, or pass --without-redis")
    return path


def start_redis(stack: ExitStack, setup: Setup) -> Subject:
    """Start a private Redis, and open the sessions in it."""
    path = setup.folder / "redis.sock"
    settings = {**REDIS_SETTINGS, "unixsocket": str(path), "dir": str(setup.folder)}
    options = [word for name, value in settings.items() for word in (f"--{name}", value)]
    pid = stack.enter_context(serving([find_redis(), *options], setup.server_cpu, path))
    functions = Path(__file__).with_name("tool_loop.lua")
    return Subject(Driver(stack, setup, "perf_redis", path, functions), pid)
