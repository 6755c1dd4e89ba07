"""The commands beside a daemon with a state folder: restarts, workers, backups and damage."""

import json
import shutil
import signal
import socket
import subprocess
import threading
import time
import unittest
from pathlib import Path
from typing import Any

from harness import BIN, CTL, DAEMON, HERE, PATIENCE_S, SURVEY, Case, encode, wait_for
from stored import contents

SUMMARIZE = HERE.parent.parent / "examples" / "summarize.toml"
OPEN = {"session": "s", "open": "survey"}
WITHDRAW = {"session": "s", "event": "withdraw"}


def opens(count: int) -> list[dict[str, str]]:
    return [{**OPEN, "session": f"k{number}"} for number in range(count)]


class Durable(Case):
    def setUp(self) -> None:
        super().setUp()
        self.env["AGENTGPU_RECONNECT_MS"] = str(PATIENCE_S * 1000)
        self.state = self.folder / "state"
        self.start(self.state)

    def start(self, state: Path, *flags: object) -> None:
        self.daemon = self.start_daemon("--state-dir", state, *flags)

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.daemon.send_signal(how)
        self.daemon.wait(PATIENCE_S)

    def restart(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.stop(how)
        self.start(self.state)

    def keys(self) -> set[str]:
        return {entry["session"] for entry in self.ctl_json("sessions")["sessions"]}

    def owner(self) -> subprocess.Popen[bytes]:
        process = self.spawn(CTL, "send")
        self.assertEqual(self.ask(process, OPEN)["status"], "applied")
        return process

    def assert_ends(self, process: subprocess.Popen[bytes], code: int, cause: str) -> None:
        self.assertEqual(process.wait(PATIENCE_S), code)
        self.assertRegex(process.stderr.read().decode(), cause)


class Restarts(Durable):
    def test_send_prints_the_same_lines_across_restarts_as_without(self) -> None:
        # An event without a call or a seq adds its score each time that it is applied.
        score = {"session": "s", "event": "answer", "fields": {"score": 1}}
        lines = [OPEN, *[score, {"session": "s", "resume": True}] * 150, {"session": "s", "event": "x"}]

        def run(stops: dict[int, signal.Signals]) -> tuple[list[Any], int]:
            process = self.spawn(CTL, "send")
            printed = []
            for number, line in enumerate(lines):
                process.stdin.write(encode([line]))  # The stop races with its step.
                if number in stops:
                    self.restart(stops[number])
                printed.append({**self.ask(process), "run": 0})
            process.stdin.close()
            self.assertEqual(process.wait(PATIENCE_S), 1)
            total = self.ctl_json("session", "s")["vars"]["total"]
            self.send({"session": "s", "close": True})
            return printed, total

        undisturbed = run({})
        self.assertEqual(undisturbed[1], 150)
        stops = dict.fromkeys(range(1, 300, 37), signal.SIGKILL) | {100: signal.SIGTERM}
        self.assertEqual(run(stops), undisturbed)

    def test_a_line_sent_while_the_daemon_is_away_is_answered(self) -> None:
        process = self.owner()
        self.stop()
        process.stdin.write(encode([WITHDRAW]))
        self.start(self.state)
        self.assertEqual(self.ask(process)["state"], "expired")

    def test_an_idle_owner_comes_back_and_hears_of_its_session(self) -> None:
        process = self.owner()
        process.send_signal(signal.SIGSTOP)
        self.restart()
        status = wait_for(lambda: (shown := self.ctl_json("status"))["away_clients"] == 1 and shown)
        self.assertEqual((status["durable"], status["state_dir"]), (True, str(self.state)))
        self.assertGreater(status["journal"]["bytes"], 0)
        self.assertRegex(
            self.ctl("status"), r"away clients +1\nstate folder +/.*state\njournal +[\d,]+ bytes"
        )
        (decision,) = self.send(WITHDRAW)
        process.send_signal(signal.SIGCONT)
        self.assertEqual(self.ask(process), decision)
        self.ctl("load", "tool_loop")
        self.assertEqual(self.ask(process, {"session": "t", "open": "tool_loop"})["state"], "thinking")
        wait_for(lambda: self.ctl_json("status")["away_clients"] == 0)

    def kill_all_before_timers(self, wait_ms: int) -> bool:
        """Leaves one tool running and one backing off. False if this machine was too slow for that."""
        owner = self.spawn(CTL, "send")
        settings = {"timeout_ms": wait_ms, "backoff_ms": wait_ms, "safe_to_repeat": 1}
        began_s = time.monotonic()
        for key in ("held", "retried"):
            self.ask(owner, {"session": key, "open": "tool_call", "vars": settings})
        self.ask(owner, {"session": "retried", "event": "failure"})
        self.stop()
        was_in_time = time.monotonic() - began_s < wait_ms / 1000
        owner.kill()
        owner.wait(PATIENCE_S)
        return was_in_time

    def test_timers_that_are_overdue_at_a_restart_know_that_the_owner_has_died(self) -> None:
        for wait_ms in (300, 3000, 30_000):
            self.ctl("load", "tool_call")
            if self.kill_all_before_timers(wait_ms):
                break
            self.state = self.folder / f"state{wait_ms}"
            self.start(self.state)
        time.sleep(1.5 * wait_ms / 1000)  # The longest backoff.
        self.start(self.state)
        # Logged before the engine starts, which a later roll call would race with.
        self.assertIn(
            b"; 0 clients may return", next(line for line in self.daemon.stderr if b"return" in line)
        )
        calls = [self.send({"session": key, "resume": True})[0]["call"] for key in ("held", "retried")]
        self.assertEqual(
            [(call["args"]["attempt"], call.get("redelivered", False)) for call in calls],
            [(1, True), (2, False)],
        )

    def test_send_ends_when_its_patience_does(self) -> None:
        self.env["AGENTGPU_RECONNECT_MS"] = "100"
        process = self.owner()
        self.stop()
        self.assert_ends(process, 3, "did not come back within 100 ms")

    def test_a_listener_that_never_answers_does_not_outlast_the_patience(self) -> None:
        self.env["AGENTGPU_RECONNECT_MS"] = "100"
        process = self.owner()
        process.send_signal(signal.SIGSTOP)
        self.stop()
        self.socket.unlink()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.socket))
            listener.listen()
            process.send_signal(signal.SIGCONT)
            self.assert_ends(process, 3, "did not come back.*no reply")

    def test_a_daemon_that_dies_in_the_handshake_is_tried_again(self) -> None:
        process = self.owner()
        self.stop()
        self.socket.unlink()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(PATIENCE_S)
            listener.bind(str(self.socket))
            listener.listen()
            for _ in range(3):
                with listener.accept()[0] as peer:
                    self.assertEqual(peer.recv(4), b"AGPU")
        self.start(self.state)
        self.assertEqual(self.ask(process, WITHDRAW)["state"], "expired")

    def test_a_patience_that_is_no_number(self) -> None:
        for value in ("30s", "-1", "4294967296"):
            self.env["AGENTGPU_RECONNECT_MS"] = value
            self.assertRegex(self.ctl("send", code=1), f"AGENTGPU_RECONNECT_MS must be .* not '{value}'")

    def test_a_daemon_with_another_state_folder_ends_send(self) -> None:
        process = self.owner()
        self.stop()
        self.start(self.folder / "other")
        self.assert_ends(process, 3, "cannot attach again.*another state folder")

    def test_an_older_copy_of_the_state_folder_ends_send(self) -> None:
        process = self.owner()
        older = self.folder / "older"
        process.send_signal(signal.SIGSTOP)
        self.stop()
        shutil.copytree(self.state, older, symlinks=True)
        self.start(self.state)
        process.send_signal(signal.SIGCONT)
        self.ask(process, WITHDRAW)
        self.stop()
        for path in older.glob("journal-*"):
            shutil.copy(path, self.state)
        self.start(self.state)
        self.assert_ends(process, 3, "cannot attach again.*older copy")

    def test_a_listing_that_a_restart_cuts_short_says_so(self) -> None:
        self.ctl("load", "tool_loop")
        for _ in range(3):
            subprocess.run([BIN / "many_agents"], env=self.env, capture_output=True, check=True)
        process = self.spawn(CTL, "sessions", "--json")
        first = process.stdout.read(1)  # The rest is more than a pipe and a page hold.
        self.restart()
        shown = json.loads(first + process.stdout.read())
        self.assertEqual(process.wait(PATIENCE_S), 3)
        self.assertIn("the listing is incomplete", shown["error"])
        self.assertEqual(len(self.keys()), 3000)


