"""`calibrate`: that it finds its way through any program, and what it says of the GPU."""

import json
import unittest

from harness import needs_kernel
from test_demo import TidyCase

SIZES = [8, 16, 32, 64, 128, 256, 512, 1024]
HEAD = 'name = "p"\nstart = "a"\nvars = { n = 0 }\nevents = { go = ["x"], other = [] }\n'


class Programs(TidyCase):
    def calibrate(self, program, code=0):
        path = self.write("p.toml", HEAD + program) if "\n" in program else program
        return self.ctl_json("calibrate", path, "--engine", "cpu", "--repeats", 1, code=code)

    def test_a_preset(self):
        result = self.calibrate("tool_loop")
        self.assertLessEqual({"thinking/reply", "acting/result"}, set(result["routes"]))
        self.assertEqual([cohort["size"] for cohort in result["cohorts"]], SIZES)
        self.assertEqual(result["steps"], len(result["routes"]) * sum(SIZES))
        self.assertGreater(result["compared"], 0)
        self.assertEqual({cohort["cuda_ns"] for cohort in result["cohorts"]}, {None})
        self.assertEqual((result["verdict"], result["min_batch"]), ("no_gpu", None))

    def test_it_passes_a_guard_and_answers_every_copy(self):
        program = """
            states.a.rules = [{ on = "go", when = "event.x == 987654321", goto = "b" }]
            states.b.call = "c"
            states.b.count = 5
            states.b.rules = [{ on = "go" }, { when = "pending == 0", goto = "c" }]
            states.c.rules = [{ on = "other", set = { n = "random(9)" } }]
        """
        self.assertEqual(self.calibrate(program)["routes"], ["a/go", "b/go", "c/other"])

    def test_a_program_that_takes_no_event_is_timed_by_its_open(self):
        for program in (
            "states.a.final = true\n",
            'states.a = { timeout = 1, rules = [{ on = "timeout", goto = "a" }] }\n',
        ):
            with self.subTest(program):
                self.assertEqual(self.calibrate(program)["routes"], ["open"])

    def test_steps_that_depend_on_time_are_a_last_resort_and_not_compared(self):
        aged = '{ on = "go", set = { n = "age" } }'
        state = 'states.a = {{ report = {{ n = "n" }}, rules = [{}] }}\n'.format
        alone, beside = self.calibrate(state(aged)), self.calibrate(state(aged + ', { on = "other" }'))
        self.assertEqual((alone["routes"], alone["compared"]), (["a/go"], 0))
        self.assertEqual(beside["routes"], ["a/other"])

    def test_a_claim_is_refused(self):
        self.assertIn("a claim can't be calibrated", self.calibrate("claim", code=1)["error"])

    def test_a_mistake_is_named(self):
        self.assertIn("p.toml:5: unknown key", self.calibrate("states.a.colour = 1\n", code=1)["error"])


class Engines(TidyCase):
    def test_without_a_gpu_it_says_why(self):
        self.env["CUDA_VISIBLE_DEVICES"] = ""
        reason = self.ctl_json("calibrate", "budget", "--repeats", 1)["engine_reason"]
        self.assertIn(f"no K to measure: {reason}\n", self.ctl("calibrate", "budget", "--repeats", 1))
        self.assertIn(reason, self.ctl("calibrate", "budget", "--engine", "cuda", code=1))

    @needs_kernel
    def test_both_engines_are_timed_with_an_emulated_gpu(self):
        result = json.loads(self.ctl_on_gpu("calibrate", "budget", "--repeats=1", "--json"))
        self.assertEqual(result["engine"], "cuda")
        self.assertEqual(result["engine_reason"], "an emulated GPU passed the self-test")
        self.assertEqual(result["steps"], 2 * len(result["routes"]) * sum(SIZES))
        wins = [cohort["cuda_ns"] < cohort["cpu_ns"] for cohort in result["cohorts"]]
        smallest = next((size for i, size in enumerate(SIZES) if all(wins[i:])), None)
        self.assertEqual(result["min_batch"], smallest)
        self.assertEqual(result["verdict"], "gpu_wins" if smallest else "gpu_never_wins")


if __name__ == "__main__":
    unittest.main()
