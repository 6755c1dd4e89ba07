"""A run with a key outlasts the caller that leaves its block, unless that caller has stopped it."""

import asyncio
from contextlib import suppress

import pydantic_site
import pytest
from agentgpu import Ending, HandedOverError
from provider_server import HANG
from pydantic_ai import Agent, FunctionToolCallEvent, ModelHTTPError
from pydantic_site import HELD, Wire, drain, edited, model_at, pay, waiting
from scripted import PATIENCE_S, until

GATED = {"pay": {"needs_approval": True}}

site = pydantic_site.site


def ended(site):
    return until(lambda: (stored := site.runtime.get(site.key)).ending and stored)


@pytest.mark.parametrize("way", ["break", "raise", "close"])
def test_a_stream_that_is_left_goes_on(site, way):
    replies = [Wire.reply("one two"), edited("one two", lambda events: [*events[:2], HANG])]
    site.says(lambda _: replies.pop())

    async def pieces():
        async with site.durable().run_stream("go", key=site.key) as stream:
            async for text in stream.stream_text(debounce_by=None):
                yield text
                if way == "raise":
                    raise ConnectionResetError
                break

    async def main():
        await anext(response := pieces())
        with suppress(ConnectionResetError):
            await (response.aclose() if way == "close" else anext(response, None))
        return await asyncio.to_thread(ended, site)

    assert (asyncio.run(main()).text, site.requests) == ("one two", 2)


@pytest.mark.parametrize("method", HELD)
def test_a_tool_that_runs_when_the_callers_task_is_cancelled_ends_and_is_not_repeated(site, method):
    site.says([("slow", {})], "{}")
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def slow() -> str:
        has_begun.set()
        await may_end.wait()
        site.deeds.append("slow")
        return "finished"

    async def main():
        agent = site.durable(Agent(site.model, tools=[slow]))
        request = asyncio.ensure_future(drain(agent, method, key=site.key))
        await has_begun.wait()
        request.cancel()
        await asyncio.wait([request])
        may_end.set()
        if method == "iter":  # It is the same run as that of `run`.
            return (await agent.run("go", key=site.key)).output
        return await drain(agent, method, key=site.key)

    assert (asyncio.run(main()), site.deeds, site.requests) == ("finished", ["slow"], 2)


@pytest.mark.parametrize("method", HELD)
@pytest.mark.parametrize("way", ["shutdown", "drain"])
def test_a_run_in_a_block_is_handed_over(site, method, way):
    site.says(pay(1), "{}")

    async def main():
        agent = site.durable(name=site.key, tools=GATED)
        request = asyncio.ensure_future(drain(agent, method, key=site.key))
        await asyncio.to_thread(waiting, site.runtime, site.key)
        if way == "drain":
            async with site.runtime.serve([agent]):
                pass
            with pytest.raises(HandedOverError):
                await request

    asyncio.run(main())
    site.model = model_at(site.server.url)
    assert waiting(site.runtime, site.key)[0].approve()
    [run] = until(site.durable(name=site.key, tools=GATED).recover)
    assert (run.result(PATIENCE_S).output, site.requests, site.deeds) == ("paid 1 to Ann", 2, [1])


@pytest.mark.parametrize("method", ["iter", "run_stream_events"])
def test_a_caller_that_stops_its_run_on_purpose_ends_it(site, method):
    site.says(pay(1), "{}")

    async def main():
        async with getattr(site.durable(tools=GATED), method)("go", key=site.key) as driven:
            async for one in driven:
                if Agent.is_call_tools_node(one):
                    break
                if isinstance(one, FunctionToolCallEvent):
                    driven.cancel()
                    break

    asyncio.run(main())
    assert (site.runtime.get(site.key).ending, site.deeds) == (Ending.CANCELLED, [])


def test_an_error_of_the_run_that_comes_through_the_block_fails_it(site):
    site.says(Wire.error(400))
    with pytest.raises(ModelHTTPError):
        asyncio.run(drain(site.durable(), "run_stream_events", key=site.key))
    assert (site.runtime.get(site.key).ending, site.requests) == (Ending.FAILED, 1)
