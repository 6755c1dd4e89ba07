"""Runs the benchmark at a tiny size, and checks what it publishes. No test here depends on a speed."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "perf"))

from parts import PARTS

ROOT = Path(__file__).resolve().parents[2]
BIN = os.environ["AGENTGPU_BIN"]
IN_MEMORY = ["agreement", "memory", "sessions", "timers", "clients", "routes", "shards"]
ON_DISK = ["durable", "restart"]
PAGE = "docs/internals/performance.md"
REPORT = "perf/reports/bench.json"
PROSE = "\n## Written by hand\n\nThis stays.\n"


def run(script, *arguments):
    command = [sys.executable, script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def bench(*arguments, root=ROOT):
    return run(root / "perf/bench.py", "--bin", BIN, "--quick", *arguments)


def publish(root, *arguments):
    return run(ROOT / "perf/publish.py", "--root", root, *arguments)


def succeed(done):
    if done.returncode != 0:
        raise AssertionError(done.stderr)


class Published(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.measured = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        for folder in ("docs/internals", "perf/reports"):
            (cls.measured / folder).mkdir(parents=True)
        shutil.copy(ROOT / "README.md", cls.measured)
        (cls.measured / PAGE).write_text((ROOT / PAGE).read_text() + PROSE)
        (cls.measured / REPORT).write_text('{"machine": "another", "parts": {}}')
        # Today's build stands in for the first release's, which would take git's history and minutes.
        flags = "--first-release", Path(BIN).parent, "--publish", cls.measured
        succeed(bench("--only", *IN_MEMORY, "--seconds", 0.01, *flags))
        succeed(bench("--only", *ON_DISK, *flags))

    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory())) / "checkout"
        shutil.copytree(self.measured, self.root)
        self.report = json.loads((self.root / REPORT).read_text())

    def republish(self):
        (self.root / REPORT).write_text(json.dumps(self.report))
        succeed(publish(self.root))

    def goal(self, name):
        outcomes = [PARTS[part].outcome(raw) for part, raw in self.report["parts"].items()]
        (found,) = [target.row() for one in outcomes for target in one.targets if target.name == name]
        return found[1], found[3]

    def set_rates(self, part, rates):
        for name, rate in rates.items():
            for trial in self.report["parts"][part]["subjects"][name]["turns"]:
                trial.update(events=rate, elapsed_ns=10**9)

    def test_a_later_run_adds_its_parts_and_keeps_the_prose(self):
        self.assertEqual(list(self.report["parts"]), IN_MEMORY + ON_DISK)
        self.assertTrue((self.root / PAGE).read_text().endswith(PROSE))
        self.assertIn("not the usual plan", (self.root / "README.md").read_text())
        memory = (self.root / PAGE).read_text().partition("figures: memory")[2].partition("<!-- end")[0]
        self.assertIn("not the usual plan", memory)

    def test_earlier_parts_stay_after_a_reboot_but_not_on_another_machine(self):
        for more_bytes, parts in (4096, IN_MEMORY + ON_DISK), (2**32, ["agreement"]):
            self.report["machine"]["memory_bytes"] += more_bytes
            (self.root / REPORT).write_text(json.dumps(self.report))
            succeed(bench("--only", "agreement", "--without-redis", "--publish", self.root))
            self.assertEqual(list(json.loads((self.root / REPORT).read_text())["parts"]), parts)

    def test_the_shipped_preset_has_a_row_of_its_own(self):
        self.set_rates("memory", {"agentgpud": 320, "agentgpud, shipped preset": 271})
        self.republish()
        self.assertRegex((self.root / PAGE).read_text(), r"\| agentgpud, shipped preset +\| +271 \|")
        self.assertRegex((self.root / "README.md").read_text(), r"`tool_loop` preset +\| +no \| +271 \|")

    def set_open_loop(self, subject, offered, p50, cpu_ns):
        cases = self.report["parts"]["memory"]["open_loops"]
        cases[:] = [case for case in cases if (case["subject"], case["offered"]) != (subject, offered)]
        trial = {"samples": 100, "p50": p50, "p99": p50, "p999": p50, "server_cpu_ns": 100 * cpu_ns}
        cases.append({"subject": subject, "offered": offered, "turns": [trial]})

    def test_light_loads_are_set_beside_redis_and_one_is_in_the_readme(self):
        self.set_open_loop("agentgpud", 10_000, p50=9000, cpu_ns=6000)
        self.set_open_loop("Redis", 10_000, p50=6000, cpu_ns=12_000)
        self.assertEqual(self.goal("CPU at 10,000 a second, to Redis's"), ("0.5 times", "met"))
        self.assertEqual(
            self.goal("median latency at 10,000 a second, to Redis's"), ("1.5 times", "**missed**")
        )
        self.republish()
        self.assertRegex((self.root / "README.md").read_text(), r"\| \*\*agentgpu\*\* .*\| +9 µs \| +6% \|\n")

    def test_the_first_release_is_compared_or_said_to_be_left_out(self):
        rates = {"agentgpud": 320, "agentgpud, interpreted": 190}
        self.set_rates("memory", rates | {"first release": 160, "first release, interpreted": 200})
        for name, events in ("agentgpud", 700), ("first release", 500):
            load = self.report["parts"]["durable"]["loads"][name]
            load.update(events=events, elapsed_ns=10**9, written_bytes=70_000)
        for key, restart_ns in ("turns", 90), ("first_release_turns", 100):
            for trial in self.report["parts"]["restart"][key]:
                trial["restart_ns"] = restart_ns
        expected = {
            "rate, to the first release's": ("2 times", "met"),
            "interpreted rate, to the first release's": ("0.95 times", "**missed**"),
            "durable rate, to the first release's": ("1.4 times", "**missed**"),
            "written an event": ("100 bytes", "met"),
            "restart, to the first release's": ("0.9 times", "met"),
        }
        self.assertEqual({name: self.goal(name) for name in expected}, expected)

        self.assertNotIn("first release was left out", (self.root / PAGE).read_text())
        succeed(bench("--only", "restart", "--publish", self.root))
        self.report = json.loads((self.root / REPORT).read_text())
        self.assertIn("first release was left out", (self.root / PAGE).read_text())
        self.assertEqual(self.goal("restart, to the first release's"), ("", "not measured"))

    def test_pages_and_plots_come_from_the_report_alone(self):
        plots = {path.name: path.read_text() for path in self.root.glob("docs/internals/plots/*")}
        self.assertLessEqual({"sessions.svg", "clients.svg", "routes.svg"}, plots.keys())
        shutil.rmtree(self.root / "docs/internals/plots")
        (self.root / PAGE).write_text((ROOT / PAGE).read_text() + PROSE)
        self.assertIn("differ from the report", publish(self.root, "--check").stderr)
        self.republish()
        self.assertEqual((self.root / PAGE).read_text(), (self.measured / PAGE).read_text())
        for name, text in plots.items():
            self.assertEqual((self.root / "docs/internals/plots" / name).read_text(), text)
            self.assertTrue(ElementTree.fromstring(text).findall(".//{*}g[@id='agentgpud']/{*}path"))

    def test_goals_follow_the_trials(self):
        self.set_rates("memory", {"floor": 1000, "hand-written": 500, "agentgpud": 320, "Redis": 4})
        self.set_rates("sessions", {"agentgpud, 5,000": 170, "agentgpud, 50,000": 100})
        self.set_rates("timers", {"0": 98, "50,000": 100})
        self.set_rates("clients", {"1": 125, "1, and 200 idle": 100})
        expected = {
            "rate, of the floor's": ("32%", "met"),
            "rate, of the hand-written C++'s": ("64%", "**missed**"),
            "rate, to Redis's": ("80 times", "met"),
            "an event at 50,000 sessions, to one at 5,000": ("1.7 times", "**missed**"),
            "cost of 50,000 armed timers": ("-2%", "met"),
            "cost of 200 idle clients": ("25%", "**missed**"),
            "on an H100: median round trip": ("", "not measured"),
        }
        self.assertEqual({name: self.goal(name) for name in expected}, expected)

    def test_a_page_with_a_mistake_is_named_and_left_alone(self):
        page = self.root / "docs/other.md"
        mistakes = {
            "<!-- figures: speed -->\n<!-- end -->\n": "asks for the figures 'speed'",
            "<!-- figures: routes -->\nText.\n<!-- figures: memory -->\n<!-- end -->\n": "lacks the <!-- end",
        }
        for text, cause in mistakes.items():
            page.write_text(text)
            done = publish(self.root)
            self.assertEqual((done.returncode, page.read_text()), (1, text))
            self.assertIn(f"{page} {cause}", done.stderr)


class Checkout(unittest.TestCase):
    def test_the_docs_are_those_of_the_report(self):
        succeed(publish(ROOT, "--check"))


if __name__ == "__main__":
    unittest.main()
