"""Finding out what a session does: sessions, tail and history. And unload, drain and --user."""

import itertools
import json
import os
import select
import tarfile
import unittest

from harness import CTL, HERE, PATIENCE_S, SHARDS, SURVEY, Case, wait_for

AWKWARD_KEYS = ["\x1b[2J\x1b]0;title\x07", 'say "hi" \\', "two\nlines\r", "\x9b31m\x7f"]

LADDER = """\
name = "ladder"
start = "low"
vars = { n = 0, rungs = 0 }
events = { step = ["by"], fall = [] }
states.top = { final = true }
[[states.low.rules]]
on = "step"
when = "false"
[[states.low.rules]]
on = "step"
when = "event.by > 5"
set = { n = "event.by" }
goto = "high"
[[states.high.rules]]
when = "rungs == n"
goto = "top"
[[states.high.rules]]
set = { rungs = "rungs + 1" }
goto = "high"
[[rules]]
on = "step"
when = "event.by > 0"
set = { n = "n + event.by" }
"""


def opening(key, program="survey", **more):
    return {"session": key, "open": program, **more}


class Inquiry(Case):
    def start_tail(self, *flags):
        """Returns once it watches."""
        tail = self.spawn(CTL, "tail", *flags)
        probe = [opening("probe"), {"session": "probe", "close": True}]
        wait_for(lambda: self.send(*probe) and select.select([tail.stdout], [], [], 0.05)[0])
        return tail

    def lines_until(self, tail, last):
        lines = []
        while not lines or last not in lines[-1]:
            self.assertTrue(select.select([tail.stdout], [], [], PATIENCE_S)[0])
            lines.append(tail.stdout.readline().decode())
        return [line for line in lines if "probe" not in line]

    def versions(self, name):
        return [one["version"] for one in self.ctl_json("programs")["programs"] if one["program"] == name]


class SessionsTest(Inquiry):
    def keys(self, *flags):
        return sorted(one["session"] for one in self.ctl_json("sessions", *flags)["sessions"])

    def test_filters_and_pages(self):
        self.start_daemon()
        self.ctl("load", "tool_loop")
        self.send(*(opening(f"a{i}") for i in range(5)), opening("b", "tool_loop"))
        self.send({"session": "a3", "event": "withdraw"})
        self.assertEqual(self.keys("--program", "tool_loop"), ["b"])
        self.assertEqual(self.keys("--state", "expired", "--prefix", "a"), ["a3"])
        self.assertEqual(self.keys("--older-than", "1h"), [])
        self.assertEqual(self.ctl("sessions", "--newer-than", "1h", "--count"), "6\n")

        first = self.ctl_json("sessions", "--limit", 4)
        rest = self.ctl_json("sessions", "--limit", 4, "--after", first["next"])
        self.assertNotIn("next", rest)
        self.assertEqual(sorted(one["session"] for one in first["sessions"] + rest["sessions"]), self.keys())
        self.assertIn(f"--after {first['next']}", self.ctl("sessions", "--limit", 4))

    def test_mistakes_are_named(self):
        self.start_daemon()
        self.assertIn("did you mean 'asking'", self.ctl("sessions", "--state", "askign", code=1))
        self.assertIn("it is empty", self.ctl("sessions", "--program", "", code=2))
        self.assertIn("200 bytes", self.ctl("sessions", "--prefix", "x" * 201, code=2))
        self.assertIn("--older-than", self.ctl("sessions", "--older-than", "5", code=2))
        self.assertIn("no state folder", self.ctl("history", "a", code=1))


