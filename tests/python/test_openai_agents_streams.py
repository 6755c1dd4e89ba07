"""Streamed runs: their events, their failures and their cancellation."""

import asyncio
import threading

import agentgpu
import agents
import pytest
from agentgpu import Limits
from agentgpu.integrations.openai_agents import Durable, LimitExceededError
from provider_server import HANG_UP
from provider_wires import Answer
from scripted import PATIENCE_S
from test_openai_agents_script import ADDING, FAST, Chat, Items, add, scripted, text_of


@pytest.fixture
def key(request):
    return request.node.name


@pytest.mark.parametrize("wire", [Items, Chat])
def test_a_stream_is_passed_on_as_it_comes_to_its_caller_and_to_watchers(runtime, key, wire):
    has_come = threading.Event()

    def answer(_):
        pause = lambda: has_come.wait(PATIENCE_S)  # noqa: E731
        return Answer(wire.reply("a long answer").body, edit=lambda all_: [*all_[:3], pause, *all_[3:]])

    async def main(server):
        durable, pieces, watched = Durable(server.agent("one"), runtime=runtime), [], []
        result = durable.run_streamed("go", key=key, deltas=True)
        assert isinstance(result, agents.RunResultStreaming) and result.final_output is None
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                pieces.append((event.data.delta, has_come.is_set()))
                if len(pieces) == 1:
                    async for _, step in runtime.awatch(key, deltas=True):
                        has_come.set()
                        watched += [step.text] if isinstance(step, agentgpu.TextDelta) else []
        assert result.is_complete and result.final_output == "a long answer"
        assert pieces[0] == ("a lon", False) and "".join(watched).endswith("wer")
        assert await text_of(durable.run_streamed("go", key=key)) == ["a long answer"]

    with scripted(wire, one=[answer]) as server:
        asyncio.run(main(server))


def test_a_stream_that_breaks_after_its_first_text_is_not_repeated(runtime):
    async def main(server):
        with pytest.raises(Exception, match=r"(?i)connection"):
            await text_of(Durable(server.agent("one"), runtime=runtime, limits=FAST).run_streamed("go"))

    broken = Answer(Items.reply("a long answer").body, edit=lambda events: [*events[:3], HANG_UP])
    with scripted(one=[lambda _: broken]) as server:
        asyncio.run(main(server))
        assert len(server.received) == 1


def test_a_streams_reader_gets_limits_tripwires_and_failed_responses(runtime):
    async def main(server):
        trip = agents.input_guardrail(lambda *_: agents.GuardrailFunctionOutput("why", True))
        for agent, limits, error in [
            (server.agent("one", tools=[add]), Limits(steps=1), LimitExceededError),
            (
                server.agent("one", tools=[add], input_guardrails=[trip]),
                None,
                agents.InputGuardrailTripwireTriggered,
            ),
            (server.agent("two"), None, agents.ModelBehaviorError),
        ]:
            result = Durable(agent, runtime=runtime, limits=limits).run_streamed("go")
            with pytest.raises(error):
                await text_of(result)
            assert result.is_complete and isinstance(result.run_loop_exception, error)

    with scripted(one=ADDING, two=[lambda _: Items.reply("cut", stop="max_output_tokens")]) as server:
        asyncio.run(main(server))


@pytest.mark.parametrize("mode", ["immediate", "after_turn"])
def test_cancelling_a_stream_cancels_the_run(runtime, key, mode):
    async def main(server):
        result = Durable(server.agent("one", tools=[add]), runtime=runtime).run_streamed("go", key=key)
        async for event in result.stream_events():
            if getattr(event, "name", "") == "tool_output":
                result.cancel(mode)
        assert result.is_complete and result.final_output is None and result.new_items[-1].output == 3

    with scripted(one=ADDING) as server:
        asyncio.run(main(server))
        assert runtime.get(key).ending == "cancelled" and len(server.received) == 1


@pytest.mark.parametrize("streams", [(None, id), (id, None)])
def test_a_stored_reply_serves_code_that_has_begun_or_ceased_to_stream(runtime, key, streams):
    with scripted(one=[[("two", {"input": "x"})], "RESULTS"], two=ADDING) as server:
        for on_stream in streams:
            two = server.agent("two", tools=[add]).as_tool("two", "", on_stream=on_stream)
            result = Durable(server.agent("one", tools=[two]), runtime=runtime).run_sync("go", key=key)
            assert result.context_wrapper.usage.total_tokens == 4 * 13 and len(server.received) == 4
