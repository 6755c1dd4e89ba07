"""Takes a payload store of format 1, which Python processes wrote themselves, into the daemon's.

Nothing is overwritten, and the file is emptied only once the daemon has it all on disk. So after a kill at
any point, the next runtime finishes the job.
"""

import hashlib
import logging
import os
import random
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from agentgpu import _keys
from agentgpu._storage import records, requests, run_rows, transcripts
from agentgpu._storage.daemon_store import BlockingClient
from agentgpu._storage.requests import Request
from agentgpu.errors import Error, StoreError
from agentgpu.store import _APPLICATION_ID, _FORMAT

FILE_NAME = "payloads.sqlite"
_TAKEN_IN = 2  # As its format, so that an earlier release refuses the empty file and pays for nothing again.
_RIVAL_PATIENCE_S = 3600  # For another process that is taking it in.
_BUSY_PATIENCE_S = 2
_BATCH_BYTES = 4 << 20

_Run = tuple[str, dict[str, bytes]]


def home_store(socket: str) -> Path:
    """Where the payloads for a configured daemon were, if the runtime had no folder."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    daemon = hashlib.sha256(os.fsencode(os.path.realpath(socket))).hexdigest()[:16]
    return state / "agentgpu" / f"payloads-{daemon}.sqlite"


@contextmanager
def locked(path: Path | None) -> Iterator["OldStore | None"]:
    """Gives the store if there is one to take in, and keeps all other processes out of it."""
    try:
        database = _lock(path) if path is not None and os.path.isfile(path) else None
        if path is None or database is None:
            yield None
        else:
            with closing(database):
                yield OldStore(path, database)
    except sqlite3.Error as error:
        raise StoreError(f"cannot take in the payloads of {str(path)!r}: {error}") from error


class OldStore:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path = path
        self._database = database
        self._date_ms = max(path.stat().st_mtime_ns // 1_000_000, 1)

    def move_to(self, client: BlockingClient) -> None:
        left = self._upload(client)
        self._database.execute("CREATE TABLE conflicts (key, name, data)")
        self._database.executemany("INSERT INTO conflicts SELECT * FROM payloads WHERE key = ?", zip(left))
        # An old process that has made the file and not yet used it has no lock. Its first write must fail.
        self._database.execute("DROP TABLE payloads")
        self._database.execute(f"PRAGMA user_version = {_TAKEN_IN}")
        self._database.execute("COMMIT")
        self._database.execute("VACUUM")

    def copy_to(self, client: BlockingClient) -> None:
        """For a daemon that keeps nothing: the file stays, and is read once in each of that one's lives."""
        receipt = _keys.migration(), hashlib.sha256(os.fsencode(self._path)).hexdigest()
        if not client.carry_out([(requests.GET, *receipt, b"", 0)]):
            self._upload(client)
            client.carry_out([(requests.PUT, *receipt, b"", 0)])

    def _upload(self, client: BlockingClient) -> list[str]:
        """Returns the keys under which the daemon has another run."""
        left = []
        for group in self._groups():
            reads: list[Request] = [(requests.GET_ALL, key, "", b"", 0) for key, _ in group]
            theirs: dict[int, dict[str, bytes]] = {}
            for place, _, name, data, _ in client.carry_out(reads):
                theirs.setdefault(place, {})[name] = data
            batch: list[Request] = []
            for place, (key, payloads) in enumerate(group):
                known = theirs.get(place, {})
                if known.items() <= payloads.items():
                    batch += self._requests_for(key, payloads)
                elif not payloads.items() <= known.items():  # Else the daemon's is the same run, further on.
                    left.append(key)
            client.carry_out(batch)
        if left:
            logging.getLogger("agentgpu").warning(
                "the daemon has other runs under %d keys, such as %r; the old ones stay in %s",
                *(len(left), left[0], self._path),
            )
        return left

    def _groups(self) -> Iterator[list[_Run]]:
        group: list[_Run] = []
        size = 0
        rows = self._database.execute("SELECT key, name, data FROM payloads ORDER BY key")
        for key, own in groupby(rows, itemgetter(0)):
            group.append((key, {name: data for _, name, data in own}))
            size += sum(len(data) + 100 for data in group[-1][1].values())
            if size >= _BATCH_BYTES:
                yield group
                group, size = [], 0
        yield group

    def _requests_for(self, key: str, payloads: dict[str, bytes]) -> list[Request]:
        # From its start on, a process that asks for the key does not begin it anew.
        names = sorted(payloads, key=lambda name: (name != records.START, name == records.END))
        batch: list[Request] = [(requests.ADD, key, name, payloads[name], 0) for name in names]
        if records.START in payloads and not _keys.is_sub_agent(key):
            with suppress(Error, KeyError, TypeError, ValueError):  # It is found damaged when asked for.
                transcript = transcripts.load(key, dict(payloads))
                batch.append(run_rows.begin(key, 0, transcript.begun["agent"], None, self._date_ms))
                if not transcript.is_under_way:
                    result = transcript.result()
                    batch.append(
                        run_rows.end(key, 0, result.ending, result.reason, result.usage, at_ms=self._date_ms)
                    )
        return batch


def _lock(path: Path) -> sqlite3.Connection | None:
    deadline = time.monotonic() + _BUSY_PATIENCE_S
    while True:
        database = sqlite3.connect(path, timeout=_RIVAL_PATIENCE_S, isolation_level=None)
        try:
            if _try_lock(database):
                return database
            database.close()
            return None
        except sqlite3.Error as error:
            database.close()
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
        if time.monotonic() > deadline:
            raise StoreError(f"a process of an earlier release has {str(path)!r} open; stop that first")
        time.sleep(random.uniform(0.001, 0.05))  # Two that try at once keep each other out.


def _try_lock(database: sqlite3.Connection) -> bool:
    def pragma(name: str) -> int:
        return int(database.execute(f"PRAGMA {name}").fetchone()[0])

    if pragma("application_id") != _APPLICATION_ID:
        return False
    database.execute("PRAGMA journal_size_limit = 0")  # Or a kill leaves the text in the rollback journal.
    version = pragma("user_version")
    if version == _TAKEN_IN and pragma("freelist_count"):
        database.execute("VACUUM")  # A kill came first, and free pages may hold runs that were forgotten.
    if version != _FORMAT:
        return False
    # Leaving write-ahead mode succeeds only if no other process has the file open.
    database.executescript(
        "PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE; PRAGMA synchronous = FULL;"
        "PRAGMA secure_delete = ON; PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE"
    )
    return pragma("user_version") == _FORMAT
