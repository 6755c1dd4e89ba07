"""`clients`, `queues`, `programs` and `top`, which also runs in a real terminal."""

import os
import pwd
import re
import signal
import subprocess
import unittest
from pathlib import Path

from harness import CTL, PATIENCE_S, SHARDS, wait_for
from watched import ODD_NAME, Watched

ODD_PROCESS = 'a\x1b[2J\n"b\udcff'
ODD_PROCESS_SHOWN = r'a\u001b[2J\u000a"b\xff'
ODD_NAME_SHOWN = ODD_NAME.replace("\u202e", r"\u202e")
SPACE = f"uid:{os.geteuid()}"
COLOR = re.compile(r"\x1b\[(\d+;)*3[0-8][;m]")


class Listings(Watched):
    def rows_when(self, command, condition):
        return self.until(lambda: self.ctl_json(command)[command], condition)

    def test_clients_and_queues(self):
        self.start_daemon()
        self.load("p")
        self.open("p", *"abc")
        worker = self.client({"serve": "jobs", "capacity": 4}, name="my_worker")
        (client,) = self.rows_when("clients", lambda rows: [row.get("held") for row in rows] == [4])
        user = pwd.getpwuid(os.geteuid()).pw_name
        expected = {"pid": worker.pid, "process": "my_worker", "uid": os.geteuid(), "user": user}
        expected |= {"namespace": SPACE, "queue": "jobs", "capacity": 4}
        self.assertEqual({key: client[key] for key in expected}, expected)
        self.assertRegex(
            self.ctl("clients"), rf"\n *{worker.pid} +my_worker +{user} +{SPACE} .* 4/4 +jobs\n$"
        )

        jobs = {"queue": "jobs", "namespace": SPACE, "waiting": 2, "held": 4, "capacity": 4, "workers": 1}
        self.rows_when("queues", lambda rows: jobs in rows)
        self.assertRegex(self.ctl("queues"), rf"\njobs +{SPACE} +2 +4 +4 +1\n")
        worker.kill()
        self.rows_when(
            "queues", lambda rows: jobs | {"waiting": 6, "held": 0, "capacity": 0, "workers": 0} in rows
        )
        self.send(*({"session": key, "close": True} for key in "abc"))
        self.rows_when(
            "queues", lambda rows: [row["waiting"] for row in rows if row["queue"] == "jobs"] == [0]
        )

    def test_programs_and_status(self):
        self.start_daemon("--quota-sessions", 50, "--state-dir", self.folder / "state")
        self.load("p")
        self.open("p", "a", "b", "c")
        self.load("p", number=2)
        self.open("p", "d")
        self.send({"session": "a", "event": "answer"})
        keys = ("program", "version", "current", "running_sessions", "final_sessions")
        expected = [["p", 1, False, 2, 1], ["p", 2, True, 1, 0], ["survey", 1, True, 0, 0]]
        self.rows_when("programs", lambda rows: [[row[key] for key in keys] for row in rows] == expected)
        self.assertRegex(self.ctl("programs"), rf"\np +{SPACE} +1 +no +2 +1 +no\n")

        status = self.until(lambda: self.ctl_json("status"), lambda s: s["parked"] and s["clients"] == 0)
        self.assertEqual(status["shards"], SHARDS)
        self.assertEqual(status["namespaces"], [{"namespace": SPACE, "sessions": 3, "sessions_max": 50}])
        self.assertEqual(status["timers"], {"running": 3, "lag_ns": 0})
        self.assertEqual((status["draining"], status["journal"]["lag_ns"]), (False, 0))
        for times in status["latency_ns"], status["journal"]["commit_ns"]:
            self.assertTrue(0 < times["p50"] <= times["p99"] <= times["max"], times)

    @unittest.skipUnless(os.geteuid() == 0, "only root can act as another user")
    def test_another_user_sees_only_its_own_namespace(self):
        self.folder.chmod(0o755)
        self.start_daemon("--socket-mode", "666")
        self.client({"serve": "clerks"})
        self.ctl("--user", "nobody", "load", "budget")
        guest = self.spawn(CTL, "--user", "nobody", "send")
        self.rows_when("clients", lambda rows: {row["user"] for row in rows} == {"root", "nobody"})

        def seen_by_guest(command, key):
            answer = self.ctl_json("--user", "nobody", command)
            self.assertEqual(list(answer), [command])
            return [row[key] for row in answer[command]]

        self.assertEqual(seen_by_guest("clients", "pid"), [guest.pid])
        self.assertEqual(seen_by_guest("programs", "program"), ["budget"])
        self.assertEqual(seen_by_guest("queues", "queue"), [])
        self.assertIn("only the daemon's user and root", self.ctl("--user", "nobody", "top", code=1))

    def test_names_stay_text(self):
        self.start_daemon()
        self.load(ODD_NAME, queue=ODD_NAME)
        self.open(ODD_NAME, "a")
        self.client(name=ODD_PROCESS)
        (client,) = self.rows_when("clients", lambda rows: len(rows) == 1)
        self.assertEqual(client["process"], ODD_PROCESS.replace("\udcff", "\ufffd"))
        self.assertIn(ODD_NAME, [row["queue"] for row in self.ctl_json("queues")["queues"]])
        self.assertIn(ODD_PROCESS_SHOWN, self.ctl("clients"))
        for command in ["queues"], ["programs"], ["status"], ["top", "--interval", "50ms"]:
            text = self.until(lambda command=command: self.ctl(*command), lambda text: ODD_NAME_SHOWN in text)
            self.assertNotRegex(text, "[\x00-\x09\x0b-\x1f\u202e]")

    def test_without_a_daemon(self):
        for command in "top", "clients", "queues", "programs":
            self.assertIn("no daemon", self.ctl(command, code=3))
            self.assertIn("no daemon", self.ctl_json(command, code=3)["error"])
            self.assertIn(f"  agentgpuctl {command} ", self.ctl(command, "--help"))
        for interval, cause in ("49ms", "from 50ms to 1h"), ("2h", "from 50ms to 1h"), ("5", "such as 50ms"):
            self.assertIn(cause, self.ctl("top", "--interval", interval, code=2))


