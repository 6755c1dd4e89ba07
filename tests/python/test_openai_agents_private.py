"""The names that the SDK keeps for itself and the adapter needs: each is there, and its loss is safe."""

import agents
import pytest
from agentgpu import Limits
from agentgpu.errors import InvalidError
from agentgpu.integrations.openai_agents import Durable, _checks, _models, _responses
from agents import Agent
from openai.types.responses import Response, ResponseCompletedEvent
from test_openai_agents_script import Chat, Items, model_at, scripted


def test_a_handoff_whose_agent_is_hidden_is_refused(monkeypatch):
    second = Agent("second")
    first = Agent("first", handoffs=[agents.handoff(second, on_handoff=lambda _: None)])
    assert _checks.reachable(first) == [first, second]
    monkeypatch.setattr(agents.Handoff, "_agent_ref", property(lambda _: None, lambda *_: None))
    with pytest.raises(InvalidError, match="`on_handoff` again"):
        Durable(first)
    assert Durable(Agent("first", handoffs=[second])).agent.handoffs == [second]


def test_an_agent_tool_whose_agent_is_hidden_is_checked_when_it_runs(runtime, monkeypatch):
    with scripted(one=[[("two", {"input": "x"})], "RESULTS"]) as server:
        second = server.agent("two", tools=[agents.LocalShellTool(print)])
        tool = second.as_tool("two", "")
        assert _checks.target_of(tool) is second
        monkeypatch.setattr(_checks, "target_of", lambda _: None)
        result = Durable(server.agent("one", tools=[tool]), runtime=runtime).run_sync("go")
    assert "error" in result.final_output and len(server.received) == 2


@pytest.mark.parametrize("wire", [Items, Chat])
def test_a_model_whose_address_is_hidden_has_no_price(wire):
    model = model_at("http://127.0.0.1/v1/", wire, "gpt-4o")
    assert _models.name_and_url(model) == ("gpt-4o", "http://127.0.0.1/v1/")
    del model._client
    with pytest.raises(InvalidError, match="price"):
        Durable(Agent("one", model=model), limits=Limits(cost=1))


@pytest.mark.skipif(not hasattr(agents.Model, "with_turn_decision"), reason="its models make no decisions")
def test_a_stream_is_refused_if_a_models_decision_cannot_be_read(monkeypatch):
    event = ResponseCompletedEvent.model_construct(
        type="response.completed", response=Response.construct(output=[])
    )
    record = _responses.dump_final(agents.Model.with_turn_decision(event, end_turn=False))
    assert _responses.dump_final(_responses.load_events(record)[-1])["end_turn"] is False
    monkeypatch.setattr(agents.Model, "with_turn_decision", lambda event, **_: event)
    with pytest.raises(InvalidError, match="ends its turn"):
        Durable(Agent("one")).run_streamed("go")


def test_the_method_that_the_adapters_model_overrides_is_the_sdks():
    if not hasattr(agents.Model, "get_live_input_mode"):
        pytest.skip("this version counts a turn without asking the model")
    assert callable(agents.Model._reports_dispatch)
