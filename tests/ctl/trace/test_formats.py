"""Every format gives the same rows, and every convention the same routes."""

import json
import re

from fixtures import (
    EPOCH_NS,
    SESSION,
    TRACE_ID,
    Span,
    TraceCase,
    any_value,
    as_base64,
    as_hex,
    chat,
    console_span,
    iso,
    jaeger,
    key_values,
    lines,
    litellm,
    messages,
    otlp,
    otlp_span,
)

CHOICE = {"message": json.dumps({"tool_calls": [{"function": {"name": "book"}}]})}
RUN = [
    Span(3, 110, 900, chat("search"), parent=7),
    Span(7, 105, 950, parent=2),
    Span(2, 100, 1000.001, chat(tokens=None), parent=1),
    Span(4, 1100, 1200, {"gen_ai.operation.name": "execute_tool", "gen_ai.request.model": "m"}, failed=True),
    Span(5, 1300, 2000, chat(tokens=None), parent=1, failed=True),
    Span(6, 2100, 3000, chat("a", "a", tokens=(30, 4)), parent=1),
    Span(8, 3100, 3500, {"gen_ai.operation.name": "chat"}, events=[("gen_ai.choice", CHOICE)]),
    Span(9, 3600, 64_000, chat(), parent=1),
    Span(1, 0, 65_000, {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.output_tokens": 8}),
]
ROWS = "".join(
    f"{SESSION},{row}\n"
    for row in [
        "1.000001,tool:search,10,2,1",
        "2.000000,error,,,0",
        "3.000000,tool:<multi>,30,4,2",
        "3.500000,tool:book,,,1",
        "64.000000,final_or_text,10,2,0",
    ]
)


def snake_case(value):
    return re.sub(r'"\w+":', lambda key: re.sub("[A-Z]", r"_\g<0>", key[0]).lower(), json.dumps(value))


def flat_span(span, time):
    return {
        "span_id": as_hex(span.id, 8),
        "parent_span_id": as_hex(span.parent, 8) or None,
        "start_time": time(span.start_ns),
        "end_time": time(span.end_ns),
        "status": {"code": 2 if span.failed else 1},
        "attributes": span.attributes,
        "events": console_span(span)["events"],
    }


def flat(time):
    return {"trace_id": SESSION, "spans": [flat_span(span, time) for span in RUN]}


def with_duration(unit_ns):
    def one(span):
        length = (span.end_ns - span.start_ns) / unit_ns
        return {**flat_span(span, lambda ns: ns / unit_ns), "end_time": None, "duration": length}

    return {"trace_id": SESSION, "spans": list(map(one, RUN))}


def table_row(span):
    row = console_span(span)
    return {**{f"attributes.{name}": value for name, value in row.pop("attributes").items()}, **row}


def any_agent_span(span):
    return {
        **console_span(span),
        "context": {"trace_id": span.trace, "span_id": span.id},
        "parent_id": None,
        "parent": {"trace_id": span.trace, "span_id": span.parent or None},
        "start_time": span.start_ns,
        "end_time": span.end_ns,
        "status": {"status_code": "error" if span.failed else "ok"},
    }


class Dates(TraceCase):
    START = "2025-02-28T00:00:00Z"

    def span_until(self, end):
        return {**console_span(Span(1, 0, 1, chat())), "start_time": self.START, "end_time": end}

    def test_spellings_that_are_read(self):
        for end, seconds in {
            "2025-02-28T00:00:01": "1.000000",
            "2025-02-28t00:00:01z": "1.000000",
            "2025-02-28 00:00:01,25": "1.250000",
            "2025-02-28T00:00:01.Z": "1.000000",
            "2025-02-28T00:00:01.123456000999Z": "1.123456",
            "2025-02-28T05:30:01+05:30": "1.000000",
            "2025-02-28T05:30:01+0530": "1.000000",
            "2025-02-27T19:00:01-05": "1.000000",
            "2025-02-28T00:00:60Z": "60.000000",
            "2025-02-30T00:00:00Z": "172800.000000",
            "2028-03-01T00:00:00Z": "94780800.000000",
        }.items():
            with self.subTest(end):
                self.assertEqual(self.rows(self.span_until(end))[0].split(",")[0], seconds)

    def test_spellings_that_are_refused(self):
        for end in [
            "2025-02-28",
            "2025-02-28T00:01Z",
            "2025-3-1T0:0:1",
            "2025-02-32T00:00:00",
            "2025-02-28T24:00:00",
            "2025-02-28T00:00:61",
            "2025-02-28T00:00:01+5:30",
            "2025-02-28T00:00:01+25:00",
            "2025-02-28T00:00:01 UTC",
            "1969-12-31T23:59:59",
            "2251-01-01T00:00:00",
        ]:
            with self.subTest(end):
                self.assertIn("in ISO 8601", self.refusal(self.save("file", self.span_until(end))))


class Spans(TraceCase):
    def test_every_exporter(self):
        tempo_spans = [otlp_span(span, number=int, error="STATUS_CODE_ERROR") for span in RUN]
        for name, content in {
            "OTLP": otlp(RUN),
            "OTLP, a request a line": lines(otlp([span]) for span in RUN),
            "OTLP, an array of requests": [otlp(RUN[:4]), otlp(RUN[4:])],
            "OTLP in snake case": snake_case(otlp(RUN)),
            "OTLP with ids in capitals": otlp(RUN, spell=lambda *id_: as_hex(*id_).upper()),
            "OTLP from Windows": "\ufeff" + json.dumps(otlp(RUN), indent=2).replace("\n", "\r\n"),
            "Tempo": {"batches": [{"instrumentationLibrarySpans": [{"spans": tempo_spans}]}]},
            "Tempo's second API": {"trace": otlp(RUN)},
            "Jaeger": jaeger(RUN),
            "Jaeger's third API": {"result": otlp(RUN)},
            "the console exporter": lines(map(console_span, RUN), indent=4),
            "any-agent": {"spans": list(map(any_agent_span, RUN))},
            "flat, with no zone": flat(iso),
            "flat, with zones": flat(lambda ns: iso(ns, hours=-3.5 if ns > EPOCH_NS else 2)),
            "flat, in seconds": flat(lambda ns: ns / 1e9),
            "flat, in milliseconds": flat(lambda ns: ns / 1e6),
            "flat, with durations in milliseconds": with_duration(10**6),
            "flat, with durations in microseconds": with_duration(10**3),
            "with a context, in milliseconds": [
                {**console_span(span), "start_time": span.start_ns / 1e6, "end_time": span.end_ns / 1e6}
                for span in RUN
            ],
            "with attributes as text": [
                {**console_span(span), "attributes": json.dumps(span.attributes)} for span in RUN
            ],
            "with a column for each attribute": lines(map(table_row, RUN)),
            "each under a key": lines({"span": console_span(span)} for span in RUN),
            "each under a key, with more beside it": [
                {"host": {"name": "a"}, "timestamp": 1, "payload": otlp_span(span)} for span in RUN
            ],
            "a search engine's hits": {"hits": {"hits": [{"_source": console_span(span)} for span in RUN]}},
            "OTLP under a key": {"result": {"export": otlp(RUN)}},
            "flat, in pairs": flat(lambda ns: divmod(ns, 10**9)),
        }.items():
            with self.subTest(name):
                self.assertEqual(self.trace(self.save("file", content)), ROWS)
                self.assertRegex(self.notes, r"^.* 3 spans: not a model call.*\n.* 1 span: wrapped .*\n$")

    def test_base64_ids_stay_as_written_and_match_their_hex(self):
        encoded = self.save("base64", otlp(RUN, spell=as_base64))
        self.assertEqual(self.trace(encoded), ROWS.replace(SESSION, as_base64(TRACE_ID, 16)))
        self.assertEqual(self.trace(encoded, self.save("hex", jaeger(RUN))), ROWS)

    def test_sessions_are_in_byte_order_however_they_are_spelt(self):
        ids = [number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128 for number in range(1, 41)]
        ids = [number for number in ids if number >> 122 != 62] + list(range(1, 90))
        spans = [otlp_span(Span(1, 0, 1, chat(), trace=id_), (as_hex, as_base64)[id_ % 2]) for id_ in ids]
        spans += [{**spans[0], "traceId": name} for name in ("0", "0000000", "abc", "é")]
        for some in (spans, [span for span in spans if len(span["traceId"]) == 32][::-1]):
            sessions = [row.split(",")[0] for row in self.trace(self.save("file", some)).splitlines()]
            self.assertEqual(sessions, sorted((span["traceId"] for span in some), key=str.encode))

    def test_a_duration_after_a_written_date_has_no_unit(self):
        span = {**console_span(RUN[0]), "end_time": None, "duration": 5}
        self.assertIn("a duration in no known unit", self.refusal(self.save("file", span)))

    def test_outputs_that_only_some_exporters_can_write(self):
        listed = [{"message.tool_calls": [{"tool_call.function.name": "f"}]}]
        for attributes, row in [
            ({"llm.output_messages": listed}, "tool:f,,,1"),
            ({"llm.finish_reason": {"Type": "STRINGSLICE", "Value": ["tool_calls"]}}, "tool:<unknown>,,,"),
            ({"error": "rate limited"}, "error,,,0"),
        ]:
            span = console_span(Span(1, 0, 1, {"openinference.span.kind": "LLM", **attributes}))
            self.assertEqual(self.rows(span), [f"0.001000,{row}"])

    def test_a_hidden_output_is_noted_as_unknown(self):
        for hidden in {"output.value": "__REDACTED__"}, {"gcp.vertex.agent.llm_response": "{}"}:
            self.rows(otlp([Span(1, 0, 1, {"openinference.span.kind": "LLM", **hidden})]))
            self.assertIn("assumed final_or_text for 1 call", self.notes)

    def test_an_unfinished_call_is_skipped(self):
        running = {**console_span(Span(2, 5, 6, chat("late"))), "end_time": None}
        self.assertEqual(
            self.rows([console_span(Span(1, 0, 1, chat())), running]), ["0.001000,final_or_text,10,2,0"]
        )
        self.assertIn("1 model call: unfinished", self.notes)


class Conventions(TraceCase):
    def outcomes(self, cases):
        """Each case is a span's attributes, or those and more of its fields, and then its row or None."""
        spans = [Span(1, 0, 1, *case[:1], **dict(*case[1:-1]), trace=n) for n, case in enumerate(cases, 1)]
        spans.append(Span(1, 0, 1, chat()))
        for content in (otlp(spans), lines(map(console_span, spans))):
            rows = dict(
                row.split(",0.001000,") for row in self.trace(self.save("file", content)).splitlines()
            )
            for number, case in enumerate(cases, 1):
                with self.subTest(case):
                    self.assertEqual(rows.get(f"{number:032x}"), case[-1])

    def test_which_spans_are_model_calls(self):
        usage = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 0}
        row = "final_or_text,7,0,0"
        self.outcomes(
            [
                ({"gen_ai.operation.name": name, **usage}, row)
                for name in ("text_completion", "generate_content", "own")
            ]
            + [
                ({"gen_ai.operation.name": name, **usage}, None)
                for name in (
                    "embeddings",
                    "invoke_agent",
                    "create_agent",
                    "fetch_response",
                    "search_memory",
                    "create_memory_store",
                    "rerank",
                    "agent_step",
                )
            ]
            + [
                ({"openinference.span.kind": name, **usage}, None)
                for name in ("CHAIN", "EMBEDDING", "AGENT", "TOOL")
            ]
            + [
                (usage, row),
                ({**usage, "llm.request.type": "embedding"}, None),
                ({**usage, "traceloop.span.kind": "workflow"}, None),
                (usage, {"name": "execute_tool search"}, None),
                ({"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 7}, None),
                ({"gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 1}, None),
                ({"gen_ai.request.model": "m", "error.type": "timeout"}, "error,,,0"),
                ({**chat("search"), "error.type": "429"}, "error,10,2,0"),
            ]
        )

    def test_outputs_in_attributes(self):
        call = {"gen_ai.operation.name": "chat"}
        gemini = {"content": {"parts": [{"text": "Hm."}, {"functionCall": {"name": "f"}}]}}
        chain = {"generations": [[{"message": {"kwargs": {"tool_calls": [{"name": "f"}]}}}]]}
        quoted = [{"parts": [{"type": "text", "content": json.dumps(messages("f"))}]}]
        hosted = [{"parts": [{"type": "server_tool_call", "name": "web_search"}]}]
        llmetry = {
            "llm.request.type": "chat",
            "gen_ai.usage.prompt_tokens": 5,
            "gen_ai.usage.completion_tokens": "6",
        }
        inference = {
            "openinference.span.kind": "LLM",
            "llm.token_count.prompt": 5,
            "llm.token_count.completion": 6,
        }
        tool = "llm.{}_messages.0.message.tool_calls.{}.tool_call.function.name".format
        content_item = "llm.output_messages.0.message.contents.1.tool_call.function.name"
        nested = {
            "output_messages": [{"message": {"tool_calls": [{"tool_call": {"function": {"name": "f"}}}]}}]
        }
        self.outcomes(
            [
                ({**call, "gen_ai.output.messages": messages("f")}, "tool:f,,,1"),
                ({**call, "gen_ai.output.messages": messages("f", "g", "f")}, "tool:<multi>,,,3"),
                ({**call, "gen_ai.output.messages": json.dumps(messages("f"))[:-20]}, "tool:f,,,1"),
                ({**call, "gen_ai.output.messages": json.dumps(quoted)}, "final_or_text,,,0"),
                ({**call, "gen_ai.output.messages": hosted}, "final_or_text,,,0"),
                ({**call, "gen_ai.input.messages": messages("f")}, "final_or_text,,,0"),
                ({**call, "gen_ai.response.finish_reasons": ["tool_calls"]}, "tool:<unknown>,,,"),
                ({**call, "gen_ai.output": '[{"tool.name": "f", "tool.args": {}}]'}, "tool:f,,,1"),
                ({**call, "gen_ai.output": '{"tool_calls": [{"name": "f"}]}'}, "final_or_text,,,0"),
                ({**call, "gen_ai.completion": json.dumps(chain)}, "tool:f,,,1"),
                ({**call, "ai.response.toolCalls": '[{"toolName": "f"}]'}, "tool:f,,,1"),
                ({"gcp.vertex.agent.llm_response": json.dumps(gemini)}, {"name": "call_llm"}, "tool:f,,,1"),
                ({**llmetry, "gen_ai.completion.0.tool_calls.0.name": "f"}, "tool:f,5,6,1"),
                ({**llmetry, "gen_ai.completion.0.function_call.name": "f"}, "tool:f,5,6,1"),
                ({**llmetry, "gen_ai.prompt.1.tool_calls.0.name": "f"}, "final_or_text,5,6,0"),
                ({**chat("f"), **llmetry, "gen_ai.completion.0.tool_calls.0.name": "f"}, "tool:f,10,2,1"),
                ({**inference, tool("output", 0): "f", tool("input", 0): "g"}, "tool:f,5,6,1"),
                ({**inference, tool("output", 0): "f", tool("output", 10): "g"}, "tool:<multi>,5,6,2"),
                ({**inference, "llm.output_messages.0.message.function_call_name": "f"}, "tool:f,5,6,1"),
                ({**inference, content_item: "f"}, "tool:f,5,6,1"),
                ({**inference, content_item: "f", tool("output", 0): "f"}, "tool:f,5,6,1"),
                ({**inference, "llm.function_call": '{"name": "f"}'}, "tool:f,5,6,1"),
                ({**inference, "output.value": json.dumps({"candidates": [gemini]})}, "tool:f,5,6,1"),
            ]
        )
        self.assertIn("assumed final_or_text for 2 calls", self.notes)
        self.assertIn("tool:<unknown> for 1 call:", self.notes)
        span = console_span(Span(1, 0, 1, {**inference, "llm": nested}))
        self.assertEqual(self.rows(span), ["0.001000,tool:f,5,6,1"])

    def test_the_stop_reasons_of_libraries(self):
        call = {"gen_ai.operation.name": "chat"}
        self.outcomes(
            [
                ({**call, "anthropic.message.stop_reason": "tool_use"}, "tool:<unknown>,,,"),
                ({**call, "anthropic.message.stop_reason": "end_turn"}, "final_or_text,,,0"),
                ({**call, "llm.response.stop_reason": "tool_use"}, "tool:<unknown>,,,"),
                ({**call, "ai.response.finishReason": "tool-calls"}, "tool:<unknown>,,,"),
                ({**chat("f"), "anthropic.message.stop_reason": "tool_use"}, "tool:f,10,2,1"),
            ]
        )

    def test_an_answer_of_vercels_sdk_is_an_output(self):
        call = {"gen_ai.request.model": "m", "gen_ai.response.finish_reasons": ["stop"]}
        decoy = json.dumps(messages("f"))
        self.outcomes(
            [
                ({**call, "ai.response.text": decoy}, "final_or_text,,,0"),
                ({**call, "ai.response.object": decoy}, "final_or_text,,,0"),
                (
                    {**call, "ai.response.text": "", "ai.response.toolCalls": '[{"toolName": "f"}]'},
                    "tool:f,,,1",
                ),
                (
                    {"ai.response.text": "The span around the calls.", "ai.response.finishReason": "stop"},
                    None,
                ),
            ]
        )
        self.assertNotIn("assumed", self.notes)

    def test_outputs_in_events(self):
        message = {"tool_calls": [{"type": "function", "function": {"name": "f"}}]}
        events = [
            ("gen_ai.choice", {"message": message}),
            ("gen_ai.choice", {"gen_ai.event.content": json.dumps({"index": 0, "message": message})}),
            ("gen_ai.choice", {"message": json.dumps([{"text": "Hm."}, {"toolUse": {"name": "f"}}])}),
            ("gen_ai.choice", {"message.tool_calls.0.function.name": "f"}),
            ("gen_ai.content.completion", {"gen_ai.completion": json.dumps([message])}),
            ("gen_ai.client.inference.operation.details", {"gen_ai.output.messages": messages("f")}),
        ]
        history = ("gen_ai.assistant.message", {"message": message})
        call = {"gen_ai.operation.name": "chat"}
        self.outcomes([(call, {"events": [history, event]}, "tool:f,,,1") for event in events])

    def test_outputs_in_log_records(self):
        def log(span, name):
            ids = {key: otlp_span(span)[key] for key in ("traceId", "spanId")}
            body = any_value({"message": {"tool_calls": [{"function": {"name": "f"}}]}})
            return {"timeUnixNano": "1", **ids, "attributes": key_values({"event.name": name}), "body": body}

        first, second, absent = (Span(n, 0, n, {"gen_ai.operation.name": "chat"}) for n in (1, 2, 3))
        logs = [
            log(first, "gen_ai.choice"),
            log(second, "gen_ai.assistant.message"),
            log(absent, "gen_ai.choice"),
        ]
        content = lines([{"resourceLogs": [{"scopeLogs": [{"logRecords": logs}]}]}, otlp([first, second])])
        self.assertEqual(self.rows(content), ["0.001000,tool:f,,,1", "0.002000,final_or_text,,,0"])
        self.assertIn("1 log record: not a model's output", self.notes)
        self.assertIn("1 log record: output of a model call whose span is not here", self.notes)

    def test_the_console_exporters_log_record_gives_output_and_tokens(self):
        span = console_span(Span(1, 5, 6, {"gen_ai.operation.name": "chat"}))
        log = {
            **span["context"],
            "timestamp": iso(EPOCH_NS),
            "observed_timestamp": iso(EPOCH_NS),
            "event_name": "gen_ai.client.inference.operation.details",
            "attributes": chat("f"),
        }
        self.assertEqual(self.rows(lines([log, span])), ["0.001000,tool:f,10,2,1"])


class Logs(TraceCase):
    def test_litellm(self):
        entries = [
            litellm(1, {"choices": [{"message": {"tool_calls": [{"function": {"name": "a"}}]}}]}),
            litellm(0),
            litellm(
                2,
                {"output": [{"type": "function_call", "name": "b"}], "tools": [{"name": "c"}]},
                call_type="aresponses",
            ),
            litellm(3, {"content": [{"type": "tool_use", "name": "d"}] * 2}, call_type="anthropic_messages"),
            litellm(4, status="failure", prompt_tokens=0, completion_tokens=0),
            litellm(5, id="request-4"),
            litellm(6, status="failure", request_tags=["litellm-internal-health-check"]),
            litellm(7, call_type="aembedding"),
            litellm(0),
            {"level": "info"},
        ]
        self.assertEqual(
            self.trace(self.save("logs/run.trajectory.jsonl", lines(entries))).splitlines(),
            [
                "run,0.500000,final_or_text,10,2,0",
                "run,1.500000,tool:a,10,2,1",
                "run,2.500000,tool:b,10,2,1",
                "run,3.500000,tool:<multi>,10,2,2",
                "run,4.500000,error,,,0",
                "run,5.500000,final_or_text,10,2,0",
            ],
        )
        for note in ("1 health check", "1 LiteLLM request", "1 duplicate", "1 JSON object"):
            self.assertIn(f"skipped {note}:", self.notes)

    def test_a_litellm_entry_under_a_key(self):
        self.assertEqual(
            self.rows({"standard_logging_object": litellm(0)}), ["0.500000,final_or_text,10,2,0"]
        )

    def test_which_litellm_logs_are_one_session(self):
        for name, number in {
            "a/run.1.jsonl": 0,
            "a/run.2.jsonl": 1,
            "b/run.jsonl": 2,
            "c/copy.jsonl": 0,
        }.items():
            self.save(name, litellm(number))
        rows = [row.split(",")[:2] for row in self.trace("a", "b", "c").splitlines()]
        self.assertEqual(rows, [["b/run", "0.500000"], ["run", "0.500000"], ["run", "1.500000"]])

    def test_tau2(self):
        def message(role, seconds, *tools, usage=True):
            return {
                "role": role,
                "timestamp": iso(EPOCH_NS + seconds * 10**9),
                "tool_calls": [{"name": tool, "arguments": {}} for tool in tools] or None,
                "usage": {"prompt_tokens": 9, "completion_tokens": seconds} if usage else None,
                "raw_data": {"message": {"tool_calls": [{"function": {"name": tool}} for tool in tools]}},
            }

        talk = [
            message("assistant", 0, usage=False),
            message("user", 1, "restart_phone"),
            message("assistant", 2, "find_bill"),
            {**message("tool", 3, usage=False), "error": True},
            message("assistant", 4),
        ]
        runs = [{"id": id_, "task_id": "7", "start_time": iso(EPOCH_NS), "messages": talk} for id_ in "ba"]
        results = self.save("results", {"tasks": [{"id": "7"}], "simulations": runs})
        rows = "{0},2.000000,tool:find_bill,9,2,1\n{0},4.000000,final_or_text,9,4,0\n".format
        self.assertEqual(self.trace(results), rows("a") + rows("b"))
        self.assertRegex(
            self.notes, r"2 messages: from the simulated user.*\n.*2 assistant messages: scripted"
        )
