"""What every machine did and saw, in one order. The file lies outside the machines, so no kill undoes it."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

Event: TypeAlias = dict[str, Any]


class EventLog:
    def __init__(self, path: Path, machine: int = 0) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o644)
        self._machine = machine
        self._read_bytes = 0

    def write(self, kind: str, **fields: object) -> None:
        # A kill can tear a line, so each begins by ending the one before.
        line = json.dumps({"kind": kind, "machine": self._machine, "at": time.monotonic(), **fields})
        os.write(self._descriptor, f"\n{line}\n".encode())

    def skip_to_end(self) -> None:
        self._read_bytes = os.fstat(self._descriptor).st_size

    def read_new(self) -> list[Event]:
        size = os.fstat(self._descriptor).st_size
        data = os.pread(self._descriptor, size - self._read_bytes, self._read_bytes)
        whole = data[: data.rfind(b"\n") + 1]
        self._read_bytes += len(whole)
        events = []
        for line in filter(None, whole.split(b"\n")):
            with suppress(json.JSONDecodeError):
                events.append(json.loads(line))
        return events