class Workers(Durable):
    def test_a_dead_workers_parts_go_to_the_example_after_a_restart(self) -> None:
        self.ctl("load", SUMMARIZE)
        owner, holder = self.spawn(CTL, "send"), self.spawn(CTL, "send")
        self.ask(holder, {"serve": "summarizers", "capacity": 2})
        self.assertIn("already serves another", self.ask(holder, {"serve": "clerks"})["reason"])
        run = self.ask(owner, {"session": "doc", "open": "summarize"})["run"]
        held = [self.ask(holder) for _ in range(2)]
        self.assertEqual([(w["session"], w["call"]["index"]) for w in held], [("doc", 0), ("doc", 1)])
        self.restart()
        holder.kill()

        worker = self.spawn(BIN / "worker")
        while "result" not in (notice := self.ask(owner)):
            pass
        self.assertEqual(notice["result"], {"words": 406})
        self.assertEqual(
            sorted(worker.stdout.readline().decode() for _ in range(4)),
            [f"run {run}, call 1, part {i}{', delivered again' * (i < 2)}\n" for i in range(4)],
        )
        wait_for(lambda: self.ctl_json("status")["counters"]["handed_out_again"] == 2)

    def test_what_gone_workers_held_of_closed_sessions_does_not_pile_up(self) -> None:
        self.ctl("load", SUMMARIZE)
        for turn in range(3):
            keys = [f"{turn}.{number}" for number in range(40)]
            worker = self.spawn(CTL, "send")
            self.ask(worker, {"serve": "summarizers", "capacity": 20_000})
            self.send(*({"session": key, "open": "summarize", "vars": {"parts": 256}} for key in keys))
            for _ in range(40 * 256):
                self.ask(worker)
            self.send(*({"session": key, "close": True} for key in keys))
            self.stop()
            worker.kill()
            worker.wait(PATIENCE_S)
            self.start(self.state)  # With room for 20,000 held calls.

    def test_a_salvage_hands_out_again_what_a_lost_block_had_handed_out(self) -> None:
        self.ctl("load", SUMMARIZE)
        self.send({"session": "doc", "open": "summarize"})
        (file,) = self.state.glob("journal-*")
        worker = self.spawn(CTL, "send")
        ends = []
        for capacity in (1, 2, 3):
            self.ask(worker, {"serve": "summarizers", "capacity": capacity})
            self.ask(worker)
            ends.append(file.stat().st_size)
        self.stop()
        worker.kill()
        data = bytearray(file.read_bytes())
        data[ends[1] - 40] ^= 1
        file.write_bytes(data)
        self.ctl("journal", "salvage", "state", "new")
        self.start(self.folder / "new")
        worker = self.spawn(CTL, "send")
        self.ask(worker, {"serve": "summarizers", "capacity": 9})
        calls = [self.ask(worker)["call"] for _ in range(4)]
        marks = {call["index"]: call.get("redelivered", False) for call in calls}
        self.assertEqual(marks, {0: True, 1: True, 2: True, 3: False})

    def test_send_marks_work_that_another_held(self) -> None:
        self.send({**OPEN, "vars": {"people": 1}}, {"session": "s", "event": "answer", "call": 1})
        for redelivered in (None, True):
            worker = self.spawn(CTL, "send")
            self.ask(worker, {"serve": "clerks"})
            self.assertEqual(self.ask(worker)["call"].get("redelivered"), redelivered)
            worker.kill()


