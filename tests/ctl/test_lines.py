"""The JSON Lines of `simulate` and `send`."""

import json
import unittest

from harness import CTL, PATIENCE_S, SURVEY, Case, encode

OPEN = {"session": "s", "open": "survey"}
ASK = {"id": 1, "effect": "ask", "count": 3, "args": {"people": 3}}


def answer(**more):
    return {"session": "s", "event": "answer", **more}


class BothCommands:
    """What holds with a daemon and without."""

    def decide(self, *lines, code=0):
        output = self.ctl(*self.command, stdin=encode(lines), code=code)
        return [json.loads(line) for line in output.splitlines()]

    def test_a_session_from_open_to_close(self):
        decisions = self.decide(
            OPEN,
            answer(call=1, index=1, seq=-5, fields={"score": 4}),
            answer(call=1, index=1),
            answer(call=1, index=2, seq=-5),
            {"session": "s", "resume": True},
            answer(call=1, index=2),
            answer(call=1),
            {"session": "s", "event": "withdraw"},
            OPEN,
            {"session": "s", "close": True},
        )
        self.assertEqual(len({decision.pop("run") for decision in decisions}), 1)
        self.assertEqual({decision.pop("session") for decision in decisions}, {"s"})
        asking = {"status": "applied", "state": "asking"}
        filing = {"id": 2, "effect": "file", "count": 1, "args": {}, "elsewhere": True}
        expected = [
            {**asking, "call": ASK},
            asking,
            {**asking, "status": "duplicate"},
            {**asking, "status": "duplicate"},
            {**asking, "call": {**ASK, "open_indexes": [0, 2], "redelivered": True}},
            asking,
            {"status": "applied", "state": "filing", "call": filing},
            {"status": "ignored", "state": "filing"},
            {"status": "duplicate", "state": "filing"},
            {"status": "applied"},
        ]
        self.assertEqual(decisions, expected)

    def test_values_keep_all_64_bits(self):
        for total in (2**63 - 1, -(2**63)):
            lines = [{**OPEN, "vars": {"total": total}}, {"session": "s", "event": "withdraw"}]
            decisions = self.decide(*lines, {"session": "s", "close": True})
            self.assertEqual(decisions[1]["result"]["total"], total)

    def test_numbers_that_no_session_has_are_stale(self):
        lines = [answer(call=call) for call in (0, -1, 2**32, 2**32 + 1, 2**63 - 1)]
        lines += [answer(call=1, run=run) for run in (0, -1, 2**63 - 1)]
        lines += [{"session": "s", verb: True, "run": 0} for verb in ("resume", "close")]
        self.assertEqual(
            [decision["status"] for decision in self.decide(OPEN, *lines)[1:]], ["stale"] * len(lines)
        )

    def test_a_fault_says_why(self):
        (decision,) = self.decide({**OPEN, "vars": {"people": 257}})
        self.assertEqual((decision["state"], decision["final"], decision["result"]), ("faulted", True, {}))
        self.assertIn("256 copies", decision["fault"])

    def test_bad_lines_are_refused_and_change_nothing(self):
        with_session = [
            ({"session": "t", "open": "survay"}, "unknown program 'survay'; did you mean 'survey'?"),
            ({"session": "t", "open": "asking"}, "unknown program 'asking'"),
            ({"session": "t", "open": "survey", "vars": {"score": 1}}, "unknown var 'score'"),
            ({"session": "s", "event": "anwser"}, "did you mean 'answer'?"),
            ({"session": "s", "event": "timeout"}, "unknown event 'timeout'"),
            ({"session": "s", "event": "answer\0"}, "unknown event"),
            ({"session": "s", "event": ""}, "unknown event ''"),
            ({"session": "s", "event": 3}, "'event' must be a string"),
            (answer(fields={"total": 1}), "unknown field 'total'"),
            (answer(fields=[1]), "'fields' must be an object"),
            (answer(feilds={}), "did you mean 'fields'?"),
            (answer(close=True), "'event' and 'close'"),
            (answer(vars={}), "'vars' does not go with 'event'"),
            ({**OPEN, "keep": 1}, "true or false"),
            ({"session": "s", "close": False}, "must be true"),
            ({"session": "s"}, "needs one of"),
            ({"session": "s", "wait_ms": 1}, "does not go with"),
            ({"session": "s", "serve": "clerks"}, "'session' does not go with 'serve'"),
            (answer(hash="0" * 32), "only one"),
            ({"session": "", "open": "survey"}, "key"),
            ({"session": "é" * 101, "open": "survey"}, "200"),
        ]
        with_session += [(answer(call=1, index=index), "index") for index in (3, -1, 2**16, 2**32)]
        not_integers = (1.0, 1.5, "1", True, None, [], 2**63, -(2**63) - 1, 10**30)
        with_session += [(answer(fields={"score": value}), "64-bit integer") for value in not_integers]
        without_session = [
            (b"{", "bad JSON"),
            (b"[]", "object"),
            (b'{"wait_ms": 1e999}', "bad JSON"),
            (b'{"wait_ms": 1} x', "bad JSON"),
            (b'{"wait_ms": 1}\0 x', "zero byte"),
            (b'{"wait_ms": 1, "wait_ms": 2}', "twice"),
            (b'{"session": "\xff", "open": "survey"}', "UTF-8"),
            (b"[" * 50_000, "limit of 8"),
            (b"[" + b"{}," * 20_000, "limit of 1024"),
            (b" " * 300_000 + b"{}", "limit of 65,536"),
            ({"wait_ms": -1}, "0 or more"),
            ({"serve": "clercs"}, "unknown queue 'clercs'; did you mean 'clerks'?"),
            ({"serve": "asking"}, "unknown queue 'asking'"),
            ({"serve": "clerks", "capacity": 65_536}, "0 to 65535"),
            ({"serve": "clerks", "capacity": -1}, "0 to 65535"),
            ({"hash": "0x" + "0" * 30, "resume": True}, "32 hexadecimal digits"),
            ({"hash": "0" * 32, "open": "survey"}, "does not go with 'open'"),
            ({"open": "survey"}, "needs a 'session'"),
            ({"session": 7, "open": "survey"}, "'session' must be a string"),
        ]
        cases = with_session + without_session
        decisions = self.decide(OPEN, *(line for line, _ in cases), {"session": "s", "resume": True}, code=1)
        self.assertEqual(len(decisions), len(cases) + 2)
        for place, (line, cause) in enumerate(cases):
            with self.subTest(line=str(line)[:80]):
                decision = decisions[place + 1]
                self.assertIn(cause, decision.pop("reason"))
                session = {"session": line["session"]} if place < len(with_session) else {}
                self.assertEqual(decision, {**session, "status": "refused", "line": place + 2})
        self.assertEqual(decisions[-1]["call"]["open_indexes"], [0, 1, 2])

    def test_a_good_line_for_no_session_is_refused_without_its_number(self):
        (decision,) = self.decide(answer(), code=1)
        self.assertEqual(decision, {"session": "s", "status": "refused", "reason": "no such session"})

    def test_a_file_from_windows(self):
        text = b'\xef\xbb\xbf{"session": "s", "open": "survey"}\r\n\r\n \t\r\n{"session": "s", "event": "x"}'
        first, second = map(json.loads, self.ctl(*self.command, stdin=text, code=1).splitlines())
        self.assertEqual((first["status"], second["line"]), ("applied", 4))

    def test_keys_come_back_as_they_went_and_stay_text(self):
        keys = [" a", "a ", "A", "é" * 100, 'quote"\\', "\0", "\x1b[2J\x7f\x9b"]
        output = self.ctl(*self.command, stdin=encode({**OPEN, "session": key} for key in keys))
        decisions = [json.loads(line) for line in output.splitlines()]
        self.assertEqual([(d["session"], d["status"]) for d in decisions], [(key, "applied") for key in keys])
        self.assertTrue(output.replace("\n", "").isprintable())

    def test_answers_each_line_before_the_next_comes(self):
        process = self.spawn(CTL, *self.command)
        self.assertEqual(self.ask(process, OPEN)["call"], ASK)
        self.assertEqual(self.ask(process, answer(call=9))["status"], "stale")
        process.stdin.close()
        self.assertEqual(process.wait(PATIENCE_S), 0)

    def test_a_worker_gets_no_more_calls_than_its_capacity(self) -> None:
        process = self.spawn(CTL, *self.command)
        keys = ["a", "é" * 100]
        for key in keys:
            self.ask(process, {**OPEN, "session": key, "vars": {"people": 1}})
            self.assertTrue(self.ask(process, answer(session=key, call=1))["call"]["elsewhere"])
        self.assertEqual(
            self.ask(process, {"serve": "clerks"}), {"serve": "clerks", "capacity": 1, "status": "applied"}
        )
        first = self.ask(process)
        call = {"id": 2, "effect": "file", "count": 1, "args": {}, "index": 0}
        work = {"status": "applied", "queue": "clerks", "state": "filing", "call": call}
        self.assertEqual(first, {"session": keys[0], "run": first["run"], **work})
        self.assertEqual(self.ask(process, answer(session=keys[0], call=1))["status"], "stale")
        self.assertEqual(self.ask(process, answer(session=keys[0], call=2))["status"], "ignored")
        second = self.ask(process)
        self.assertEqual(second, {"session": keys[1], "run": second["run"], **work})


