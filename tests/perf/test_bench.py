"""Runs the benchmark at a tiny size, and checks what it publishes. No test here depends on a speed."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from contextlib import ExitStack
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "perf"))

from harness.processes import MeasurementError
from harness.servers import Plan, Setup
from harness.trials import Testbed
from parts import sweeps

ROOT = Path(__file__).resolve().parents[2]
BIN = os.environ["AGENTGPU_BIN"]
IN_MEMORY = ["agreement", "memory", "sessions", "timers", "clients", "routes", "shards"]
ON_DISK = ["durable", "restart"]
PAGE = "docs/internals/performance.md"
PROSE = "\n## Written by hand\n\nThis stays.\n"


def run(script, *arguments):
    command = [sys.executable, "-B", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def compare(*arguments, root=ROOT):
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
        (cls.measured / "perf/reports/bench.json").write_text('{"machine": "another", "parts": {}}')
        succeed(compare("--only", *IN_MEMORY, "--seconds", 0.01, "--publish", cls.measured))
        succeed(compare("--only", *ON_DISK, "--publish", cls.measured))

    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory())) / "checkout"
        shutil.copytree(self.measured, self.root)
        self.report = json.loads((self.root / "perf/reports/bench.json").read_text())

    def republish(self):
        (self.root / "perf/reports/bench.json").write_text(json.dumps(self.report))
        succeed(publish(self.root))

    def goal(self, name):
        rows = [line.split("|")[1:-1] for line in (self.root / PAGE).read_text().splitlines()]
        (found,) = [row for row in rows if row and row[0].strip() == name]
        return found[1].strip(), found[3].strip()

    def set_rates(self, part, rates):
        for name, rate in rates.items():
            for trial in self.report["parts"][part]["subjects"][name]["turns"]:
                trial.update(events=rate, elapsed_ns=10**9)

    def test_a_later_run_adds_its_parts_and_keeps_the_prose(self):
        self.assertEqual(list(self.report["parts"]), IN_MEMORY + ON_DISK)
        self.assertTrue((self.root / PAGE).read_text().endswith(PROSE))
        self.assertIn("not the usual plan", (self.root / "README.md").read_text())
        goals = (self.root / PAGE).read_text().partition("figures: goals")[2].partition("<!-- end")[0]
        self.assertIn("not the usual plan", goals)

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
            self.assertTrue(ElementTree.fromstring(text).findall(".//{*}polyline"))

    def test_goals_follow_the_trials(self):
        self.set_rates("memory", {"floor": 1000, "hand-written": 500, "agentgpud": 320, "Redis": 4})
        self.set_rates("sessions", {"agentgpud, 5,000": 170, "agentgpud, 50,000": 100})
        self.set_rates("timers", {"0": 98, "50,000": 100})
        self.set_rates("clients", {"1": 125, "1, and 200 idle": 100})
        self.republish()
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
            "<!-- figures: goals -->\nProse.\n<!-- figures: memory -->\n<!-- end -->\n": "lacks the <!-- end",
        }
        for text, cause in mistakes.items():
            page.write_text(text)
            done = publish(self.root)
            self.assertEqual((done.returncode, page.read_text()), (1, text))
            self.assertIn(f"{page} {cause}", done.stderr)


class Checkout(unittest.TestCase):
    def test_the_docs_are_those_of_the_report(self):
        succeed(publish(ROOT, "--check"))

    def test_a_peer_that_decides_otherwise_fails_the_run(self):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        lua = Path(shutil.copytree(ROOT / "perf", root / "perf")) / "peers/redis/tool_loop.lua"
        lua.write_text(lua.read_text().replace("repeats >= max_repeats", "repeats > max_repeats"))
        done = compare("--only", "agreement", root=root)
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, r"decision \d+ differs\n  the engine: .*\n  Redis: ")

    def test_a_table_that_does_not_fit_in_memory_is_refused(self):
        with mock.patch.object(sweeps, "LARGEST_SESSION_BYTES", 1 << 50):
            self.assertRaisesRegex(
                MeasurementError, "lower --sessions", sweeps.measure_timers, *self.stack_and_setup()
            )

    def test_client_processes_share_the_sessions_and_their_events_add_up(self):
        testbed = Testbed(*self.stack_and_setup())
        sharded_daemon = testbed.sharded_daemon(1001, shards=1, clients=3)

        def steps():
            return sum(route["steps"] for route in testbed.status(sharded_daemon)["routes"])

        before = steps()
        events = sharded_daemon.load("rate", 0.02)["events"]
        self.assertEqual(testbed.status(sharded_daemon)["sessions"], 1001)
        self.assertEqual(steps(), before + events)

    def stack_and_setup(self):
        stack = self.enterContext(ExitStack())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        return stack, Setup(Plan(1000, 1, 0.01), Path(BIN), "cpu", None, None, folder, folder)


if __name__ == "__main__":
    unittest.main()
