"""The mechanism study, as far as it runs without a GPU. The GPU check runs every mechanism."""

import json
import os
import signal
import subprocess
import unittest
from pathlib import Path

PROGRAM = Path(os.environ["AGENTGPU_BIN"]) / "perf_mechanisms"
SETTINGS = [(sessions, epochs) for sessions in (256, 2048, 16384) for epochs in (32, 8, 2)]


def run(*arguments):
    return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, timeout=120, check=False)


def rows_of(report, name):
    return {(row["sessions"], row["epochs"]): row for row in report["rows"] if row["mechanism"] == name}


def mechanisms_of(report):
    return {mechanism["name"]: mechanism for mechanism in report["mechanisms"]}


class Study(unittest.TestCase):
    def test_a_launch_makes_one_round_and_a_skip_is_no_pass(self):
        names = ("cpu_relaunched_chained", "cpu_relaunched_stepped", "cuda_resident_chained")
        result = run("--turns=1", "--cpu-only", *names)
        self.assertEqual(result.returncode, 0, result.stderr)
        report = json.loads(result.stdout)
        chained, stepped, on_gpu = (rows_of(report, name) for name in names)
        self.assertEqual((list(chained), list(stepped), on_gpu), (SETTINGS, SETTINGS, {}))
        self.assertLess(chained[256, 32]["launches"], 32)
        self.assertGreaterEqual(stepped[256, 32]["launches"], 32)
        self.assertEqual(mechanisms_of(report)["cuda_resident_chained"]["status"], "skipped")
        self.assertIsNone(report["times_sooner_cuda"])

    def test_each_failure_is_caught_and_costs_only_its_own_rows(self):
        causes = {
            "planted_state": "session 255 ends with",
            "planted_decision": "session 224 ends with",
            "planted_crash": "killed by signal 9",
        }
        result = run("--turns=2", "cpu_core", *causes)
        report = json.loads(result.stdout)
        self.assertEqual((result.returncode, report["status"]), (1, "failed"))
        for name, cause in causes.items():
            with self.subTest(name):
                self.assertEqual(mechanisms_of(report)[name]["status"], "failed")
                self.assertIn(cause, mechanisms_of(report)[name]["cause"])
                self.assertRegex(result.stderr, f"{name}: .*{cause}")
                self.assertEqual(list(rows_of(report, name)), SETTINGS[:1])
        sound = rows_of(report, "cpu_core")
        self.assertEqual(list(sound), SETTINGS)
        self.assertEqual({len(row["turns_ns"]) for row in sound.values()}, {2})

    def test_a_hang_is_cut_short(self):
        result = run("--turns=1", "--patience=1", "planted_hang")
        self.assertEqual((result.returncode, result.stderr), (1, "planted_hang: its process hung for 1 s\n"))

    def test_a_study_that_is_stopped_prints_what_it_has(self):
        result = run("--turns=1", "cpu_core", "planted_sigterm")
        report = json.loads(result.stdout)
        self.assertEqual((result.returncode, report["status"]), (-signal.SIGTERM, "failed"))
        self.assertEqual(mechanisms_of(report)["cpu_core"]["status"], "interrupted")
        self.assertEqual(list(rows_of(report, "cpu_core")), SETTINGS[:1])

    def test_wrong_usage_names_its_cause(self):
        for argument, cause in (
            ("--turns=0", "--turns must be a whole number from 1 to 99, not '0'"),
            ("--patience=2s", "--patience must be"),
            ("--fast", "--fast"),
            ("tail", "there is no mechanism 'tail', only cpu_core"),
        ):
            with self.subTest(argument):
                result = run(argument)
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(cause, result.stderr)


if __name__ == "__main__":
    unittest.main()
