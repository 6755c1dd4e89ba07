"""What the providers count, and at what price."""

import asyncio
import socket
import sys
import threading
from dataclasses import replace

import genai_prices
import pytest
from agentgpu import _tokens
from agentgpu._spend import Spend
from agentgpu.models import Price
from provider_server import HANG, HANG_UP, PATIENCE_S, ask, failure, hosted, metered, request
from provider_wires import Answer, ChatCompletions, Messages, Responses

BY_TOKEN = Price(1e6, 2e6)
READ = _tokens.in_request(request())
ESTIMATE = Spend(READ, 0, READ, estimated=True)


@pytest.fixture
def account():
    with metered() as account:
        yield account


def without_usage(answer):
    body = answer.body if callable(answer.body) else lambda _: answer.body
    return replace(answer, body=lambda sent: body(sent) | {"usage": None})


def spend_of(reply):
    return Spend(reply.input_tokens, reply.output_tokens, reply.cost, reply.estimated)


def test_reported_usage_replaces_the_estimate(wire, wire_server, account):
    reply = ask(wire_server.model(wire.reply("hi"), price=BY_TOKEN))
    assert account.estimates == [ESTIMATE]
    assert account.spends == [spend_of(reply)] == [Spend(10, 3, 16)] and reply.priced


def test_a_model_without_a_price_is_named(wire, wire_server, account):
    model = wire_server.model(wire.reply("hi"))
    assert not ask(model).priced
    assert account.spends == [Spend(10, 3, unpriced=repr(model))]


@pytest.mark.parametrize("emit", [None, len])
def test_a_reply_that_is_retried_counts(wire, wire_server, account, emit):
    failure(wire_server.model(wire.reply("half", stop="repetition"), price=BY_TOKEN), emit=emit)
    assert account.spends == [Spend(10, 3, 16)]


@pytest.mark.parametrize("emit", [None, len])
def test_a_reply_without_usage_is_estimated(wire, wire_server, account, emit):
    reply = ask(wire_server.model(without_usage(wire.reply("word " * 80)), price=BY_TOKEN), emit=emit)
    assert account.spends == [spend_of(reply)] == [Spend(READ, 100, READ + 200, estimated=True)]


@pytest.mark.parametrize("wire", [ChatCompletions])
@pytest.mark.parametrize("tokens", [0, -1, "many", 1e300])
def test_usage_that_cannot_be_true_is_no_report(wire, wire_server, tokens):
    reply = ask(
        wire_server.model(wire.reply("hi", usage={"prompt_tokens": tokens, "completion_tokens": tokens}))
    )
    assert spend_of(reply) == Spend(READ, 1, estimated=True)


@pytest.mark.parametrize("wire", [ChatCompletions])
def test_thinking_that_is_only_in_the_total_counts_as_output(wire, wire_server):
    usage = {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 4030}
    assert spend_of(ask(wire_server.model(wire.reply("hi", usage=usage), price=BY_TOKEN))) == Spend(
        20, 4010, 8040
    )


def test_a_request_that_gets_no_report_is_estimated(wire, wire_server, account):
    model = wire_server.model(wire.error(504), Answer(b"<html>"), HANG_UP, price=BY_TOKEN)
    for _ in range(3):
        failure(model)
    assert account.spends == [ESTIMATE] * 3


def test_a_cancelled_request_is_estimated(wire_server, account):
    async def cancel():
        call = asyncio.create_task(wire_server.model(HANG, price=BY_TOKEN)(request()))
        assert await asyncio.to_thread(wire_server.asked.acquire, timeout=PATIENCE_S)
        call.cancel()

    asyncio.run(cancel())
    assert account.spends == [ESTIMATE]


def test_a_4xx_is_free(wire, wire_server, account):
    model = wire_server.model(wire.error(400), wire.error(429), wire.error(400, kind="content_filter"))
    failure(model), failure(model)
    assert spend_of(ask(model)) == Spend()
    assert account.spends == [Spend()] * 3


def test_an_outage_is_free(wire, wire_server, account):
    overloaded = Answer(wire.error(529, kind="overloaded_error").body)
    model = wire_server.model(*map(wire.error, (500, 502, 503, 529)), overloaded, price=BY_TOKEN)
    assert all(failure(model).retry for _ in range(5))
    assert account.spends == [Spend()] * 5


