"""The daemon as a service: an activated socket, what it tells the service manager, and its log."""

import contextlib
import ctypes
import fcntl
import os
import re
import signal
import socket
import subprocess
import time
import unittest

from harness import CTL, DAEMON, GPU_DAEMON, PATIENCE_S, SURVEY, needs_kernel, wait_for
from supervised import Supervised, held_up, program

FAILING_GPU = (GPU_DAEMON, "--engine", "cuda", "--max-sessions", "1000")
ANSWER = {"session": "a", "event": "answer", "call": 1, "fields": {"score": 1}}


class Activation(Supervised):
    def activate(self, *command):
        """The test holds the socket, as systemd does, so that it outlasts each daemon."""
        if not self.socket.exists():
            self.listener = self.listen(socket.AF_UNIX, socket.SOCK_STREAM, str(self.socket))
        return self.hand_over([self.listener], *command)

    def listen(self, family, kind, address):
        listener = socket.socket(family, kind)
        self.addCleanup(listener.close)
        listener.bind(address)
        if kind != socket.SOCK_DGRAM:
            listener.listen()
        return listener

    def hand_over(self, sockets, *command):
        copies = [fcntl.fcntl(each, fcntl.F_DUPFD, 100) for each in sockets]
        moves = " ".join(f"{3 + i}<&{fd}-" for i, fd in enumerate(copies))
        script = f'LISTEN_PID=$$ LISTEN_FDS={len(copies)} exec "$@" {moves}'
        daemon = self.launch("bash", "-c", script, "bash", *command, pass_fds=copies)
        for fd in copies:
            os.close(fd)
        return daemon

    def test_the_first_client_starts_it_under_systemd_socket_activate(self):
        passed_on = ("-E", "NOTIFY_SOCKET", "-E", f"AGENTGPU_SOCKET={self.folder}/elsewhere")
        daemon = self.launch("systemd-socket-activate", "-l", self.socket, *passed_on, *DAEMON)
        wait_for(lambda: "Listening on" in self.log())
        self.ctl("status", code=3)
        self.assertEqual(self.ctl_json("load", SURVEY)["version"], 1)
        self.assertIn("cpu engine", self.hear("READY")["STATUS"])
        self.assertEqual(self.ctl_json("status")["engine"], "cpu")
        daemon.terminate()
        self.hear("STOPPING")
        self.assertEqual(daemon.wait(PATIENCE_S), 0)
        self.assertTrue(self.socket.is_socket())
        self.assertEqual(sorted(path.name for path in self.folder.glob("socket.*")), ["socket.lock"])
        self.assertEqual(list(self.folder.glob("elsewhere*")), [])

    def test_a_client_waits_in_the_backlog_between_two_daemons(self):
        command = (*DAEMON, "--state-dir", self.folder / "state")
        daemon = self.activate(*command)
        self.ctl("load", SURVEY)
        client = self.spawn(CTL, "send")
        self.ask(client, {"session": "a", "open": "survey"})
        for index, end in enumerate((signal.SIGTERM, signal.SIGKILL)):
            daemon.send_signal(end)
            daemon.wait(PATIENCE_S)
            self.tell(client, {**ANSWER, "index": index})
            self.await_readable(self.listener)
            daemon = self.activate(*command)
            self.assertEqual(self.ask(client)["status"], "applied")
        self.assertEqual(self.ctl_json("session", "a")["vars"]["total"], 2)

    def test_flags_that_the_socket_unit_overrules_are_warned_of(self):
        self.activate(*DAEMON, "--socket-mode", "600")
        self.hear("READY")
        self.assertIn("warning: --socket and --socket-mode have no effect", self.log())
        self.assertNotEqual(self.socket.stat().st_mode & 0o777, 0o600)

    def test_a_second_daemon_leaves_the_first_its_files(self):
        self.activate(*DAEMON)
        self.hear("READY")
        self.assertEqual(self.activate(*DAEMON).wait(PATIENCE_S), 1)
        self.assertIn("another agentgpud is running", self.log())
        self.ctl("status")

    def test_other_sockets_are_refused(self):
        def unix(kind, name):
            return self.listen(socket.AF_UNIX, kind, str(self.folder / name))

        pair = socket.socketpair()
        for end in pair:
            self.addCleanup(end.close)
        wrong_kind = "something other than a listening Unix stream socket"
        for sockets, cause in [
            ([unix(socket.SOCK_STREAM, "a"), unix(socket.SOCK_STREAM, "b")], "2 descriptors"),
            ([unix(socket.SOCK_DGRAM, "c")], wrong_kind),
            ([unix(socket.SOCK_SEQPACKET, "d")], wrong_kind),
            ([self.listen(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))], wrong_kind),
            (pair[:1], wrong_kind),
            ([self.listen(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{self.folder}")], "an abstract socket"),
        ]:
            self.assertEqual(self.hand_over(sockets, *DAEMON).wait(PATIENCE_S), 1)
            self.assertRegex(self.log().splitlines()[-1], f"passed {cause}.*one ListenStream")

    @needs_kernel
    def test_all_of_it_outlasts_a_gpu_failure_even_with_a_bad_programs_folder(self):
        self.env["WATCHDOG_USEC"] = "40000"
        self.put("survey.toml", SURVEY.read_text())
        daemon = self.activate(*FAILING_GPU, "--state-dir", self.folder / "state", *self.programs_flag)
        self.hear("READY")
        client = self.spawn(CTL, "send")
        self.ask(client, {"session": "a", "open": "survey"})
        self.put("broken.toml", "name =")

        daemon.send_signal(signal.SIGUSR1)
        wait_for(lambda: self.run_ctl("session", "a") and "coming back" in self.log())
        self.assertEqual(self.ask(client, ANSWER)["status"], "applied")
        self.assertIn("broken.toml:1", self.hear("READY")["STATUS"])
        self.assertIn("recovered_from", self.ctl_json("status"))
        self.assertNotIn("STOPPING", self.heard)
        self.hear("WATCHDOG")
        self.put("broken.toml", program("mended"))
        self.assertNotIn("failed", self.reload(daemon))
        self.send({"session": "b", "open": "mended"})


class Signs(Supervised):
    def setUp(self):
        super().setUp()
        self.env["WATCHDOG_USEC"] = "40000"

    def assert_silence(self):
        self.take_all()
        time.sleep(0.4)
        self.assertLessEqual(len(self.take_all()), 3)  # Of 40; these were on their way.

    @contextlib.contextmanager
    def main_thread_stopped(self, daemon):
        """A signal would stop every thread."""
        seize, interrupt, detach = 0x4206, 0x4207, 17
        ptrace = ctypes.CDLL(None).ptrace
        if ptrace(seize, daemon.pid, None, None) != 0:
            self.skipTest("ptrace is refused")
        ptrace(interrupt, daemon.pid, None, None)
        os.waitpid(daemon.pid, 0)
        yield
        ptrace(detach, daemon.pid, None, None)

    @needs_kernel
    def test_a_stuck_engine_starves_the_watchdog(self):
        daemon = self.launch(*FAILING_GPU, "--no-park", "--gpu-patience-ms", "600000")
        self.hear("READY")
        for _ in range(3):
            self.assertEqual(self.hear("WATCHDOG"), {"WATCHDOG": "1"})
        daemon.send_signal(signal.SIGUSR2)
        wait_for(lambda: "the watchdog is no longer fed" in self.log())
        self.assert_silence()

    def test_a_stuck_socket_loop_starves_it_too(self):
        daemon = self.launch(*DAEMON)
        self.hear("READY")
        with self.main_thread_stopped(daemon):
            self.assert_silence()
            self.assertNotIn("warning", self.ctl_json("status"))
        self.hear("WATCHDOG")

    def test_a_start_that_hangs_is_not_extended(self):
        with contextlib.ExitStack() as stack:
            with held_up(self.put("a.toml", program("a"))) as await_reader:
                daemon = self.launch(*DAEMON, *self.programs_flag)
                await_reader()
                stack.enter_context(self.main_thread_stopped(daemon))
            self.assert_silence()
            self.assertNotIn("READY", self.heard)
        self.hear("READY")

    def test_a_long_start_is_extended_again_and_again(self):
        states = "".join(
            f"[states.s{i}]\n[[states.s{i}.rules]]\non='e'\ngoto='s{i + 1}'\n" for i in range(1000)
        )
        for i in range(30):
            self.put(
                f"{i}.toml", f"name='p{i}'\nstart='s0'\n[events]\ne=[]\n{states}[states.s1000]\nfinal=true"
            )
        self.env["WATCHDOG_USEC"] = "4000"
        self.launch(*DAEMON, *self.programs_flag)
        self.hear("READY")
        self.assertGreater(self.heard.count("EXTEND_TIMEOUT_USEC"), 2)

    def test_a_daemon_that_belongs_to_another_process_says_nothing(self):
        daemon = self.launch(*DAEMON, "--until-stdin-closes", stdin=subprocess.DEVNULL)
        self.assertEqual(daemon.wait(PATIENCE_S), 0)
        self.assertEqual(self.take_all(), [])


class Log(Supervised):
    def run_once(self, *flags):
        self.log_path.write_text("")
        self.launch(*DAEMON, "--until-stdin-closes", *flags, stdin=subprocess.DEVNULL).wait(PATIENCE_S)
        return self.log().splitlines()

    def test_levels(self):
        self.put("notes.txt", "")
        lines = {
            level: self.run_once("--log-level", level, *self.programs_flag) for level in ("info", "debug")
        }
        self.assertEqual(lines["debug"][0], f"agentgpud: debug: passing over {self.programs}/notes.txt")
        self.assertEqual(lines["debug"][1:], lines["info"])
        self.assertEqual(lines["info"][-1], "agentgpud: stopping")
        self.assertEqual(self.run_once("--log-level", "warning"), [])
        self.assertRegex(self.run_once("--log-level=error", "--programs-dir=none")[0], "^agentgpud: error: ")

    def test_priorities_are_for_the_journal_alone(self):
        stream = self.log_path.stat()
        self.env["JOURNAL_STREAM"] = f"{stream.st_dev}:{stream.st_ino}"
        self.assertEqual(self.run_once()[-1], "<6>stopping")
        self.assertRegex(self.run_once("--programs-dir=none")[0], "^<3>cannot read")
        self.env["JOURNAL_STREAM"] = f"{stream.st_dev}:{stream.st_ino + 1}"
        self.assertEqual(self.run_once()[-1], "agentgpud: stopping")

    def test_a_message_is_one_bounded_line_of_text(self):
        (line,) = self.run_once("--programs-dir", b"a\n<0>b\x1b[2J\xff")
        self.assertIn(r"a\n<0>b\x1b[2J\xff", line)
        (line,) = self.run_once("--programs-dir", "x" + "é" * 5000)
        self.assertTrue(line.endswith("é...") and len(line.encode()) < 2100)

    def test_a_flood_is_counted_and_hides_nothing_else(self):
        for i in range(250):
            self.put(f"{i}.txt", "")
        self.put("z.toml", "name =")
        lines = self.run_once("--log-level=debug", *self.programs_flag)
        dropped = int(re.search(r"similar lines dropped: (\d+); the last was: passing over", lines[-2])[1])
        self.assertGreater(dropped, 0)
        self.assertEqual(len(lines) - 2 + dropped, 250)
        self.assertIn("z.toml:1: ", lines[-1])

    def test_a_reader_that_has_stalled_holds_up_nothing(self):
        reader, writer = os.pipe()
        self.addCleanup(os.close, reader)
        os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
        daemon = self.launch(*DAEMON, stderr=writer)
        os.close(writer)
        self.hear("READY")
        self.ctl("load", SURVEY)
        os.read(reader, 1 << 20)
        daemon.terminate()
        with open(reader, "rb", closefd=False) as rest:
            self.assertIn(b"dropped: 1; the last was: loaded version 1 of survey", rest.read())


if __name__ == "__main__":
    unittest.main()
