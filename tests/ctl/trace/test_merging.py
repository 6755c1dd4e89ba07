"""A call counts once, and two calls never count as one."""

import itertools

from fixtures import SESSION, Span, TraceCase, chat, jaeger, otlp

TOOL = {"gen_ai.operation.name": "execute_tool"}
BARE = {"gen_ai.operation.name": "chat"}


class Merging(TraceCase):
    def check(self, spans, *expected):
        """Each expected call is its end in ms and its route."""
        for order in (spans, spans[::-1]):
            rows = [row.split(",") for row in self.rows(otlp(order))]
            self.assertEqual([(round(float(row[0]) * 1000), row[1]) for row in rows], list(expected))

    def test_twins_share_a_response_and_overlap(self):
        self.check([Span(1, 0, 9, chat(response="r")), Span(2, 1, 8, chat("f", response="r"))], (9, "tool:f"))
        self.assertIn("1 duplicate", self.notes)

    def test_a_cache_may_repeat_a_response(self):
        spans = [Span(1, 0, 4, chat("f", response="r")), Span(2, 4, 9, chat("f", response="r"))]
        self.check(spans, (4, "tool:f"), (9, "tool:f"))

    def test_parallel_calls_may_be_alike(self):
        spans = [
            Span(n, 0, 9, chat("f", response=response))
            for n, response in enumerate(["r", "s", None, None], 1)
        ]
        self.check(spans, *[(9, "tool:f")] * 4)

    def test_the_outermost_of_three_stands_and_learns_from_the_innermost(self):
        for outer, middle, inner in itertools.permutations((1, 2, 3)):
            spans = [
                Span(outer, 0, 9, BARE),
                Span(middle, 1, 8, BARE, outer),
                Span(inner, 2, 7, chat("f"), middle),
            ]
            self.assertEqual(self.rows(otlp(spans)), ["0.009000,tool:f,10,2,1"])

    def test_two_libraries_inside_one_wrapper(self):
        spans = [Span(1, 0, 9, BARE), Span(2, 1, 8, chat(response="r"), 1), Span(3, 2, 7, chat("f"), 1)]
        self.check(spans, (9, "tool:f"))

    def test_attempts_inside_a_wrapper(self):
        attempts = [Span(1, 0, 9, BARE), Span(2, 1, 2, BARE, 1, failed=True)]
        self.check(attempts, (9, "error"))
        self.check([*attempts, Span(3, 3, 8, chat("f"), 1)], (9, "tool:f"))

    def test_a_wrapper_of_several_calls_is_none_itself(self):
        spans = [
            Span(1, 0, 9, BARE),
            Span(2, 0, 8, BARE, 1),
            Span(3, 1, 2, chat("f"), 2),
            Span(4, 3, 4, chat("g"), 2),
        ]
        self.check(spans, (2, "tool:f"), (4, "tool:g"))
        self.assertIn("2 spans: only a wrapper", self.notes)

    def test_a_call_inside_a_tool_is_its_own(self):
        spans = [Span(1, 0, 9, chat("f")), Span(2, 3, 8, TOOL, 1), Span(3, 4, 7, chat("g"), 2)]
        self.check(spans, (7, "tool:g"), (9, "tool:f"))

    def test_an_inner_call_is_its_own_if_both_counts_differ(self):
        outer = Span(1, 0, 9, chat("f"))
        self.check([outer, Span(2, 4, 7, chat("g", tokens=(99, 9)), 1)], (7, "tool:g"), (9, "tool:f"))
        self.check([outer, Span(2, 4, 7, chat("f", tokens=(99, 2)), 1)], (9, "tool:f"))

    def test_ids_are_only_unique_in_their_trace(self):
        spans = [Span(1, 0, 9, chat("f", response="r"), trace=trace) for trace in (1, 2)]
        self.check(spans, (9, "tool:f"), (9, "tool:f"))

    def test_a_cycle_of_parents_ends(self):
        spans = [Span(1, 0, 9, chat("f"), 2), Span(2, 0, 9, chat("f"), 1), Span(3, 0, 5, chat("g"), 4)]
        self.check([*spans, Span(4, 0, 1, parent=5), Span(5, 0, 1, parent=4)], (5, "tool:g"), (9, "tool:f"))

    def test_across_files_and_formats(self):
        root, outer, inner = Span(1, 0, 99), Span(2, 10, 90, BARE, 1), Span(3, 20, 80, chat("f"), 2)
        files = [
            self.save("a", otlp([inner])),
            self.save("b", jaeger([outer, inner])),
            self.save("c", otlp([root])),
        ]
        row = f"{SESSION},0.090000,tool:f,10,2,1\n"
        for order in itertools.permutations(files):
            self.assertEqual(self.trace(*order), row)
        self.assertEqual(self.trace(*files, self.save("d", self.run_ctl("trace", *files).stdout)), row)

    def test_rows_repeat_only_across_files(self):
        table = "session,time_s,route\ns,1,b\ns,1,a\ns,1,b\n"
        rows = "s,1.000000,b,,,\ns,1.000000,a,,,\ns,1.000000,b,,,\n"
        self.assertEqual(self.trace(self.save("one", table), "./one"), rows)
        self.assertIn("./one: given twice", self.notes)
        self.assertEqual(self.trace("one", self.save("two", table + "s,1,c\n")), rows + "s,1.000000,c,,,\n")
        self.assertIn("3 duplicates", self.notes)
