"""Which calls are one session."""

import itertools

from fixtures import SESSION, Span, TraceCase, chat, console_span, jaeger, lines, litellm, otlp

AGENT = {"gen_ai.operation.name": "invoke_agent"}


def of(conversation, attributes):
    return {**attributes, "gen_ai.conversation.id": conversation}


class Conversations(TraceCase):
    def check(self, spans, *expected):
        """Each expected call is its session, its end in ms and its route."""
        for content in (otlp(spans), jaeger(spans[::-1]), lines(map(console_span, spans[::-1]))):
            rows = [row.split(",") for row in self.trace(self.save("file", content)).splitlines()]
            self.assertEqual([(row[0], round(float(row[1]) * 1000), row[2]) for row in rows], list(expected))
            self.assertNotIn("no model call", self.notes)

    def test_each_name_of_the_id_joins_traces(self):
        for name in (
            "gen_ai.conversation.id",
            "session.id",
            "langfuse.session.id",
            "traceloop.association.properties.session_id",
            "ai.telemetry.metadata.sessionId",
        ):
            with self.subTest(name):
                spans = [Span(1, 10 * n, 10 * n + 5, {**chat("f"), name: "c"}, trace=n) for n in (1, 2)]
                self.check(spans, ("c", 5, "tool:f"), ("c", 15, "tool:f"))

    def test_the_id_may_be_on_any_span_of_a_trace(self):
        spans = [
            Span(1, 0, 9, trace=1),
            Span(2, 1, 8, {"session.id": "c"}, 1, trace=1),
            Span(3, 2, 7, chat("f"), 1, trace=1),
            Span(1, 20, 29, of("c", AGENT), trace=2),
            Span(3, 22, 27, chat("g"), 1, trace=2),
        ]
        self.check(spans, ("c", 7, "tool:f"), ("c", 27, "tool:g"))

    def test_a_conversation_that_is_just_one_trace_keeps_the_traces_id(self):
        spans = [Span(1, 0, 9), Span(2, 1, 3, of("c", chat("f")), 1), Span(3, 4, 8, chat(), 1)]
        self.check(spans, (SESSION, 3, "tool:f"), (SESSION, 8, "final_or_text"))

    def test_runs_below_one_request_stay_apart(self):
        bare = {"gen_ai.operation.name": "chat"}
        spans = [
            Span(1, 0, 99),
            Span(2, 10, 50, of("a", AGENT), 1),
            Span(3, 11, 20, of("a", bare), 2),
            Span(4, 12, 19, chat("f"), 3),
            Span(5, 30, 90, of("b", AGENT), 1),
            Span(6, 31, 40, chat("g"), 5),
            Span(7, 41, 60, of("b", bare), 5),
            Span(8, 42, 45, chat("h"), 7),
            Span(9, 46, 55, chat("i"), 7),
        ]
        self.check(spans, ("a", 10, "tool:f"), ("b", 10, "tool:g"), ("b", 15, "tool:h"), ("b", 25, "tool:i"))

    def test_a_conversation_outranks_a_session_and_an_empty_id_is_none(self):
        spans = [Span(1, 0, 5, {**of("c", chat()), "session.id": "s"}, trace=n) for n in (1, 2)]
        spans += [Span(1, 0, 5, of("", chat()), trace=n) for n in (3, 4)]
        self.check(spans, *[(name, 5, "final_or_text") for name in (f"{3:032x}", f"{4:032x}", "c", "c")])

    def test_calls_need_no_trace_id(self):
        spans = [{"start_time": n, "end_time": n + 1, "attributes": of(7, chat())} for n in (1, 5)]
        self.assertEqual(
            self.trace(self.save("file", spans)),
            "7,1.000000,final_or_text,10,2,0\n7,5.000000,final_or_text,10,2,0\n",
        )

    def test_a_call_that_two_traces_have_recorded_counts_once(self):
        spans = [Span(1, n, 9 - n, of("c", chat("f", response="r")), trace=n + 1) for n in (0, 1)]
        self.check(spans, ("c", 9, "tool:f"))

    def test_litellms_session_spans_files_and_divides_them(self):
        self.save("logs/one", lines([litellm(0, session_id="a"), litellm(1, session_id="b")]))
        self.save("logs/two", lines([litellm(2, session_id="a"), litellm(3, session_id="")]))
        rows = [row.split(",")[:2] for row in self.trace("logs").splitlines()]
        self.assertEqual(rows, [["a", "0.500000"], ["a", "2.500000"], ["b", "0.500000"], ["two", "0.500000"]])

    def test_a_trace_and_its_table_are_the_same_calls(self):
        files = [self.save(str(n), otlp([Span(1, n, n + 5, of("c", chat()), trace=n)])) for n in (1, 2)]
        rows = self.trace(*files)
        for order in itertools.permutations(
            [*files, self.save("table", self.run_ctl("trace", *files).stdout)]
        ):
            self.assertEqual(self.trace(*order), rows)
