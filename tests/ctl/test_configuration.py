"""The programs folder, --check-config, a limit on address space, and the files that describe the settings."""

import os
import re
import signal
import subprocess
import unittest
from pathlib import Path

from harness import BIN, CTL, DAEMON, HERE, PATIENCE_S, SURVEY, wait_for
from supervised import Supervised, held_up, program

ROOT = HERE.parent.parent
SHIPPED = ROOT / "systemd" / "agentgpud.toml"


class Folder(Supervised):
    def start(self, *flags):
        daemon = self.launch(*DAEMON, *self.programs_flag, *flags)
        self.hear("READY")
        return daemon

    def result_of(self, name):
        lines = [{"session": "s", "open": name}, {"session": "s", "close": True}]
        return self.send(*lines)[0]["result"]["number"]

    def assert_unknown(self, name):
        self.assertIn("unknown program", self.send({"session": "s", "open": name}, code=1)[0]["reason"])

    def test_files_are_read_as_they_are_saved_and_their_copies_are_not(self):
        self.put("a.toml", "\ufeff" + program("a").replace("\n", "\r\n"))
        self.put("B.TOML", program("b", 2))
        (self.programs / "link.toml").symlink_to(self.write("elsewhere", program("c", 3)))
        for name in (
            "a.toml~",
            "a.toml.dpkg-old",
            "a.toml.bak",
            ".a.toml.swp",
            "#a.toml#",
            "._a.toml",
            "README",
        ):
            self.put(name, "no program")
        (self.programs / ".#a.toml").symlink_to("user@host.1")
        self.start()
        self.assertEqual([self.result_of(name) for name in "abc"], [1, 2, 3])

    def test_a_reload_makes_new_versions_and_keeps_what_is_removed(self):
        self.put("a.toml", program("a"))
        self.put("same.toml", program("same"))
        survey = self.put("survey.toml", SURVEY.read_text())
        daemon = self.start()
        self.send({"session": "old", "open": "survey"})
        self.put("b.toml", program("b", 2))
        survey.write_text(SURVEY.read_text().replace("people = 3", "people = 5"))
        (self.programs / "a.toml").unlink()
        self.reload(daemon)
        self.assertEqual([self.result_of(name) for name in "ab"], [1, 2])
        self.assertEqual(self.send({"session": "new", "open": "survey"})[0]["call"]["count"], 5)
        self.assertEqual(self.ctl_json("session", "old")["version"], 1)
        self.assertIn("(programs: 3, namespaces: 1, new versions: 2, refused: 0)", self.log())
        for name in "ab":
            self.ctl("unload", name)
        self.reload(daemon)
        self.assert_unknown("a")
        self.assertEqual(self.result_of("b"), 2)

    def test_a_bad_reload_loads_nothing(self):
        self.put("a.toml", program("a"))
        daemon = self.start()
        self.assertEqual(self.result_of("a"), 1)
        self.put("a.toml", program("a", 2))
        for content, cause in [("\nname =", "z\\n.toml:2: "), (program("a"), "the program 'a' is also in")]:
            self.put("z\n.toml", content)
            self.assertIn(cause, self.reload(daemon))
            self.assertIn(cause, self.log().splitlines()[-1])
            self.assertEqual(self.result_of("a"), 1)
            self.assertTrue(self.ctl_json("status")["reload_failed"])
        self.put("z\n.toml", program("z"))
        self.assertNotIn("failed", self.reload(daemon))
        self.assertEqual(self.result_of("a"), 2)
        self.assertFalse(self.ctl_json("status").get("reload_failed"))

    def test_a_namespace_that_is_made_after_a_bad_reload_gets_the_last_good_folder(self):
        self.put("a.toml", program("a"))
        daemon = self.start()
        self.programs.rename(self.folder / "gone")
        self.assertIn("cannot read the programs folder", self.reload(daemon))
        self.assertEqual(self.result_of("a"), 1)

    def test_every_namespace_in_the_journal_gets_them(self):
        durable = ("--state-dir", self.folder / "state")
        for flags in ((), ("--share", f"team={os.getuid()}")):
            daemon = self.start(*durable, *flags)
            self.assert_unknown("a")
            daemon.terminate()
            daemon.wait()
        self.put("a.toml", program("a"))
        daemon = self.start(*durable)
        self.put("a.toml", program("a", 2))
        self.reload(daemon)
        loads = re.findall(r"loaded version (\d) of a for (uid|shared)", self.log())
        self.assertEqual(loads, [("1", "uid"), ("1", "shared"), ("2", "uid"), ("2", "shared")])

    def test_a_quota_refuses_one_program_and_not_the_namespace(self):
        self.put("a.toml", program("a"))
        self.put("b.toml", program("b"))
        daemon = self.start("--quota-programs=1")
        self.assertEqual(self.result_of("a"), 1)
        self.assert_unknown("b")
        self.assertRegex(self.log(), r"warning: .*b\.toml is not loaded for uid:\d+: .* quota of 1")
        self.assertNotIn("failed", self.reload(daemon))
        self.assertIn("refused: 1", self.log())

    def test_clients_are_served_during_a_reload_and_a_second_signal_is_not_lost(self):
        self.put("a.toml", program("a"))
        slow = self.put("slow.toml", program("slow"))
        daemon = self.start("--park-after-us=0")
        client = self.spawn(CTL, "send")
        with held_up(slow) as await_reader:
            daemon.send_signal(signal.SIGHUP)
            await_reader()
            self.put("a.toml", program("a", 2))
            daemon.send_signal(signal.SIGHUP)
            self.assertEqual(self.ask(client, {"session": "x", "open": "a"})["result"], {"number": 1})
        wait_for(lambda: self.result_of("a") == 2)

    def test_sighup_ends_no_daemon_whether_it_starts_or_has_no_folder(self):
        config = self.write("slow.toml", "")
        with held_up(config) as await_reader:
            daemon = self.launch(*DAEMON, "--config", config)
            await_reader()
            daemon.send_signal(signal.SIGHUP)
        self.hear("RELOADING")
        self.hear("READY")
        self.assertIn("there is no --programs-dir to read again; other settings need a restart", self.log())
        self.ctl("load", SURVEY)


