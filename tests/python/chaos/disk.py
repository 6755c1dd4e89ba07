"""A disk that can be filled."""

import os
import resource
from contextlib import suppress
from pathlib import Path

from processes import Process

_LOG_BYTES = 4096
"""What the daemon may still write to a file, so that it can say why it stops."""


class Disk:
    def __init__(self, path: Path) -> None:
        self._is_small = os.path.ismount(path)
        self._ballast = path / "ballast"

    def fill(self, daemon: Process) -> None:
        """Without a small disk, only this daemon's writes fail, and the next one has room."""
        if not self._is_small:
            with suppress(ProcessLookupError):
                resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (_LOG_BYTES, _LOG_BYTES))
            return
        with self._ballast.open("ab") as ballast:
            while (status := os.fstatvfs(ballast.fileno())).f_bavail:
                with suppress(OSError):  # The daemon has taken some meanwhile.
                    size = os.fstat(ballast.fileno()).st_size
                    os.posix_fallocate(ballast.fileno(), size, status.f_bavail * status.f_frsize)

    def make_room(self) -> None:
        self._ballast.unlink(missing_ok=True)
