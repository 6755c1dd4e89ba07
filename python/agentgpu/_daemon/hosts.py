"""Keeping a private daemon running: one that is in memory, a folder's, or this machine's in a cluster."""

import fcntl
import logging
import math
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path
from typing import TypeVar

from agentgpu._daemon.cluster import URL_VARIABLE, Cluster, has_no_leader
from agentgpu._daemon.commands import SOCKET_NAME
from agentgpu._daemon.process import Process, no_fork
from agentgpu.errors import ClosedError, NoDaemonError

T = TypeVar("T")

START_PATIENCE_S = 60.0
# How often a process looks whether the daemon of its folder has gone.
LOOK_EVERY_S = 0.1
# Doubled after each failure in a row. A daemon that has run for a while begins a new row.
RESTART_PAUSE_S = 0.02
FAILURES_MAX = 5
STEADY_S = 60.0
SOCKET_BYTES_MAX = 107

_log = logging.getLogger("agentgpu")


class MemoryHost:
    """Runs a daemon that keeps nothing. If that has ended, the next connection gets a new one."""

    def __init__(self, engine: str) -> None:
        self.socket = ""
        self._flags = ["--engine", engine]
        self._folder: Path | None = None
        self._process: Process | None = None
        # Through this, the socket is reached even after a cleaner of temporary files has removed its name.
        self._socket_fd: int | None = None
        self._mutex = threading.RLock()

    def start(self) -> None:
        self._stop()
        with no_fork:
            self._folder = folder = Path(tempfile.mkdtemp(prefix="agentgpu-"))
            self._process = process = Process(folder, self._flags)
        for _ in _tries(folder):
            if process.is_listening():
                break
            if process.has_ended():
                raise NoDaemonError(process.describe_end())
        self._socket_fd = os.open(folder / SOCKET_NAME, os.O_PATH)
        self.socket = path if fits(path := str(folder / SOCKET_NAME)) else self._address()

    def connect(self, factory: Callable[[str], T]) -> T:
        with self._mutex:
            if self._socket_fd is None or self.has_ended() or not _accepts_connections(self._address()):
                self.start()
            return factory(self._address())

    def has_ended(self) -> bool:
        process = self._process
        return process is not None and process.has_ended()

    def close(self, by: float) -> None:
        with self._mutex:
            self._stop(by)

    def after_fork(self) -> None:
        self._mutex = threading.RLock()
        self._folder = None
        if self._process is not None:
            self._process.let_go()
            self._process = None

    def _address(self) -> str:
        return f"/proc/self/fd/{self._socket_fd}"

    def _stop(self, by: float = math.inf) -> None:
        if self._process is not None:
            self._process.stop(by)
        if self._socket_fd is not None:
            os.close(self._socket_fd)
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._process = self._socket_fd = self._folder = None


