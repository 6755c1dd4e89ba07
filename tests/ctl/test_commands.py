"""The command line, and `check`, `load`, `session`, `sessions`, `status` and `bench`."""

import fcntl
import json
import os
import signal
import struct
import subprocess
import unittest

from harness import BIN, CTL, PATIENCE_S, SURVEY, Case, encode, wait_for

COMMANDS = ("status", "session", "send", "check", "load", "simulate", "bench", "demo")
COMMANDS += ("sessions", "backup", "journal", "journal verify", "journal salvage")
COMMANDS += ("runs", "run", "approvals", "approve", "deny", "signal", "cancel")


class Usage(Case):
    def test_help_has_an_example_of_each_command(self):
        overview = self.ctl("--help")
        for command in COMMANDS:
            self.assertIn(f"  agentgpuctl {command} ", overview)
            self.assertIn(f"Example:\n  agentgpuctl {command} ", self.ctl(*command.split(), "--help"))

    def test_version(self):
        self.assertRegex(self.ctl("--version"), r"^agentgpuctl \d+\.\d+\.\d+\n$")

    def test_wrong_usage(self):
        for arguments, cause in [
            ([], "command is required"),
            (["staus"], "did you mean 'status'?"),
            (["status", "--loud"], "--loud"),
            (["check"], "FILE"),
            (["journal"], "verify and salvage"),
            (["journal", "verfy", "x"], "did you mean 'verify'?"),
            (["journal", "salvage", "x"], "NEW_DIR"),
            (["backup"], "DIR"),
            (["demo", "--sessions", "0"], "--sessions"),
            (["demo", "--engine", "tpu"], "tpu"),
        ]:
            with self.subTest(arguments):
                self.assertIn(cause, self.ctl(*arguments, code=2))
                self.assertIn(cause, self.ctl_json(*arguments, code=2)["error"])

    def test_no_daemon_with_options_on_either_side(self):
        other = self.folder / "other"
        commands = [["status"], ["send"], ["load", SURVEY], ["session", "s"], ["bench"]]
        for command in [*commands, ["sessions"], ["backup", "copy"]]:
            with self.subTest(command):
                self.assertIn(str(self.socket), self.ctl(*command, code=3))
                options = ["--json", "--socket", other]
                for arguments in (options + command, command + options):
                    self.assertIn(str(other), json.loads(self.ctl(*arguments, code=3))["error"])


class Programs(Case):
    def broken(self):
        return self.write("broken.toml", SURVEY.read_text().replace('start = "asking"', 'start = "askin"'))

    def test_check(self):
        self.assertEqual(
            self.ctl_json("check", SURVEY),
            {"program": "survey", "states": 3, "events": 2, "vars": 3, "compiled": False},
        )
        self.assertIn("its routes are interpreted", self.ctl("check", SURVEY))
        self.assertIn("its routes are compiled", self.ctl("check", "tool_loop"))
        self.assertTrue(self.ctl_json("check", "tool_loop")["compiled"])
        self.assertIn("broken.toml:3:", self.ctl("check", self.broken(), code=1))
        self.assertEqual(self.ctl_json("check", self.broken(), code=1)["line"], 3)

    def test_a_file_goes_before_a_preset(self):
        self.assertEqual(self.ctl_json("check", "tool_loop")["program"], "tool_loop")
        self.write("tool_loop", SURVEY.read_text())
        self.assertEqual(self.ctl_json("check", "tool_loop")["program"], "survey")

    def test_files_that_cannot_be_read(self):
        self.assertRegex(
            self.ctl("check", "\x1b[2J", code=1), r"^agentgpuctl: \\u001b.*no such file.*tool_loop"
        )
        self.assertIn("Is a directory", self.ctl("check", self.folder, code=1))
        self.assertIn("limit", self.ctl("check", self.write("large.toml", "#" * 2**21), code=1))

    def test_load_makes_a_version_of_each_change(self):
        self.start_daemon()
        changed = self.write("changed.toml", SURVEY.read_text().replace("people = 3", "people = 4"))
        self.assertEqual(self.ctl_json("load", SURVEY), {"program": "survey", "version": 1, "new": False})
        self.assertIn("broken.toml:3:", self.ctl("load", self.broken(), code=1))
        self.assertEqual(self.ctl_json("load", changed), {"program": "survey", "version": 2, "new": True})
        self.assertEqual(self.ctl("load", "tool_loop"), "tool_loop version 1 loaded\n")


