"""What every process did and saw, in one order. It lies outside the state folder, so no restore undoes it."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

Event: TypeAlias = dict[str, Any]


class EventLog:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND)
        self._read_bytes = 0

    def write(self, kind: str, **fields: object) -> None:
        # A kill can tear a line, so each begins by ending the one before.
        line = json.dumps({"kind": kind, "pid": os.getpid(), **fields})
        os.write(self._descriptor, f"\n{line}\n".encode())

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read_new(self) -> Iterator[Event]:
        data = os.pread(self._descriptor, self.size() - self._read_bytes, self._read_bytes)
        whole = data[: data.rfind(b"\n") + 1]
        self._read_bytes += len(whole)
        for line in filter(None, whole.split(b"\n")):
            with suppress(json.JSONDecodeError):
                yield json.loads(line)
