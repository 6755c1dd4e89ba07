"""Runs the real programs, from the folder in AGENTGPU_BIN."""

import json
import os
import select
import subprocess
import tempfile
import time
import unittest
from pathlib import Path
from typing import Any

BIN = Path(os.environ["AGENTGPU_BIN"])
CTL = BIN / "agentgpuctl"
SHARDS = int(os.environ.get("AGENTGPU_TEST_SHARDS", "1"))
DAEMON = (BIN / "agentgpud", "--engine", "cpu", "--max-sessions", "20000", "--shards", str(SHARDS))
HERE = Path(__file__).resolve().parent
SURVEY = HERE / "survey.toml"
PATIENCE_S = 120  # Only bounds a hang.
# agentgpud on the emulated GPU. SIGUSR1 makes its kernel fault, and SIGUSR2 makes it hang.
GPU_DAEMON = BIN / "failing_gpu_daemon"
needs_kernel = unittest.skipIf(os.environ.get("AGENTGPU_HAS_CUDA") == "OFF", "this build has no kernel")


def wait_for(condition):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never held")
        time.sleep(0.01)
    return value


def encode(lines):
    """Bytes go as they are, and anything else as JSON."""
    return b"".join(
        (line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines
    )


class Case(unittest.TestCase):
    """Each test has a folder of its own, which holds its socket and is its TMPDIR."""

    maxDiff = None

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.socket = self.folder / "socket"
        self.env = {**os.environ, "AGENTGPU_SOCKET": str(self.socket), "TMPDIR": folder.name}

    def write(self, name, content):
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def spawn(self, *command):
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            command, env=self.env, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
        )
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def run_ctl(self, *arguments, stdin=b""):
        return subprocess.run(
            [CTL, *map(str, arguments)],
            input=stdin,
            env=self.env,
            cwd=self.folder,
            capture_output=True,
            timeout=PATIENCE_S,
            check=False,
        )

    def ctl(self, *arguments, code=0, stdin=b""):
        """Returns standard output or, for a failure that printed none, standard error."""
        done = self.run_ctl(*arguments, stdin=stdin)
        self.assertEqual(done.returncode, code, (done.stdout[-2000:], done.stderr))
        if done.stdout:
            self.assertEqual(done.stderr, b"")
        return (done.stdout or done.stderr).decode()

    def ctl_json(self, *arguments, code=0):
        return json.loads(self.ctl("--json", *arguments, code=code))

    def start_daemon(self, *flags: object) -> subprocess.Popen[bytes]:
        daemon = self.spawn(*DAEMON, *map(str, flags))
        wait_for(lambda: daemon.poll() is not None or self.run_ctl("load", SURVEY).returncode == 0)
        self.assertIsNone(daemon.poll())
        return daemon

    def ask(self, process: subprocess.Popen[bytes], *lines: object) -> Any:
        """Writes the lines, and returns the next one that the process prints."""
        process.stdin.write(encode(lines))
        self.assertTrue(select.select([process.stdout], [], [], PATIENCE_S)[0])
        return json.loads(process.stdout.readline())

    def send(self, *lines, code=0):
        return [json.loads(line) for line in self.ctl("send", stdin=encode(lines), code=code).splitlines()]
