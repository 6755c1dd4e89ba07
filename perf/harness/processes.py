"""Runs the servers and drivers of a benchmark, and reads what they have used."""

import json
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

TIMEOUT_SECONDS = 300  # For any one answer. Redis takes longest, to open its sessions.

Process = subprocess.Popen[str]


class MeasurementError(Exception):
    """The run can't go on. The text says why."""


def output_of(*command: object) -> str:
    """Run a program that describes something."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise MeasurementError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def wait_until(holds: Callable[[], bool], what: str) -> None:
    """Sleep until something holds."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise MeasurementError(f"waited {TIMEOUT_SECONDS} s for {what}")
        time.sleep(0.02)


@contextmanager
def running(
    command: Sequence[object], cpu: int | None, output: int, libraries: Path | None = None
) -> Iterator[Process]:
    """Run a process, on one core if that is given, and kill it and its children afterwards."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed if cpu is None else {cpu})  # The child inherits it.
    try:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=None if output == subprocess.PIPE else output,
            env=os.environ | {"LD_LIBRARY_PATH": str(libraries)} if libraries else None,
            text=True,
            start_new_session=True,
        )
    finally:
        os.sched_setaffinity(0, allowed)
    with process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@dataclass(frozen=True)
class Server:
    """A process that listens on a Unix socket, or soon will."""

    process: Process
    socket: Path

    def listens(self) -> bool:
        """Tell whether a connection succeeds. Fail if the process has ended."""
        if self.process.poll() is not None:
            raise MeasurementError(f"the server at {self.socket} has ended")
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def suspend(self) -> None:
        """Stop it and its children, so that they do no background work in another's trial."""
        os.killpg(self.process.pid, signal.SIGSTOP)

    def resume(self) -> None:
        """Let them go on."""
        os.killpg(self.process.pid, signal.SIGCONT)

    def kill(self) -> None:
        """End it with SIGKILL, and wait until its memory is free."""
        self.process.kill()
        self.process.wait()


@contextmanager
def starting(command: Sequence[object], cpu: int | None, path: Path) -> Iterator[Server]:
    """Run a server that will listen at `path`. If it ends by itself, its log is added to the failure."""
    log = path.with_suffix(".log")
    with log.open("w") as output, running(command, cpu, output.fileno()) as process:
        try:
            yield Server(process, path)
        except MeasurementError as error:
            if process.poll() in (None, -signal.SIGKILL):
                raise
            ending = f"{command[0]} ended with {process.returncode}:\n{log.read_text().strip()}"
            raise MeasurementError(f"{error}\n{ending}") from None


@contextmanager
def serving(command: Sequence[object], cpu: int | None, path: Path) -> Iterator[Server]:
    """Run a server, and wait until it listens."""
    with starting(command, cpu, path) as server:
        wait_until(server.listens, f"{command[0]} to listen")
        yield server


class Driver:
    """A program that measures when asked to; see drivers/driver.hpp."""

    def __init__(
        self,
        stack: ExitStack,
        cpu: int | None,
        program: Path,
        *arguments: object,
        libraries: Path | None = None,
    ) -> None:
        """Start the program, and wait until it has set up. `libraries` may hold another libagentgpu."""
        self._name = program.name
        self._process = stack.enter_context(running([program, *arguments], cpu, subprocess.PIPE, libraries))
        self.pid = self._process.pid
        self.setup_facts = self._answer()

    def ask(self, command: str, number: float = 0) -> dict[str, int]:
        """Have it carry out one command."""
        print(command, number, file=self._process.stdin, flush=True)
        return self._answer()

    def finish(self) -> None:
        """Let the program make its last checks and end."""
        self._process.communicate(timeout=TIMEOUT_SECONDS)
        if self._process.returncode != 0:
            raise MeasurementError(f"{self._name} failed")

    def _answer(self) -> dict[str, int]:
        output = self._process.stdout
        if output is None or not select.select([output], [], [], TIMEOUT_SECONDS)[0]:
            raise MeasurementError(f"{self._name} gave no answer in {TIMEOUT_SECONDS} s")
        line = output.readline()
        if not line:
            raise MeasurementError(f"{self._name} failed")
        answer: dict[str, int] = json.loads(line)
        return answer


def cpu_seconds(pid: int) -> float:
    """Give the user and system time of a process's threads, and of its children that have ended."""
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    own_clock = ~pid << 3 | 2  # What clock_getcpuclockid gives. /proc counts only whole ticks.
    return time.clock_gettime(own_clock) + sum(map(int, after_name[13:15])) / os.sysconf("SC_CLK_TCK")


def written_bytes(pid: int) -> int:
    """Give what a process, and its children that have ended, have had the disk write."""
    counters = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(counters["write_bytes"])


def memory_bytes(pid: int, kind: str) -> int:
    """Give one kind of a process's memory, such as `Rss`, summed over its mappings."""
    lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:"))
