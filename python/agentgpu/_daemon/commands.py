"""The console scripts, which become the programs that the package holds."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from agentgpu._daemon.cluster import Cluster
from agentgpu.errors import Error

SOCKET_NAME = "agentgpu.sock"
BIN = Path(__file__).absolute().parents[1] / "bin"


def agentgpud() -> NoReturn:
    _become("agentgpud")


def agentgpuctl() -> NoReturn:
    """It finds the daemon that a `Runtime()` with the same environment has started for its cluster."""
    with suppress(Error):  # The program itself says what is wrong with a URL.
        if (cluster := Cluster.from_environment()) and (socket := cluster.folder() / SOCKET_NAME).exists():
            os.environ.setdefault("AGENTGPU_SOCKET", str(socket))
    _become("agentgpuctl")


def _become(name: str) -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(BIN / name)
    os.execv(program, [program, *sys.argv[1:]])
