"""The benchmark's own checks, and how it sets up its subjects. No test here depends on a speed."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import unittest
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "perf"))

from harness.processes import MeasurementError, serving
from harness.servers import Plan, Setup, daemon_command
from harness.trials import Testbed
from parts import sweeps
from peers import TOOL_LOOP

ROOT = Path(__file__).resolve().parents[2]
BIN = os.environ["AGENTGPU_BIN"]


def bench(*arguments, root):
    command = [sys.executable, root / "perf/bench.py", "--bin", BIN, "--quick", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Bench(unittest.TestCase):
    def checkout_with(self, file, old, new):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        path = Path(shutil.copytree(ROOT / "perf", root / "perf")) / file
        self.assertIn(old, path.read_text())
        path.write_text(path.read_text().replace(old, new))
        return root

    def test_the_peers_are_checked_against_the_frozen_program(self):
        root = self.checkout_with("peers/tool_loop.toml", "max_repeats = 3", "max_repeats = 4")
        done = bench("--only", "agreement", root=root)
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, r"decision \d+ differs\n  the engine: .*\n  hand-written: ")

    def test_only_the_preset_subject_runs_the_shipped_program(self):
        stack, setup = self.stack_and_setup()
        testbed = Testbed(stack, setup)
        changed = setup.state / "tool_loop.toml"
        changed.write_text(TOOL_LOOP.read_text().replace("[vars]\n", "[vars]\nextra = 0\n"))
        preset = tomllib.loads((ROOT / "program/presets/tool_loop.toml").read_text())
        for subject, program in (
            (testbed.daemon(10), tomllib.loads(TOOL_LOOP.read_text())),
            (testbed.daemon(10, program=changed), tomllib.loads(changed.read_text())),
            (testbed.preset_daemon(10), preset),
        ):
            self.assertEqual(subject.driver.setup_facts["vars"], len(program["vars"]))

    def test_a_peer_that_decides_otherwise_fails_the_run(self):
        root = self.checkout_with(
            "peers/redis/tool_loop.lua", "repeats >= max_repeats", "repeats > max_repeats"
        )
        done = bench("--only", "agreement", root=root)
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, r"decision \d+ differs\n  the engine: .*\n  Redis: ")

    def test_a_wrong_result_fails_the_run(self):
        stack, setup = self.stack_and_setup()
        changed = setup.state / "tool_loop.toml"
        result = '[states.done]\nfinal = true\nargs = { steps = "steps", tool_calls = "tool_calls'
        self.assertIn(result, TOOL_LOOP.read_text())
        changed.write_text(TOOL_LOOP.read_text().replace(result, result + " + 1"))
        socket = setup.sockets / "socket"
        stack.enter_context(serving(daemon_command(setup, socket, 1000), None, socket))
        command = [setup.program("perf_agentgpud"), "1000", socket, "memory", changed]
        done = subprocess.run(command, input="", capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, r"wrong decision .* state 'done', values \[.*\]; got applied")

    def test_the_load_has_lives_as_long_as_the_manual_says(self):
        testbed = Testbed(*self.stack_and_setup())
        daemon = testbed.daemon(1000)
        events = lives = 0
        while lives < 10_000:
            rate = daemon.load("rate", 0.01)
            events, lives = events + rate["events"], lives + rate["lives"]
        self.assertAlmostEqual(events / lives, 33, delta=2)
        self.assertEqual(testbed.status(daemon)["sessions"], 1000)

    def test_a_table_that_does_not_fit_in_memory_is_refused(self):
        with mock.patch.object(sweeps, "LARGEST_SESSION_BYTES", 1 << 50):
            self.assertRaisesRegex(
                MeasurementError, "lower --sessions", sweeps.measure_timers, *self.stack_and_setup()
            )

    def test_client_processes_share_the_sessions_and_their_events_add_up(self):
        testbed = Testbed(*self.stack_and_setup())
        daemon = testbed.sharded_daemon(1001, shards=1, clients=3)

        def steps():
            return testbed.status(daemon)["counters"]["applied"]

        before = steps()
        events = daemon.load("rate", 0.02)["events"]
        self.assertEqual(testbed.status(daemon)["sessions"], 1001)
        self.assertEqual(steps(), before + events)

    def stack_and_setup(self):
        stack = self.enterContext(ExitStack())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        return stack, Setup(Plan(1000, 1, 0.01), Path(BIN), "cpu", None, None, folder, folder)


if __name__ == "__main__":
    unittest.main()
