"""`doctor`, with a stub in the place of NVIDIA's driver."""

import json
import os
import shutil
import signal
import socket
import subprocess
import unittest

from harness import BIN, CTL, DAEMON, GPU_DAEMON, PATIENCE_S, SURVEY, needs_kernel, wait_for
from supervised import Supervised

NOBODY = 65534


class Doctor(Supervised):
    def setUp(self):
        super().setUp()
        self.driver = self.folder / "driver"
        self.driver.mkdir()
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            shutil.copy(BIN.parent / "lib" / "libstub_driver.so", self.driver / name)
        self.env["LD_LIBRARY_PATH"] = str(self.driver)
        self.env.pop("CUDA_VISIBLE_DEVICES", None)

    def start(self, *flags, under=(), daemon=DAEMON):
        process = self.launch(*under, *daemon, *flags)
        self.hear("READY")
        return process

    def examine(self, *flags, command=(CTL,), **stub):
        """Returns each check's findings as one text, and holds the report to what it always promises."""
        env = self.env | {f"STUB_{name.upper()}": str(value) for name, value in stub.items()}
        arguments = [*command, "doctor", "--json", *flags]
        done = subprocess.run(arguments, env=env, capture_output=True, timeout=PATIENCE_S, check=False)
        report = json.loads(done.stdout)
        grades = [finding["grade"] for finding in report["findings"]]
        self.assertEqual(done.returncode, int("problem" in grades), report)
        self.assertEqual(
            [report["problems"], report["warnings"]], [*map(grades.count, ("problem", "warning"))]
        )
        self.problems = report["problems"]
        checks = {}
        for finding in report["findings"]:
            self.assertEqual(finding["advice"] is None, finding["grade"] == "ok", finding)
            text = "{grade}: {finding} -> {advice}\n".format(**finding)
            checks[finding["check"]] = checks.get(finding["check"], "") + text
        return checks

    def expect(self, check, pattern, *flags, **options):
        self.assertRegex(self.examine(*flags, **options)[check], pattern)


