"""Streamed replies, through the real client libraries."""

import asyncio
import threading
from dataclasses import replace

import pytest
from agentgpu._spend import Spend
from agentgpu.errors import ModelError
from agentgpu.messages import ToolCall
from provider_server import HANG, HANG_UP, PATIENCE_S, Server, ask, failure, metered, request
from provider_wires import ChatCompletions, Messages, Responses, pieces

TEXT = "Adding é and ü."
CALLS = [("one", "add", {"a": [1, "é"]}), ("two", "add", {})]
CITATION = {"type": "char_location", "cited_text": "sums", "document_index": 0}
REASONING = {
    ChatCompletions: {"reasoning_content": "Let me add."},
    Responses: {"before": [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}]},
    Messages: {
        "before": [
            {"type": "thinking", "thinking": "Let me add."},
            {"type": "text", "text": "", "citations": [CITATION]},
        ],
        "container": {"id": "box_1", "expires_at": "2999-01-01T00:00:00Z"},
    },
}


@pytest.fixture(params=["own", "async", "sync"])
def make(request, wire, wire_server):
    def make(*script, **options):
        wire_server.script.extend(script)
        if request.param == "own":
            return wire_server.model(**options)
        return wire.model("m", client=wire_server.client(request.param == "async"), **options)

    return make


def up_to_text(events, *then):
    """The events up to the first piece of TEXT."""
    first = next(n for n, event in enumerate(events) if repr(pieces(TEXT)[0]) in repr(event))
    return [*events[: first + 1], *then]


def test_a_streamed_reply_equals_the_whole_one(wire, wire_server, make):
    answer = wire.reply(TEXT, CALLS, **REASONING[wire])
    model, deltas = make(answer, answer, price=(1, 2)), []
    whole, streamed = ask(model), ask(model, emit=deltas.append)
    assert streamed == whole and whole.extra and not whole.estimated
    assert deltas == pieces(TEXT)
    assert [received.body.get("stream") for received in wire_server.received] == [None, True]


def test_a_piece_is_emitted_before_the_next_one_is_sent(wire, make):
    emitted, waits = threading.Event(), []

    def edit(events):
        start = up_to_text(events)
        return [*start, lambda: waits.append(emitted.wait(PATIENCE_S / 2)), *events[len(start) :]]

    assert ask(make(replace(wire.reply(TEXT), edit=edit)), emit=lambda _: emitted.set()).text == TEXT
    assert waits == [True]


@pytest.mark.parametrize("ending", [[], [HANG_UP], [b'data: {"type": "mess']], ids=["ends", "breaks", "torn"])
def test_a_stream_that_is_cut_at_any_event_gives_no_half_reply(wire, wire_server, make, ending):
    answer, events = wire.reply("Adding.", CALLS[:1], **REASONING[wire]), []
    model = make(replace(answer, edit=lambda usual: events.extend(usual) or usual))

    async def cut_everywhere(account):
        whole = await model(request(emit=len))
        # A chat's reply is whole at its finish_reason. The usage and a marker follow.
        needed = len(events) - 2 * (wire is ChatCompletions and ending != [HANG_UP])
        for kept in range(len(events)):
            wire_server.script.append(replace(answer, edit=lambda _, kept=kept: [*events[:kept], *ending]))
            if kept < needed:
                with pytest.raises(ModelError) as raised:
                    await model(request(emit=len))
                assert raised.value.retry
            else:
                got = await model(request(emit=len))
                assert (got.text, got.tool_calls, got.extra) == (whole.text, whole.tool_calls, whole.extra)
            spend = account.spends[-1]
            has_usage = wire is not Responses and kept == len(events) - 1
            assert spend[:4] == (10, 3, 0, False) if has_usage else spend.estimated and spend.input_tokens
        assert account.spends[1].output_tokens == 0 < account.spends[-2].output_tokens

    with metered() as account:
        asyncio.run(cut_everywhere(account))


def test_a_stream_that_stalls_is_retried(wire, make):
    answer = replace(wire.reply(TEXT), edit=lambda events: up_to_text(events, HANG))
    error = failure(make(answer, stall_timeout=0.05), emit=len, timeout=None)
    assert error.retry and "silent for too long" in str(error)


def test_only_a_stream_can_stall(wire, wire_server):
    ask(wire_server.model(wire.reply(TEXT), stall_timeout=1))
    assert float(wire_server.received[0].headers["x-stainless-read-timeout"]) == PATIENCE_S


