"""The driver's hold on the workers and the daemon. It goes by pidfds, so no signal can reach a stranger."""

import ctypes
import os
import select
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import worker
from event_log import EventLog

_PR_SET_CHILD_SUBREAPER = 36


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._pidfd = open(os.pidfd_open(pid), "rb", buffering=0)  # noqa: SIM115

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd.fileno(), number)

    def has_ended(self, within_s: float = 0) -> bool:
        return bool(select.select([self._pidfd], [], [], within_s)[0])


class Workers:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._groups: list[int] = []
        # Forked workers and daemons outlive their parents, and `kill_all` must be able to wait for them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, worker.Order)

    def start(self, life: Callable[[], None]) -> Process:
        """By a fork, since a new interpreter would take longer than most workers live."""
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            worker.live(life, self._log)
        os.setpgid(pid, pid)
        self._groups.append(pid)
        return Process(pid)

    def kill_all(self) -> None:
        """With whatever they have forked. Returns when their daemon has ended too."""
        while self._groups:
            os.killpg(self._groups.pop(), signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                os.wait()


def daemon_of(folder: Path) -> Process | None:
    """None between one daemon and the next."""
    directory = os.open(folder, os.O_PATH)  # A socket's path is short, and the folder's need not be.
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            probe.connect(f"/proc/self/fd/{directory}/agentgpu.sock")
            pid, _, _ = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        daemon = Process(pid)
    except OSError:
        return None
    finally:
        os.close(directory)
    return None if daemon.has_ended() else daemon
