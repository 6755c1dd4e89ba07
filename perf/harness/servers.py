"""The settings of a benchmark run, and how it starts and queries agentgpud and Redis."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from peers import TOOL_LOOP

from harness.outcome import Raw
from harness.processes import MeasurementError, Server, output_of, serving, wait_until

TOOL_LOOP_LUA = TOOL_LOOP.parent / "redis/tool_loop.lua"
FIRST_COMMIT = "5bd92ef"
JOURNAL_FILES = "journal-*"

REDIS_SETTINGS = {
    "port": "0",
    "unixsocketperm": "700",
    "save": "",
    "appendonly": "no",
    "latency-tracking": "no",
    "slowlog-log-slower-than": "-1",
}


@dataclass(frozen=True)
class Plan:
    """How much to measure."""

    sessions: int
    repeats: int
    seconds: float
    slack_kb: int | None = None  # Replaces the least that a log grows to before it is compacted.


@dataclass(frozen=True)
class Setup:
    """What all parts of a run have in common."""

    plan: Plan
    programs: Path
    engine: str
    redis: str | None  # Its path, unless it is skipped.
    cpus: tuple[int, int] | None  # The server's and the client's, where they are pinned.
    sockets: Path  # A private folder, which also takes the logs.
    state: Path  # A private folder on the disk that is measured.
    first_release: Path | None = None  # Its build folder, unless it is left out.
    product: Path | None = None  # A build folder whose daemon and library take the place of today's.

    def of_first_release(self) -> "Setup | None":
        """Give the same with the first release's daemon and library, under today's drivers."""
        return replace(self, product=self.first_release) if self.first_release else None

    @property
    def libraries(self) -> Path | None:
        """Give the folder of the libagentgpu that a driver must use, if that is not its own."""
        return self.product / "lib" if self.product else None

    def program(self, name: str) -> Path:
        """Find one of our programs."""
        path = (
            self.product / "bin" if self.product and name.startswith("agentgpu") else self.programs
        ) / name
        if not os.access(path, os.X_OK):
            hint = ", with hiredis installed" if name in ("perf_redis", "perf_agreement") else ""
            raise MeasurementError(f"{path} is missing: build it{hint}, or name its folder with --bin")
        return path


def daemon_command(setup: Setup, socket: Path, sessions_max: int) -> list[object]:
    """Give the command line of a private agentgpud."""
    options = ["--socket", socket, "--engine", setup.engine, "--max-sessions", sessions_max]
    return [setup.program("agentgpud"), *options]


def status_of(setup: Setup, socket: Path) -> Raw:
    """Ask an agentgpud about itself."""
    status: Raw = json.loads(output_of(setup.program("agentgpuctl"), "--socket", socket, "--json", "status"))
    return status


class DurableDaemon:
    """The socket and state folder of a durable agentgpud, which may be started on them many times."""

    def __init__(self, setup: Setup, name: str, sessions_max: int) -> None:
        """Choose its socket and its folder."""
        self._setup = setup
        self.socket = setup.sockets / f"{name}.sock"
        self.folder = setup.state / name
        self.command = [*daemon_command(setup, self.socket, sessions_max), "--state-dir", self.folder]
        if setup.plan.slack_kb is not None:
            self.command += ["--journal-slack-kb", setup.plan.slack_kb]

    def serving(self) -> AbstractContextManager[Server]:
        """Run it, unpinned."""
        return serving(self.command, None, self.socket)

    def files(self) -> list[Path]:
        """List the journal's files."""
        return sorted(self.folder.glob(JOURNAL_FILES))

    def sessions(self) -> int:
        """Count the sessions in its table."""
        return int(status_of(self._setup, self.socket)["sessions"])

    def journal(self, figure: str) -> int:
        """Read one of the journal's figures."""
        return int(status_of(self._setup, self.socket)["journal"][figure])

    def compactions(self) -> int:
        """Count those that have ended."""
        return self.journal("compactions")

    def settle(self) -> None:
        """Wait until no compaction is under way."""
        wait_until(lambda: len(self.files()) == 1, "agentgpud's compaction")


def find_redis() -> str:
    """Give the path of redis-server."""
    path = shutil.which("redis-server")
    if path is None:
        raise MeasurementError("redis-server is not installed: install it, or pass --without-redis")
    return path


class Redis:
    """The socket and command line of a private Redis."""

    def __init__(self, setup: Setup, name: str, settings: Mapping[str, str]) -> None:
        """Choose its socket. Its files go into the state folder."""
        self.socket = setup.sockets / f"{name}.sock"
        placed = {**settings, "unixsocket": self.socket, "dir": setup.state}
        self.command = [setup.redis, *(word for key, value in placed.items() for word in (f"--{key}", value))]

    def compactions(self) -> int:
        """Count the rewrites of its log that have ended."""
        facts = self._persistence()
        return int(facts["aof_rewrites"]) - int(facts["aof_rewrite_in_progress"])

    def settle(self) -> None:
        """Wait until no rewrite is under way."""
        wait_until(lambda: self._persistence()["aof_rewrite_in_progress"] == "0", "Redis's rewrite")

    def _persistence(self) -> dict[str, str]:
        lines = output_of("redis-cli", "-s", self.socket, "INFO", "persistence").splitlines()
        facts = dict(line.split(":", 1) for line in lines if ":" in line)
        if facts["aof_last_bgrewrite_status"] != "ok":
            raise MeasurementError("Redis failed to rewrite its log")
        return facts
