"""The folder, the environment and the processes in which one page runs."""

import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from agentgpu._daemon import discovery
from manual import ROOT
from mock_provider import MockProvider

HERE = Path(__file__).resolve().parent
BIN = Path(os.environ.get("AGENTGPU_BIN", ROOT / "build/test/bin")).resolve()
LIB = BIN.parent / "lib"
INTERPRETERS = {"python": [sys.executable, HERE / "run_blocks.py"], "sh": ["bash", HERE / "run_blocks.sh"]}
SYSTEM_SOCKET = Path("/run/agentgpu", discovery.SOCKET_NAME)
PR_SET_CHILD_SUBREAPER = 36
PATIENCE_S = 30


@contextmanager
def sandbox(has_daemon):
    if not has_daemon and SYSTEM_SOCKET.exists():
        pytest.skip(f"the page would use this machine's daemon, at {SYSTEM_SOCKET}")
    with ExitStack() as stack:
        # pytest's own folders have paths that are too long for a socket.
        top = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="page-")))
        provider = stack.enter_context(MockProvider())
        stack.enter_context(killing_descendants())
        box = Sandbox(top, provider)
        stack.callback(box.close)
        if has_daemon:
            box.start_daemon()
        yield box


class Sandbox:
    def __init__(self, top, provider):
        self.top, self.folder = top, top / "page"
        self.provider = provider
        self.interpreters = {}
        self.daemon = None
        self.blocks_run = 0
        for name in "page", "home", "run", "tmp":
            (top / name).mkdir(mode=0o700)
        (self.folder / "examples").symlink_to(ROOT / "examples")
        (top / "refused-hosts").touch()
        (top / "agentgpu.pc").write_text(pkg_config_file())
        self.environment = provider.environment() | {
            "PATH": os.pathsep.join([str(BIN), os.path.dirname(sys.executable), os.environ["PATH"]]),
            "HOME": str(top / "home"),
            "XDG_RUNTIME_DIR": str(top / "run"),
            "TMPDIR": str(top / "tmp"),
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "LD_LIBRARY_PATH": str(LIB),
            "PKG_CONFIG_PATH": str(top),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), str(HERE / "startup")]),
            "PYTHONUNBUFFERED": "1",
            "PIP_NO_INDEX": "1",
            "REFUSED_HOSTS_FILE": str(top / "refused-hosts"),
        }

    def start_daemon(self):
        socket = self.environment["AGENTGPU_SOCKET"] = str(self.top / "daemon.sock")
        command = [BIN / "agentgpud", "--engine=cpu", "--log-level=error", "--until-stdin-closes"]
        self.daemon = subprocess.Popen(command, stdin=subprocess.PIPE, env=self.environment)
        deadline = time.monotonic() + PATIENCE_S
        while not discovery._answers(socket):
            assert self.daemon.poll() is None and time.monotonic() < deadline, "the daemon did not start"
            time.sleep(0.005)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def run(self, language, text, must_fail, timeout_s):
        """Returns how the block ended, and what it printed."""
        if language not in self.interpreters:
            self.interpreters[language] = Interpreter(INTERPRETERS[language], self.folder, self.environment)
        self.blocks_run += 1
        script, output = (self.top / f"block-{self.blocks_run}{suffix}" for suffix in ("", ".out"))
        script.write_text(text)
        output.touch()
        outcome = self.interpreters[language].run(script, must_fail, timeout_s)
        return outcome, output.read_text(errors="replace")

    def refused_hosts(self):
        return self.provider.refused_hosts + (self.top / "refused-hosts").read_text().split()

    def close(self):
        for interpreter in self.interpreters.values():
            interpreter.close()
        if self.daemon:
            self.daemon.kill()
            self.daemon.communicate()


class Interpreter:
    """A process that reads "MODE SCRIPT" from one pipe, runs the script, and writes its status to another."""

    def __init__(self, command, folder, environment):
        their_requests, self.requests = os.pipe()
        self.statuses, their_statuses = os.pipe()
        pipes = (their_requests, their_statuses)
        self.process = subprocess.Popen(
            [*command, *map(str, pipes)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=pipes,
            start_new_session=True,
        )
        for pipe in pipes:
            os.close(pipe)

    def run(self, script, must_fail, timeout_s):
        os.write(self.requests, f"{'fails' if must_fail else 'succeeds'} {script}\n".encode())
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            if select.select([self.statuses], [], [], 0.05)[0]:
                return "succeeded" if os.read(self.statuses, 16) == b"0\n" else "failed"
            if self.process.poll() is not None:  # A background job may keep the pipe open.
                return "failed"
        return f"did not end within {timeout_s} s"

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.requests)
        os.close(self.statuses)


def pkg_config_file():
    text = (ROOT / "packaging/agentgpu.pc.in").read_text()
    values = {"prefix": BIN.parent, "libdir": LIB, "includedir": ROOT / "client/include", "version": 0}
    for name, value in values.items():
        text = text.replace(f"@{name}@", str(value))
    return text


@contextmanager
def killing_descendants():
    """Ends the processes started inside it. Orphans become our children, so even a daemon is found."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    earlier = children()
    try:
        yield
    finally:
        while started := children() - earlier:
            for pid in started:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def children():
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.add(int(pid))
    return found