class Session(Case):
    def test_shows_a_waiting_session_and_a_final_one(self):
        self.start_daemon()
        opened, _ = self.send(
            {"session": "s", "open": "survey", "keep": True},
            {"session": "s", "event": "answer", "call": 1, "index": 1, "seq": 6, "fields": {"score": 7}},
        )
        shown = self.ctl_json("session", "s")
        self.assertAlmostEqual(shown.pop("timers")["timeout_in_ms"] + shown.pop("age_ms"), 3_600_000, delta=2)
        shown["call"].pop("redelivered", None)
        expected = {
            "session": "s",
            "run": opened["run"],
            "program": "survey",
            "version": 1,
            "state": "asking",
            "call": {**opened["call"], "open_indexes": [0, 2]},
            "vars": {"people": 3, "total": 7, "patience_ms": 3_600_000},
            "seq": 6,
            "keep": True,
        }
        self.assertEqual({key: shown[key] for key in expected}, expected)
        self.assertRegex(self.ctl("session", "s"), r"(?s)state +asking.*copies \[0, 2\] of 3.*total = 7")

        self.send({"session": "s", "event": "withdraw"})
        shown = self.ctl_json("session", "s")
        self.assertEqual((shown["final"], shown["result"]["total"], shown["timers"]), (True, 7, {}))
        self.assertIn("no such session: 'S'", self.ctl("session", "S", code=1))

    def test_shows_a_report(self):
        self.start_daemon()
        self.ctl("load", "budget")
        _, reserved = self.send(
            {"session": "b", "open": "budget", "vars": {"total": 2**40}},
            {"session": "b", "event": "reserve", "fields": {"amount": 300}},
        )
        self.assertEqual(reserved["report"], {"ticket": 1, "left": 2**40, "held": 300, "spent": 0})
        self.assertEqual(self.ctl_json("session", "b")["report"], reserved["report"])
        self.assertRegex(self.ctl("session", "b"), r'report +\{"ticket": 1,')


class Sessions(Case):
    def listed(self, *flags: str) -> dict[str, dict[str, object]]:
        shown = self.ctl_json("sessions", *flags)
        self.assertEqual(shown["count"], len(shown["sessions"]))
        self.assertTrue(all(entry.pop("age_ms") >= 0 for entry in shown["sessions"]))
        return {entry.pop("session"): entry for entry in shown["sessions"]}

    def test_shows_who_has_an_owner_and_keeps_keys_text(self) -> None:
        self.start_daemon()
        self.assertEqual((self.listed(), self.ctl("sessions")), ({}, "no sessions\n"))
        odd = "a\nb\x1b[2J\0" + "é" * 96
        opened = self.send(*({"session": key, "open": "survey"} for key in (odd, "over", "held")))
        self.send({"session": "over", "event": "withdraw"})
        self.ask(self.spawn(CTL, "send"), {"session": "held", "resume": True})
        waiting = {"program": "survey", "version": 1, "state": "asking", "final": False, "owned": False}
        expected = {line["session"]: {**waiting, "run": line["run"], "pending": 3} for line in opened}
        expected["over"].update(state="expired", final=True, pending=0)
        expected["held"].update(owned=True)
        wait_for(lambda: self.ctl_json("status")["clients"] == 1)
        self.assertEqual(self.listed(), expected)
        self.assertIn(odd, self.listed("--ownerless"))
        self.assertNotIn("held", self.listed("--ownerless"))
        rows = self.ctl("sessions").splitlines()
        self.assertEqual([row.isprintable() for row in rows], [True] * 4)
        self.assertRegex("\n".join(rows), r'survey +1 +asking +\d+m?s +yes +"held"')

    def test_more_than_a_ring_holds(self) -> None:
        self.start_daemon()
        keys = {f"{number:0{number % 200 + 1}}" for number in range(5000)}
        self.send(*({"session": key, "open": "survey"} for key in keys))
        self.assertEqual(set(self.listed()), keys)

    def test_a_session_without_key_text_goes_by_its_hash(self) -> None:
        self.start_daemon()
        subprocess.run([BIN / "open_by_hash", "s", "survey"], env=self.env, timeout=PATIENCE_S, check=True)
        (listed,) = self.ctl_json("sessions")["sessions"]
        self.assertIn(f"hash {listed['hash']}", self.ctl("sessions"))
        (decision,) = self.send({"hash": listed["hash"], "event": "withdraw"})
        self.assertEqual((decision["hash"], decision["state"]), (listed["hash"], "expired"))
        self.assertEqual(self.ctl_json("session", "s")["state"], "expired")


