"""Streams of a Pydantic AI agent, and runs that their caller holds in a block."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic_site
import pytest
from agentgpu import Ending, Limits, TextDelta
from agentgpu.integrations.pydantic_ai import CancelledRunError, LimitError
from frameworks import provider
from provider_server import HANG, HANG_UP
from provider_wires import Messages
from pydantic_ai import (
    Agent,
    RunContext,
)
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_site import HELD, Order, Site, Wire, drain, edited, pay, waiting
from scripted import PATIENCE_S, until

site = pydantic_site.site


def test_a_stream_is_not_buffered_and_is_given_again_for_its_key(site):
    seen = threading.Event()
    site.says(
        pay(1),
        edited("one two three", lambda events: [*events[:2], lambda: seen.wait(PATIENCE_S), *events[2:]]),
    )

    async def read(agent):
        async with agent.run_stream("go", key=site.key) as stream:
            pieces = []
            async for piece in stream.stream_text(delta=True, debounce_by=None):
                pieces.append((piece, site.runtime.get(site.key).state))
                seen.set()
        return pieces

    agent = site.durable()
    assert asyncio.run(read(agent)) == [("one t", "running"), ("wo th", "running"), ("ree", "running")]
    assert asyncio.run(read(agent)) == [("one two three", "ended")]
    stored = site.runtime.get(site.key)
    assert (site.requests, site.deeds, stored.text, stored.usage.tokens) == (2, [1], "one two three", 26)


def test_watchers_get_the_text_as_it_is_written(site):
    watching = threading.Event()
    site.says(pay(1), edited("one two", lambda events: [lambda: watching.wait(PATIENCE_S), *events]))

    def watch():
        steps = []
        for _, step in site.runtime.watch(site.key, deltas=True):
            steps.append(step)
            watching.set()
        return steps

    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        with site.durable().run_stream_sync("go", key=site.key, deltas=True) as stream:
            assert stream.get_output() == "one two"
        steps = watcher.result(PATIENCE_S)
    assert "".join(one.text for one in steps if isinstance(one, TextDelta)) == "one two" == steps[-1].text


@pytest.mark.parametrize("method", HELD)
def test_a_run_in_a_block_is_limited_too(site, method):
    site.says(*map(pay, range(9)))
    for _ in range(2):
        with pytest.raises(LimitError) as raised:
            asyncio.run(drain(site.durable(), method, limits=Limits(steps=2), key=site.key))
        assert (raised.value.result.ending, raised.value.result.usage.tokens) == (Ending.OUT_OF_STEPS, 26)


@pytest.mark.parametrize("method", HELD)
def test_a_run_in_a_block_can_be_cancelled(site, method):
    site.says(HANG)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: until(lambda: site.requests) and site.runtime.cancel(site.key))
        with pytest.raises(CancelledRunError):
            asyncio.run(drain(site.durable(), method, key=site.key))


@pytest.mark.parametrize("way", ["break", "cancel", "raise"])
def test_leaving_a_stream_without_a_key_or_cancelling_it_ends_its_run_and_its_request(site, way):
    site.says(edited("one two three", lambda events: [*events[:2], HANG]))

    async def main():
        key = site.key if way == "cancel" else None
        async with site.durable().run_stream("go", key=key, labels={"test": site.key}) as stream:
            async for _ in stream.stream_text(debounce_by=None):
                if way == "raise":
                    raise KeyError(way)
                if way == "break":
                    break
                await stream.cancel()

    if way == "raise":
        with pytest.raises(KeyError):
            asyncio.run(main())
    else:
        asyncio.run(main())
    [stored] = until(lambda: [one for one in site.runtime.runs(labels={"test": site.key}) if one.ending])
    assert stored.ending is (Ending.FAILED if way == "raise" else Ending.CANCELLED) and stored.usage.tokens
    assert site.server.disconnected.acquire(timeout=PATIENCE_S)


def test_a_stream_is_tried_again_only_before_its_first_event(site):
    replies = [edited("one two", lambda events: [*events[:2], HANG_UP]), Wire.error(503)]
    site.says(lambda _: replies.pop())
    with pytest.raises(ModelAPIError):
        asyncio.run(drain(site.durable(), "run_stream"))
    assert site.requests == 2


def test_a_stream_that_stalls_is_not_begun_again(site):
    site.says(edited("one two", lambda events: [*events[:2], HANG]))
    agent, pieces = site.durable(limits=Limits(model_timeout=0.5, backoff=0.001)), []

    async def main():
        async with agent.run_stream("go") as stream:
            async for piece in stream.stream_text(delta=True, debounce_by=None):
                pieces.append(piece)

    with pytest.raises(ModelAPIError):
        asyncio.run(main())
    assert pieces in ([], ["one t"])  # On a slow machine, every attempt may time out before its first event.


def test_structured_output_streams_and_its_function_runs_once(site):
    site.says([("final_result", {"item": "green tea", "count": 2})])

    def place(ctx: RunContext, order: Order) -> Order:
        site.deeds += [] if ctx.partial_output else [order.count]
        return order

    async def main(agent):
        async with agent.run_stream("go", key=site.key) as stream:
            return [one async for one in stream.stream_output(debounce_by=None)][-1]

    agent = site.durable(Agent(site.model, output_type=place))
    assert asyncio.run(main(agent)) == asyncio.run(main(agent)) == Order(item="green tea", count=2)
    assert (site.requests, site.deeds) == (1, [2])


def test_a_tool_may_stream_another_agent_whose_tool_waits_for_approval(site):
    site.says([("delegate", {})], "{}", help=[pay(1), "{}"])
    helper = site.durable(name="helper", tools={"pay": {"needs_approval": True}})

    async def delegate(ctx: RunContext) -> str:
        async with helper.run_stream("help", usage=ctx.usage) as stream:
            return await stream.get_output()

    with ThreadPoolExecutor() as pool:
        running = pool.submit(site.durable(Agent(site.model, tools=[delegate])).run_sync, "go", key=site.key)
        assert waiting(site.runtime, site.key)[0].approve()
        result = running.result(PATIENCE_S)
    assert (result.output, result.usage.total_tokens) == ("paid 1 to Ann", 52)
    assert site.runtime.get(site.key).usage.tokens == 52


@pytest.mark.parametrize("method", ["run", "run_stream"])
def test_another_providers_requests_are_retried_and_stored_too(runtime, method):
    replies = [
        Messages.reply("paid"),
        Messages.reply(calls=[("c", "pay", {"euros": 1})]),
        Messages.error(500),
    ]

    async def main(site):
        client = site.server.client(is_async=True)
        site.model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client))
        agent = site.durable(site.agent(model_settings={"max_tokens": 100}))
        async with client:
            if method == "run":
                return [(await agent.run("go", key=site.key)).output for _ in range(2)]
            return [await drain(agent, method, key=site.key) for _ in range(2)]

    with provider(type("Wire", (Messages,), {"check": Wire.check}), lambda _: replies.pop()) as server:
        site = Site(server, runtime)
        assert asyncio.run(main(site)) == ["paid"] * 2 and (site.requests, site.deeds) == (3, [1])
        assert {one.headers["x-stainless-retry-count"] for one in server.received} == {"0"}