class Check(Supervised):
    def agentgpud(self, *flags, code=0):
        command = [BIN / "agentgpud", *flags]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, timeout=PATIENCE_S, check=False
        )
        self.assertEqual(done.returncode, code, done.stderr)
        return (done.stdout if code == 0 else done.stderr).decode()

    def test_it_starts_nothing_and_disturbs_no_daemon(self):
        self.put("a.toml", program("a"))
        flags = ("--state-dir", self.folder / "state", *self.programs_flag)
        before = sorted(self.folder.iterdir())
        self.assertIn("valid (programs: 1)", self.agentgpud("--check-config", *flags))
        self.assertEqual((sorted(self.folder.iterdir()), self.take_all()), (before, []))
        self.start_daemon(*flags)
        self.agentgpud("--check-config", *flags)
        self.ctl("load", SURVEY)

    def test_an_optimisation_that_the_kernel_has_dropped_may_still_be_turned_off(self):
        self.assertIn("valid", self.agentgpud("--check-config", "--gpu-without=read_ahead,joined_writes"))

    def test_what_fails_the_check_also_stops_the_start(self):
        def refused(cause, *flags):
            for check in (["--check-config"], []):
                self.assertIn(cause, self.agentgpud("--engine=cpu", *check, *flags, code=1))

        for content, cause in {
            '\nlog_level = "loud"': "a.toml:2: --log-level: loud not in",
            'metrics = "nowhere"': "a.toml:1: --metrics: ",
            "\n" + "a." * 400_000 + "a = 1": "a.toml:2: a key has more than 16 parts",
            "[" + "a." * 400_000 + "a]": "a.toml:1: a key has more than 16 parts",
            "[[a]]\n" * 100_000: "a.toml:32769: too many tables",
            "check_config = true": "a.toml:1: unknown key 'check_config'",
            'programs_dir = "none"': "cannot read the programs folder none: No such file",
            'programs_dir = "a.toml"': "Not a directory",
            'state_dir = "a.toml"': "a.toml",
            "engine_cpu = 1023": "on CPU 1023, which this machine lacks",
            f'socket = "/{"x" * 200}"': "the socket's path has 201 bytes",
        }.items():
            refused(cause, "--config", self.write("a.toml", content).name)

        path = self.programs / "p.toml"
        for make, cause in [
            (lambda: path.write_text(program("p") + "colour = 1"), "p.toml:6: unknown key 'colour'"),
            (lambda: path.write_text("#" * (1 << 20) + "\n"), "p.toml: larger than the limit"),
            (lambda: path.symlink_to("nothing"), "p.toml: No such file"),
            (lambda: os.mkfifo(path), "p.toml: not a regular file"),
        ]:
            make()
            refused(cause, *self.programs_flag)
            path.unlink()
        for i in range(1025):
            self.put(f"{i}.toml", "")
        refused("more than the limit of 1024 programs", *self.programs_flag)

    def test_a_leading_zero_does_not_make_a_number_octal(self):
        self.start_daemon("--min-batch", "010", "--config", self.write("a.toml", 'max_batch = "0099"'))
        status = self.ctl_json("status")
        self.assertEqual((status["min_batch"], status["max_batch"]), (10, 99))
        self.assertIn("Value 300 not in range", self.ctl("demo", "--clients", "0300", code=2))

    def flags(self):
        """From each flag to the default that --help shows, or to None."""
        lines = re.findall(r"^  (?:-h,)?--([a-z-]+)(.*?)(?:  |$)", self.agentgpud("--help"), re.MULTILINE)
        flags = {flag: (re.findall(r"[\]}TL]=(\S+)|TIME=(\S+)", rest) or [None])[0] for flag, rest in lines}
        self.assertGreater(len(flags), 20)
        return {flag: found and "".join(found) for flag, found in flags.items()}

    def keys(self):
        not_keys = {"help", "version", "config", "check-config"}
        return {flag.replace("-", "_"): value for flag, value in self.flags().items() if flag not in not_keys}

    def test_the_manual_names_every_key_with_its_default(self):
        manual = (ROOT / "docs/reference/settings.md").read_text()
        rows = dict(
            re.findall(r"^\| `(\w+)` \| ([^|]*)\|", manual.split("## Keys")[1].split("\n## ")[0], re.M)
        )
        self.assertEqual(rows.keys(), self.keys().keys())
        for key, default in self.keys().items():
            if default:
                self.assertEqual(rows[key].replace(",", "").strip('`" '), default, key)
        for flag in ("--config", "--check-config", "--help", "--version"):
            self.assertIn(f"`{flag}", manual)

    def test_the_shipped_file_has_every_setting_and_each_can_be_switched_on(self):
        text = SHIPPED.read_text()
        settings = dict(re.findall(r"^#?(\w+) = (.*)", text, re.MULTILINE))
        self.assertEqual(settings.keys(), self.keys().keys() - {"until_stdin_closes"})
        for key, default in self.keys().items():
            if default:
                self.assertEqual(settings[key].strip('"'), default, key)
        url = self.write("url", "postgresql://app@db.example/app")
        text = text.replace("/etc/agentgpu/cluster-url", str(url))

        def with_on(*keys):
            changed = re.sub(rf"^#({'|'.join(keys)}) =", r"\1 =", text, flags=re.MULTILINE)
            has_cluster = {"cluster", "cluster_file"} & set(keys)
            return changed.replace("\nstate_dir", "\n#state_dir") if has_cluster else changed

        of_machines = "advertise", "never_lead", "lease_ms", "namespace"
        alone = settings.keys() - {*of_machines}
        variants = [*map(with_on, alone), *(with_on("cluster", key) for key in of_machines)]
        variants += with_on(*alone - {"cluster", "cluster_file"}), with_on(*settings.keys() - {"cluster"})
        for variant in variants:
            self.agentgpud("--check-config", "--config", self.write("a.toml", variant), *self.programs_flag)