class Backups(Durable):
    def test_a_backup_taken_under_load_opens_with_all_that_was_seen(self) -> None:
        self.stop()
        self.start(self.state, "--journal-slack-kb", 16)
        seen: list[str] = []
        done = threading.Event()
        process = self.spawn(CTL, "send")

        def load() -> None:
            while not done.is_set() and len(seen) < 15_000:
                key = f"k{len(seen)}"
                self.ask(process, {**OPEN, "session": key})
                for _ in range(9):  # So that most of the journal is dead, and is compacted.
                    self.ask(process, {"session": key, "event": "answer"})
                seen.append(key)

        loader = threading.Thread(target=load)
        loader.start()
        self.addCleanup(loader.join)
        self.addCleanup(done.set)
        wait_for(lambda: self.ctl_json("status")["journal"]["compactions"] > 0)
        backups = [(len(seen), self.ctl_json("backup", f"copy{number}")) for number in range(4)]
        done.set()
        loader.join()
        process.kill()
        for count, report in backups:
            self.stop()
            self.start(self.folder / report["folder"])
            keys = self.keys()
            self.assertGreaterEqual(len(keys), count)
            self.assertEqual(keys, set(seen[: report["sessions"]]))

    def test_a_folder_that_holds_anything_is_refused_before_the_daemon_is_asked(self) -> None:
        (self.folder / "copy").mkdir()
        self.assertIn("copy holds a verified backup", self.ctl("backup", "copy"))
        before = contents(self.folder / "copy")
        self.stop()
        self.assertIn("copy is not empty", self.ctl("backup", "copy", code=1))
        self.assertEqual(contents(self.folder / "copy"), before)
        self.assertIn("Not a directory", self.ctl("backup", SURVEY, code=1))

    def test_a_daemon_without_a_state_folder_has_nothing_to_copy(self) -> None:
        self.stop()
        self.start_daemon()
        self.assertRegex(self.ctl("backup", "copy", code=1), "state.(folder|dir)")


