"""`agentgpuctl trace` and `plan` read the spans of runs, as the real SDK exports them."""

import json

import pytest
from agentgpu import Agent, Limits, ModelError
from agentgpu.models import Fallback
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from provider_wires import Messages
from scripted import Script, ctl, echo
from traced import shop, span, to_file

COLUMNS = "session", "route", "input_tokens", "output_tokens", "tool_calls"


@pytest.fixture(params=["console", "OTLP"])
def exported(request, tmp_path, tracer_provider, spans):
    """Gives the path of a file with the spans so far."""
    with open(tmp_path / "spans.json", "w") as file:
        if request.param == "console":
            tracer_provider.add_span_processor(to_file(file))

        def export():
            if request.param == "OTLP":
                json.dump(MessageToDict(encode_spans(spans())), file)
            file.flush()
            return file.name

        yield export


def rows(path):
    found = ctl("trace", path)
    return [tuple(map(row.get, COLUMNS)) for row in found["rows"]], " ".join(found["notes"])


@pytest.mark.parametrize("content", ["false", "true"])
def test_each_run_and_chat_is_a_session_with_its_routes(runtime, exported, monkeypatch, content):
    def refuse(_):
        raise ModelError("no", retry=False)

    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", content)
    with span("a request with two runs"):
        order = shop(runtime).run("Refund it.").key
        failure = Agent(Script(refuse), runtime=runtime).run("go").key
    chat = Agent(Script("hello"), runtime=runtime).chat()
    for _ in range(2):
        chat.say("hi")

    expected = {
        order: [
            ("tool:look_up", 10, 1, 1),
            ("tool:billing", 20, 2, 1),
            ("tool:refund", 0, 0, 1),
            ("final_or_text", 0, 0, 0),
            ("final_or_text", 30, 3, 0),
        ],
        failure: [("error", None, None, 0)],
        chat.key: [("final_or_text", 0, 0, 0)] * 2,
    }
    found, notes = rows(path := exported())
    assert found == [(key, *call) for key in sorted(expected) for call in expected[key]]
    assert "assumed" not in notes and "unknown" not in notes
    assert ctl("plan", path)["events"] == 8


@pytest.mark.parametrize("wrap", [lambda model: model, Fallback])
def test_a_providers_call_counts_once_with_all_its_attempts(wire, wire_server, runtime, exported, wrap):
    model = wire_server.model(wire.error(408), wire.reply("", [("id", "echo", {})]), wire.reply("done"))
    assert Agent(wrap(model), [echo], limits=Limits(backoff=0.001), runtime=runtime).run("go").ok
    assert [row[1:] for row in rows(exported())[0]] == [("tool:echo", 10, 3, 1), ("final_or_text", 10, 3, 0)]


@pytest.mark.parametrize("wire", [Messages])
def test_the_anthropic_librarys_own_spans(wire, wire_server, exported):
    wire_server.script += [*[wire.reply("", [("id", "echo", {})])] * 2, wire.reply("done")]
    client = wire_server.client(is_async=False, open_telemetry={"conversation_id": "talk"})
    messages = [{"role": "user", "content": [{"type": "text", "text": "go"}]}]
    for stream in False, True, False:
        list(client.messages.create(model="m", max_tokens=9, messages=messages, stream=stream))
    called = "talk", "tool:<unknown>", 10, 3, None
    assert rows(exported())[0] == [called, called, ("talk", "final_or_text", 10, 3, 0)]