class FolderHost:
    """Keeps a durable daemon running in a folder, in turns with the other processes that use it.

    Whoever gets `daemon.lock` starts the daemon, and hands it the lock. So a process that is stopped keeps no
    other from starting the next one.
    """

    def __init__(self, folder: Path, engine: str, on_giving_up: Callable[[NoDaemonError], None]) -> None:
        self._folder = folder
        self._folder_fd: int | None = None
        self.socket = str(folder / SOCKET_NAME)
        if not fits(self.socket):
            self._folder_fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            self.socket = f"/proc/self/fd/{self._folder_fd}/{SOCKET_NAME}"
        self._flags = ["--engine", engine, "--state-dir", str(folder)]
        self._environment: dict[str, str] | None = None
        self._on_giving_up = on_giving_up
        self._process: Process | None = None
        self._last_failure = ""
        self._keeper: threading.Thread | None = None
        self._mutex = threading.RLock()
        self._closed = threading.Event()

    def start(self, waits_for_disk: bool = False) -> None:
        """Returns when a daemon listens: ours, or another host's. It is started again when it goes."""
        launches = 0
        for _ in _tries(self._folder, lambda: self._last_failure):
            with self._mutex:
                if self._closed.is_set():
                    raise ClosedError("the daemon was closed")
                ended = self._process if self._process and self._process.has_ended() else None
                if ended and waits_for_disk and ended.has_lost_disk():
                    launches = 0
                if launches and ended and (ended.wait() or launches >= FAILURES_MAX):
                    raise NoDaemonError(ended.describe_end())
                launches += self._launch_if_due()
                if self._is_served():
                    return self._watch()
        return None

    def connect(self, factory: Callable[[str], T]) -> T:
        """The daemon may be just changing hands; then it tries again."""
        pace = _tries(self._folder)
        while True:
            next(pace)
            try:
                made = factory(self.socket)
            except NoDaemonError as error:
                if has_no_leader(error):
                    raise
                self.start(waits_for_disk=True)
            else:
                self._watch()  # A forked child has no keeper yet, and one may have given up.
                return made

    def has_ended(self) -> bool:
        return False  # Its clients ride that out.

    def close(self, by: float) -> None:
        self._closed.set()
        with self._mutex:
            self._stop(by)
            if self._folder_fd is not None:
                os.close(self._folder_fd)

    def after_fork(self) -> None:
        self._mutex = threading.RLock()
        self._closed = threading.Event()
        self._keeper = None
        if self._process is not None:
            self._process.let_go()
            self._process = None

    def _watch(self) -> None:
        with self._mutex:
            if self._keeper is None:
                keeper = threading.Thread(target=self._keep, name="agentgpu-keeper", daemon=True)
                keeper.start()
                self._keeper = keeper

    def _is_served(self) -> bool:
        if self._process is None:
            return _accepts_connections(self.socket)
        if not self._process.is_listening():
            return False
        if os.path.exists(self.socket):
            return True
        self._stop()  # A cleaner of temporary files has removed it, and the next daemon makes a new one.
        return False

    def _launch_if_due(self) -> bool:
        if self._closed.is_set():
            return False
        if self._process is not None:
            if not self._process.has_ended():
                return False
            if self._process.wait():
                self._note_failure(self._process.describe_end())
            self._stop()
        self._require_folder()
        with no_fork:
            if (daemon_lock := _try_lock(self._folder / "daemon.lock")) is None:
                return False
            with daemon_lock:
                self._process = Process(self._folder, self._flags, (daemon_lock.fileno(),), self._environment)
        return True

    def _require_folder(self) -> None:
        if not self._folder.exists():  # To make it anew would hide that its runs are gone.
            raise NoDaemonError(f"the folder {self._folder} was removed or moved while it was in use")

    def _gives_up_after(self, failures: int) -> bool:
        return failures >= FAILURES_MAX

    def _note_failure(self, failure: str) -> None:
        cause = failure.rpartition("\n")[2]
        if cause != self._last_failure:
            _log.warning("%s", failure)
        self._last_failure = cause

    def _keep(self) -> None:
        failures = 0
        while not self._closed.is_set():
            pause_s, process, began_s = LOOK_EVERY_S, self._process, time.monotonic()
            # A full disk may have room again at any time, so that is never a reason to give up.
            if process is not None and not ((has_failed := process.wait()) and process.has_lost_disk()):
                failures = failures + 1 if has_failed and time.monotonic() < began_s + STEADY_S else 0
                pause_s = RESTART_PAUSE_S * 2 ** min(failures, FAILURES_MAX)
            self._closed.wait(pause_s)
            try:
                with self._mutex:
                    if self._gives_up_after(failures) and process is not None and process is self._process:
                        raise NoDaemonError(process.describe_end())
                    self._launch_if_due()
            except OSError as error:  # Out of descriptors or processes, perhaps only for now.
                self._note_failure(f"cannot start a private daemon: {error}")
            except NoDaemonError as error:
                return self._give_up(error)
        return None

    def _give_up(self, error: NoDaemonError) -> None:
        _log.error("giving up on %s: %s", self._folder, error)
        with self._mutex:
            self._keeper = None
            self._stop()
        self._on_giving_up(error)

    def _stop(self, by: float = math.inf) -> None:
        if self._process is not None:
            self._process.stop(by)
            self._process = None


class ClusterHost(FolderHost):
    """Its folder only holds the socket and locks. The URL is kept off the command line, which all see."""

    def __init__(self, cluster: Cluster, engine: str, on_giving_up: Callable[[NoDaemonError], None]) -> None:
        folder = cluster.folder()
        folder.mkdir(mode=0o700, exist_ok=True)
        super().__init__(folder, engine, on_giving_up)
        self._cluster = cluster
        self._flags = ["--engine", engine, "--cluster=-", *cluster.flags]
        self._environment = os.environ | {URL_VARIABLE: cluster.url}

    def _require_folder(self) -> None:
        if not self._folder.exists():  # A cleaner of temporary files has been here.
            self._cluster.folder()  # Makes and checks its parent.
            self._folder.mkdir(mode=0o700, exist_ok=True)

    def _gives_up_after(self, failures: int) -> bool:
        return False  # It can't start while the database is away.


def fits(socket_path: str) -> bool:
    return len(os.fsencode(socket_path)) <= SOCKET_BYTES_MAX


def _tries(folder: Path, cause: Callable[[], str] = str) -> Iterator[None]:
    """Paces a wait for a daemon, and ends it with an error."""
    began_s = time.monotonic()
    while (waited_s := time.monotonic() - began_s) < START_PATIENCE_S:
        yield
        time.sleep(min(0.001 + waited_s / 10, LOOK_EVERY_S))
    raise NoDaemonError(f"no daemon has answered in {folder} for {START_PATIENCE_S:g} s. {cause()}".strip())


def _try_lock(path: Path) -> FileIO | None:
    file = FileIO(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def _accepts_connections(path: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(path) == 0
