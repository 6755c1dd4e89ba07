"""Private daemons: the process, and who of those that share a folder runs it."""

import fcntl
import logging
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from ._commands import BIN
from .errors import ClosedError, NoDaemonError

SOCKET_NAME = "agentgpu.sock"
START_PATIENCE_S = 60.0
STOP_PATIENCE_S = 10.0
# How often a process looks whether the host of its folder has gone.
LOOK_EVERY_S = 0.1
# Doubled after each failure in a row. A daemon that has run for a while begins a new row.
RESTART_PAUSE_S = 0.02
FAILURES_MAX = 5
STEADY_S = 60.0

# Held while pipes and locks change hands, so that a forked child knows all that it must let go of.
no_fork = threading.RLock()


class Process:
    """An agentgpud that stops when this process ends, for whatever reason."""

    def __init__(self, folder: Path, flags: list[str], keeps_open: tuple[int, ...] = ()) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        own_flags = ["--until-stdin-closes", "--socket", SOCKET_NAME, "--socket-mode", "600"]
        try:
            self._child = subprocess.Popen(
                [str(BIN / "agentgpud"), *own_flags, *flags],
                cwd=folder,  # So that the folder's path may be longer than a socket's.
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=keeps_open,
                start_new_session=True,  # Ctrl-C is for the program, which may still need its daemon.
            )
        except OSError:
            self._log.close()
            raise

    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def wait(self) -> bool:
        """Returns when it has ended: true if it failed, false if it was stopped or killed."""
        return self._child.wait() not in (0, -signal.SIGKILL, -signal.SIGTERM)

    def is_listening(self) -> bool:
        # Connecting would not tell: the socket of a killed daemon can stay open for a moment.
        return b"agentgpud: listening on" in os.pread(self._log.fileno(), 1 << 16, 0)

    def obituary(self) -> str:
        code = self._child.wait()
        how = f"ended with exit code {code}" if code >= 0 else f"was ended by signal {-code}"
        end = os.fstat(self._log.fileno()).st_size
        words = os.pread(self._log.fileno(), 4096, max(end - 4096, 0)).decode(errors="replace")
        return f"the private daemon {how}:\n{words}".rstrip(":\n")

    def stop(self) -> None:
        self._child.terminate()
        try:
            self._child.wait(STOP_PATIENCE_S)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self.let_go()

    def let_go(self) -> None:
        assert self._child.stdin is not None
        self._child.stdin.close()
        self._log.close()
        if self._child.returncode is None:
            self._child.returncode = 0  # In a forked child, which can't wait for it.


class MemoryHost:
    """Runs a daemon that keeps nothing, and so is never started again."""

    def __init__(self, engine: str) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="agentgpu-"))
        self._flags = ["--engine", engine]
        self._process: Process | None = None
        self._is_inherited = False

    def start(self) -> None:
        with no_fork:
            self._process = process = Process(self.folder, self._flags)
        for _ in tries(self.folder):
            if process.is_listening():
                return
            self.raise_if_ended()

    def raise_if_ended(self) -> None:
        if self._process is not None and self._process.has_ended():
            raise NoDaemonError(self._process.obituary())

    def close(self) -> None:
        if self._process is not None:
            self._process.stop()
            self._process = None
        if not self._is_inherited:
            shutil.rmtree(self.folder, ignore_errors=True)

    def after_fork(self) -> None:
        self._is_inherited = True
        if self._process is not None:
            self._process.let_go()
            self._process = None


class FolderHost:
    """Keeps a durable daemon running in a folder, in turns with the other processes that use it.

    The process that has `host.lock` runs the daemon. The daemon holds `daemon.lock`, by which the next host
    knows when it has gone too.
    """

    def __init__(self, folder: Path, engine: str) -> None:
        self.folder = folder
        self._flags = ["--engine", engine, "--state-dir", str(folder / "journal")]
        self._host_lock: FileIO | None = None
        self._process: Process | None = None
        self._keeper: threading.Thread | None = None
        self._mutex = threading.RLock()
        self._closed = threading.Event()

    def start(self, socket_path: str) -> None:
        """Returns when a daemon listens: ours, or another host's."""
        launches = 0
        for _ in tries(self.folder):
            with self._mutex:
                if self._closed.is_set():
                    raise ClosedError("the daemon was closed")
                ended = self._process if self._process and self._process.has_ended() else None
                if launches and ended and (ended.wait() or launches >= FAILURES_MAX):
                    raise NoDaemonError(ended.obituary())
                launches += self._launch_if_due()
                if self._is_served(socket_path):
                    return

    def watch(self) -> None:
        """From now on, starts the daemon again when it goes."""
        with self._mutex:
            if self._keeper is None:
                self._keeper = threading.Thread(target=self._keep, name="agentgpu-keeper", daemon=True)
                self._keeper.start()

    def close(self) -> None:
        self._closed.set()
        with self._mutex:
            self._resign()

    def after_fork(self) -> None:
        self._mutex = threading.RLock()
        self._closed = threading.Event()
        self._keeper = None
        if self._process is not None:
            self._process.let_go()
            self._process = None
        self._resign()

    def _is_served(self, socket_path: str) -> bool:
        if self._host_lock is None:
            return accepts_connections(socket_path)
        return self._process is not None and self._process.is_listening()

    def _launch_if_due(self) -> bool:
        if self._closed.is_set():
            return False
        if self._process is not None:
            if not self._process.has_ended():
                return False
            self._process.let_go()
            self._process = None
        with no_fork:
            self._host_lock = self._host_lock or try_lock(self.folder / "host.lock")
            if self._host_lock is None or (daemon_lock := try_lock(self.folder / "daemon.lock")) is None:
                return False
            with daemon_lock:
                self._process = Process(self.folder, self._flags, keeps_open=(daemon_lock.fileno(),))
        return True

    def _keep(self) -> None:
        failures = 0
        while not self._closed.is_set():
            pause_s, process, began_s = LOOK_EVERY_S, self._process, time.monotonic()
            if process is not None:
                failures = failures + 1 if process.wait() and time.monotonic() < began_s + STEADY_S else 0
                pause_s = RESTART_PAUSE_S * 2**failures
            self._closed.wait(pause_s)
            with self._mutex:
                try:
                    if failures >= FAILURES_MAX and process is not None and process is self._process:
                        raise NoDaemonError(process.obituary())
                    self._launch_if_due()
                except (NoDaemonError, OSError) as error:
                    logging.getLogger("agentgpu").error("giving up on %s: %s", self.folder, error)
                    self._keeper = None
                    self._resign()
                    return

    def _resign(self) -> None:
        if self._process is not None:
            self._process.stop()
            self._process = None
        if self._host_lock is not None:
            self._host_lock.close()
            self._host_lock = None


def tries(folder: Path) -> Iterator[None]:
    """Paces a wait for a daemon, and ends it with an error."""
    began_s = time.monotonic()
    while (waited_s := time.monotonic() - began_s) < START_PATIENCE_S:
        yield
        time.sleep(min(0.001 + waited_s / 10, LOOK_EVERY_S))
    raise NoDaemonError(f"no daemon has answered in {folder} for {START_PATIENCE_S:g} s")


def try_lock(path: Path) -> FileIO | None:
    file = FileIO(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def accepts_connections(path: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(path) == 0
