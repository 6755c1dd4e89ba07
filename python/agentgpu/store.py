"""Where messages and results live. The daemon only ever holds their numbers."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from typing import Any, Protocol, TypeAlias, runtime_checkable

from agentgpu.errors import StoreError, VersionError

Payload: TypeAlias = tuple[str, str, bytes]
"""A key, a name within that key, and the data."""


@runtime_checkable
class Store(Protocol):
    """Its methods are called from any thread. What one has written when it returns must outlast a crash."""

    @property
    def blocks(self) -> bool:
        """True if a write waits for a disk or a network. Writes are then grouped, on another thread."""

    def write(
        self, payloads: Sequence[Payload], forget: Sequence[str] = (), defaults: Sequence[Payload] = ()
    ) -> None:
        """Stores `defaults` as `add` does, then each payload over any of its name. Then drops `forget`."""

    def add(self, key: str, name: str, data: bytes) -> bool:
        """Stores a payload, unless there is one of that name: of two processes that try, one gets False."""

    def read(self, key: str, name: str) -> bytes | None: ...

    def read_all(self, key: str) -> dict[str, bytes]: ...


class MemoryStore:
    """For a daemon that ends with this process: nothing could use what was stored after that."""

    blocks = False

    def __init__(self) -> None:
        self._keys: dict[str, dict[str, bytes]] = {}
        self._adding = threading.Lock()

    def write(
        self, payloads: Sequence[Payload], forget: Sequence[str] = (), defaults: Sequence[Payload] = ()
    ) -> None:
        for payload in defaults:
            self.add(*payload)
        for key, name, data in payloads:
            self._keys.setdefault(key, {})[name] = data
        for key in forget:
            self._keys.pop(key, None)

    def add(self, key: str, name: str, data: bytes) -> bool:
        with self._adding:
            is_free = self.read(key, name) is None
            if is_free:
                self._keys.setdefault(key, {})[name] = data
            return is_free

    def read(self, key: str, name: str) -> bytes | None:
        return self._keys.get(key, {}).get(name)

    def read_all(self, key: str) -> dict[str, bytes]:
        return self._keys.get(key, {}).copy()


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
    """Payloads in one SQLite file, which processes can share."""

    blocks = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)
        self._writing, self._reading = threading.Lock(), threading.Lock()
        with self._blamed("open"):
            # Conversations are private, and SQLite gives its other files the rights of this one.
            _create_private(self._path)
            self._writer = self._connect()
            self._prepare()
            self._reader = self._connect()  # So that a read need not wait for a commit.

    def write(
        self, payloads: Sequence[Payload], forget: Sequence[str] = (), defaults: Sequence[Payload] = ()
    ) -> None:
        with self._blamed("write to"), self._writing, self._writer as database:
            database.execute("BEGIN IMMEDIATE")
            for conflict, group in ("IGNORE", defaults), ("REPLACE", payloads):
                for first in range(0, len(group), _ROWS_MAX):
                    rows = group[first : first + _ROWS_MAX]
                    database.execute(_insert(conflict, len(rows)), list(chain.from_iterable(rows)))
            for first in range(0, len(forget), _ROWS_MAX):
                keys = forget[first : first + _ROWS_MAX]
                database.execute(_delete(len(keys)), keys)

    def add(self, key: str, name: str, data: bytes) -> bool:
        with self._blamed("write to"), self._writing:
            return self._writer.execute(_insert("IGNORE", 1), (key, name, data)).rowcount > 0

    def read(self, key: str, name: str) -> bytes | None:
        rows = self._select("SELECT data FROM payloads WHERE key = ? AND name = ?", key, name)
        return rows[0][0] if rows else None

    def read_all(self, key: str) -> dict[str, bytes]:
        return dict(self._select("SELECT name, data FROM payloads WHERE key = ?", key))

    def close(self) -> None:
        with self._reading, self._writing:
            self._reader.close()
            self._writer.close()

    @contextmanager
    def _blamed(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot {action} {self._path!r}: {error}") from error

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._path,
            timeout=_BUSY_TIMEOUT_S,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )

    def _prepare(self) -> None:
        with self._writer as database:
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
                raise VersionError(f"{self._path!r} has format {version}; this release reads {_FORMAT}")
        self._writer.execute("PRAGMA synchronous = FULL")
        _switch_to_wal(self._writer)

    def _select(self, query: str, *arguments: str) -> list[Any]:
        with self._blamed("read"), self._reading:
            return self._reader.execute(query, arguments).fetchall()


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