class Simulate(BothCommands, Case):
    command = ("simulate", SURVEY)

    def test_the_exact_text(self):
        self.assertEqual(
            self.ctl(*self.command, stdin=encode([OPEN])),
            '{"session": "s", "run": 1, "status": "applied", "state": "asking", '
            '"call": {"id": 1, "effect": "ask", "count": 3, "args": {"people": 3}}}\n',
        )

    def test_timers_are_never_early_or_late(self):
        waits = [{"wait_ms": 3_599_999}, answer(fields={"score": 2}), {"wait_ms": 1000}]
        decisions = self.decide(OPEN, *waits)
        self.assertEqual([decision["status"] for decision in decisions], ["applied", "applied", "timer"])
        self.assertEqual(decisions[-1]["result"], {"total": 2, "age": 3_600_000})

    def test_more_timers_at_once_than_the_ring_holds(self):
        keys = [f"k{number}" for number in range(10_000)]
        decisions = self.decide(*({**OPEN, "session": key} for key in keys), {"wait_ms": 4_000_000})
        timers = decisions[len(keys) :]
        self.assertEqual(sorted(timer["session"] for timer in timers), sorted(keys))
        self.assertEqual({timer["result"]["age"] for timer in timers}, {3_600_000})

    def test_only_a_kept_session_outlasts_the_retention(self):
        opens = [{**OPEN, "session": "kept", "keep": True}, {**OPEN, "keep": False}]
        resumes = [{"session": key, "resume": True} for key in ("kept", "s")]
        decisions = self.decide(*opens, {"wait_ms": 10**8}, *resumes, code=1)
        self.assertEqual([decision["status"] for decision in decisions[-2:]], ["applied", "refused"])

    def test_the_clock_has_an_end(self):
        (refusal,) = self.decide({"wait_ms": 9 * 10**12}, {"wait_ms": 2**63 - 1}, code=1)
        self.assertEqual(refusal["line"], 2)
        self.assertIn("limit", refusal["reason"])

    def test_several_programs_and_a_preset(self):
        self.command = ("simulate", SURVEY, "tool_loop")
        decisions = self.decide(OPEN, {"session": "t", "open": "tool_loop"})
        self.assertEqual([(d["run"], d["state"]) for d in decisions], [(1, "asking"), (2, "thinking")])