class OneSample(Watched):
    def test_rates_are_of_the_interval(self):
        self.start_daemon("--state-dir", self.folder / "state", "--policy", "cohort", "--deadline", "1ms")
        self.open("survey", *"abc")
        self.until(lambda: self.ctl_json("status"), lambda s: s["counters"]["applied"] == 3 and s["parked"])
        idle = self.ctl_json("top", "--interval", "50ms")
        self.assertGreaterEqual(idle["interval_ns"], 50_000_000)
        self.assertEqual(idle["shards"], SHARDS)
        self.assertEqual((idle["sessions"], idle["per_second"]["steps"]), (3, 0))
        self.assertEqual((idle["latency_ns"]["samples"], idle["latency_ns"]["p99"]), (0, None))
        self.assertEqual([(row["route"], row["mean"]) for row in idle["routes"]], [("survey/open", None)])

        self.keep_busy()
        busy = self.until(
            lambda: self.ctl_json("top", "--interval", "200ms"),
            lambda sample: sample["latency_ns"]["samples"] > 0 and sample["per_second"]["duplicate"] > 0,
        )
        steps = busy["per_second"]["duplicate"] * busy["interval_ns"] / 1e9
        self.assertAlmostEqual(steps, round(steps))
        self.assertLessEqual(round(steps), self.ctl_json("status")["counters"]["duplicate"])
        self.assertEqual(busy["events"]["late"], 0)
        self.assertRegex(self.ctl("top", "--interval", "50ms"), r"^agentgpud cpu engine \w+, cohort policy")


