"""`agentgpuctl plan`, as users run it. plan_test.cpp checks the solver and the generator themselves."""

import itertools
import os
import pty
import re
import subprocess
import unittest
from html.parser import HTMLParser

from harness import CTL, PATIENCE_S, Case

SHARES = ("fixed_share", "exact_share", "upper_share")
OUTCOMES = ("tool:search", "tool:search", "tool:read", "tool:<multi>", "final_or_text", "error")
# Both of its states have the same rules on `reply`, and different ones on `failure`.
TWO_STATES = """
name = "two"
start = "first"
[events]
reply = []
failure = []
[states.first]
call = "call_model"
rules = [{ on = "reply", goto = "done" }, { on = "failure", goto = "second" }]
[states.second]
call = "call_model"
rules = [{ on = "reply", goto = "done" }, { on = "failure", goto = "done", when = "age > 9" }]
[states.done]
final = true
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data + "\n"


class Plan(Case):
    def trace(self, *rows):
        return self.write("t.csv", "session,time_s,route\n" + "".join(f"{s},{t},{r}\n" for s, t, r in rows))

    def outcomes(self):
        """One session of 6 s, with a call each second."""
        return self.trace(*(("a", time + 1, route) for time, route in enumerate(OUTCOMES)))

    def routes(self, *flags):
        return {r["route"]: r["events"] for r in self.ctl_json("plan", self.outcomes(), *flags)["routes"]}

    def test_recorded_times_stand_to_the_nanosecond(self):
        # The first two span the deadline exactly, and the last two a nanosecond more.
        times = ["0.03", "0.08", "0.21", "0.22", "0.41", "0.45", "0.49", "0.61", "0.660000001", "0.9"]
        for whole in ("", "170000000"):
            trace = self.trace(*((f"s{i}", whole + time, "x") for i, time in enumerate(times)))
            plan = self.ctl_json("plan", "--min-batch", 2, "--deadline", "50ms", trace)
            self.assertEqual([plan[key] for key in ("events", *SHARES)], [10, 0.4, 0.6, 0.7])
            self.assertEqual((plan["sessions"], plan["duration_ns"]), (None, 870_000_000))

    def test_the_defaults_and_the_verdict(self):
        plan = self.ctl_json("plan", "--primary")
        setting = [plan[key] for key in ("sessions", "min_batch", "deadline_ns", "duration_ns")]
        self.assertEqual(setting, [100_000, 256, 50 * 10**6, 60 * 10**9])
        self.assertAlmostEqual(plan["exact_share"], 0.43, delta=0.015)
        self.assertAlmostEqual(plan["events_per_second"], plan["events"] / 60)
        self.assertGreater(plan["cpu_ns_per_event"], 1)
        self.assertAlmostEqual(plan["core_share"], plan["events_per_second"] * plan["cpu_ns_per_event"] / 1e9)
        self.assertEqual(plan["verdict"], "one_core")

        onset = plan["cohorts_from_sessions"]
        around = self.ctl_json("plan", "--primary", "--sessions", f"{onset * 9 // 10},{onset * 11 // 10}")
        self.assertLess(around["rows"][0]["exact_share"], 0.01)
        self.assertGreater(around["rows"][1]["exact_share"], 0.01)

    def test_a_load_past_one_core_suits_a_gpu_only_with_cohorts(self):
        trace = self.trace(("a", 0.000001, "x"))  # 10^9 events a second, with 1,000 sessions.
        for deadline, verdict in (("1us", "try_gpu"), ("10ns", "more_cores")):
            plan = self.ctl_json(
                "plan", trace, "--sessions", 1000, "--duration", "20us", "--deadline", deadline
            )
            self.assertEqual(plan["verdict"], verdict)

    def test_the_table(self):
        text = self.ctl("plan", self.outcomes(), "--min-batch", 2, "--deadline", "1s")
        self.assertRegex(text, r"\nrecorded +1s +2 +6 +1.2 +0.00% +33.33% +33.33% +1\n")
        self.assertIn("all sessions start together", text)
        self.assertRegex(text, r"needs no GPU.\n  1.2 events a second take [\d.]+% of one core")
        self.assertIn("Cohorts of 2 appear from about 1 session at once.", text)

    def test_a_sweep_has_each_setting_as_it_is_alone(self):
        load = ("plan", self.outcomes(), "--duration", "2s", "--seed", 5)
        sweep = self.ctl_json(*load, "--sessions", "900,300", "--deadline", "10ms,20ms", "--min-batch", "8,4")
        settings = [(row["sessions"], row["deadline_ns"], row["min_batch"]) for row in sweep["rows"]]
        self.assertEqual(settings, list(itertools.product((900, 300), (10**7, 2 * 10**7), (8, 4))))
        self.assertLessEqual(sweep["rows"][3].items(), sweep.items())
        alone = self.ctl_json(*load, "--sessions", 300, "--deadline", "20ms", "--min-batch", 4)
        self.assertEqual(alone["rows"], sweep["rows"][-1:])
        self.assertAlmostEqual(alone["events"], 600, delta=150)

    def test_the_seed_chooses_the_load(self):
        load = ("plan", "--primary", "--duration", "1s", "--min-batch", 1, "--seed")
        self.assertNotEqual(self.ctl_json(*load, 1)["routes"], self.ctl_json(*load, 2)["routes"])

    def test_a_dated_session_starts_with_its_first_call(self):
        trace = self.trace(("a", 1_700_000_000, "x"), ("a", 1_700_000_004, "x"))
        plan = self.ctl_json("plan", trace, "--sessions", 1000, "--min-batch", 1)
        self.assertAlmostEqual(plan["events_per_second"], 500, delta=25)

    def test_recordings_without_length_and_loads_without_events(self):
        trace = self.trace(("a", 0, "x"), ("b", 0, "x"))
        plan = self.ctl_json("plan", trace, "--min-batch", 2, "--deadline", "0ms", "--report", "r.html")
        self.assertEqual([plan[key] for key in SHARES], [0, 1, 1])
        self.assertEqual([plan[key] for key in ("core_share", "cohorts_from_sessions")], [None, None])
        self.assertEqual(plan["verdict"], "unknown")
        self.assertIn("ends as it starts", self.ctl("plan", trace, "--sessions", 10, code=1))

        plan = self.ctl_json("plan", self.outcomes(), "--sessions", 1, "--duration", "1ns", "--min-batch", 1)
        self.assertEqual([plan[key] for key in ("events", *SHARES, "verdict")], [0, 0, 0, 0, "unknown"])

    def test_groups(self):
        self.assertEqual(self.routes(), {route: OUTCOMES.count(route) for route in OUTCOMES})
        self.assertEqual(self.routes("--group", "class"), {"tool_call": 4, "final_or_text": 1, "error": 1})
        self.assertEqual(
            self.routes("--program", "tool_loop"),
            {"tool_loop/thinking/reply": 5, "tool_loop/thinking/failure": 1},
        )
        plan = self.ctl_json(
            "plan", self.outcomes(), "--group", "class", "--min-batch", 4, "--deadline", "3s"
        )
        self.assertEqual(plan["exact_share"], 4 / 6)

    def test_a_users_program_is_mapped_or_refused(self):
        program = ("--program", self.write("two.toml", TWO_STATES))
        maps = ("error=second/failure", "tool_call=second/reply", "tool:read=first/failure")
        self.assertEqual(
            self.routes(*program, *(f"--map={entry}" for entry in maps)),
            {"two/first/reply": 4, "two/first/failure": 1, "two/second/failure": 1},
        )
        for flags, cause in (
            (program, "differ in their rules on 'failure'; say what .* --map 'error=STATE/EVENT'"),
            (("--program", "tool_call"), 'no state has call = "call_model"'),
            ((*program, "--map", "error=frist/failure"), "did you mean 'first/failure'"),
            ((*program, "--map", "tool:raed=first/reply"), "did you mean 'tool:read'"),
        ):
            self.assertRegex(self.ctl("plan", self.outcomes(), *flags, code=1), cause)

    def test_refusals(self):
        trace = self.trace(("a", 1, "x"))
        many = ",".join(map(str, range(1, 33)))
        for flags, code, cause in (
            ((), 2, "a FILE or --primary"),
            ((trace, "--primary"), 2, "excludes"),
            (("--primary", "--group", "class"), 2, "have no class"),
            ((trace, "--duration", "1s"), 2, "needs --sessions"),
            (("--primary", "--duration", "0s"), 2, "above 0"),
            ((trace, "--deadline", "5ms,50"), 2, "--deadline: a duration is"),
            ((trace, "--min-batch", 0), 2, "--min-batch"),
            ((trace, "--sessions", "100,050"), 2, "--sessions: a comma parts"),
            ((trace, "--sessions", many, "--min-batch", many), 2, "1,024 settings"),
            ((trace, "--program", "tool_loop", "--map", "x"), 2, "ROUTE=STATE/EVENT"),
            (("--primary", "--report", trace), 2, "would replace"),
            ((trace, "--group", "class"), 1, "'x' has no class"),
            ((trace, "--sessions", "1,1000000000"), 1, "the limit is 100,000,000"),
            ((trace, "--min-batch", 1, "--report", "nowhere/r.html"), 1, "nowhere/r.html: No such file"),
            (("missing.csv",), 1, "missing.csv"),
        ):
            with self.subTest(flags):
                self.assertIn(cause, self.ctl_json("plan", *flags, code=code)["error"])
        self.assertIn("times start at 0", self.ctl("plan", self.trace(("a", -1, "x")), code=1))

    def test_the_report_stands_alone_and_keeps_names_as_text(self):
        name = "tool:<img src=x onerror='alert(1)'>&amp;\x1b[2J"
        trace = self.trace(("a", 1, name), ("a", 2, name), ("a", 3, "error"))
        load = ("--sessions", 500, "--duration", "5s", "--min-batch", 16)
        text = self.ctl("plan", trace, *load, "--report", "r.html")
        self.assertNotIn("\x1b", text)

        source = (self.folder / "r.html").read_text()
        page = Page(source)
        self.assertIn(name.replace("\x1b", r"\u001b"), page.text)
        self.assertIn(re.search(r"At best .*", text)[0], page.text)
        self.assertNotRegex(source, r"url\(|@import|\b(nan|inf)\b")
        for tag, attributes in page.tags:
            self.assertNotIn(tag, ("script", "img", "link"))
            self.assertFalse({"src", "href", "onerror"} & attributes.keys())

        lines = [a["points"].split() for tag, a in page.tags if tag == "polyline" and a["class"] == "exact"]
        by_sessions, by_deadline, by_k = ([-float(point.split(",")[1]) for point in line] for line in lines)
        self.assertLess(by_sessions[0], by_sessions[-1])
        for heights in (by_deadline, by_k[::-1]):
            self.assertEqual(heights, sorted(heights))
            self.assertLess(heights[0], heights[-1])

    def test_a_long_run_shows_progress_on_a_terminal(self):
        terminal, line = pty.openpty()
        self.addCleanup(os.close, terminal)
        sizes = ",".join(map(str, range(1, 1001)))
        command = [CTL, "plan", "--primary", "--min-batch", sizes]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=line) as process:
            os.close(line)
            shown = os.read(terminal, 100)
            process.kill()
            process.wait(PATIENCE_S)
        self.assertRegex(shown, rb"^\r\x1b\[K[A-Z][a-z ]+ \d+%")


if __name__ == "__main__":
    unittest.main()
