"""A private daemon's process."""

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from io import FileIO
from pathlib import Path

from agentgpu._daemon import commands

_STOP_PATIENCE_S = 10.0
_DISK_FAILED = 4

# Held while pipes and locks change hands, so that a forked child knows all that it must let go of.
no_fork = threading.RLock()


class Process:
    """An agentgpud that stops when this process ends, for whatever reason."""

    def __init__(
        self,
        folder: Path,
        flags: list[str],
        keeps_open: tuple[int, ...] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._log = FileIO(os.memfd_create("agentgpud-log"), "r+")  # It works on a full disk too.
        own_flags = ["--until-stdin-closes", "--socket", commands.SOCKET_NAME, "--socket-mode", "600"]
        try:
            self._child = subprocess.Popen(
                [str(commands.BIN / "agentgpud"), *own_flags, *flags],
                cwd=folder,  # So that the folder's path may be longer than a socket's.
                env=environment,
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

    def has_lost_disk(self) -> bool:
        return self._child.returncode == _DISK_FAILED

    def is_listening(self) -> bool:
        # Connecting would not tell: the socket of a killed daemon can stay open for a moment.
        return b"agentgpud: listening on" in os.pread(self._log.fileno(), 1 << 16, 0)

    def describe_end(self) -> str:
        code = self._child.wait()
        how = f"ended with exit code {code}" if code >= 0 else f"was ended by signal {-code}"
        end = os.fstat(self._log.fileno()).st_size
        words = os.pread(self._log.fileno(), 4096, max(end - 4096, 0)).decode(errors="replace")
        return f"the private daemon {how}:\n{words}".rstrip(":\n")

    def stop(self, by: float = math.inf) -> None:
        """At that monotonic time, it is killed."""
        self._child.terminate()
        try:
            self._child.wait(min(_STOP_PATIENCE_S, by - time.monotonic()))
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