class Daemon(Doctor):
    def test_a_healthy_one(self):
        daemon = self.start("--state-dir", self.folder / "state")
        log = self.log()
        checks = self.examine()
        self.assertRegex(checks["daemon"], f"^ok: process {daemon.pid} .* cpu engine")
        self.assertRegex(checks["socket"], "^ok: .* mode 660")
        self.assertRegex(checks["capacity"], "^ok: 0 of 20,000")
        self.assertIn(f"{self.folder}/state", checks["disk"])
        self.assertEqual((self.problems, self.log(), self.ctl_json("status")["namespaces"]), (0, log, []))
        self.ctl("drain")
        self.expect("drain", "^warning: it is draining")

    def test_none_runs_and_none_is_started(self):
        self.expect("daemon", "^warning: none is running .* -> start it")
        self.assertEqual(self.problems, 0)
        with socket.socket(socket.AF_UNIX) as unit:
            unit.bind(str(self.socket))
            self.expect("daemon", "^warning: none is running")
            unit.listen()
            self.expect("daemon", "^note: .* something listens")
            unit.setblocking(False)
            self.assertRaises(BlockingIOError, unit.accept)

    def test_a_frozen_one(self):
        self.start().send_signal(signal.SIGSTOP)
        self.expect("daemon", "^problem: it is stuck", "--timeout=50ms")
        wait_for(lambda: "heartbeat" in self.examine("--timeout=200ms")["daemon"])

    def test_another_layout_version(self):
        self.start()
        with open(f"{self.socket}.status", "r+b") as page:
            page.write(b"\xff\xff")
        self.expect("daemon", "^problem: .* status page has version 65535 .* -> after an upgrade, restart")

    def test_a_failed_reload(self):
        daemon = self.start(*self.programs_flag)
        self.assertNotIn("reload", self.examine())
        self.put("a.toml", "name =")
        self.reload(daemon)
        self.expect("reload", "^problem: .*--check-config")

    def test_a_table_or_a_quota_that_fills(self):
        for flags, pattern in [
            (["--max-sessions=10"], "of 10 places"),
            (["--quota-sessions=10"], "of 10 sessions that its quota allows are in uid:"),
        ]:
            daemon = self.start(*flags, daemon=DAEMON[:3])
            self.ctl("load", SURVEY)
            for keys, grade in ((range(9), "warning: 9"), ([9], "problem: 10")):
                self.send(*({"session": str(key), "open": "survey"} for key in keys))
                wait_for(lambda: self.ctl_json("status")["parked"])
                self.expect("capacity", f"{grade} {pattern}")
            daemon.terminate()
            daemon.wait()

    def test_limits_are_the_daemons_if_one_runs(self):
        cramped = ("prlimit", "--memlock=65536", "--nofile=1000")
        self.expect("locked_memory", "^warning: this shell may lock 65.5 kB", command=(*cramped, CTL))
        self.start(under=cramped)
        self.expect("locked_memory", "^warning: the daemon may lock 65.5 kB.*LimitMEMLOCK")
        self.expect("open_files", "^warning: the daemon may open 1,000 files")

    def test_shards_need_more_cpus_than_they_are(self):
        cpu = min(os.sched_getaffinity(0))
        self.start("--shards=2", under=("taskset", "-c", str(cpu)), daemon=DAEMON[:-2])
        self.expect("shards", "^warning: 2 shards have 1 CPU,")

    def test_io_uring_is_as_the_daemon_found_it(self):
        self.start(f"--state-dir={self.folder / 'state'}")
        is_plain = json.loads(self.ctl("status", "--json"))["journal"]["io"] == "plain"
        self.expect("io_uring", "^note: the daemon is refused" if is_plain else "^ok: the daemon uses")

    def test_a_daemon_without_a_journal_needs_no_io_uring(self):
        self.start()
        self.expect("io_uring", "^ok: the daemon has no journal")

    def test_a_path_stays_text(self):
        lines = self.ctl("doctor", "--socket", "a\nok\x1b[2J").splitlines()
        self.assertEqual(lines[0], r"warning  daemon        none is running at a\u000aok\u001b[2J")
        self.assertRegex(lines[1], "^ +-> start it")
        self.assertRegex(lines[-1], r"^0 problems, \d warning")