class SuffixTest(Inquiry):
    """NAME covers NAME@anything."""

    def load(self, *names):
        for name in names:
            self.ctl("load", self.write("ladder.toml", LADDER.replace('"ladder"', f'"{name}"')))

    def test_sessions_on_every_page(self):
        self.start_daemon()
        names = ("survey@0a1b2c3d", "survey@unused", "survey@ffffffff", "surveyor", "a@survey")
        self.load(*names)
        used = ("survey", "survey@0a1b2c3d", "survey@ffffffff", "surveyor", "a@survey")
        self.send(*(opening(f"{name} {i}", name) for name in used for i in range(4)))
        expected = sorted(f"{name} {i}" for name in used[:3] for i in range(4))
        for limit in (1, 3, 4, 100):
            keys, after = [], "0"
            while after:
                page = self.ctl_json("sessions", "--program", "survey", "--limit", limit, "--after", after)
                self.assertLessEqual(page["count"], limit)
                keys += [one["session"] for one in page["sessions"]]
                after = page.get("next")
            self.assertEqual(sorted(keys), expected)
        for name, count in (("survey", 12), ("survey@ffffffff", 4), ("a", 4)):
            self.assertEqual(self.ctl_json("sessions", "--program", name, "--count")["count"], count)
        self.assertIn("unknown program", self.ctl("sessions", "--program", "survey@0a", code=1))

    def test_tail(self):
        self.start_daemon()
        self.load("survey@0a1b2c3d", "surveyor")
        tail = self.start_tail("--program", "survey", "--json")
        self.send(opening("other", "surveyor"), opening("own", "survey@0a1b2c3d"))
        lines = self.lines_until(tail, '"own"')
        self.assertEqual([json.loads(line)["program"] for line in lines], ["survey@0a1b2c3d"])

    def test_drain(self):
        self.start_daemon()
        self.load("budget@0a1b2c3d", "budgeting")
        self.send(opening("a", "budget@0a1b2c3d"), opening("b", "budgeting"))
        self.assertEqual(self.ctl_json("drain", "--no-wait")["programs"], {"budgeting": 1})
        self.assertEqual(self.ctl_json("drain", "--ignore", "budget,budgeting")["running"], 0)


