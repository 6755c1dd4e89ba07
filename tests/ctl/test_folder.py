"""--folder: finding a state folder's daemon, and starting one in turns with the programs that use it."""

import fcntl
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import unittest
from pathlib import Path
from typing import IO

from harness import BIN, CTL, DAEMON, PATIENCE_S, SURVEY, encode, wait_for
from stored import Stored, contents

NOBODY = 65534
# A MessageHeader of shm/protocol.hpp, with kRefused and kVersion.
REFUSED_FOR_ITS_VERSION = struct.pack("=4sIHHI", b"AGPU", 1, 7, 2, 0)


class Folders(Stored):
    """`state` has the session a, and no daemon."""

    def setUp(self) -> None:
        super().setUp()
        self.start(self.state)
        self.add("a")
        self.stop()

    def try_lock(self, name: str) -> IO[bytes] | None:
        file = (self.state / name).open("ab")
        self.addCleanup(file.close)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return file

    def host(self) -> None:
        """Runs the daemon as a Python program does."""
        with wait_for(lambda: self.try_lock("daemon.lock")) as daemon_lock:
            command = [*DAEMON, "--socket", "agentgpu.sock", "--state-dir", self.state]
            self.daemon = subprocess.Popen(
                command, cwd=self.state, stderr=subprocess.PIPE, pass_fds=[daemon_lock.fileno()]
            )
        self.addCleanup(self.daemon.__exit__, None, None, None)
        self.addCleanup(self.daemon.kill)
        next(line for line in self.daemon.stderr if b"listening on" in line)

    def use_every_command(self) -> None:
        def ctl(*arguments: object, stdin: bytes = b"") -> str:
            return self.ctl(*arguments, "--folder", self.state, stdin=stdin)

        self.assertEqual(json.loads(ctl("status", "--json"))["state_dir"], str(self.state))
        self.assertIn("tool_loop", ctl("load", "tool_loop"))
        self.assertIn("thinking", ctl("send", stdin=encode([{"session": "b", "open": "tool_loop"}])))
        for command, expected in (
            (("sessions",), '"b"'),
            (("session", "a"), "asking"),
            (("history", "a"), "open survey"),
            (("programs",), "survey"),
            (("queues",), "clerks"),
            (("clients", "--json"), '"clients"'),
            (("top", "--once", "--interval", "50ms"), "cpu"),
            (("graph", "--loaded", "survey"), "asking"),
            (("drain", "--ignore", "survey,tool_loop"), "drained"),
            (("drain", "--cancel"), "let in"),
            (("unload", "tool_loop"), "tool_loop"),
            (("journal", "verify"), "is intact"),
            (("backup", "copy"), "verified"),
        ):
            self.assertIn(expected, ctl(*command))
        self.assertIn(str(self.state), self.run_ctl("doctor", "--folder", self.state).stdout.decode())
        self.assertEqual(self.keys("--folder", "copy"), {"a", "b"})


class Finding(Folders):
    def test_with_no_daemon(self) -> None:
        self.start_daemon()  # At $AGENTGPU_SOCKET, and not to be used.
        self.use_every_command()
        self.assertEqual(self.keys(), set())
        self.assertTrue(self.try_lock("daemon.lock"))
        advice = self.run_ctl("doctor", "--folder", self.state).stdout.decode()
        self.assertIn("start a program that uses the folder", advice)

    def test_with_a_programs_daemon_and_a_path_too_long_for_a_socket(self) -> None:
        self.state = self.state.rename(self.folder / ("long" * 40))
        self.host()
        self.use_every_command()
        self.assertIsNone(self.daemon.poll())
        self.assertFalse((self.state / "socket").is_symlink())

    def test_with_a_daemon_whose_socket_is_elsewhere(self) -> None:
        self.start(self.state)
        self.assertEqual((self.state / "socket").readlink(), self.socket)
        self.use_every_command()
        self.assertFalse((self.state / "daemon.lock").exists())
        self.stop()
        self.assertFalse((self.state / "socket").is_symlink())

    def test_with_a_socket_that_has_the_links_name(self) -> None:
        self.env["AGENTGPU_SOCKET"] = str(self.state / "socket")
        self.start(self.state)
        self.assertEqual(self.keys("--folder", "state"), {"a"})

    def test_a_stale_link_does_not_lead_to_another_folders_daemon(self) -> None:
        self.start(self.state)
        self.stop(signal.SIGKILL)
        self.start(self.folder / "other")
        self.add("x")
        self.assertTrue((self.state / "socket").is_socket())
        self.assertEqual(self.keys("--folder", "state"), {"a"})

    def test_status_answers_while_the_daemon_is_stopped(self) -> None:
        self.start(self.state)
        self.daemon.send_signal(signal.SIGSTOP)
        self.assertEqual(self.ctl_json("--folder", "state", "status")["state_dir"], str(self.state))

    def test_a_program_of_another_release_is_named(self) -> None:
        old = self.copy_old_folder()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(PATIENCE_S)
            listener.bind(str(old / "agentgpu.sock"))
            listener.listen()
            process = self.spawn(CTL, "--folder", old, "sessions")
            with listener.accept()[0] as peer:
                peer.sendall(REFUSED_FOR_ITS_VERSION)
                self.assertEqual(process.wait(PATIENCE_S), 1)
        self.assertIn(b"another release of agentgpu is running", process.stderr.read())
        self.assertTrue((old / "journal").is_dir())