class Status(Case):
    def status_when(self, condition):
        return wait_for(lambda: condition(status := self.ctl_json("status")) and status)

    def test_counts(self):
        self.start_daemon()
        client = self.spawn(CTL, "send")
        client.stdin.write(encode({"session": key, "open": "survey"} for key in "abb"))
        status = self.status_when(lambda s: s["counters"]["duplicate"] == 1 and s["parked"])
        self.assertEqual((status["engine"], status["sessions"], status["clients"]), ("cpu", 2, 1))
        self.assertEqual(status["counters"]["applied"], 2)
        self.assertEqual([queue["pid"] for queue in status["queues"]], [client.pid])
        self.assertEqual(
            status["routes"], [{"route": "survey/open", "cohorts": 2, "steps": 2, "mean": 1, "largest": 1}]
        )
        self.assertGreater(status["kernel_launches"], 0)
        self.assertFalse(status["durable"])
        self.assertIn(f"cpu ({status['engine_reason']})", self.ctl("status"))

    def test_what_is_compiled(self):
        self.start_daemon()
        for preset in "budget", "tool_call":
            self.ctl("load", preset)
        for command in "status", "programs":
            rows = {row["program"]: row["compiled"] for row in self.ctl_json(command)["programs"]}
            self.assertEqual(rows, {"budget": True, "survey": False, "tool_call": True})
        self.assertRegex(self.ctl("status"), r"\nsurvey .* 1 +interpreted\ntool_call .* 1 +compiled\n")
        self.assertRegex(self.ctl("programs"), r"\nsurvey .* 0 +no\ntool_call .* 0 +yes\n")

        self.send({"session": "a", "open": "tool_call"})
        (route,) = self.status_when(lambda s: s["routes"])["routes"]
        self.assertIn("budget/open, tool_call/open", route["route"])

    def test_a_stopped_daemon_and_a_dead_one(self):
        daemon = self.start_daemon()
        daemon.send_signal(signal.SIGSTOP)
        self.assertGreaterEqual(self.status_when(lambda s: "warning" in s)["heartbeat_age_ms"], 2000)
        self.assertRegex(self.ctl("status"), "^WARNING +no heartbeat")
        daemon.send_signal(signal.SIGCONT)
        self.status_when(lambda s: "warning" not in s)
        daemon.kill()
        daemon.wait()
        self.assertTrue((self.folder / "socket.status").exists())
        self.assertIn("no daemon", self.ctl("status", code=3))

    def test_a_user_who_cannot_read_the_file_is_told_why(self) -> None:
        self.start_daemon()
        (self.folder / "socket.status").chmod(0)
        as_anyone = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
        process = self.spawn(*as_anyone, CTL, "status")
        self.assertRegex(process.stderr.read(), b"socket.status: permission denied.*only the daemon's user")
        self.assertEqual(process.wait(PATIENCE_S), 1)

    def test_another_layout_version(self):
        with (self.folder / "socket.lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            self.assertIn("starting", self.ctl("status", code=3))
            self.write("socket.status", struct.pack("I", 999))
            self.assertRegex(self.ctl("status", code=1), r"version 999 .* version \d+")


class Bench(Case):
    def test_takes_its_options(self):
        self.start_daemon()
        figures = self.ctl_json("bench", "--sessions", 500, "--seconds", 0.1)
        self.assertEqual(figures["sessions"], 500)
        self.assertGreater(figures["events_per_second"], 0)
        self.assertLessEqual(figures["round_trip_ns"]["p50"], figures["round_trip_ns"]["p99"])

    def test_sessions_end_and_are_replaced_and_nothing_stays(self):
        self.start_daemon()
        wait_for(lambda: self.ctl_json("bench", "--sessions", 5, "--seconds", 0.2)["lives"] > 10)
        self.assertEqual(self.ctl_json("sessions", "--count")["count"], 0)
        self.assertIn("no program 'agentgpuctl_bench'", self.ctl("unload", "agentgpuctl_bench", code=1))

    def test_the_last_of_several_runs_unloads_the_program(self):
        self.start_daemon()
        other = self.spawn(CTL, "bench", "--sessions", "5000", "--seconds", "3600")
        wait_for(lambda: self.ctl_json("sessions", "--count")["count"] > 0)
        self.ctl("bench", "--sessions", 5, "--seconds", 0.01)
        self.ctl("graph", "--loaded", "agentgpuctl_bench")
        other.send_signal(signal.SIGINT)
        self.assertEqual(other.wait(PATIENCE_S), -signal.SIGINT)
        self.assertEqual(self.ctl_json("sessions", "--count")["count"], 0)
        self.ctl("graph", "--loaded", "agentgpuctl_bench", code=1)

    def test_a_table_that_is_too_small_is_named(self):
        self.start_daemon()
        self.assertIn("the session table was full after", self.ctl("bench", "--sessions", 30_000, code=1))
        self.assertEqual(self.ctl_json("sessions", "--count")["count"], 0)


if __name__ == "__main__":
    unittest.main()