class StepsTest(Inquiry):
    def test_history_names_the_rule_that_ran(self):
        daemon = self.start_daemon("--state-dir", self.folder / "state")
        self.ctl("load", self.write("ladder.toml", LADDER))
        self.send(opening("k", "ladder", vars={"n": 1}))
        for event, fields in [("step", {"by": 2}), ("step", {}), ("step", {"by": 9}), ("fall", {})]:
            self.send({"session": "k", "event": event, "fields": fields})

        history = self.ctl_json("history", "k")
        steps = history["steps"]
        self.assertEqual(
            [step["status"] for step in steps], ["applied", "applied", "ignored", "applied", "stale"]
        )
        self.assertEqual([step.get("changes") for step in steps[:2]], [{"n": 1}, {"n": 3}])
        self.assertEqual(
            steps[1]["rules"],
            [{"line": 20, "state": "low", "global": True, "on": "step", "when": "event.by > 0"}],
        )
        self.assertEqual([rule["line"] for rule in steps[3]["rules"]], [9] + [17] * 7)
        self.assertEqual((steps[3]["more_rules"], steps[3]["from"], steps[3]["state"]), (3, "low", "top"))
        self.assertEqual(steps[3]["input"], {"event": "step", "fields": {"by": 9}})
        self.assertIn("rule at line 9, in low: on step when event.by > 5 goto high", self.ctl("history", "k"))

        latest = self.ctl_json("history", "k", "--limit", 2)
        self.assertEqual((latest["steps"], latest["earlier_steps"]), (steps[3:], 3))
        self.assertIn("has nothing of", self.ctl("history", "K", code=1))
        daemon.kill()
        daemon.wait()
        self.assertEqual(self.ctl_json("history", "k", "--state-dir", "state"), history)

    def test_history_reads_a_journal_from_before_changes(self):
        with tarfile.open(HERE.parent / "python/fixtures/shop-2.tar.xz") as archive:
            archive.extractall(self.folder, filter="data")
        steps = self.ctl_json("history", "waiting", "--state-dir", "state")["steps"]
        self.assertEqual([step["state"] for step in steps], ["reserving", "thinking", "acting"])
        self.assertEqual([rule["line"] for rule in steps[2]["rules"]], [121, 60, 72])
        self.assertEqual((steps[2]["changes"]["tokens"], len(steps[2]["changes"])), (11, 6))

    def test_history_tells_runs_of_a_key_apart(self):
        self.start_daemon("--state-dir", self.folder / "state", "--retention-ms", 1)
        self.send(opening("k"), {"session": "k", "close": True}, opening("k", vars={"patience_ms": 1}))
        history = wait_for(lambda: (found := self.ctl_json("history", "k"))["live_in"] == [] and found)
        self.assertEqual(
            [step["input"] for step in history["steps"]],
            [{"open": "survey"}, {"close": True}, {"open": "survey"}, {"timer": "timeout"}, {"forget": True}],
        )
        first = history["steps"][0]["run"]
        self.assertEqual([step["run"] - first for step in history["steps"]], [0, 0, *[SHARDS] * 3])

    def test_a_listing_is_kept_out_of_the_journal(self):
        state = self.folder / "state"
        self.start_daemon("--state-dir", state)
        self.send(*(opening(f"key-{number}") for number in range(500)))

        def journal_bytes():
            return sum(file.stat().st_size for file in state.glob("journal-*"))

        before = journal_bytes()
        self.assertEqual(self.ctl_json("sessions")["count"], 500)
        self.assertLess(journal_bytes() - before, 2000)

    def test_tail_shows_other_clients_steps_until_the_daemon_stops(self):
        daemon = self.start_daemon()
        tail = self.start_tail("--json", "--program", "survey")
        self.ctl("load", "tool_loop")
        self.send(opening("other", "tool_loop"), opening("k", vars={"people": 1}))
        self.send({"session": "k", "event": "answer", "call": 1})
        opened, answered = map(json.loads, self.lines_until(tail, "filing"))
        self.assertEqual((opened["input"], opened["call"]["args"]), ({"open": "survey"}, {"people": 1}))
        self.assertEqual(answered["input"], {"event": "answer", "call": 1, "index": 0})
        self.assertEqual(
            (answered["session"], answered["from"], answered["state"]), ("k", "asking", "filing")
        )
        daemon.terminate()
        self.assertEqual(tail.wait(PATIENCE_S), 3)

    def test_awkward_keys_stay_text_in_every_output(self):
        self.start_daemon("--state-dir", self.folder / "state")
        tail = self.start_tail()
        self.send(*map(opening, AWKWARD_KEYS))
        self.send(opening("last"))
        tailed = self.lines_until(tail, "last")
        listed = self.ctl("sessions").splitlines()
        self.assertEqual((len(tailed), len(listed)), (len(AWKWARD_KEYS) + 1, len(AWKWARD_KEYS) + 2))
        self.assertEqual(
            {json.loads(line[line.index('"') :]) for line in listed[1:]}, {*AWKWARD_KEYS, "last"}
        )

        outputs = tailed + listed + [self.ctl("sessions", "--json")]
        for key in AWKWARD_KEYS:
            for command in ("session", "history"):
                self.assertEqual(self.ctl_json(command, key)["session"], key)
                outputs += [
                    self.ctl(command, key),
                    self.ctl(command, key, "--json"),
                    self.ctl(command, key + "?", code=1),
                ]
        for output in outputs:
            self.assertNotRegex(output, r"[\x00-\x09\x0b-\x1f\x7f-\x9f]|two\n")


