"""A script that runs a server's command, and ends all that it started once it or the agent's process ends.

Usage: supervisor.py PARENT_PID COMMAND... It must lead a process group of its own.
"""

import os
import signal
import subprocess
import sys
import threading
import time

_POLL_S = 0.2
_GRACE_S = 2.0


def _outlast(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_S)
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_S)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(parent: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Unlike SIG_IGN, the server doesn't inherit it.
    server = subprocess.Popen(command)
    os.closerange(0, 2)  # So that the client sees it when the server closes its pipes.
    threading.Thread(target=_outlast, args=[parent], daemon=True).start()
    server.wait()
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
