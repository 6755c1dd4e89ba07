"""`demo`: its check, its reading of traces, and that it leaves nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import unittest
from pathlib import Path

from harness import CTL, GPU_DAEMON, HERE, PATIENCE_S, Case, needs_kernel, wait_for

TOOL_LOOP = HERE.parent.parent / "program/presets/tool_loop.toml"

TRACE = """\
session,time_s,route,input_tokens,output_tokens,tool_calls
chat,1.5,final_or_text,100,10,0
chat,2.5,tool:<multi>,200,20,3
chat,10.25,final_or_text,,,0
cut,1,error,,,0
cut,2,tool:search,300,30,1
lost,0.5,error,,,0
"""
# chat: open, reply, message, reply, 3 results, reply.
# cut: open, failure, timer, reply, cancel. lost: open, failure.
TRACE_EVENTS = 8 + 5 + 2


def processes_naming(folder):
    """The command lines, by pid, that mention the folder."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if os.fsencode(folder) in (line := path.read_bytes()):
                found[int(path.parent.name)] = line
        except OSError:
            continue  # It has ended since.
    return found


class TidyCase(Case):
    """For commands that start a private daemon, and must leave no trace of it."""

    def tearDown(self):
        self.assertEqual(list(self.folder.glob("agentgpuctl-*")), [])
        self.assertEqual(processes_naming(self.folder), {})

    def ctl_on_gpu(self, *arguments):
        """Runs a copy of agentgpuctl that finds the emulated daemon in place of agentgpud."""
        copy = shutil.copy(CTL, self.folder)
        shutil.copy(GPU_DAEMON, self.folder / "agentgpud")
        return subprocess.run(
            [copy, *arguments], env=self.env, capture_output=True, timeout=PATIENCE_S, check=True, text=True
        ).stdout


class DemoCase(TidyCase):
    def demo(self, *arguments, code=0):
        return self.ctl_json("demo", "--engine", "cpu", *arguments, code=code)


@needs_kernel
class Emulated(DemoCase):
    def test_a_trace_runs_on_the_kernel_and_no_time_is_given(self):
        arguments = ("demo", self.write("trace.csv", TRACE), "--engine=cuda", "--sessions=300", "--untimed")
        result = json.loads(self.ctl_on_gpu(*arguments, "--json"))
        self.assertEqual((result["engine"], result["events"]), ("cuda", 100 * TRACE_EVENTS))
        self.assertFalse(result.keys() & {"seconds", "events_per_second", "latency_under_load_ns"})
        self.assertNotRegex(self.ctl_on_gpu(*arguments), "(?m)^(rate|latency)")

    def test_status_says_that_the_gpu_is_emulated(self):
        daemon = self.spawn(GPU_DAEMON, "--max-sessions=100")
        wait_for(lambda: self.run_ctl("status").returncode == 0)
        self.assertRegex(self.ctl("status"), r"engine +cuda \(an emulated GPU passed")
        daemon.terminate()
        self.assertEqual(daemon.wait(), 0)


class Seeded(DemoCase):
    def test_every_ending_occurs_and_the_seed_decides(self):
        first, again, other = (
            self.demo("--sessions", 3000, "--seed", seed, "--clients", clients)
            for seed, clients in ((1, 4), (1, 1), (2, 4))
        )
        self.assertEqual(len(first["endings"]), TOOL_LOOP.read_text().count("final = true"))
        self.assertGreater(min(first["endings"].values()), 0)
        self.assertEqual(sum(first["endings"].values()), 3000)
        self.assertGreater(first["timers"], 0)
        self.assertEqual((first["events"], first["endings"]), (again["events"], again["endings"]))
        self.assertNotEqual(first["events"], other["events"])
        latency = list(first["latency_under_load_ns"].values())
        self.assertEqual(latency, sorted(latency))

    def test_more_clients_than_sessions(self):
        self.assertRegex(
            self.ctl("demo", "--engine", "cpu", "--sessions", 1), r"(?s)^engine +cpu \(.*done +1\n$"
        )

    def test_the_check_catches_a_changed_program(self):
        for old, new, cause in [
            ('attempt = "attempts + 1"', 'attempt = "attempts"', '"attempt": 0'),
            ('count = "asked"', 'count = "min(asked, 2)"', '"count": 2'),
            ('when = "repeats >= max_repeats"', 'when = "repeats > max_repeats"', '"looping"'),
            ('attempts = "attempts" }', 'attempts = "-1" }', '"attempts": -1'),
            ('failed_tools = "failed_tools + pending"', 'failed_tools = "0"', "(timeout)"),
        ]:
            with self.subTest(new):
                program = self.write("changed.toml", TOOL_LOOP.read_text().replace(old, new))
                error = self.demo("--sessions", 1000, "--program", program, code=1)["error"]
                self.assertRegex(
                    error, r"^mismatch in session demo-\d+ at step \d+ .*\n  expected .*\n  got "
                )
                self.assertIn(cause, error)