class Hosting(Folders):
    def test_a_program_can_use_the_commands_daemon_and_take_over(self) -> None:
        process = self.spawn(CTL, "--folder", self.state, "send")
        self.ask(process, {"session": "b", "open": "survey"})
        self.assertIsNone(self.try_lock("daemon.lock"))
        self.assertEqual(self.keys("--socket", self.state / "agentgpu.sock"), {"a", "b"})
        process.kill()
        wait_for(lambda: self.try_lock("daemon.lock")).close()
        self.host()
        self.assertEqual(self.keys("--folder", "state"), {"a", "b"})

    def test_it_waits_for_the_host_and_then_takes_its_turn(self) -> None:
        lock = self.try_lock("daemon.lock")
        process = self.spawn(CTL, "--folder", self.state, "sessions", "--count")
        self.assertRaises(subprocess.TimeoutExpired, process.wait, 0.3)
        lock.close()
        self.assertEqual(process.communicate(timeout=PATIENCE_S), (b"1\n", b""))

    def test_commands_that_overlap_all_succeed(self) -> None:
        for _ in range(3):
            processes = [self.spawn(CTL, "--folder", self.state, "sessions", "--count") for _ in range(6)]
            self.assertEqual(
                {process.communicate(timeout=PATIENCE_S) for process in processes}, {(b"1\n", b"")}
            )

    def test_a_daemon_that_cannot_start_gives_its_cause(self) -> None:
        (self.state / "store.sqlite").unlink()
        self.assertIn("payload store is missing", self.ctl("--folder", "state", "status", code=1))

    def test_no_state_folder_is_made(self) -> None:
        (self.folder / "empty").mkdir()
        for command in (("status",), ("backup", "copy"), ("journal", "salvage", "copy"), ("doctor",)):
            self.assertIn("No such file", self.ctl("--folder", "typo", *command, code=1))
            self.assertIn("not a state folder", self.ctl("--folder", "empty", *command, code=1))
        self.assertFalse((self.folder / "typo").exists() or (self.folder / "copy").exists())
        self.assertEqual(list((self.folder / "empty").iterdir()), [])

    def test_wrong_usage(self) -> None:
        before = contents(self.state)
        for arguments, cause in (
            (("status", "--socket", "x"), "--folder excludes --socket"),
            (("journal", "verify", "state"), "--folder excludes DIR"),
            (("journal", "salvage", "state", "new"), "--folder excludes DIR"),
            (("journal", "salvage"), "NEW_DIR is required"),
            (("history", "a", "--state-dir", "state"), "--folder excludes --state-dir"),
            (("check", "tool_loop"), "`check` reads no state folder"),
            (("graph", "tool_loop"), "`graph` reads no state folder"),
            (("simulate", "tool_loop"), "`simulate` reads no state folder"),
            (("demo",), "`demo` reads no state folder"),
        ):
            self.assertIn(cause, self.ctl("--folder", "state", *arguments, code=2))
        self.assertIn("it is empty", self.ctl("--folder", "", "status", code=2))
        self.assertEqual(contents(self.state), before)


@unittest.skipUnless(os.geteuid() == 0, "only root can act as another user")
class AnotherUsersFolder(Stored):
    def setUp(self) -> None:
        super().setUp()
        self.folder.chmod(0o755)
        for program in (CTL, BIN / "agentgpud", SURVEY):  # The build may be out of that user's reach.
            shutil.copy(program, self.folder)
        self.state.mkdir(0o700)
        os.chown(self.state, NOBODY, NOBODY)
        self.socket = self.state / "elsewhere"
        as_nobody = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
        flags = (*DAEMON[1:], "--socket", self.socket, "--state-dir", self.state)
        self.daemon = self.spawn(*as_nobody, self.folder / "agentgpud", *flags)
        wait_for((self.state / "socket").is_socket)

    def as_root(self, *arguments: object, stdin: bytes = b"") -> str:
        process = self.spawn(self.folder / "agentgpuctl", "--folder", self.state, *arguments)
        return b"".join(process.communicate(stdin, PATIENCE_S)).decode()

    def test_root_acts_as_the_owner(self) -> None:
        self.as_root("load", self.folder / SURVEY.name)
        self.as_root("send", stdin=encode([{"session": "a", "open": "survey"}]))
        self.assertIn(f"uid:{NOBODY}", self.as_root("programs"))
        self.assertEqual(self.as_root("--user", "0", "sessions", "--count"), "0\n")
        self.stop()
        self.assertEqual(self.as_root("sessions", "--count"), "1\n")
        self.assertIn("only as its owner", self.as_root("--user", "0", "sessions"))
        copies = (self.folder / "backups" / "copy", self.folder / "new")
        self.assertIn("verified", self.as_root("backup", copies[0]))
        self.assertIn("salvaged", self.as_root("journal", "salvage", copies[1]))
        files: list[Path] = [path for top in (self.state, *copies) for path in (top, *top.rglob("*"))]
        self.assertEqual({path.lstat().st_uid for path in files}, {NOBODY})


if __name__ == "__main__":
    unittest.main()
