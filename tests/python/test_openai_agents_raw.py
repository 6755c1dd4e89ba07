"""A request that a run's code makes on a `Model` itself counts toward the run."""

import pytest
from agentgpu import Usage, step
from agentgpu.integrations.openai_agents import Durable
from agentgpu.models import Price
from agents import Model, ModelSettings, ModelTracing, function_tool
from test_openai_agents_script import Chat, Items, model_at, scripted

ASKED = "helper", "help", ModelSettings(include_usage=True), [], None, [], ModelTracing.DISABLED
UNSET = dict.fromkeys(["previous_response_id", "conversation_id", "prompt"])


@pytest.mark.parametrize("wire", [Chat, Items])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_models_own_request_is_counted_once(runtime, request, wire, is_streamed):
    @function_tool(failure_error_function=None)
    async def ask() -> str:
        if not is_streamed:
            return (await model.get_response(*ASKED, **UNSET)).output[0].content[0].text
        async for event in model.stream_response(*ASKED, **UNSET):
            if event.type == "response.completed":
                return event.response.output[0].content[0].text
        return "no end"

    with scripted(wire, one=[[("ask", {})], "RESULTS"], helper=["helped"]) as server:
        model, key = model_at(server.url, wire), request.node.name
        durable = Durable(server.agent("one", tools=[ask]), runtime=runtime, price=Price(1e6, 1e6))
        assert [durable.run_sync("go", key=key).final_output for _ in range(2)] == ["helped"] * 2
        usage = runtime.get(key).usage
        assert (usage.tokens, usage.cost, len(server.received)) == (39, 39, 3)


class Passing(Model):
    def __init__(self, inner):
        self.inner = inner

    async def get_response(self, *args, **kwargs):
        return await self.inner.get_response(*args, **kwargs)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize(("way", "tokens"), [("spare", 39), ("passing", 39), ("step", 1026)])
def test_one_of_the_calls_around_a_request_is_counted(runtime, request, way, tokens):
    async def send():
        return (await model.get_response(*ASKED, **UNSET)).output[0].content[0].text

    @function_tool(failure_error_function=None)
    async def ask() -> str:
        return await (step(send, usage=lambda _: Usage(input_tokens=1000)) if way == "step" else send())

    with scripted(Chat, one=[[("ask", {})], "RESULTS"], helper=["helped"]) as server:
        model, key = model_at(server.url, Chat), request.node.name
        if way == "spare":
            model.spare = Passing(None)
        elif way == "passing":
            model = Passing(model)
        durable = Durable(server.agent("one", tools=[ask]), runtime=runtime)
        assert durable.run_sync("go", key=key).final_output == "helped"
        assert runtime.get(key).usage.tokens == tokens