def test_a_refused_connection_is_free(wire, wire_server, account):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        clients = [{"client": wire_server.client(is_async, base_url=url)} for is_async in (False, True)]
        for settings in {"base_url": url}, *clients:
            assert failure(wire.model("m", **settings)).retry
    assert account.spends == [Spend()] * 3


def test_a_timeout_before_the_connection_is_made_is_free(wire, account):
    with socket.create_server(("127.0.0.1", 0)) as mute:  # It never answers the TLS handshake.
        model = wire.model("m", base_url=f"https://127.0.0.1:{mute.getsockname()[1]}", price=BY_TOKEN)
        assert "timed out" in str(failure(model, timeout=0.05))
    assert set(account.spends) <= {Spend()}


def test_cached_tokens_count_as_input_at_their_own_price(wire, wire_server):
    details = {"cached_tokens": 600, "cache_write_tokens": 300}
    usage = {
        ChatCompletions: {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": details},
        Responses: {"input_tokens": 1000, "output_tokens": 50, "input_tokens_details": details},
        Messages: {"input_tokens": 100, "output_tokens": 50}
        | {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300},
    }[wire]
    for price, millionths in (Price(2, 10, cache_read=0, cache_write=3), 1600), (Price(2, 10), 2650):
        reply = ask(wire_server.model(wire.reply("hi", usage=usage), price=price))
        assert spend_of(reply) == Spend(1000, 50, millionths / 1e6)


WRITTEN = {"cache_creation_input_tokens": 100_000}
FOR_AN_HOUR = WRITTEN | {"cache_creation": {"ephemeral_1h_input_tokens": 40_000}}
SEARCHED = {"server_tool_use": {"web_search_requests": 10}}


@pytest.mark.parametrize("price", [Price(3, 15, cache_read=0.3), None], ids=["given", "listed"])
@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        (WRITTEN, 0.375),
        (WRITTEN | SEARCHED, 0.475),
        (FOR_AN_HOUR, 0.465),
        ({"cache_read_input_tokens": 100_000, "output_tokens": 1000}, 0.045),
    ],
)
def test_what_anthropics_cache_and_searches_cost(price, usage, cost):
    model, _ = hosted(Messages, Messages.reply("hi", usage=usage), name="claude-sonnet-4-5", price=price)
    assert model.priced and ask(model).cost == pytest.approx(cost)


def test_a_long_context_has_its_own_listed_price_and_a_price_overrides_the_list():
    answer = Messages.reply("hi", usage={"input_tokens": 300_000, "output_tokens": 1000})
    for price, cost in (None, 1.8225), (Price(1, 0), 0.3):
        model, _ = hosted(Messages, answer, name="claude-sonnet-4-5", price=price)
        assert ask(model).cost == pytest.approx(cost)


def test_what_openais_searches_and_service_tiers_cost():
    search, page = ({"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page"))
    usage = {"input_tokens": 100_000, "output_tokens": 0}
    searched = Responses.reply("hi", usage=usage, before=[search, page, {"type": "file_search_call"}])
    model, _ = hosted(
        Responses, searched, Responses.reply("hi", usage=usage, service_tier="flex"), name="gpt-5.4"
    )
    assert [ask(model).cost, ask(model).cost] == pytest.approx([0.25 + 0.01 + 0.0025, 0.125])


def test_only_a_listed_service_has_listed_prices():
    def is_priced(name, url):
        return hosted(ChatCompletions, name=name, url=url)[0].priced

    assert is_priced("gpt-4o", None) and is_priced("openai/gpt-4o", "https://openrouter.ai/api/v1")
    assert not is_priced("gpt-4o", "http://localhost/v1") and not is_priced("gpt-4o", "https://localhost/v1")
    assert not is_priced("a-model-that-no-list-has", None)


def test_without_the_price_list_a_model_is_unpriced(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert not ask(hosted(Responses, Responses.reply("hi"), name="gpt-4o")[0]).priced


def test_the_price_list_is_first_read_by_a_call_and_not_on_its_loop(monkeypatch):
    threads, calc_price = [], genai_prices.calc_price

    def noted(*arguments, **named):
        threads.append(threading.current_thread())
        return calc_price(*arguments, **named)

    monkeypatch.setattr(genai_prices, "calc_price", noted)
    model, _ = hosted(Responses, Responses.reply("hi"), name="gpt-4o")
    assert not threads
    assert ask(model).priced and threads[0] is not threading.current_thread()
