"""The GPU check's script, run over stand-in programs that pass, fail, skip and hang."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "scripts"
HAS_REAL_GPU = any(Path("/dev").glob("nvidia[0-9]*"))
HAS_SANITIZER = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")

NO_GPU = """echo '{"skipped":"no driver"}'; exit 77"""
STUDY = """echo '{"times_sooner_cuda": %s, "mechanisms": [%s], "rows": []}'"""
TAIL_LAUNCH = '{"name": "tail_launch", "engine": "cuda", "status": "%s"}'
DRIVER = """echo {}; while read -r _; do echo '{"events":%d,"elapsed_ns":4,"waited_ns":1}'; done"""
BUSY = DRIVER % 10**11
WORKING = {
    "nvidia-smi": "echo 580.1",
    "gpu_probes": """echo '{"name":"Stand-in"}'""",
    "oracle_test": "echo '[doctest] test cases:  2 | 2 passed'; echo '[doctest] assertions: 30 | 30 passed'",
    "perf_mechanisms": STUDY % (10.0, TAIL_LAUNCH % "passed"),
    "perf_agentgpud": BUSY,
    "compute-sanitizer": 'echo "$2" >>tools; "${@:7}"; [[ $2 != "${FINDS:-}" ]] || exit "$4"',
    "../durable": r"""echo "{\"engine\":\"$1\"}" """,
    "agentgpud": """
        if [[ $1 == --check-config ]]; then
          [[ $4 == --shards ]] && (($5 > ${SHARDS_MAX:-16})) || exit 0
          printf 'too many\\nsee --help\\n' >&2
          exit 2
        fi
        trap exit TERM; echo "$4" >"$TMPDIR/shards"; echo "$2" >"$TMPDIR/engine"
        while :; do sleep 0.02; done
    """,
    "agentgpuctl": r"""
        [[ $3 == --engine ]] && engine=$4 || engine=$(cat "$TMPDIR/engine")
        [[ -n $engine ]] || exit 3
        [[ $2 == bench ]] && exec echo "{\"round_trip_ns\":{\"p50\":${P50:-8000},\"p99\":${P99:-15000}}}"
        result="{\"engine\":\"$engine\"}"
        [[ $1 == replay ]] && echo "{\"rows\":[$result]}" || echo "$result"
    """,
}
BURNER = """
    used() { read -ra fields </proc/$$/stat; ticks=$((fields[13] + fields[14])); }
    burn() {
      used; local until=$((ticks + 20)); while ((ticks < until)); do used; done
      echo >"$TMPDIR/burnt"
    }
    trap burn USR1; echo $$ >"$TMPDIR/pid"
"""
BURNING_DRIVER = """
    echo {}
    while read -r command _; do
      if [[ $command == open_loop && $(<"$TMPDIR/engine") == cpu ]]; then
        exec 9>"$TMPDIR/turn"; flock 9; kill -USR1 "$(<"$TMPDIR/pid")"
        until rm "$TMPDIR/burnt" 2>&-; do sleep 0.02; done
        exec 9>&-
      fi
      echo '{"events":1000,"elapsed_ns":4,"waited_ns":1}'
    done