class Socket(Doctor):
    def test_what_stands_at_the_path(self):
        self.write("socket", "")
        self.expect("socket", "^problem: .* is not a socket")
        self.socket.unlink()
        self.start("--socket-mode=666")
        self.expect("socket", "^note: .* every user may connect")
        self.folder.chmod(0o777)
        self.expect("socket", "warning: .* could replace the socket")
        self.socket.unlink()
        self.expect("socket", "^problem: .* is missing")

    @unittest.skipUnless(os.geteuid() == 0, "only root can act as another user")
    def test_another_user(self):
        def as_nobody(groups):
            return {"command": ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", groups, copy)}

        copy = self.folder / "agentgpuctl"
        shutil.copy(CTL, copy)
        self.folder.chmod(0o755)
        self.socket = self.folder / "run" / "socket"
        self.env["AGENTGPU_SOCKET"] = str(self.socket)
        daemon = self.start(under=("prlimit", "--nofile=1000"))
        os.chown(self.socket, 0, 4242)
        outside, inside = as_nobody("--clear-groups"), as_nobody("--groups=4242")

        self.expect("socket", "^problem: nobody may not connect.* -> .*`usermod -aG 4242 nobody`", **outside)
        self.expect("daemon", f"^note: it runs as process {daemon.pid}", **outside)
        self.expect("open_files", "the daemon may open 1,000", **outside)
        self.expect("socket", "^note: .* its user is no member", "--user=nobody")
        self.expect("socket", "^note: .* its user is no member", **inside)
        self.assertEqual(self.problems, 0)
        daemon.send_signal(signal.SIGSTOP)
        self.expect("daemon", "^problem: it is stuck", "--timeout=50ms", **inside)
        self.socket.parent.chmod(0o700)
        self.expect("socket", "^problem: .*/run has mode 700.* -> let the clients' group enter", **inside)


class Disk(Doctor):
    def test_room_is_judged_against_the_journal(self):
        state = self.folder / "state"
        self.expect("disk", f"^(ok|warning): {state} (has|is in memory)", "--state-dir", state)
        state.mkdir()
        free = shutil.disk_usage(state).free
        for size, grade in ((free // 2, "warning"), (free * 2, "problem")):
            os.truncate(self.write("state/journal-0000000001", ""), size)  # A hole takes no room.
            self.expect("disk", f"^{grade}: .* free, and a journal of .* -> keep", "--state-dir", state)
        self.expect("disk", "^problem: .* is not a folder", "--state-dir", self.log_path)

    def test_a_folder_that_is_gone_or_was_never_there(self):
        daemon = self.start("--state-dir", self.folder / "state")
        (self.folder / "state").rename(self.folder / "moved")
        self.expect("disk", "^problem: .* removed or renamed")
        daemon.terminate()
        daemon.wait()
        self.start()
        self.expect("disk", "^note: .* no state folder")


class Gpu(Doctor):
    def test_no_state_of_the_gpu_is_a_problem(self):
        me = os.getpid()
        for stub, check, pattern in [
            ({}, "driver", "^ok: it supports CUDA 99.1"),
            ({}, "gpu", "^ok: Stub GPU 0, of compute capability 9.0"),
            ({}, "display", "^ok"),
            ({}, "gpu_users", "^ok: no other"),
            ({"init": 100}, "driver", "^note: it sees no GPU"),
            ({"init": 803}, "driver", "^warning: .*SYSTEM_DRIVER_MISMATCH -> .*reboot"),
            ({"init": 999}, "driver", "^warning: .*error 999 -> .*nvidia-uvm"),
            ({"cuda": 11040}, "driver", "^warning: it supports CUDA 11.4, which is too old"),
            ({"major": 7}, "gpu", "^warning: .* 7.0; the kernel needs 7.5"),
            ({"compute_mode": 2}, "gpu", "^warning: .* lets no process in"),
            ({"display": 1}, "display", "^warning: .* watchdog"),
            ({"nvml": 9}, "gpu_users", "^note: NVML does not say"),
            (
                {"pids": f"{me} 0"},
                "gpu_users",
                rf"^warning: .* python\S* {me} \(2.00 GB\), process 0; .*time-sliced",
            ),
            ({"pids": " 0" * 8}, "gpu_users", "and 3 more"),
            ({"pids": me, "compute_mode": 3}, "gpu_users", "^warning: .* only one"),
            ({"pids": me}, "mps", "^note: it is off -> .*nvidia-cuda-mps-control"),
            ({"pids": me, "mps": 1}, "gpu_users", "^ok: the GPU is used by"),
            ({"mps": 1}, "mps", "^ok: it is on"),
        ]:
            with self.subTest(stub=stub):
                self.expect(check, pattern, **stub)
                self.assertEqual(self.problems, 0)

    def test_a_driver_that_hangs_or_is_not_there(self):
        self.expect("driver", "^warning: it has not answered in 50ms", "--timeout=50ms", hangs=1)
        self.write("driver/libcuda.so.1", "")
        self.expect("driver", "^note: there is none")
        self.assertEqual(self.problems, 0)

    @needs_kernel
    def test_the_daemon_is_not_another_user_of_its_gpu(self):
        daemon = self.start(daemon=(GPU_DAEMON, "--max-sessions=1000"))
        self.expect("gpu_users", "^ok: no other", pids=daemon.pid)
        self.expect("gpu_users", "^warning: the GPU is used by process 0;", pids=f"{daemon.pid} 0")
        self.expect("gpu_users", "^ok: no other", pids=0)
        self.expect("gpu_users", "^warning: .* the daemon among them", pids="0 0")
        self.expect("driver", "^note: it sees no GPU, though the daemon has one", init=100)

    def test_the_daemons_choices_count(self):
        daemon = self.start()
        self.env["CUDA_VISIBLE_DEVICES"] = "-1"
        self.expect("display", "^note: .* watchdog", display=1)
        daemon.terminate()
        daemon.wait()
        self.start()
        del self.env["CUDA_VISIBLE_DEVICES"]
        self.expect("driver", "it sees no GPU")


if __name__ == "__main__":
    unittest.main()
