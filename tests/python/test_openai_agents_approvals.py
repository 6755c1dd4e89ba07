"""Approvals of each kind of tool, and what an approver's edits and denials become."""

import asyncio
import json
from functools import partial
from typing import Annotated

import agents
import openai
import pydantic
import pytest
from agentgpu.integrations.openai_agents import Durable
from agents import function_tool
from scripted import until
from test_openai_agents_script import FAST, Items, add, in_turn, model_at, scripted

CHANGED = "The user changed these arguments before approving: "


@pytest.fixture
def key(request):
    return request.node.name


@function_tool(needs_approval=lambda _, arguments, __: arguments["euros"] == 500)
def refund(euros: int) -> str:
    return f"paid {euros}"


@pytest.mark.parametrize(
    ("euros", "answer", "shown"),
    [
        (5, None, "paid 5"),
        (500, lambda one: one.approve(), "paid 500"),
        (500, lambda one: one.approve(arguments={"euros": 7}), 'approving: {"euros": 7}\npaid 7'),
        (500, lambda one: one.deny("Too much."), "Their reason: Too much."),
        ("500", lambda one: one.deny(), "so it was not run."),
    ],
)
def test_the_sdks_needs_approval_waits_in_the_daemon(runtime, key, euros, answer, shown):
    async def main(server):
        durable = Durable(server.agent("one", tools=[refund]), runtime=runtime)
        task = asyncio.create_task(durable.run("go", key=key))
        if answer:
            (approval,) = await asyncio.to_thread(until, lambda: runtime.approvals(key))
            assert approval.arguments == {"euros": euros}
            await asyncio.to_thread(answer, approval)
        return await task, await durable.run("go", key=key)

    with scripted(one=[[("refund", {"euros": euros})], "RESULTS"]) as server:
        result, replayed = asyncio.run(main(server))
    assert result.final_output.endswith(shown) and not result.interruptions
    assert replayed.to_input_list() == result.to_input_list()


def test_options_and_agent_tools_ask_too_and_a_denial_is_formatted(runtime):
    asked = []
    calls = [
        ("add", {"a": 1, "b": 2}),
        ("add", {"a": 9, "b": 2}),
        ("two", {"input": "x"}),
        ("three", {"input": "x"}),
    ]
    with scripted(one=[calls, "RESULTS"], two=["zwei"]) as server:
        helpers = [server.agent(name).as_tool(name, "", needs_approval=True) for name in ("two", "three")]
        durable = Durable(
            server.agent("one", tools=[add, *helpers]),
            runtime=runtime,
            tools={"add": {"needs_approval": lambda a: a > 5}},
            approver=lambda one: asked.append(one.tool) or one.tool == "two",
        )
        result = durable.run_sync("go", run_config={"tool_error_formatter": lambda about: about.kind})
    assert result.final_output == "3 | approval_rejected | zwei | approval_rejected"
    assert sorted(asked) == ["add", "three", "two"]


def test_a_tool_with_an_output_schema_can_be_denied_and_can_fail(runtime, key):
    class Total(pydantic.BaseModel):
        euros: int

    @function_tool(output_type=Total, needs_approval=lambda _, arguments, __: arguments["euros"] == 2)
    def total(euros: int) -> Total:
        return Total(euros=1 // euros)

    with scripted(one=[[("total", {"euros": n}) for n in range(3)], "RESULTS"]) as server:
        durable = Durable(server.agent("one", tools=[total]), runtime=runtime, approver=lambda _: False)
        result, replayed = (durable.run_sync("go", key=key) for _ in range(2))
    failed, done, denied = result.final_output.split(" | ")
    assert "error occurred" in failed and done == '{"euros":1}' and "denied" in denied
    assert replayed.to_input_list() == result.to_input_list()


def test_shell_patch_and_custom_tools_are_steps_that_can_need_approval(runtime, key):
    done = []

    class Editor:
        def create_file(self, operation):
            done.append(operation.path)
            return agents.ApplyPatchResult(output="created")

    def shell(request):
        done.append(request.data.action.commands)
        return "ran"

    patch = {"type": "create_file", "path": "a.txt", "diff": "+a"}
    calls = [
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "shell_call", "action": {"commands": ["other"]}},
        {"type": "apply_patch_call", "operation": patch},
        {"type": "custom_tool_call", "name": "note", "input": "hello"},
    ]
    items = [one | {"id": f"i{n}", "call_id": f"c{n}", "status": "completed"} for n, one in enumerate(calls)]
    tools = [
        agents.ShellTool(shell, needs_approval=lambda _, action, __: action.commands != ["ls"]),
        agents.ApplyPatchTool(Editor(), needs_approval=True),
        agents.CustomTool("note", "", lambda _, text: done.append(text) or "noted"),
    ]
    with scripted(one=[in_turn(Items.reply(before=items), Items.reply("ok"))]) as server:
        agent = server.agent("one", tools=tools)
        durable = Durable(agent, runtime=runtime, approver=lambda one: one.tool == "apply_patch")
        result, replayed = (durable.run_sync("go", key=key) for _ in range(2))
        assert "denied" in str(Items.results(server.last))
    assert sorted(map(str, done)) == ["['ls']", "a.txt", "hello"]
    assert replayed.to_input_list() == result.to_input_list()


