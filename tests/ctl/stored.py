"""What the tests of state folders share: a durable daemon, and payloads in its store."""

import shutil
import signal
import subprocess
from pathlib import Path

from harness import BIN, DAEMON, HERE, PATIENCE_S, Case

# A runtime's folder from before the daemon kept the payloads.
OLD_FOLDER = HERE.parent / "python" / "fixtures" / "format-1"


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Stored(Case):
    def setUp(self) -> None:
        super().setUp()
        self.state = self.folder / "state"

    def start(self, state: Path, *flags: object) -> None:
        self.daemon = self.start_daemon("--state-dir", state, *flags)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        self.daemon.send_signal(how)
        self.daemon.wait(PATIENCE_S)

    def refusal(self, state: Path) -> str:
        """What a daemon says that won't start there."""
        daemon = self.spawn(*DAEMON, "--socket", self.folder / "refused", "--state-dir", state)
        self.assertNotEqual(daemon.wait(PATIENCE_S), 0)
        return daemon.stderr.read().decode()

    def copy_old_folder(self) -> Path:
        return Path(shutil.copytree(OLD_FOLDER, self.folder / "old"))

    def store(self, *lines: str) -> list[int]:
        """See payloads.c."""
        text = "".join(f"{line}\n" for line in lines)
        done = subprocess.run(
            [BIN / "payloads"], input=text, env=self.env, capture_output=True, text=True, check=True
        )
        return [int(line) for line in done.stdout.split()]

    def add(self, *keys: str, size: int = 100) -> None:
        """Each key gets a session, a run and a payload."""
        self.store(*(line for key in keys for line in (f"run {key} agent 0", f"put {key} text {size}")))
        self.send(*({"session": key, "open": "survey"} for key in keys))

    def sizes(self, *keys: str) -> list[int]:
        return self.store(*(f"get {key} text 0" for key in keys))

    def keys(self, *flags: object) -> set[str]:
        return {entry["session"] for entry in self.ctl_json("sessions", *flags)["sessions"]}