@unittest.skipIf(b"san_init" in (BIN / "agentgpud").read_bytes(), "a sanitizer reserves terabytes")
class AddressSpace(Supervised):
    LIMIT_KB = 2 << 20

    def start(self, *flags):
        return self.launch(
            "sh", "-c", f'ulimit -v {self.LIMIT_KB} && exec "$@"', "sh", BIN / "agentgpud", *flags
        )

    def spare_mb(self, daemon):
        status = Path(f"/proc/{daemon.pid}/status").read_text()
        return (self.LIMIT_KB - int(re.findall(r"VmPeak:\s*(\d+)", status)[0])) >> 10

    def test_the_default_table_shrinks_to_fit_and_leaves_room(self):
        durable = ("--state-dir", self.folder / "state")
        for life, flags in enumerate([(), ("--shards=16",), durable, durable]):
            daemon = self.start(*flags)
            self.hear("READY")
            for source in ("tool_loop", "tool_call", "budget", SURVEY):
                self.ctl("load", source)
            clients = [self.spawn(CTL, "send") for _ in range(8)]
            for i, client in enumerate(clients):
                opened = self.ask(client, {"session": f"{life}/{i}", "open": "tool_loop"})
                self.assertEqual(opened["status"], "applied")
            self.assertGreater(self.spare_mb(daemon), 400, flags)
            for process in (*clients, daemon):
                process.terminate()
                process.wait()
        self.assertIn("2048 MiB (ulimit -v), so the table holds 524288 sessions and not 2097152", self.log())
        self.assertIn("and 8 sessions", self.log())

    def test_a_size_that_is_asked_for_is_kept_or_refused(self):
        config = self.write("a.toml", "max_sessions = 2097152")
        for flags in (["--max-sessions=2097152"], ["--config", config, "--check-config"]):
            self.assertEqual(self.start(*flags).wait(PATIENCE_S), 1)
        refusals = re.findall(r"too little for --max-sessions 2097152; (\d+) would fit", self.log())
        self.assertEqual(len(refusals), 2, self.log())
        self.start("--max-sessions", refusals[0])
        self.hear("READY")
        self.assertEqual(self.ctl_json("status")["sessions_max"], int(refusals[0]))

    def test_a_program_whose_pool_does_not_fit_is_refused_and_the_daemon_goes_on(self):
        self.start("--programs-dir", self.put("a.toml", program("a")).parent)
        self.hear("READY")
        for size in range(96, 0, -8):
            variables = "".join(f"v{i} = 0\n" for i in range(size))
            done = self.run_ctl("load", self.write("b.toml", program(f"b{size}") + "[vars]\n" + variables))
            if done.returncode != 0:
                break
        self.assertIn(b"bytes of address space", done.stderr)
        self.assertEqual(self.send({"session": "s", "open": "a"})[0]["result"], {"number": 1})


if __name__ == "__main__":
    unittest.main()