def test_a_hosted_mcp_server_asks_through_the_daemon_and_its_requests_are_not_repeated(runtime):
    asks = {
        "type": "mcp_approval_request",
        "id": "r1",
        "name": "wipe",
        "arguments": "{}",
        "server_label": "s",
    }
    script = in_turn(Items.reply(before=[asks]), Items.error(500), Items.reply("unused"))
    with scripted(one=[script]) as server:
        hosted = agents.HostedMCPTool({"type": "mcp", "server_label": "s", "server_url": server.url})
        agent = server.agent("one", tools=[hosted])
        with pytest.raises(openai.InternalServerError):
            Durable(agent, runtime=runtime, limits=FAST, approver=lambda one: one.tool != "wipe").run_sync(
                "go"
            )
        assert len(server.received) == 2 and server.last["input"][-1]["approve"] is False


def test_a_call_asks_whenever_the_sdk_would(runtime):
    def plain(euros: int, note: str = "") -> str:
        return "paid"

    def doubled(euros: Annotated[int, pydantic.AfterValidator(lambda euros: 2 * euros)]) -> str:
        return "paid"

    tools = [function_tool(one, needs_approval=lambda *_: False) for one in (plain, doubled)]
    tools += agents.tool_namespace(name="bank", description="Banking.", tools=tools[:1])
    calls = [("plain", {"euros": 1, "note": ""}), ("plain", {"euros": 2}), ("doubled", {"euros": 3})]
    calls += [("plain", {"euros": 4.0, "note": ""}), ("plain", {"euros": 5, "note": ""})]
    items = [
        {"type": "function_call", "call_id": f"c{n}", "name": name, "arguments": json.dumps(arguments)}
        for n, (name, arguments) in enumerate(calls)
    ]
    items[-1]["namespace"] = "bank"
    asked = []

    def respond(body):
        return Items.reply("done") if Items.results(body) else Items.reply(before=items)

    with scripted(one=[respond]) as server:
        usual = asyncio.run(agents.Runner.run(server.agent("one", tools=tools), "go")).interruptions
        agent = server.agent("one", tools=tools, model=model_at(server.url))
        Durable(agent, runtime=runtime, approver=lambda one: not asked.append(one)).run_sync("go")
    assert sorted(one.arguments["euros"] for one in asked) == [2, 3, 4]
    assert sorted(one.raw_item.call_id for one in usual) == ["c1", "c2", "c3"]


@pytest.mark.parametrize("kind", ["function", "agent"])
def test_input_guardrails_judge_an_approvers_edits(runtime, key, kind):
    done, verdicts = [], agents.ToolGuardrailFunctionOutput

    @agents.tool_input_guardrail
    def check(data):
        given = json.loads(data.context.tool_arguments)["input"]
        refusals = {"large": verdicts.reject_content("Too large."), "stolen": verdicts.raise_exception()}
        return refusals.get(given, verdicts.allow())

    def respond(body):
        return done.append(body["input"][0]["content"]) or Items.reply("paid")

    async def edited(durable, value):
        task = asyncio.create_task(durable.run("go", key=key + value))
        (approval,) = await asyncio.to_thread(until, lambda: runtime.approvals(key + value))
        await asyncio.to_thread(approval.approve, arguments={"input": value})
        result, replayed = await task, await durable.run("go", key=key + value)
        assert replayed.to_input_list() == result.to_input_list()
        return result.final_output

    async def main(durable):
        assert await edited(durable, "fair") == f'{CHANGED}{{"input": "fair"}}\npaid'
        assert await edited(durable, "large") == f'{CHANGED}{{"input": "large"}}\nToo large.'
        with pytest.raises(agents.ToolInputGuardrailTripwireTriggered):
            await edited(durable, "stolen")

    def pay(input: str) -> str:
        return done.append(input) or "paid"

    with scripted(one=[[("pay", {"input": "small"})], "RESULTS"], two=[respond]) as server:
        tool = function_tool(pay) if kind == "function" else server.agent("two").as_tool("pay", "")
        tool.needs_approval, tool.tool_input_guardrails = True, [check]
        asyncio.run(main(Durable(server.agent("one", tools=[tool]), runtime=runtime)))
    assert done == ["fair"]


def test_a_tools_hooks_wait_for_its_approval_and_see_the_edits(runtime, key):
    seen = []

    class Audit(agents.RunHooks):
        async def on_tool_start(self, run, agent, tool):
            seen.append(getattr(run, "tool_arguments", tool.name))

        async def on_tool_end(self, run, agent, tool, result):
            seen.append("end")

    async def main(durable):
        task = asyncio.create_task(durable.run("go", key=key, hooks=Audit()))
        waiting = await asyncio.to_thread(until, lambda: len(found := runtime.approvals(key)) == 3 and found)
        assert not seen
        for one in waiting:
            is_wanted = one.arguments.get("a") == 1
            await asyncio.to_thread(partial(one.approve, arguments={"b": 7}) if is_wanted else one.deny)
        await task
        await durable.run("go", key=key, hooks=Audit())

    shell = {
        "type": "shell_call",
        "action": {"commands": ["ls"]},
        "id": "i",
        "call_id": "s",
        "status": "completed",
    }
    calls = [(f"c{n}", "add", {"a": n, "b": 0}) for n in (1, 2)]
    with scripted(one=[in_turn(Items.reply(calls=calls, before=[shell]), Items.reply("ok"))]) as server:
        agent = server.agent("one", tools=[add, agents.ShellTool(print, needs_approval=True)])
        asyncio.run(main(Durable(agent, runtime=runtime, tools={"add": {"needs_approval": True}})))
    assert seen == ['{"a": 1, "b": 7}', "end"]
