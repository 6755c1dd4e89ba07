"""Payload stores for `Runtime(store=...)`, which replace the daemon's own."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import chain
from typing import Any, Protocol, TypeAlias, runtime_checkable

from agentgpu import _urls
from agentgpu.errors import StoreError, VersionError

Payload: TypeAlias = tuple[str, str, bytes]
"""A key, a name within that key, and the data."""


@runtime_checkable
class Store(Protocol):
    """What a payload store of your own must provide.

    Its methods are called from any thread. Once a method has returned, what it wrote must survive a crash.
    """

    @property
    def blocks(self) -> bool:
        """True if a write waits for a disk or a network. Writes are then batched on another thread."""

    def write(
        self, payloads: Sequence[Payload], forget: Sequence[str] = (), defaults: Sequence[Payload] = ()
    ) -> None:
        """Writes a batch, in three steps.

        First it stores each of `defaults`, unless that key and name exist. Then it stores each of `payloads`,
        replacing what is there. Last it deletes all payloads of the keys in `forget`.
        """

    def add(self, key: str, name: str, data: bytes) -> bool:
        """Stores a payload unless that key and name exist, and returns whether it did.

        If two processes try at once, exactly one must succeed.
        """

    def read(self, key: str, name: str) -> bytes | None:
        """Returns one payload, or None if it does not exist."""

    def read_all(self, key: str) -> dict[str, bytes]:
        """Returns all payloads of a key, by name."""


class MemoryStore:
    """A `Store` in this process's memory. It suits a daemon that ends with the process."""

    blocks = False
    """Writes never wait."""

    def __init__(self) -> None:
        self._keys: dict[str, dict[str, bytes]] = {}

    def write(
        self, payloads: Sequence[Payload], forget: Sequence[str] = (), defaults: Sequence[Payload] = ()
    ) -> None:
        """Writes a batch, as `Store.write` describes."""
        for payload in defaults:
            self.add(*payload)
        for payload in payloads:
            self._put(*payload)
        for key in forget:
            self._keys.pop(key, None)

    def add(self, key: str, name: str, data: bytes) -> bool:
        """Stores a payload unless that key and name exist, and returns whether it did."""
        with _adding:
            is_free = self.read(key, name) is None
            if is_free:
                self._put(key, name, data)
            return is_free

    def read(self, key: str, name: str) -> bytes | None:
        """Returns one payload, or None if it does not exist."""
        return self._keys.get(key, {}).get(name)

    def read_all(self, key: str) -> dict[str, bytes]:
        """Returns all payloads of a key, by name."""
        return self._keys.get(key, {}).copy()

    def _put(self, key: str, name: str, data: bytes) -> None:
        self._keys.setdefault(key, {})[name] = data


_APPLICATION_ID = int.from_bytes(b"agpu")
_FORMAT = 1
_BUSY_TIMEOUT_S = 60
# Each statement takes the GIL anew, so it carries many rows.
_ROWS_MAX = 128


@cache
def _insert(conflict: str, rows: int) -> str:
    return f"INSERT OR {conflict} INTO payloads VALUES " + ",".join(["(?,?,?)"] * rows)


@cache
def _delete(keys: int) -> str:
    return f"DELETE FROM payloads WHERE key IN ({','.join('?' * keys)})"


class SqliteStore:
    """A `Store` in one SQLite file, which several processes can share."""

    blocks = True
    """Writes wait for the disk."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(_urls.checked_path(path, "a SqliteStore's file", "a cluster needs none"))
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        with _adding:
            _open_stores.add(self)
        with self._using("open"):
            pass

    def write(
        self, payloads: Sequence[Payload], forget: Sequence[str] = (), defaults: Sequence[Payload] = ()
    ) -> None:
        """Writes a batch in one transaction, as `Store.write` describes."""
        with self._using("write to") as database, database:
            database.execute("BEGIN IMMEDIATE")
            for conflict, group in ("IGNORE", defaults), ("REPLACE", payloads):
                for first in range(0, len(group), _ROWS_MAX):
                    rows = group[first : first + _ROWS_MAX]
                    database.execute(_insert(conflict, len(rows)), list(chain.from_iterable(rows)))
            for first in range(0, len(forget), _ROWS_MAX):
                keys = forget[first : first + _ROWS_MAX]
                database.execute(_delete(len(keys)), keys)

    def add(self, key: str, name: str, data: bytes) -> bool:
        """Stores a payload unless that key and name exist, and returns whether it did."""
        with self._using("write to") as database:
            return database.execute(_insert("IGNORE", 1), (key, name, data)).rowcount > 0

    def read(self, key: str, name: str) -> bytes | None:
        """Returns one payload, or None if it does not exist."""
        rows = self._select("SELECT data FROM payloads WHERE key = ? AND name = ?", key, name)
        return rows[0][0] if rows else None

    def read_all(self, key: str) -> dict[str, bytes]:
        """Returns all payloads of a key, by name."""
        return dict(self._select("SELECT name, data FROM payloads WHERE key = ?", key))

    def close(self) -> None:
        """Closes the file. The next use of the store opens it again."""
        with self._lock:
            if self._database is not None:
                self._database.close()
                self._database = None

    @contextmanager
    def _using(self, action: str) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                self._database = self._database or self._connect()
                yield self._database
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot {action} {self._path!r}: {error}") from error

    def _connect(self) -> sqlite3.Connection:
        # Conversations are private, and SQLite gives its other files the rights of this one.
        _create_private(self._path)
        database = sqlite3.connect(
            self._path,
            timeout=_BUSY_TIMEOUT_S,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        with ExitStack() as failure:
            failure.callback(database.close)
            self._prepare(database)
            failure.pop_all()
        return database

    def _prepare(self, database: sqlite3.Connection) -> None:
        with database:
            database.execute("BEGIN IMMEDIATE")
            (owner,) = database.execute("PRAGMA application_id").fetchone()
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if owner == 0 and database.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {_FORMAT}")
                database.execute("CREATE TABLE payloads (key, name, data, PRIMARY KEY (key, name))")
            elif owner != _APPLICATION_ID:
                raise StoreError(f"{self._path!r} is another program's database")
            elif version != _FORMAT:
                raise VersionError(
                    f"{self._path!r} has format {version}, and a SqliteStore reads {_FORMAT}. "
                    "If a daemon has taken its payloads in, leave `store` out"
                )
        database.execute("PRAGMA synchronous = FULL")
        _switch_to_wal(database)

    def _select(self, query: str, *arguments: str) -> list[Any]:
        with self._using("read") as database:
            return database.execute(query, arguments).fetchall()


def _create_private(path: str) -> None:
    # Not by opening it: closing a descriptor would drop the locks that this process has on the file.
    with suppress(FileExistsError):
        os.mknod(path, 0o600)


def _switch_to_wal(database: sqlite3.Connection) -> None:
    # If two processes switch a new file at once, SQLite refuses one of them in place of making it wait.
    deadline = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


_adding = threading.Lock()
_open_stores: weakref.WeakSet[SqliteStore] = weakref.WeakSet()
_held_for_fork = ExitStack()


def _before_fork() -> None:
    """A child with an inherited SQLite connection believes that it has locks, and loses commits."""
    _held_for_fork.enter_context(_adding)
    for store in _open_stores:
        _held_for_fork.enter_context(store._lock)
        store.close()


def _after_fork() -> None:
    _held_for_fork.pop_all().close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
