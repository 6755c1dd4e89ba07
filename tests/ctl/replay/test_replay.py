"""`replay`, on both clocks. No assertion depends on how quick the machine is."""

import os
import signal
import statistics
import unittest

from harness import CTL, PATIENCE_S, wait_for
from test_demo import TidyCase, processes_naming

POLICIES = ("--policy", "eager,window,cohort")
LIVE = ("--clock", "real", "--engine", "cpu")


def csv(events):
    """Each event is a session, a time in ms and a route."""
    return "session,time_s,route\n" + "".join(f"{who},{ms / 1000},{route}\n" for who, ms, route in events)


class Virtual(TidyCase):
    def replay(self, events, *arguments, code=0):
        return self.ctl_json("replay", self.write("trace.csv", csv(events)), *arguments, code=code)

    def test_a_load_that_is_worked_by_hand(self):
        # Windows find the three at 0-9 and the three at 70, but part those at 25-35.
        times = (0, 4, 9, 25, 30, 35, 70, 70, 70, 100)
        events = [(f"s{i}", ms, "a") for i, ms in enumerate(times)]
        rows = self.replay(events, "--min-batch", 3, "--deadline", "10ms", *POLICIES)["rows"]
        self.assertEqual(
            [(row["policy"], row["achieved_share"], row["recovered"], row["fallback"]) for row in rows],
            [("eager", 0.3, -1, 7), ("window", 0.6, 0, 4), ("cohort", 0.9, 1, 1)],
        )
        self.assertEqual(
            {(row["fixed_share"], row["exact_share"], row["late"]) for row in rows}, {(0.6, 0.9, 0)}
        )
        self.assertEqual([rows[i]["latency_ns"]["max"] for i in (0, 2)], [0, 10_000_000])

    def test_one_setting_is_at_the_top_and_agrees_with_plan(self):
        flags = ("--primary", "--sessions", 10_000, "--duration", "2s", "--min-batch", 32, "--seed", 7)
        replayed, planned = self.ctl_json("replay", *flags), self.ctl_json("plan", *flags)
        for key in ("sessions", "events", "events_per_second", "fixed_share", "exact_share", "upper_share"):
            self.assertEqual(replayed[key], planned[key], key)
        self.assertEqual(replayed | replayed["rows"][0], replayed)
        self.assertRegex(self.ctl("replay", *flags), rf"cohort .* {replayed['achieved_share']:.2%} ")

    def test_the_primary_load_recovers_most_of_what_windows_lose(self):
        runs = [
            self.ctl_json("replay", "--primary", "--duration", "10s", "--seed", seed) for seed in range(1, 6)
        ]
        self.assertGreaterEqual(statistics.mean(run["recovered"] for run in runs), 0.85)
        self.assertEqual({run["late"] for run in runs}, {0})

    def test_a_sweep_has_a_row_for_each_combination(self):
        flags = (
            "--sessions",
            "100,200",
            "--min-batch",
            "2,3",
            "--deadline",
            "1s,2s",
            "--policy",
            "window,cohort",
        )
        rows = self.ctl_json("replay", "--primary", "--duration", "3s", *flags)["rows"]
        settings = {(row["sessions"], row["min_batch"], row["deadline_ns"], row["policy"]) for row in rows}
        self.assertEqual((len(rows), len(settings)), (16, 16))

    def test_every_route_has_its_own_body_up_to_the_limit(self):
        def events(routes):
            """Two sessions go through all the routes, a bank apart. A third meets one on the last."""
            steps = [
                (who, route + delay, f"r{route}")
                for who, delay in (("a", 0), ("b", 256))
                for route in range(routes)
            ]
            return [*steps, ("c", routes - 1, f"r{routes - 1}")]

        result = self.replay(events(3840), "--min-batch", 2, "--deadline", "0.5ms")
        self.assertEqual((result["events"], result["in_cohort"], result["recovered"]), (7681, 2, None))
        self.assertIn(
            "3,841 routes, and replay takes at most 3,840", self.replay(events(3841), code=1)["error"]
        )

    def test_a_burst_gets_the_clients_that_it_needs(self):
        events = [(i, 1_700_000_000_000 + i % 2, "a") for i in range(10_240)]
        enough, one = self.replay(events), self.replay(events, "--clients", 1)
        self.assertEqual((enough["achieved_share"], enough["late"]), (1, 0))
        self.assertGreater(enough["clients"], 2)
        self.assertEqual(one["in_cohort"] + one["fallback"], len(events))

    def test_what_cannot_be_done_is_refused(self):
        days = [("a", 0, "x"), ("a", 2 * 86_400_000, "x")]
        for arguments, code, cause in [
            (("--min-batch", 1025), 2, "1025"),
            (("--min-batch", 9, "--max-batch", 8), 2, "above the largest"),
            (("--deadline", "61s"), 2, "60s"),
            (("--policy", "cohort,lazy"), 2, "lazy"),
            (("--engine", "cuda"), 2, "needs --clock real"),
            (("--clients", 257), 2, "256"),
            (("--sessions", 1, "--duration", "1ms"), 1, "no events"),
            (LIVE, 1, "at most 24h"),
        ]:
            with self.subTest(cause):
                self.assertIn(cause, self.replay(days, *arguments, code=code)["error"])


class Live(TidyCase):
    def test_every_event_is_accounted_for(self):
        flags = ("--primary", "--duration", "300ms", "--min-batch", 8, "--clients", 3)
        result = self.ctl_json("replay", *flags, *LIVE, *POLICIES)
        self.assertEqual((result["clock"], len(result["rows"])), ("real", 3))
        for row in result["rows"]:
            self.assertEqual((row["engine"], row["clients"]), ("cpu", 3))
            self.assertEqual(row["in_cohort"] + row["fallback"] + row["late"], row["events"])
            self.assertLessEqual(row["late"], row["answered_late"])
            self.assertLess(row["send_lag_ns"]["p50"], row["latency_ns"]["p50"])
            self.assertGreater(row["cpu_seconds_per_event"], 0)

    def start(self):
        """Returns a replay whose next event is an hour off, and its daemon's pid."""
        trace = self.write("trace.csv", csv([("a", 0, "x"), ("a", 3_600_000, "x")]))
        replay = self.spawn(CTL, "replay", trace, *LIVE)
        socket = wait_for(lambda: next(self.folder.glob("agentgpuctl-*/socket"), None))
        wait_for(lambda: self.run_ctl("--socket", socket, "sessions").stdout.count(b"replay"))
        (daemon,) = (pid for pid, line in processes_naming(self.folder).items() if b"agentgpud\0" in line)
        return replay, daemon

    def test_a_signal_leaves_nothing_behind(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
        for send in (os.kill, os.killpg):  # A terminal signals the whole group.
            replay, _ = self.start()
            send(replay.pid, signal.SIGINT)
            self.assertEqual((replay.wait(PATIENCE_S), replay.stderr.read()), (-signal.SIGINT, b""))

    def test_the_daemons_death_is_named(self):
        replay, daemon = self.start()
        os.kill(daemon, signal.SIGKILL)
        self.assertEqual(replay.wait(PATIENCE_S), 1)
        self.assertIn(b"killed by signal 9", replay.stderr.read())


if __name__ == "__main__":
    unittest.main()
