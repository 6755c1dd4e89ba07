"""Finds out whether a decision waits for the disk, by making every sync of a peer slow."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.processes import wait_until

DELAY_NS = 100_000_000  # Far more than a step takes by itself, even under strace.
SYNCS = "fsync,fdatasync"


class NoTracerError(Exception):
    """strace is missing, or may not attach."""


@contextmanager
def slowed(pids: list[int]) -> Iterator[None]:
    """Delay each sync of these processes, of their threads and of their new children."""
    if not shutil.which("strace"):
        raise NoTracerError("strace is not installed")
    command = ["strace", "-qq", "--follow-forks", f"--output={os.devnull}", f"--trace={SYNCS}"]
    command += [f"--inject={SYNCS}:delay_exit={DELAY_NS}ns", *(f"--attach={pid}" for pid in pids)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:

        def has_attached() -> bool:
            if strace.poll() is not None:
                raise NoTracerError(strace.communicate()[1].strip().splitlines()[-1])
            threads = (status for pid in pids for status in Path(f"/proc/{pid}/task").glob("*/status"))
            try:
                return all(f"TracerPid:\t{strace.pid}\n" in status.read_text() for status in threads)
            except (FileNotFoundError, ProcessLookupError):  # One has just ended.
                return False

        try:
            wait_until(has_attached, "strace to attach")
            yield
        finally:
            strace.send_signal(signal.SIGINT)  # It detaches.
