"""Which daemon a program talks to: one that is configured, one that is there, or one of its own."""

import atexit
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from agentgpu import _native, _urls
from agentgpu._daemon.blocking_calls import BlockingCalls
from agentgpu._daemon.cluster import Cluster, has_no_leader, patience_s
from agentgpu._daemon.commands import SOCKET_NAME
from agentgpu._daemon.hosts import ClusterHost, FolderHost, MemoryHost, fits
from agentgpu._daemon.process import no_fork
from agentgpu.errors import ClosedError, FullError, InvalidError, NoDaemonError, VersionError

T = TypeVar("T")

ENGINES = ("auto", "cuda", "cpu")
_FIRST_LEADER_S = 90.0  # More than the longest lease.
_RESTART_PATIENCE_S = 60.0
_RETRY_S = 0.1


class Daemon:
    """A daemon that answers. The first of these that applies:

    1. A private one in `cluster`, which all that join it alike share.
    2. The one at `socket`, or else at `$AGENTGPU_SOCKET`. It is an error if that doesn't answer.
    3. The durable daemon of `folder`. If none runs, a private one, which all that use the folder share.
    4. A private one in the cluster at `$AGENTGPU_CLUSTER`.
    5. One that answers at the conventional socket.
    6. A private one that keeps its sessions in memory.

    A private daemon runs on `engine`, and ends with `close()` or with the program.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        folder: str | os.PathLike[str] | None = None,
        engine: str = "cpu",
        cluster: Cluster | None = None,
    ) -> None:
        if engine not in ENGINES:
            raise InvalidError(f"there is no engine {engine!r}; choose from {', '.join(ENGINES)}")
        self.on_giving_up: Callable[[NoDaemonError], None] | None = None
        """Is called, on another thread, when a folder's daemon will not be started again."""
        self._socket = ""
        self._host: FolderHost | MemoryHost | None = None
        self.is_closed = False
        self.is_in_cluster = False
        self._blocking_calls = BlockingCalls()
        self._gives_up_at = self._stops_by = math.inf
        configured = "" if cluster else _socket_path(socket or os.environ.get("AGENTGPU_SOCKET", ""))
        if not (cluster or configured or folder is not None):
            cluster = Cluster.from_environment()
        try:
            self._find(configured, None if folder is None else _make(folder_path(folder)), cluster, engine)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise NoDaemonError(f"cannot start a private daemon: {error}") from error
            raise

    @property
    def socket(self) -> str:
        return self._host.socket if self._host else self._socket

    @property
    def is_private(self) -> bool:
        return self._host is not None

    @property
    def patience_s(self) -> float:
        """How long it is worth trying again what a restart or a takeover has broken off."""
        return patience_s() if self.is_in_cluster else _RESTART_PATIENCE_S

    def has_ended(self) -> bool:
        """Whether it is known that no connection made so far is of any use."""
        return self._host is not None and self._host.has_ended()

    def connect(self, factory: Callable[[str], T]) -> T:
        """Returns `factory(socket)`. A private daemon that has gone is started again first.

        In a cluster, it waits out a takeover or an outage of the database.
        """
        began = time.monotonic()
        while True:
            try:
                return self._connect_once(factory)
            except NoDaemonError as error:
                if self.is_in_cluster:
                    limit_s = patience_s()
                else:  # Or that is not known yet.
                    limit_s = min(patience_s(), _FIRST_LEADER_S) if has_no_leader(error) else 0
                if time.monotonic() >= min(began + limit_s, self._gives_up_at):
                    raise
            time.sleep(_RETRY_S)

    def listing(self, make: Callable[[str], T]) -> T:
        """A listing doesn't ride out a restart of the daemon, and a full disk brings one after another."""
        deadline = time.monotonic() + self.patience_s
        while True:
            try:
                return self.connect(make)
            except ClosedError:
                if self.is_closed or time.monotonic() > deadline:
                    raise

    def give_up(self, at: float, stop_by: float) -> None:
        """For a program that is ending, and must not wait for as long as the database is away."""
        if self.is_in_cluster:
            self._gives_up_at, self._stops_by = at, stop_by

    def do_aside(self, work: Callable[[], object]) -> None:
        """For an event loop. In a cluster, a thread does the work, and `close` waits for that."""
        if self.is_in_cluster:
            self._blocking_calls.start(work)
        else:
            work()

    def do_in_time(self, work: Callable[[], object]) -> None:
        """After `give_up`. In a cluster, it stops waiting for the work when that time has come."""
        if self._gives_up_at < math.inf:
            self._blocking_calls.start(work, self._gives_up_at)
        else:
            work()

    def check_patience(self) -> None:
        if time.monotonic() >= self._gives_up_at:
            raise NoDaemonError("the runtime was closed while its cluster gave no answer")

    def load(self, file: str, text: str) -> tuple[str, int]:
        """Loads a program, and returns its name and version."""
        return self.connect(lambda socket: _native.load(socket, file, text))

    def close(self) -> None:
        """Stops the daemon if this process runs it. Another process that uses its folder takes over."""
        with no_fork:
            if self.is_closed:
                return
            self.is_closed = True
        if self._gives_up_at < math.inf:
            self._blocking_calls.wait(self._gives_up_at)
        if self._host is not None:
            self._host.close(self._stops_by)
        _private.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect_once(self, factory: Callable[[str], T]) -> T:
        if self.is_closed:
            raise ClosedError("the daemon was closed")
        if self._host is None:
            return factory(self._socket)
        try:
            return self._host.connect(factory)
        except OSError as error:
            raise NoDaemonError(f"cannot start a private daemon: {error}") from error

    def _find(self, configured: str, folder: Path | None, cluster: Cluster | None, engine: str) -> None:
        if cluster is not None:
            self._start(ClusterHost(cluster, engine, self._give_up))
        elif configured:
            # The program may change its working folder.
            self._socket = absolute if fits(absolute := os.path.abspath(configured)) else configured
            self.connect(lambda socket: _check_configured(socket, folder))
        elif folder is None and _answers(conventional := _conventional_socket()):
            self._socket = conventional
        elif folder is not None and (named := _socket_named_in(folder)):
            self._socket = named
        else:
            return self._start(FolderHost(folder, engine, self._give_up) if folder else MemoryHost(engine))
        with suppress(FullError, InvalidError):  # A client needs no store, and an earlier release has none.
            self.is_in_cluster = self.connect(date_offset_ns_of) is not None
        return None

    def _start(self, host: FolderHost | MemoryHost) -> None:
        self._host = host
        _private.add(self)
        host.start()

    def _give_up(self, error: NoDaemonError) -> None:
        if self.on_giving_up is not None:
            self.on_giving_up(error)


