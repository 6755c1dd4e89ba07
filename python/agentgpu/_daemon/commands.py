"""The console scripts, which become the programs that the package holds."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

BIN = Path(__file__).absolute().parents[1] / "bin"


def agentgpud() -> NoReturn:
    _become("agentgpud")


def agentgpuctl() -> NoReturn:
    _become("agentgpuctl")


def _become(name: str) -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(BIN / name)
    os.execv(program, [program, *sys.argv[1:]])
