"""The streams of a `Durable`."""

# ruff: noqa: F811

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentgpu import Ending
from agentgpu.integrations.langgraph import Durable
from agentgpu.steps import TextDelta
from graphs import (  # noqa: F401
    ADD,
    add,
    agent_of,
    answer,
    both_kinds,
    both_streams,
    by_hand,
    llm,
    no_langsmith,
    respond,
    script,
    shared_llm,
)
from scripted import PATIENCE_S, until


@both_streams
@both_kinds
def test_tokens_reach_the_caller_and_watchers_before_the_reply_ends(durable, llm, build, stream):
    heard, watched, pieces = threading.Event(), threading.Event(), []

    def slowly(body):
        def edit(events):
            return [*events[:2], lambda: heard.wait(PATIENCE_S) and watched.wait(PATIENCE_S), *events[2:]]

        reply = respond(body)
        reply.edit = edit
        return reply

    def hear(chunk):
        pieces.append((chunk[0].text, heard.is_set()))
        if chunk[0].text:
            heard.set()

    def watch():
        for _, step in durable.watch("k", deltas=True):
            if isinstance(step, TextDelta):
                watched.set()

    llm.respond, agent = slowly, Durable(build(llm.chat, add), runtime=durable)
    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        stream(agent, hear, script("Hello, world."), stream_mode="messages", key="k", deltas=True)
        watcher.result()
    assert [one for one in pieces if one[0]] == [("Hello", False), (", wor", True), ("ld.", True)]
    assert watched.is_set()
    again = []
    stream(agent, again.append, script("Hello, world."), stream_mode=["updates", "values"], key="k")
    assert [(mode, answer(state)) for mode, state in again] == [("values", "Hello, world.")]


@both_streams
@pytest.mark.parametrize(("key", "ending", "requests"), [(None, Ending.CANCELLED, 1), ("k", Ending.DONE, 2)])
def test_leaving_a_stream_cancels_only_a_run_without_a_key(durable, llm, stream, key, ending, requests):
    agent = Durable(agent_of(llm.chat, add), runtime=durable)
    with durable.serve([agent]):  # A run with a key outlasts the caller's event loop too.
        stream(agent, bool, script(ADD, "Done."), key=key)
        until(lambda: [one.ending for one in durable.runs()] == [ending])
    assert len(llm.received) == requests


def test_events_are_streamed_from_nodes_that_are_steps(runtime, llm):
    async def kinds(agent):
        events = agent.astream_events(script(ADD, "Done."), version="v2")
        return [(one["event"], one["name"]) async for one in events if "chain" not in one["event"]]

    graph = by_hand(llm.chat, add)
    assert asyncio.run(kinds(Durable(graph, runtime=runtime))) == asyncio.run(kinds(graph))