class UnloadTest(Inquiry):
    def test_sessions_go_on_and_the_version_goes_after_them(self):
        self.start_daemon()
        self.send(opening("k"))
        self.assertIn("did you mean 'survey'", self.ctl("unload", "survy", code=1))
        self.assertEqual(self.ctl_json("unload", "survey"), {"program": "survey", "version": 1})
        self.assertIn("unknown program", self.send(opening("new"), code=1)[0]["reason"])
        self.assertEqual(self.send(opening("k"))[0]["status"], "duplicate")
        self.assertEqual(self.send({"session": "k", "event": "withdraw"})[0]["state"], "expired")
        self.assertEqual(self.versions("survey"), [1])
        self.send({"session": "k", "close": True})
        wait_for(lambda: self.versions("survey") == [])
        self.assertEqual((self.ctl_json("status")["routes"], self.ctl_json("queues")["queues"]), ([], []))

    def test_unused_versions_use_up_no_quota(self):
        self.start_daemon("--quota-programs", 2)
        for number in range(2, 7):
            changed = self.write("next.toml", SURVEY.read_text().replace("people = 3", f"people = {number}0"))
            self.assertEqual(self.ctl_json("load", changed)["version"], number)


class DrainTest(Inquiry):
    def test_it_lets_only_children_in_and_waits_for_the_rest(self):
        self.start_daemon()
        self.ctl("load", "budget")
        self.send(opening("k"), opening("purse", "budget"))
        left = self.ctl_json("drain", "--timeout", "1ms", code=1)
        self.assertEqual(left, {"draining": True, "running": 1, "programs": {"survey": 1}})
        answers = self.send(opening("new"), opening("k"), opening("child", child=True), code=1)
        self.assertEqual(
            {one["session"]: one.get("reason", one["status"]) for one in answers},
            {"new": "the daemon is draining", "k": "duplicate", "child": "applied"},
        )

        drain = self.spawn(CTL, "drain")
        self.assertIn(b"waiting for 2 sessions", drain.stdout.readline())
        self.send({"session": "k", "event": "withdraw"}, {"session": "child", "event": "withdraw"})
        self.assertEqual(drain.wait(PATIENCE_S), 0)
        self.ctl("drain", "--cancel")
        self.assertEqual(self.send(opening("new"))[0]["status"], "applied")

    def test_it_misses_no_session_that_hands_over_to_a_child(self):
        self.start_daemon()
        relay = self.spawn(CTL, "send")
        self.ask(relay, opening("0"))
        drain = self.spawn(CTL, "drain", "--timeout", "1500ms")
        for number in itertools.count(1):
            if drain.poll() is not None:
                break
            self.assertEqual(self.ask(relay, opening(str(number), child=True))["status"], "applied")
            self.ask(relay, {"session": str(number - 1), "event": "withdraw"})
        self.assertEqual(drain.returncode, 1)


@unittest.skipUnless(os.geteuid() == 0, "only root can act as another user")
class UserTest(Inquiry):
    def test_root_can_look_into_a_namespace_and_its_user_into_no_other(self):
        self.folder.chmod(0o755)
        self.start_daemon("--socket-mode", "666", "--state-dir", self.folder / "state")
        guest = ("--user", "54321")
        self.ctl("load", "tool_loop", *guest)
        self.ctl("send", *guest, stdin=json.dumps(opening("theirs", "tool_loop")).encode())
        self.assertIn("uid:54321", self.ctl("sessions"))
        self.assertIn('"theirs"', self.ctl("sessions", "--user", "uid:54321"))
        self.assertEqual(self.ctl_json("history", "theirs")["live_in"], ["uid:54321"])

        self.assertEqual(
            [one["program"] for one in self.ctl_json("programs", *guest)["programs"]], ["tool_loop"]
        )
        self.assertEqual(self.ctl_json("queues", *guest)["queues"], [])
        self.assertIn("no program 'survey'", self.ctl("unload", "survey", *guest, code=1))
        self.assertIn("only the daemon's user or root", self.ctl("drain", *guest, code=1))
        self.assertIn("permission denied", self.ctl("history", "theirs", *guest, code=1))


if __name__ == "__main__":
    unittest.main()
