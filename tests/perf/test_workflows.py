"""What the part `workflows` can show without its peers installed."""

import os
import sys
import unittest
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "perf"))

from harness.processes import MeasurementError
from parts.workflows import part, peer
from peers.workflows import scripts
from peers.workflows.tool_loop import ToolLoop
from peers.workflows.worker import Agent, act

CTL = Path(os.environ["AGENTGPU_BIN"]) / "agentgpuctl"


class Agreement(unittest.TestCase):
    def test_the_timed_sessions_get_the_engines_decisions_and_never_end(self):
        timed = scripts.timed_scripts()
        scripts.check(CTL, timed)
        self.assertEqual({len(script.events) for script in timed}, {scripts.TIMED_STEPS})
        self.assertEqual({one["status"] for script in timed for one in script.decisions}, {"applied"})

    def test_the_edge_cases_get_them_too_and_reach_every_ending_that_needs_no_clock(self):
        edge_cases = scripts.edge_case_scripts()
        scripts.check(CTL, edge_cases)
        statuses = {one["status"] for script in edge_cases for one in script.decisions}
        self.assertEqual(statuses, {"applied", "stale", "duplicate", "ignored", "refused"})
        endings = {script.decisions[-1]["state"] for script in edge_cases if "final" in script.decisions[-1]}
        limits = {f"out_of_{what}" for what in ("steps", "tool_calls", "tokens", "cost", "budget")}
        others = {"done", "cancelled", "failed", "refused", "cut_off", "looping", "too_many_tools", "faulted"}
        self.assertEqual(endings, limits | others)

    def test_a_wrong_rule_is_found(self):
        with mock.patch.object(ToolLoop, "_thinking", return_value="thinking"):  # It forgets the messages.
            wrong = scripts.timed_scripts()[:1]
        with self.assertRaisesRegex(MeasurementError, r"step \d+ of script 0, tool_loop.py decides"):
            scripts.check(CTL, wrong)

    def test_an_agent_refuses_a_peer_that_repeats_a_decision(self):
        def run_session(key, settings):
            first = ToolLoop.of(settings).open()
            act(key, first)
            act(key, first)

        with self.assertRaisesRegex(AssertionError, "step 1 gave"):
            Agent(scripts.timed_scripts()[0]).run(run_session)


def subject(product, steps, loses=None):
    trial = {
        "steps": steps,
        "seconds": 1,
        "server_cpu_seconds": 1,
        "client_cpu_seconds": 1,
        "memory_bytes": 1,
    }
    lone = {"samples": 1, "p50": 1, "p99": 1, "p999": 1}
    return {"product": product, "loses": loses, "sessions": 1, "turns": [trial], "lone_spells": [lone]}


class Goals(unittest.TestCase):
    def test_a_goal_refers_to_the_fastest_durable_variant_and_a_missing_peer_has_no_value(self):
        subjects = {
            "agentgpud": subject("agentgpu", 1000),
            "slow": subject("Temporal", 2),
            "fast": subject("Temporal", 20),
            "in memory": subject("Temporal", 500, loses="everything"),
        }
        outcome = part.present({"subjects": subjects})
        self.assertEqual([row.subject for row in outcome.headlines], ["fast"])
        dbos, temporal = outcome.targets
        self.assertIsNone(dbos.value)
        self.assertAlmostEqual(temporal.value, 50)

    def test_peers_that_are_not_installed_are_skipped(self):
        warnings = []
        with TemporaryDirectory() as folder, mock.patch.object(peer, "LAUNCH", ["env", f"{folder}/python"]):
            setup = mock.Mock(sockets=Path(folder), program=CTL.with_name)
            self.assertEqual(part.start_peers(ExitStack(), setup, warnings), {})
        self.assertEqual(len(warnings), len(part.VARIANTS))
        self.assertIn(
            "DBOS on PostgreSQL was not measured: the Python package dbos is not installed.", warnings
        )


if __name__ == "__main__":
    unittest.main()