class Send(BothCommands, Case):
    command = ("send",)

    def setUp(self):
        super().setUp()
        self.daemon = self.start_daemon()

    def test_prints_a_timer_while_it_waits_for_input(self):
        process = self.spawn(CTL, "send")
        self.ask(process, {**OPEN, "vars": {"patience_ms": 20}})
        notice = self.ask(process)
        self.assertEqual((notice["session"], notice["status"], notice["state"]), ("s", "timer", "expired"))

    def test_prints_a_timer_during_wait_ms(self):
        process = self.spawn(CTL, "send")
        self.ask(process, {**OPEN, "vars": {"patience_ms": 20}}, {"wait_ms": 2**63 - 1})
        self.assertEqual(self.ask(process)["status"], "timer")

    def test_the_owner_hears_of_another_clients_event(self):
        owner = self.spawn(CTL, "send")
        self.ask(owner, OPEN)
        (decision,) = self.send({"session": "s", "event": "withdraw"})
        self.assertEqual(self.ask(owner), decision)

    def test_ends_when_the_daemon_dies(self):
        process = self.spawn(CTL, "send")
        self.ask(process, OPEN)
        self.daemon.kill()
        self.assertEqual(process.wait(PATIENCE_S), 3)


if __name__ == "__main__":
    unittest.main()