class InTerminal(Watched):
    """`top` runs under a shell in tmux."""

    def setUp(self):
        super().setUp()
        self.tmux_command = [self.tool("tmux"), "-u", "-f", os.devnull, "-S", self.folder / "tmux"]
        self.env |= {"LC_ALL": "C.UTF-8", "PS1": "ready> ", "HISTFILE": "", "CTL": str(CTL)}
        self.env.pop("NO_COLOR", None)
        self.daemon = self.start_daemon("--state-dir", self.folder / "state")
        self.tmux("new-session", "-d", "-x", 80, "-y", 24, "bash", "--norc", "--noediting")
        self.addCleanup(self.tmux, "kill-server")
        self.screen_when("ready>")

    def tmux(self, *arguments):
        command = [*self.tmux_command, *map(str, arguments)]
        return subprocess.check_output(command, env=self.env, timeout=PATIENCE_S).decode()

    def screen_when(self, pattern):
        return self.until(lambda: self.tmux("capture-pane", "-p"), re.compile(pattern, re.MULTILINE).search)

    def type(self, line):
        self.tmux("send-keys", "-l", line + "\n")

    def start_top(self, variables="", interval="100ms"):
        self.type(f"""{variables} bash -c 'echo $$ >"$TMPDIR/pid"; exec "$CTL" top --interval {interval}'""")
        screen = self.screen_when("^QUEUES")
        self.top = int((self.folder / "pid").read_text())
        return screen

    def modes(self):
        """The terminal's line settings, whether its other screen is on, and whether its cursor shows."""
        device, *flags = self.tmux("display", "-p", "#{pane_tty} #{alternate_on} #{cursor_flag}").split()
        return subprocess.check_output(["stty", "-g", "-F", device]), flags

    def resize(self, width, height):
        self.tmux("resize-window", "-x", width, "-y", height)

    def test_80_by_24(self):
        self.load(ODD_NAME, queue=ODD_NAME)
        self.open(ODD_NAME, *"abc")
        self.client({"serve": ODD_NAME, "capacity": 4}, name=ODD_PROCESS)
        self.keep_busy()
        self.start_top()
        rows = [
            r"^agentgpud cpu engine running, eager policy, pid \d+, up \w+ +q quits",
            r"steps +[1-9][\d.]*k?/s .*[▁-█]",
            r".* [1-9]\d* duplicate .*",
            r"latency +p50 [\d.]+.?s +p90 .* p99 .* max .*",
            r"sessions +4 of 20,000 .*" + (f"in {SHARDS} shards.*" if SHARDS > 1 else ""),
            r"timers +lag 0 +4 running.*",
            r"journal +lag .* commits/s.*",
            r"\nCLIENTS 2 +PID +USER +SERVES +INPUTS +DECISIONS\n.*\n.*",
            r"\nROUTES \d .* MEAN SIZE +LARGEST(\n.+)+",
            r"\nQUEUES 2 +WAITING +HELD +CAPACITY +WORKERS",
            re.escape(ODD_NAME_SHOWN) + " +2 +4 +4 +1",
        ]
        screen = self.screen_when("\n".join(rows))
        self.assertIn(ODD_PROCESS_SHOWN[:12], screen)
        # Two of its characters take two columns each.
        self.assertEqual(
            [len(line) for line in screen.splitlines() if line.startswith(ODD_NAME_SHOWN)], [78, 78]
        )
        self.assertRegex(self.tmux("capture-pane", "-p", "-e"), COLOR)

    def test_follows_a_resize(self):
        for number in range(20):
            self.load("p", queue=f"queue_{number}", number=number)
            self.open("p", f"key_{number}")
        self.start_top("LINES=24 COLUMNS=80", interval="1h")  # So that only the resize can cause a drawing.
        self.screen_when(r"^QUEUES \d+/21 ")
        self.resize(120, 90)
        self.screen_when(r"^.{113}q quits\n(.*\n)*QUEUES 21 +NAMESPACE(.*\n)*PROGRAMS 21 ")
        self.resize(180, 40)
        self.screen_when(r"^CLIENTS 0 .* ROUTES ")
        self.resize(20, 4)
        self.screen_when(r"\Aagentgpud cpu engin~\nsteps .*\n.*\nlatency .*\n\Z")
        self.resize(2, 2)
        self.screen_when(r"\Aa~\ns~\n\Z")
        self.resize(80, 24)
        self.screen_when(r"^.{73}q quits\n(.*\n)*QUEUES \d+/21 ")

    def test_gives_the_terminal_back(self):
        before = self.modes()

        for key in "q", "C-c", None:
            self.start_top()
            self.assertNotEqual(self.modes(), before)
            self.tmux("send-keys", "C-z")
            self.screen_when("Stopped")
            self.assertEqual(self.modes(), before)
            self.type('fg; echo "ended with $?"')
            self.screen_when("^QUEUES")
            if key:
                self.tmux("send-keys", key)
            else:
                os.kill(self.top, signal.SIGTERM)
            self.assertNotIn("QUEUES", self.screen_when("^ended with 0"))
            self.assertEqual(self.modes(), before)
            self.type("clear")

    def test_without_color_or_unicode(self):
        self.assertTrue(self.start_top("NO_COLOR=1 LC_ALL=C").isascii())
        self.assertNotRegex(self.tmux("capture-pane", "-p", "-e"), COLOR)
        self.tmux("send-keys", "q")
        self.screen_when("ready>")
        self.type('TERM=dumb "$CTL" top; "$CTL" top --once --interval 50ms')
        self.screen_when(r"cannot draw on a terminal of the type 'dumb'(.*\n)*PROGRAMS 1(.*\n)*ready>")

    def test_says_what_became_of_the_daemon(self):
        self.open("survey", "a")
        self.start_top()
        self.ctl("drain", "--no-wait")
        self.screen_when("^DRAINING: new sessions are refused; 1 still running")
        self.daemon.send_signal(signal.SIGSTOP)
        self.screen_when("engine stuck.*\nSTUCK: no heartbeat for")
        self.assertIn("no heartbeat", self.ctl_json("queues")["warning"])
        self.daemon.kill()
        self.daemon.wait()
        self.screen_when("^GONE: .*\nno daemon is running")
        again = self.start_daemon("--state-dir", self.folder / "state")
        self.screen_when(f"pid {again.pid},.*\nsteps +0/s")

    def test_ends_with_its_terminal(self):
        self.start_top("trap '' HUP;")
        self.tmux("respawn-pane", "-k", "exec cat")
        wait_for(lambda: not Path(f"/proc/{self.top}/exe").exists())


if __name__ == "__main__":
    unittest.main(verbosity=2)
