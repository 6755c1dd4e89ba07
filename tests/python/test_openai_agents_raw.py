"""A request that a run's code makes on a `Model` itself counts toward the run."""

import pytest
from agentgpu.integrations.openai_agents import Durable
from agentgpu.models import Price
from agents import ModelSettings, ModelTracing, function_tool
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