class Damage(Durable):
    COUNT = 40

    def setUp(self) -> None:
        super().setUp()
        self.send(*opens(self.COUNT))
        self.assertEqual(self.ctl_json("journal", "verify", "state")["sessions"], self.COUNT)
        self.stop(signal.SIGTERM)
        (self.file,) = self.state.glob("journal-*")

    def test_a_flipped_byte_is_named_and_a_salvage_keeps_the_rest(self) -> None:
        self.assertIn("state is intact", self.ctl("journal", "verify", "state"))
        data = bytearray(self.file.read_bytes())
        data[data.index(b"k17")] ^= 1
        self.file.write_bytes(data)
        before = contents(self.state)

        place = rf"{self.file.name}, offset \d+"
        advice = f"{place}.*backup.*journal salvage state NEW_DIR"
        self.assertRegex(self.ctl("journal", "verify", "state", code=1), advice)
        self.assertRegex(self.ctl_json("journal", "verify", "state", code=1)["error"], advice)
        self.assert_ends(self.spawn(*DAEMON, "--state-dir", self.state), 5, place)

        self.assertRegex(self.ctl("journal", "salvage", "state", "new"), f"(?s)over .*{place}.*earlier step")
        self.assertIn("new is not empty", self.ctl("journal", "salvage", "state", "new", code=1))
        self.assertIn("state is not empty", self.ctl("journal", "salvage", "state", "state", code=1))
        report = self.ctl_json("journal", "salvage", "state", "second")
        self.assertEqual((report["sessions"], len(report["passed_over"])), (self.COUNT - 1, 1))
        self.assertEqual(contents(self.state), before)
        self.start(self.folder / "new")
        self.assertEqual(self.keys(), {line["session"] for line in opens(self.COUNT)} - {"k17"})

    def test_a_cut_tail_is_reported_and_is_no_failure(self) -> None:
        self.start(self.state)
        self.send({**OPEN, "session": "the last"})
        self.stop()  # A daemon that stops in good order notes the journal's end in its store.
        data = self.file.read_bytes()
        self.file.write_bytes(data[: data.index(b"the last")])
        before = contents(self.state)
        report = self.ctl_json("journal", "verify", "state")
        tail = report["torn_tail"]
        self.assertEqual(report["sessions"], self.COUNT)
        self.assertEqual(tail["offset"] + tail["bytes"], self.file.stat().st_size)
        self.assertRegex(self.ctl("journal", "verify", "state"), f"torn tail .*offset {tail['offset']}")
        self.assertEqual(contents(self.state), before)

    def test_a_missing_file_or_folder(self) -> None:
        self.file.unlink()
        self.assertIn("no journal", self.ctl("journal", "verify", "state", code=1))
        (self.state / "store.sqlite").unlink()
        self.assertIn("no journal", self.ctl("journal", "salvage", "state", "new", code=1))
        self.assertRegex(self.ctl("journal", "verify", "\x1b[2J", code=1), r"\\u001b.*No such file")


if __name__ == "__main__":
    unittest.main()