class Interrupted(DemoCase):
    def start(self):
        """Returns a demo in mid-run, which an hour's backoff keeps there, and its daemon's pid."""
        program = self.write(
            "slow.toml", TOOL_LOOP.read_text().replace('"delay_ms + random', '"3600000 + random')
        )
        demo = self.spawn(
            CTL, "demo", "--engine", "cpu", "--sessions", "500", "--clients", "2", "--program", program
        )
        wait_for(lambda: len(processes_naming(self.folder)) == 4)
        (daemon,) = (pid for pid, line in processes_naming(self.folder).items() if b"agentgpud\0" in line)
        return demo, daemon

    def test_by_a_signal(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
        for number in (signal.SIGINT, signal.SIGTERM):
            for send in (os.kill, os.killpg):  # A terminal signals the whole group.
                demo, _ = self.start()
                send(demo.pid, number)
                self.assertEqual(demo.wait(PATIENCE_S), -number)
                self.assertEqual(demo.stderr.read(), b"")

    def test_by_the_daemons_death(self):
        demo, daemon = self.start()
        os.kill(daemon, signal.SIGKILL)
        self.assertEqual(demo.wait(PATIENCE_S), 1)
        self.assertRegex(demo.stderr.read(), b"killed by signal 9|daemon")


class Traces(DemoCase):
    def replay(self, content, *arguments, code=0):
        return self.demo(
            self.write("trace.csv", content), "--sessions", 3, "--clients", 1, *arguments, code=code
        )

    def test_as_people_save_them(self):
        header, *rows = TRACE.splitlines()
        for name, content in {
            "clean": TRACE,
            "windows": "\ufeff" + TRACE.replace("\n", "\r\n"),
            "semicolons": TRACE.replace(",", ";").replace(".", ","),
            "tabs": TRACE.replace(",", "\t"),
            "title and gaps": '"Runs, in May"\n\n' + TRACE.replace("\n", "\n,,,,,\n\n"),
            "capitals": TRACE.upper().replace("INPUT_TOKENS", "Input Tokens"),
            "rows reversed": "\n".join([header, *reversed(rows)]),
            "columns reversed": "\n".join(",".join(reversed(line.split(","))) for line in TRACE.splitlines()),
            "data frame": TRACE.replace("0,", "0.0,").replace(",,,", ",NA,NaN,"),
        }.items():
            with self.subTest(name):
                result = self.replay(content)
                self.assertEqual((result["scripts"], result["events"]), (3, TRACE_EVENTS))
                endings = {ending: count for ending, count in result["endings"].items() if count}
                self.assertEqual(endings, {"done": 1, "cancelled": 1, "failed": 1})

    def test_only_the_required_columns(self):
        short = "\n".join(",".join(line.split(",")[:3]) for line in TRACE.splitlines())
        self.assertEqual(self.replay(short)["events"], TRACE_EVENTS - 1)  # <multi> now stands for two.

    def test_tokens_are_read(self):
        program = self.write("changed.toml", TOOL_LOOP.read_text().replace("tokens + event.tokens", "0"))
        error = self.replay(TRACE, "--program", program, code=1)["error"]
        self.assertRegex(error, r'expected .*"tokens": 330')

    def test_mistakes_name_their_line(self):
        for content, cause in [
            ("", ":1: the file is empty"),
            (TRACE.replace("time_s", "time_ms"), ":1: the header lacks 'time_s'"),
            (TRACE.replace("tool_calls", "Route"), ":1: two columns are named 'route'"),
            (TRACE.splitlines()[0], ":1: no rows"),
            (TRACE.encode("utf-16"), "UTF-8"),
            (TRACE.replace("2.5", "nan"), ":3: 'time_s' is 'nan'"),
            (TRACE.replace("2.5", "2,5"), ":3: the header has 6 cells and this row 7"),
            (TRACE.replace("200", "2.000"), ":3: 'input_tokens' is '2.000'"),
            (TRACE.replace("200", "-200"), ":3: 'input_tokens' is '-200'"),
            (TRACE.replace("cut,1", '"cut,1'), ":5: a quote"),
            (TRACE.replace("cut,1", "," * 20_000), ":5: more cells in a row than the limit"),
            (TRACE.replace("cut,1", ",1"), ":5: 'session' is empty"),
            (TRACE.replace("tool:search", "search"), ":6: the route 'search' is not"),
            (TRACE.replace("30,1", "30,0"), ":6: the route 'tool:search' can't have 0"),
        ]:
            with self.subTest(cause):
                self.assertIn(cause, self.replay(content, code=1)["error"])


if __name__ == "__main__":
    unittest.main()
