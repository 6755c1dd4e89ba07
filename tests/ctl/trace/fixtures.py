"""Made-up spans, and each exporter's way of writing them."""

import base64
import datetime
import json
from dataclasses import dataclass, field

from harness import Case

HEADER = "session,time_s,route,input_tokens,output_tokens,tool_calls\n"
TRACE_ID = 0xC0FFEE00112233445566778899AABBCC
SESSION = f"{TRACE_ID:032x}"
EPOCH_NS = 1_760_000_000_123_456_000


@dataclass
class Span:
    id: int
    start_ms: float
    end_ms: float
    attributes: dict = field(default_factory=dict)
    parent: int = 0
    name: str = "work"
    failed: bool = False
    events: tuple = ()  # Of (name, attributes).
    trace: int = TRACE_ID

    def __post_init__(self):
        # Too large for a double or a signed integer.
        self.id, self.parent = (number and 2**64 - number for number in (self.id, self.parent))
        self.start_ns, self.end_ns = (EPOCH_NS + round(ms * 1e6) for ms in (self.start_ms, self.end_ms))


def messages(*tools):
    parts = [{"type": "tool_call", "name": tool, "arguments": {"name": "decoy"}} for tool in tools]
    return [{"role": "assistant", "parts": [{"type": "text", "content": "On it."}, *parts]}]


def chat(*tools, tokens=(10, 2), response=None):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.output.messages": json.dumps(messages(*tools))}
    if tokens:
        attributes["gen_ai.usage.input_tokens"], attributes["gen_ai.usage.output_tokens"] = tokens
    if response:
        attributes["gen_ai.response.id"] = response
    return attributes


def any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": key_values(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [any_value(item) for item in value]}}
    if isinstance(value, bool):
        return {"boolValue": value}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def key_values(attributes):
    return [{"key": key, "value": any_value(value)} for key, value in attributes.items()]


def as_hex(number, size):
    return number.to_bytes(size, "big").hex() if number else ""


def as_base64(number, size):
    return base64.b64encode(number.to_bytes(size, "big")).decode() if number else ""


def iso(time_ns, hours=None):
    zone = datetime.timezone(datetime.timedelta(hours=hours or 0))
    time = datetime.datetime.fromtimestamp(time_ns // 10**9, zone).replace(
        microsecond=time_ns // 1000 % 10**6
    )
    return (time.replace(tzinfo=None) if hours is None else time).isoformat()


def otlp_span(span, spell=as_hex, number=str, error=2):
    return {
        "traceId": spell(span.trace, 16),
        "spanId": spell(span.id, 8),
        "parentSpanId": spell(span.parent, 8),
        "name": span.name,
        "startTimeUnixNano": number(span.start_ns),
        "endTimeUnixNano": number(span.end_ns),
        "attributes": key_values(span.attributes),
        "events": [{"name": name, "attributes": key_values(fields)} for name, fields in span.events],
        "links": [{"traceId": spell(9, 16), "spanId": spell(9, 8)}],
        "status": {"code": error} if span.failed else {},
    }


def otlp(spans, **style):
    scope = {"scope": {"name": "made.up"}, "spans": [otlp_span(span, **style) for span in spans]}
    return {"resourceSpans": [{"resource": {"attributes": []}, "scopeSpans": [scope]}]}


def jaeger(spans):
    def tags(attributes):
        return [{"key": key, "type": "string", "value": value} for key, value in attributes.items()]

    def one(span):
        return {
            "traceID": as_hex(span.trace, 16),
            "spanID": as_hex(span.id, 8),
            "operationName": span.name,
            "references": [{"refType": "CHILD_OF", "spanID": as_hex(span.parent, 8)}] if span.parent else [],
            "startTime": span.start_ns // 1000,
            "duration": (span.end_ns - span.start_ns) // 1000,
            "tags": tags({**span.attributes, "error": span.failed}),
            "logs": [{"fields": tags({"event": name, **fields})} for name, fields in span.events],
        }

    return {"data": [{"traceID": SESSION, "spans": list(map(one, spans)), "processes": {}}], "errors": None}


def console_span(span):
    """As the Python SDK's console exporter prints it."""
    return {
        "name": span.name,
        "context": {"trace_id": f"0x{span.trace:032x}", "span_id": f"0x{span.id:016x}"},
        "parent_id": f"0x{span.parent:016x}" if span.parent else None,
        "start_time": iso(span.start_ns) + "Z",
        "end_time": iso(span.end_ns) + "Z",
        "status": {"status_code": "ERROR" if span.failed else "UNSET"},
        "attributes": span.attributes,
        "events": [{"name": name, "attributes": fields} for name, fields in span.events],
    }


def lines(values, **options):
    return "".join(json.dumps(value, **options) + "\n" for value in values)


def litellm(number, response=None, **changes):
    """The request that starts at `number` seconds and takes half of one."""
    return {
        "id": f"request-{number}",
        "trace_id": f"trace-{number}",
        "call_type": "acompletion",
        "status": "success",
        "startTime": 1_760_000_000.25 + number,
        "endTime": 1_760_000_000.75 + number,
        "prompt_tokens": 10,
        "completion_tokens": 2,
        "request_tags": [],
        "response": response or {"choices": [{"message": {"content": "Done.", "tool_calls": None}}]},
        **changes,
    }


class TraceCase(Case):
    def save(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        self.write(name, content if isinstance(content, (str, bytes)) else json.dumps(content))
        return name

    def trace(self, *paths, stdin=b""):
        """Returns the rows as text, and keeps the notes."""
        done = self.run_ctl("trace", *paths, stdin=stdin)
        self.notes = done.stderr.decode()
        self.assertEqual(done.returncode, 0, self.notes)
        self.assertTrue(done.stdout.decode().startswith(HEADER))
        return done.stdout.decode().removeprefix(HEADER)

    def rows(self, content):
        """Of one session, without its name."""
        return [row.split(",", 1)[1] for row in self.trace(self.save("file", content)).splitlines()]

    def refusal(self, *paths):
        done = self.run_ctl("trace", *paths)
        self.assertEqual((done.returncode, done.stdout), (1, b""))
        return done.stderr.decode()