"""


def write_program(path, body):
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


class GpuCheck(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="gpu check ")))
        self.report = self.folder / "gpu-check.json"
        (self.folder / "bin").mkdir()
        (self.folder / "commit").write_text("abc\n")
        for name in ("run", "bench", "crowd", "daemon.sh"):
            shutil.copy(SCRIPTS / "gpu_check" / name, self.folder)
        for name, body in WORKING.items():
            self.program(name, body)

    def program(self, name, body):
        write_program(self.folder / "bin" / name, body)

    def start(self, *arguments, **environment):
        path = f"{self.folder / 'bin'}:{os.environ['PATH']}"
        return subprocess.run(
            [self.folder / "run", *arguments],
            cwd=self.folder,
            env=os.environ | {"PATH": path} | environment,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )

    def validate(self):
        command = [sys.executable, SCRIPTS / "check_gpu_report.py", self.report]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def check(self, status, **environment):
        """Runs the check, which must end with `status` and a valid report. Returns the parts by name."""
        result = self.start(**environment)
        self.assertEqual(result.returncode, int(status == "failed"), result.stdout + result.stderr)
        self.assertNotIn("\x1b", result.stdout)
        validation = self.validate()
        self.assertEqual(validation.returncode, 0, validation.stdout)
        report = json.loads(self.report.read_bytes())
        self.assertEqual(report["status"], status)
        return {part["name"]: part for part in report["parts"]}

    def goals(self):
        return [(goal["measured"], goal["verdict"]) for goal in json.loads(self.report.read_bytes())["goals"]]

    def host_cpu(self):
        return json.loads(self.report.read_bytes())["host_cpu_ns_per_event"]

    def test_the_daemons_cpu_time_is_reported_for_both_engines(self):
        # On the CPU engine, each light load of 1,000 events makes the daemon use 0.2 s.
        self.program("agentgpud", BURNER + WORKING["agentgpud"])
        self.program("perf_agentgpud", BURNING_DRIVER)
        crowd = self.check("passed")["crowd_cpu"]["result"]["bench"]
        light = self.host_cpu()["light_load"]
        self.assertEqual(light["cpu"], crowd["light_load_cpu_ns"])
        self.assertTrue(190_000 <= light["cpu"] < 400_000, light)
        self.assertLess(light["cuda"], 100_000)
        self.assertLess(self.host_cpu()["full_load"]["cpu"], 100_000)

    def test_with_a_gpu_every_part_runs(self):
        parts = self.check("passed")
        self.assertEqual(parts["oracle_cuda"]["result"]["assertions"], 30)
        report = json.loads(self.report.read_bytes())
        self.assertEqual(
            (report["gpu"], report["driver"], report["commit"]), ({"name": "Stand-in"}, "580.1", "abc")
        )
        self.assertEqual([verdict for _, verdict in self.goals()], ["met"] * 5)
        crowd = parts["crowd_cuda"]["result"]["bench"]
        self.assertEqual((crowd["events"], crowd["clients_waited_percent"]), (crowd["clients"] * 10**11, 25))

    def test_each_sanitizer_runs_the_oracle_and_a_finding_fails_its_part(self):
        parts = self.check("failed", FINDS="racecheck")
        tools = (self.folder / "tools").read_text().split()
        self.assertEqual(
            {tool: parts[f"sanitizer_{tool}"]["status"] for tool in tools},
            {"memcheck": "passed", "synccheck": "passed", "initcheck": "passed", "racecheck": "failed"},
        )

    @unittest.skipIf(HAS_SANITIZER, "this machine has compute-sanitizer")
    def test_the_check_passes_without_the_sanitizer(self):
        (self.folder / "bin" / "compute-sanitizer").unlink()
        self.assertEqual(self.check("passed")["sanitizer_memcheck"]["cause"], "there is no compute-sanitizer")

    def test_a_small_run_or_an_emulated_gpu_measures_no_goal(self):
        self.check("rehearsed", GPU_CHECK_SMALL="1")
        self.assertEqual(self.goals(), [(None, "rehearsed")] * 5)
        self.assertEqual(self.host_cpu()["light_load"], {"cpu": None, "cuda": None})
        self.program("gpu_probes", """echo '{"name":"an emulated GPU"}'""")
        self.assertEqual(self.check("rehearsed")["sanitizer_memcheck"]["status"], "skipped")
        self.assertEqual(self.goals(), [(None, "rehearsed")] * 5)

    def test_the_best_number_of_shards_counts_and_a_refused_one_is_skipped(self):
        self.program("perf_agentgpud", f'[[ $(<"$TMPDIR/shards") == 8 ]] || exec bash -c "$IDLE"; {BUSY}')
        parts = self.check("passed", SHARDS_MAX="8", IDLE=DRIVER % 0)
        self.assertEqual(parts["shards16_cuda"]["cause"], "agentgpud refuses --shards 16: too many")
        best = parts["shards8_cuda"]["result"]["bench"]["events_per_second"]
        self.assertEqual(self.goals()[2:4], [(0, "missed"), (best, "met")])

    def test_a_missed_goal_fails_nothing(self):
        self.program("perf_agentgpud", DRIVER % 0)
        self.program("perf_mechanisms", STUDY % (9.99, ""))
        self.check("passed", P50="8001", P99="15001")
        self.assertEqual(self.goals(), [(figure, "missed") for figure in (8001, 15001, 0, 0, 9.99)])

    def test_a_failed_study_keeps_its_result_and_a_failed_crowd_has_none(self):
        study = STUDY % ("null", TAIL_LAUNCH % "failed")
        self.program("perf_mechanisms", f"{study}; echo 'tail_launch: why' >&2; exit 1")
        self.program("perf_agentgpud", "echo {}; read -r _; echo 'wrong decision' >&2; exit 1")
        parts = self.check("failed")
        self.assertEqual(parts["mechanisms_cuda"]["output"], "tail_launch: why\n(exit code 1)")
        self.assertEqual(parts["mechanisms_cuda"]["result"]["mechanisms"][0]["status"], "failed")
        self.assertIn("wrong decision", parts["crowd_cuda"]["output"])
        self.assertEqual(self.goals()[1:], [(15000, "met"), *[(None, "not_measured")] * 3])

    @unittest.skipIf(HAS_REAL_GPU, "this machine has a GPU")
    def test_without_a_gpu_its_parts_are_skipped(self):
        self.program("nvidia-smi", "exit 9")
        self.program("gpu_probes", NO_GPU)
        parts = self.check("cpu_only")
        self.assertEqual(parts["bench_cuda"]["cause"], "no driver")
        self.assertEqual(parts["bench_cpu"]["status"], "passed")
        self.assertEqual(self.host_cpu()["full_load"], {"cpu": 0, "cuda": None})
        self.assertEqual(self.goals(), [(None, "not_measured")] * 5)

    def test_without_nvcc_they_are_skipped_too(self):
        (self.folder / "bin" / "gpu_probes").unlink()
        self.assertIn("without nvcc", self.check("cpu_only")["device"]["cause"])

    def test_a_gpu_that_cuda_cannot_use_is_a_failure(self):
        self.program("gpu_probes", NO_GPU)
        parts = self.check("failed")
        self.assertEqual(parts["device"]["status"], "failed")
        self.assertEqual(parts["probe_records"]["status"], "failed")

    def test_a_filter_that_matches_no_test_is_a_failure(self):
        self.program(
            "oracle_test", "echo 'test cases: 0 | 0 passed | 9 skipped'; echo 'assertions: 0 | 0 passed'"
        )
        self.assertEqual(self.check("failed")["oracle_cpu"]["status"], "failed")

    def test_a_daemon_that_does_not_start_is_a_failure(self):
        self.program("agentgpud", "echo 'no engine' >&2; exit 1")
        parts = self.check("failed")
        for name in ("bench_cuda", "shards4_cuda"):
            self.assertIn("no engine", parts[name]["output"])

    def test_any_output_is_escaped(self):
        self.program("gpu_probes", r"""seq 9999; printf 'a "b" \\ & \033[2J\t\r\0\377\n' >&2; exit 5""")
        output = self.check("failed")["device"]["output"]
        self.assertTrue(output.endswith('9999\na "b" \\ & ?[2J ???\n(exit code 5)'), output)
        self.assertLess(len(output), 5000)

    def test_a_hang_is_cut_short_and_leaves_no_process(self):
        # The lock is held for as long as the program or its child lives.
        self.program("oracle_test", "trap '' TERM; exec 9>lock; flock 9; sleep 600 & echo stuck; wait")
        parts = self.check("failed", GPU_CHECK_SECONDS="3")
        self.assertEqual({part["status"] for part in parts.values()}, {"timed_out"})
        self.assertIn("stuck", parts["oracle_cpu"]["output"])
        self.assert_unlocked()

    def test_a_part_that_ends_leaves_no_process(self):
        self.program("gpu_probes", "exec 9>lock; flock -w 30 9 || exit; sleep 600 & echo '{\"a\":1}'")
        self.check("passed")
        self.assert_unlocked()

    def assert_unlocked(self):
        lock = self.folder / "lock"
        self.assertTrue(lock.exists())
        self.assertEqual(subprocess.run(["flock", "-w", "30", lock, "true"], check=False).returncode, 0)

    def test_an_unwritable_report_is_refused_at_once(self):
        result = self.start("missing/report.json")
        self.assertEqual((result.returncode, result.stdout), (2, ""))
        self.assertIn("missing/report.json", result.stderr)

    def test_validation_finds_a_damaged_report(self):
        self.check("passed")
        sound = self.report.read_text()
        for old, new, complaint in (
            ("]}", "", "no report"),
            ('"commit"', '"other"', "there is no commit"),
            ("probe_costs", "probe_other", "the parts are"),
            ('{"status":"passed"', '{"status":"cpu_only"', "the parts make it passed"),
            ('"engine":"cuda"', '"engine":"cpu"', "demo_cuda ran on the cpu engine"),
            ('"engine":"cuda"', '"engine":"cpu"', "calibrate_cuda ran on the cpu engine"),
            ('"engine":"cuda"', '"engine":"cpu"', "shards8_cuda ran on the cpu engine"),
            ('[{"engine":"cuda"', '[{"engine":"cpu"', "replay_cuda ran on the cpu engine"),
            ('"cuda", "status": "passed"', '"cuda", "status": "skipped"', "tail_launch is skipped"),
            ("round_trip_p99_ns", "other_ns", "the goals are"),
            ('"measured":8000', '"measured":7000', "bench_cuda measured 8000"),
            ('"full_load":{"cpu":0', '"full_load":{"cpu":7', "full_load on cpu is 7, not 0"),
            ('"at_most":8000', '"at_most":7999', "makes it missed"),
            ('"device","status":"passed"', '"device","status":"failed"', "has no output"),
            ('"device","status":"passed"', '"device","status":"skipped"', "there is a GPU"),
            ('"demo_cpu","status":"passed"', '"demo_cpu","status":"skipped"', "needs no GPU"),
        ):
            with self.subTest(complaint):
                self.report.write_text(sound.replace(old, new))
                validation = self.validate()
                self.assertEqual(validation.returncode, 1)
                self.assertIn(complaint, validation.stdout)


class Durable(unittest.TestCase):
    """The durable part, over a stand-in client that answers line `n` with the count `total`."""

    CLIENT = r"""
        [[ $2 == status ]] && exec echo '{"engine": "cpu"}'
        [[ $2 == load ]] && { rm "$TMPDIR/engine" 2>&- && exit || exit 3; }
        for ((n = 0; ; ++n)); do
          read -r _ session _ || exit
          echo "{\"session\": $session \"status\": \"applied\", \"args\": {\"total\": $((TOTAL))}}"
        done
    """

    def run_part(self, total, *engines):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "bin").mkdir()
        shutil.copy(SCRIPTS / "gpu_check" / "durable", folder)
        for name, body in ("agentgpud", WORKING["agentgpud"]), ("agentgpuctl", self.CLIENT):
            write_program(folder / "bin" / name, body)
        with (folder / "out").open("w+") as out:
            environment = os.environ | {"TMPDIR": str(folder), "TOTAL": total}
            command = [folder / "durable", *engines]
            with subprocess.Popen(command, env=environment, stdout=out, start_new_session=True) as part:
                code = part.wait(timeout=120)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(part.pid, signal.SIGKILL)
        return code, (folder / "out").read_text()

    def test_right_counts_pass(self):
        code, output = self.run_part("n / 50", "cpu", "cpu")
        self.assertEqual((code, json.loads(output)["decisions"]), (0, 800))

    def test_an_event_applied_twice_fails(self):
        code, output = self.run_part("n / 50 + (n > 410)", "cpu", "cpu")
        self.assertEqual(code, 1)
        self.assertIn("decision 411 ", output)

    def test_a_restart_on_another_engine_fails(self):
        code, output = self.run_part("n / 50", "cpu", "cuda")
        self.assertEqual(code, 1)
        self.assertIn("not on the cuda engine", output)


class Pack(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def pack(self):
        command = [SCRIPTS / "gpu_check" / "pack", self.folder, shutil.which("bash")]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def test_libraries_come_along_but_not_glibc(self):
        result = self.pack()
        self.assertEqual(result.returncode, 0, result.stderr)
        libraries = {path.name.partition(".")[0] for path in (self.folder / "lib").iterdir()}
        self.assertIn("libtinfo", libraries)
        self.assertNotIn("libc", libraries)

    def test_a_folder_of_48_mib_is_refused(self):
        with (self.folder / "ballast").open("wb") as ballast:
            ballast.truncate(48 << 20)
        result = self.pack()
        self.assertEqual(result.returncode, 1)
        self.assertIn("must stay under 48", result.stderr)
