"""Langfuse's exports, with the fields of its API's types and of its reference for blob storage."""

import json

from fixtures import EPOCH_NS, Span, TraceCase, iso, lines, otlp

ASKS = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "search"}}]}
USAGE = {"input": 4, "input_cached_tokens": 5, "cache_read_input_tokens": 1, "output": 2, "total": 12}
ROWS = ["1.000000,tool:search,10,2,1", "3.000000,error,,,0", "5.000000,final_or_text,7,3,0"]


def observation(id_, type_, start_s, end_s, parent=None, **fields):
    start, end = (None if s is None else iso(EPOCH_NS + s * 10**9) + "Z" for s in (start_s, end_s))
    head = {"id": f"observation-{id_}", "traceId": "t", "type": type_, "name": "work", "level": "DEFAULT"}
    place = {"startTime": start, "endTime": end, "parentObservationId": parent and f"observation-{parent}"}
    return head | place | {"output": None, "usageDetails": {}, "usage": {"input": 0, "output": 0}} | fields


RUN = [
    observation(1, "AGENT", 0, 9, output=ASKS),
    observation(2, "GENERATION", 0, 1, 1, output=ASKS, usageDetails=USAGE),
    observation(3, "TOOL", 1, 2, 1),
    observation(4, "EMBEDDING", 1, 2, 3, usageDetails={"input": 9}),
    observation(5, "GENERATION", 2, 3, 1, level="ERROR"),
    observation(6, "GENERATION", 3, 5, 1, output="Done.", usage={"input": 7, "output": 3}),
    observation(7, "EVENT", 5, None, 1),
]


def in_blob_storage(one, **more):
    output = one["output"]
    return {
        "id": one["id"],
        "trace_id": one["traceId"],
        "project_id": "p",
        "type": one["type"],
        "level": one["level"],
        "parent_observation_id": one["parentObservationId"] or "",
        "start_time": one["startTime"].replace("T", " ")[:-1],
        "end_time": one["endTime"] and one["endTime"].replace("T", " ")[:-1],
        "output": json.dumps(output) if isinstance(output, dict) else output or "",
        "usage_details": one["usageDetails"]
        or {name: count for name, count in one["usage"].items() if count},
        "session_id": "",
    } | more


class Langfuse(TraceCase):
    def test_every_export(self):
        trace = {"id": "t", "timestamp": RUN[0]["startTime"], "sessionId": None, "public": False}
        for name, content in {
            "a page of the API": {"data": RUN, "meta": {"page": 1}},
            "a trace of the API": trace | {"observations": RUN, "scores": []},
            "a download": {"trace": trace, "observations": RUN},
            "a table's export": RUN,
            "blob storage": lines(map(in_blob_storage, RUN)),
        }.items():
            with self.subTest(name):
                self.assertEqual(
                    self.trace(self.save("file", content)), "".join(f"t,{row}\n" for row in ROWS)
                )
                self.assertRegex(self.notes, r"^.* 4 spans: not a model call.*\n$")

    def test_tools_are_named_without_the_output(self):
        row = in_blob_storage(RUN[1], output="", tool_call_names=["a", "b"])
        self.assertEqual(self.rows(row), ["1.000000,tool:<multi>,10,2,2"])
        self.assertEqual(self.rows(row | {"tool_call_names": []}), ["1.000000,final_or_text,10,2,0"])
        self.assertIn("does not record the output", self.notes)

    def test_a_generation_around_another_is_one_call(self):
        outer = observation(8, "GENERATION", 0, 2)
        self.assertEqual(
            self.rows([outer, observation(1, "SPAN", 0, 1, 8), RUN[1]]), ["2.000000,tool:search,10,2,1"]
        )

    def test_sessions_wherever_their_id_is(self):
        calls = [observation(n, "GENERATION", n, n + 1, traceId=f"t{n}") for n in (0, 5)]
        traces = [
            {"id": f"t{n}", "timestamp": "2025-01-01", "session_id": "s", "project_id": "p"} for n in (0, 5)
        ]
        score = {
            "id": "t0",
            "timestamp": "2025-01-01",
            "session_id": "x",
            "project_id": "p",
            "data_type": "NUMERIC",
        }
        for name, files in {
            "observations": [[one | {"sessionId": "s"} for one in calls]],
            "around": [[trace | {"observations": [one]} for trace, one in zip(traces, calls, strict=True)]],
            "beside": [[score], lines(map(in_blob_storage, calls)), lines(traces)],
        }.items():
            with self.subTest(name):
                for number, content in enumerate(files):
                    self.save(f"{name}/{number}.json", content)
                self.assertEqual(
                    self.trace(name), "s,1.000000,final_or_text,,,0\ns,6.000000,final_or_text,,,0\n"
                )

    def test_the_spans_of_its_sdk(self):
        usage = {"prompt_tokens": 10, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 5}}
        fields = {"type": "generation", "output": json.dumps(ASKS), "usage_details": json.dumps(usage)}
        spans = [
            Span(n, 0, n, {f"langfuse.observation.{name}": value for name, value in (fields | more).items()})
            for n, more in enumerate([{}, {"level": "ERROR"}, {"type": "agent"}, {"type": "span"}], 1)
        ]
        self.assertEqual(self.rows(otlp(spans)), ["0.001000,tool:search,10,2,1", "0.002000,error,10,2,0"])
