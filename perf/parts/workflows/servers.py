"""The private servers that the workers use. They leave nothing behind."""

import os
import pwd
import shutil
import signal
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from harness.processes import MeasurementError, Process, output_of, serving, starting, wait_until
from harness.servers import DurableDaemon, Setup

ROOT = Path(__file__).resolve().parents[3]
LOOPBACK = "127.0.0.1"

POSTGRES_SETTINGS = {
    "listen_addresses": "",
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": "600",
    "shared_buffers": "512MB",
    "max_wal_size": "4GB",
    "checkpoint_timeout": "1h",  # So none falls into the run.
    "wal_level": "minimal",
    "max_wal_senders": "0",
}

SQLITE_PRAGMAS = {"journal_mode": "WAL", "synchronous": "FULL"}
UNLIMITED = "1000000"
TEMPORAL_SETTINGS = {
    "frontend.enableServerVersionCheck": "false",  # It would call out.
    "system.enableActivityEagerExecution": "true",
    "system.enableEagerWorkflowStart": "true",
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
    "history.transferProcessorMaxPollRPS": UNLIMITED,
    "frontend.namespaceRPS": UNLIMITED,
    **{
        f"{service}.{limit}": UNLIMITED
        for service in ("frontend", "history", "matching")
        for limit in ("rps", "persistenceMaxQPS")
    },
}


class NotInstalledError(Exception):
    """A subject can't run here. The text names what is missing."""


@dataclass(frozen=True)
class Service:
    """A server that answers."""

    pid: int
    address: str
    version: str


def isolated(ending: signal.Signals, *options: str, **environment: object) -> list[str]:
    """Begin a command that sees none of the user's environment, and gets a signal if this process dies."""
    return ["setpriv", *options, f"--pdeathsig={ending.name}", "env", "-i", "-C/", *assignments(environment)]


def assignments(settings: Mapping[str, object], flag: str = "") -> list[str]:
    """Write settings as words of a command."""
    return [f"{flag}{name}={value}" for name, value in settings.items()]


def start_agentgpud(stack: ExitStack, setup: Setup) -> Service:
    """Run a durable daemon for a few sessions."""
    daemon = DurableDaemon(setup, "few", 1 << 16)
    return Service(stack.enter_context(daemon.serving()).process.pid, str(daemon.socket), "")


def find_postgres() -> Path:
    """Give the folder of the newest PostgreSQL's programs. Debian keeps them off the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"), key=lambda path: float(path.parts[4]))
    if path := found[-1] if found else shutil.which("postgres"):
        return Path(path).resolve().parent
    raise NotInstalledError("PostgreSQL")


def quit_postgres(postmaster: Process) -> None:
    """Let it end itself. After SIGKILL its children and its shared memory would stay."""
    postmaster.send_signal(signal.SIGQUIT)
    postmaster.wait()


def start_postgres(stack: ExitStack, setup: Setup) -> Service:
    """Make a cluster on the measured disk, and serve it on a Unix socket."""
    # Beside the run's private folders, not in them, since these may go to another user.
    return start_postgres_in(stack, setup.sockets.parent, setup.state.parent)


def start_postgres_in(stack: ExitStack, for_sockets: Path, for_data: Path) -> Service:
    """The same, in new folders inside these."""
    programs = find_postgres()
    sockets, data = (
        Path(stack.enter_context(TemporaryDirectory(prefix="agentgpu-perf-", dir=folder)))
        for folder in (for_sockets, for_data)
    )
    as_user = []
    if os.geteuid() == 0:  # PostgreSQL refuses root.
        user = pwd.getpwnam("nobody")
        as_user = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
        for folder in (sockets, data):
            os.chown(folder, user.pw_uid, user.pw_gid)

    launch = isolated(signal.SIGQUIT, *as_user)
    cluster = ["--username=bench", "--auth=trust", "--encoding=UTF8", "--no-locale"]
    output_of(*launch, programs / "initdb", "-D", data, *cluster)
    settings = assignments({**POSTGRES_SETTINGS, "unix_socket_directories": sockets, "port": 5432}, "--")
    command = [*launch, programs / "postgres", "-D", data, *settings]
    server = stack.enter_context(serving(command, None, sockets / ".s.PGSQL.5432"))
    stack.callback(quit_postgres, server.process)

    # It listens before it is ready, and then says so in this file.
    status = data / "postmaster.pid"
    wait_until(lambda: server.listens() and "ready" in status.read_text().split(), "PostgreSQL")
    version = output_of(programs / "postgres", "--version").split()[2]
    return Service(
        server.process.pid, f"postgresql://bench@/postgres?host={sockets}", f"PostgreSQL {version}"
    )


def free_port() -> int:
    """Find one on loopback that nothing uses."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def start_temporal(stack: ExitStack, setup: Setup) -> Service:
    """Run the development server on loopback, with SQLite on the measured disk."""
    program = shutil.which("temporal", path=ROOT / "build/temporal/bin") or shutil.which("temporal")
    if not program:
        raise NotInstalledError("Temporal's command line")
    home, port = Path(mkdtemp(dir=setup.state)), free_port()
    launch = [*isolated(signal.SIGKILL, HOME=home, GOGC=400), program]
    command = [*launch, "server", "start-dev", "--headless", f"--ip={LOOPBACK}", f"--port={port}"]
    command += assignments(TEMPORAL_SETTINGS, "--dynamic-config-value=")
    command += [f"--db-filename={home}/temporal.sqlite", *assignments(SQLITE_PRAGMAS, "--sqlite-pragma=")]
    log = home / "temporal.log"
    process = stack.enter_context(starting(command, None, log)).process
    address = f"{LOOPBACK}:{port}"

    def has_announced_itself() -> bool:
        if process.poll() is not None:
            raise MeasurementError("Temporal's server has ended")
        return "Metrics:" in log.read_text()

    wait_until(has_announced_itself, "Temporal's server")
    version = output_of(*launch, "--version").partition("(")[2].partition(",")[0]
    return Service(process.pid, address, version)