_private: set[Daemon] = set()
_default: Daemon | None = None
_default_mutex = threading.Lock()


def default_daemon() -> Daemon:
    """The process's `Daemon()`, which its forked children share."""
    global _default  # noqa: PLW0603
    with _default_mutex:
        if _default is None or _default.is_closed:
            _default = Daemon()
        return _default


def folder_path(folder: str | os.PathLike[str]) -> Path:
    if not os.fspath(folder):  # An unset variable must not mean the working folder.
        raise InvalidError("the folder's path is empty")
    advice = "a cluster's URL is a str that begins with postgresql://"
    return Path(os.path.expanduser(_urls.checked_path(folder, "a folder", advice))).absolute()


def date_offset_ns_of(socket: str) -> int | None:
    """How far the database's date is ahead of this machine's, if the daemon is in a cluster."""
    return _native.StoreConnection(socket).date_offset_ns


def state_folder_of(socket: str) -> tuple[int, int] | None:
    """Its device and inode, if the daemon has one."""
    try:
        return _native.StoreConnection(socket).folder
    except InvalidError as error:
        _native.Connection(socket).disconnect()  # Raises if the path is at fault.
        raise VersionError(f"the daemon at {socket} is of an earlier release; restart it") from error


def _socket_path(socket: str | os.PathLike[str]) -> str:
    return _urls.checked_path(socket, "a socket", "give a cluster's URL to `Runtime`, and use its `socket`")


def _make(folder: Path) -> Path:
    try:
        missing = [one for one in (folder, *folder.parents) if not one.exists()]
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for made in missing:  # Or a power cut could take the folder, with all that was synced in it.
            parent = os.open(made.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(parent)
            finally:
                os.close(parent)
    except (OSError, ValueError) as error:
        raise InvalidError(f"cannot use {str(folder)!r} as a folder: {error}") from error
    return folder


def _check_configured(socket: str, folder: Path | None) -> None:
    if folder is None:
        return _native.Connection(socket).disconnect()
    theirs = state_folder_of(socket)
    if theirs is None:
        raise InvalidError(
            f"runs in {folder} would not outlast a crash: the daemon at {socket} has no state folder. "
            "Give it one, or leave `socket` and $AGENTGPU_SOCKET out"
        )
    has_journal = any(folder.glob("journal-*")) or any(folder.glob("journal/journal-*"))
    if has_journal and theirs not in (_identity(folder), _identity(folder / "journal")):
        raise InvalidError(
            f"{folder} holds runs of its own, which the daemon at {socket} does not know. "
            "Leave out either the folder, or `socket` and $AGENTGPU_SOCKET"
        )
    return None


def _socket_named_in(folder: Path) -> str | None:
    """A daemon that an operator has started on the folder leaves a link to its socket there."""
    try:
        socket = str(folder / os.readlink(folder / "socket"))
        is_private = os.path.samefile(Path(socket).parent, folder) and Path(socket).name == SOCKET_NAME
        return socket if not is_private and state_folder_of(socket) == _identity(folder) else None
    except (OSError, NoDaemonError, InvalidError, VersionError):
        return None


def _identity(folder: Path) -> tuple[int, int] | None:
    if not folder.is_dir():
        return None
    status = folder.stat()
    return status.st_dev, status.st_ino


def _conventional_socket() -> str:
    # As in shm/protocol.cpp.
    folder = os.environ.get("XDG_RUNTIME_DIR") if os.geteuid() != 0 else None
    own, system = (f"{under}/agentgpu/{SOCKET_NAME}" for under in (folder or "/run", "/run"))
    has_own = os.path.exists(own) or os.path.exists(own + ".lock")
    return own if has_own or not os.path.exists(system) else system


def _answers(socket: str) -> bool:
    try:
        _native.Connection(socket).disconnect()
    except NoDaemonError as error:
        return has_no_leader(error)
    except InvalidError:  # The path is too long for any daemon to be there.
        return False
    return True


@atexit.register
def _close_all() -> None:
    for daemon in list(_private):
        daemon.close()


def _after_fork() -> None:
    global _default_mutex  # noqa: PLW0603
    _default_mutex = threading.Lock()
    for daemon in _private:
        assert daemon._host is not None
        daemon._host.after_fork()
    no_fork.release()


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_after_fork)