def test_after_a_cancel_nothing_is_emitted_and_what_was_written_counts(wire, wire_server, make):
    deltas, cancelled = [], threading.Event()

    def edit(events):
        start = up_to_text(events)
        return [*start, lambda: cancelled.wait(PATIENCE_S), *events[len(start) :], HANG]

    async def cancel(model):
        loop = asyncio.get_running_loop()

        def emit(text):
            deltas.append(text)
            loop.call_soon_threadsafe(call.cancel)

        call = asyncio.create_task(model(request(emit=emit)))
        await asyncio.wait([call])
        cancelled.set()
        assert await asyncio.to_thread(wire_server.disconnected.acquire, timeout=PATIENCE_S)

    with metered() as account:
        asyncio.run(cancel(make(replace(wire.reply(TEXT), edit=edit))))
    read = 10 if wire is Messages else account.estimates[0].input_tokens
    assert deltas == ["Addin"]
    assert [spend[:4] for spend in account.spends] == [(read, 2, 0, True)]


@pytest.mark.parametrize(("kind", "retry"), [("overloaded_error", True), ("invalid_request_error", False)])
def test_an_error_inside_a_stream(wire, make, kind, retry):
    event = {"type": "error", "code": kind, "message": "the cause"}
    if wire is not Responses:
        event = wire.error(500, "the cause", kind=kind).body
    error = failure(make(replace(wire.reply(TEXT), edit=lambda events: up_to_text(events, event))), emit=len)
    assert error.retry == retry and str(error).endswith("the server reports an error: the cause")


def test_an_http_error_in_place_of_a_stream_is_free(wire, make):
    with metered() as account:
        error = failure(make(wire.error(429, headers={"retry-after": "3"})), emit=len)
    assert (error.retry_after, account.spends) == (3, [Spend()])


def test_events_that_make_no_sense_are_retried(wire, wire_server):
    nonsense = {"type": "content_block_delta", "choices": [7], "index": 9, "delta": 7}
    for event in b"event: message_start\ndata: {\n\n", b"event: message_start\ndata: 7\n\n", nonsense:
        answer = replace(wire.reply(TEXT), edit=lambda events, event=event: up_to_text(events, event))
        assert failure(wire_server.model(answer), emit=len).retry


def chat_reply(*deltas):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    with Server(ChatCompletions) as wire_server:
        answer = replace(wire_server.wire.reply(), edit=lambda events: [*chunks, *events[1:]])
        return ask(wire_server.model(answer), emit=len)


@pytest.mark.parametrize("index", [{}, {"index": 0}])
@pytest.mark.parametrize("ids", [("one", "two"), ("", "")])
def test_whole_calls_without_indexes_of_their_own_stay_apart(index, ids):
    signature = {"google": {"thought_signature": "signed"}}
    one, two = ({"id": id_, "function": {"name": "add", "arguments": '{"a": 1}'}} for id_ in ids)
    got = chat_reply(*({"tool_calls": [index | piece]} for piece in (one, {"extra_content": signature}, two)))
    assert got.tool_calls == [ToolCall("add", {"a": 1}, id_) for id_ in ids]
    assert got.extra["openai"]["signatures"] == [signature, None]


def test_calls_may_interleave_and_repeat_their_names():
    written = [(0, '{"a":'), (1, '{"a":'), (0, "1}"), (1, "2}")]
    calls = [
        {"index": n, "id": str(n), "function": {"name": "add", "arguments": text}} for n, text in written
    ]
    got = chat_reply(*({"tool_calls": [call]} for call in calls))
    assert got.tool_calls == [ToolCall("add", {"a": 1}, "0"), ToolCall("add", {"a": 2}, "1")]


def test_pieces_of_signed_reasoning_are_joined():
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "x"}
    details = [text | {"text": "Let "}, text | {"text": "me."}, text | {"signature": "signed"}, sealed]
    got = chat_reply(*({"reasoning_details": [detail]} for detail in details), {"content": "hi"})
    joined = text | {"text": "Let me.", "signature": "signed"}
    assert got.extra["openai"]["reasoning"] == {"reasoning_details": [joined, sealed]}


@pytest.mark.parametrize("wire", [Responses])
def test_a_last_event_without_the_output_takes_it_from_those_before(wire, wire_server):
    def edit(events):
        return [*events[:-1], events[-1] | {"response": events[-1]["response"] | {"output": []}}]

    assert ask(wire_server.model(replace(wire.reply(TEXT), edit=edit)), emit=len).text == TEXT
