"""Approvals of the tools of a Pydantic AI agent."""

from concurrent.futures import ThreadPoolExecutor

import pydantic_site
import pytest
from agentgpu import InvalidError
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
)
from pydantic_ai.capabilities import Capability
from pydantic_site import Order, pay, waiting
from scripted import PATIENCE_S

site = pydantic_site.site


def test_approvals_take_edits_and_denials(site):
    site.says(pay(5) + pay(500) + pay(900), "{}")
    agent = site.durable(tools={"pay": {"needs_approval": lambda euros: euros > 100}})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run_sync, "go", key=site.key)
        low, high = sorted(waiting(site.runtime, site.key, 2), key=lambda one: one.arguments["euros"])
        assert low.arguments == {"euros": 500, "to": "Ann"}
        with pytest.raises(InvalidError):
            low.approve(arguments={"euros": "many"})
        assert low.approve(arguments={"euros": 50}) and high.deny("Too much.")
        result = running.result(PATIENCE_S)
    assert result.output.startswith("paid 5 to Ann | paid 50 to Ann | ") and "Too much." in result.output
    assert [one.outcome for one in result.all_messages()[2].parts] == ["success", "success", "denied"]
    assert sorted(site.deeds) == [5, 50]


def test_an_edit_reaches_a_tool_whose_one_parameter_is_a_model(site):
    site.says([("buy", {"item": "tea", "count": 90})], "{}")

    def buy(order: Order):
        return f"{order.count} {order.item}"

    agent = site.durable(Agent(site.model, tools=[buy]), tools={"buy": {"needs_approval": True}})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run_sync, "go", key=site.key)
        (approval,) = waiting(site.runtime, site.key)
        assert approval.arguments == {"item": "tea", "count": 90} and approval.approve(arguments={"count": 9})
        assert running.result(PATIENCE_S).output == "9 tea"


@pytest.mark.parametrize("options", [{}, {"needs_approval": True}])
def test_the_frameworks_own_marks_lead_to_our_approvals(site, options):
    site.says([("marked", {"euros": 1}), ("marked", {"euros": 2}), ("raising", {})], "{}")
    agent = Agent(site.model)

    @agent.tool_plain(requires_approval=True)
    def marked(euros: int):
        site.deeds.append(euros)
        return euros

    @agent.tool
    def raising(ctx: RunContext):
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "costly"})
        return "raised"

    agent = site.durable(agent, tools={"marked": options})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run_sync, "go", key=site.key)
        asked = {one.arguments.get("euros"): one for one in waiting(site.runtime, site.key, 3)}
        assert not site.deeds
        assert asked[1].approve(arguments={"euros": 7}) and asked[2].deny("No.") and asked[None].approve()
        output = running.result(PATIENCE_S).output
    assert output.startswith("7 | ") and output.endswith("No. | raised")
    assert agent.run_sync("go", key=site.key).output == output and site.deeds == [7]


def test_a_capabilitys_tool_takes_options_too(site):
    site.says([("wire", {})], "{}")
    bank = Capability(id="bank")
    bank.tool_plain(name="wire")(lambda: site.deeds.append("wired"))
    agent = site.durable(
        site.agent(capabilities=[bank]), tools={"wire": {"needs_approval": True}}, approver=lambda _: False
    )
    assert "denied" in agent.run_sync("go").output and not site.deeds


def test_an_agent_that_returns_its_requests_still_does_unless_it_has_an_approver(site):
    site.says([("marked", {})], "{}")
    plain = Agent(site.model, output_type=[str, DeferredToolRequests])
    plain.tool_plain(name="marked", requires_approval=True)(lambda: "ran")
    agent = site.durable(plain)
    first = agent.run_sync("go")
    results = DeferredToolResults(approvals={first.output.approvals[0].tool_call_id: True})
    assert agent.run_sync(message_history=first.all_messages(), deferred_tool_results=results).output == "ran"
    assert site.durable(plain, approver=lambda _: True).run_sync("go").output == "ran"
