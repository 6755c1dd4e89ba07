"""Agents in the patterns of the SDK's manual do the same with the adapter, without it, and in a replay."""

import asyncio
import sys
from dataclasses import dataclass, field

import agents
import pytest
from agentgpu.integrations.openai_agents import Durable
from agents import GuardrailFunctionOutput, RunContextWrapper, Runner, function_tool, handoff
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI
from pydantic import BaseModel
from test_openai_agents_script import ADDING, Chat, Items, add, scripted

PATTERNS = []


def pattern(**scripts):
    """The function gives an agent and the options of its run."""

    def register(function):
        PATTERNS.append(pytest.param(function, scripts, id=function.__name__))

    return register


class Forecast(BaseModel):
    city: str
    degrees: int


@dataclass
class Trip:
    traveller: str
    seats: list[str] = field(default_factory=list)
    flight: str | None = None


@pattern(one=[[("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})], [("add", {"a": 3, "b": 7})], "RESULTS"])
def parallel_tools(server):
    return server.agent("one", tools=[add], model_settings=agents.ModelSettings(tool_choice="required")), {}


@pattern(one=[[("look", {"city": "Oslo"})], '{"city": "Oslo", "degrees": 4}'])
def typed_output(server):
    @function_tool
    async def look(city: str) -> list[Forecast]:
        return [Forecast(city=city, degrees=4)]

    return server.agent("one", tools=[look], output_type=Forecast), {}


@pattern(one=[[("book", {"seat": "3A"})], [("book", {"seat": "3B"})], "RESULTS"])
def context_and_dynamic_instructions(server):
    @function_tool(is_enabled=lambda run, _: len(run.context.seats) < 2)
    def book(run: RunContextWrapper[Trip], seat: str) -> str:
        run.context.seats.append(seat)
        return f"{run.context.traveller} has {run.context.seats}"

    agent = server.agent("one", tools=[book], instructions=lambda run, _: f"one {run.context}")
    return agent, {"context": Trip("Ada")}


@pattern(
    one=[[("transfer_to_two", {})], "unused"],
    two=[[("add", {"a": 1, "b": 2})], [("transfer_to_three", {})], "unused"],
    three=["RESULTS"],
)
def handoffs_in_a_circle(server):
    one, two, three = server.agent("one"), server.agent("two", tools=[add]), server.agent("three")
    one.handoffs, two.handoffs, three.handoffs = [two], [one, three], [one]
    return one, {}


@pattern(
    one=[*ADDING[:1], [("transfer_to_two", {"city": "Rome", "degrees": 9})], "unused"], two=["[RESULTS]"]
)
def handoff_with_input_and_filter(server):
    def note(run, forecast):
        run.context.seats.append(forecast.city)
        run.context.flight = "AZ1"

    two = server.agent("two", instructions=lambda run, _: f"two {run.context}")
    to_two = handoff(two, on_handoff=note, input_type=Forecast, input_filter=remove_all_tools)
    return server.agent("one", tools=[add], handoffs=[to_two]), {"context": Trip("Ada")}


@pattern(
    one=[[("two", {"input": "a"}), ("two", {"input": "b"}), ("three", {"input": "c"})], "RESULTS"],
    two=ADDING,
    three=["drei"],
)
def agents_as_tools(server):
    async def shout(result):
        return f"{result.last_agent.name}: {result.final_output.upper()}"

    two = server.agent("two", tools=[add]).as_tool("two", "")
    three = server.agent("three").as_tool(
        "three", "", custom_output_extractor=shout, on_stream=lambda _: None
    )
    return server.agent("one", tools=[two, three]), {}


@pattern(one=[[("consult", {})], "RESULTS"], two=ADDING)
def runner_inside_a_tool(server):
    @function_tool
    async def consult() -> str:
        runs = (Runner.run(server.agent("two", tools=[add]), prompt) for prompt in "ab")
        return str([one.final_output for one in await asyncio.gather(*runs)])

    return server.agent("one", tools=[consult]), {}


@pattern(one=ADDING, judge=['{"city": "none", "degrees": 0}'])
def guardrails_with_an_agent(server):
    judge = server.agent("judge", output_type=Forecast)

    async def check(run, agent, text):
        verdict = (await Runner.run(judge, text, context=run.context)).final_output
        return GuardrailFunctionOutput(verdict, verdict.degrees > 0)

    guards = {"input_guardrails": [agents.input_guardrail(check)]}
    return server.agent("one", tools=[add], output_guardrails=[agents.output_guardrail(check)], **guards), {}


@pattern(
    one=[[("echo", {"text": "rude"}), ("echo", {"text": "secret"}), ("echo", {"text": "hi"})], "RESULTS"]
)
def tool_guardrails(server):
    def unless(is_bad):
        verdicts = agents.ToolGuardrailFunctionOutput
        return lambda data: verdicts.reject_content("held back") if is_bad(data) else verdicts.allow()

    before = agents.ToolInputGuardrail(unless(lambda data: "rude" in data.context.tool_arguments))
    after = agents.ToolOutputGuardrail(unless(lambda data: data.output == "secret"))

    @function_tool(tool_input_guardrails=[before], tool_output_guardrails=[after])
    def echo(text: str) -> str:
        return text

    return server.agent("one", tools=[echo]), {}


@pattern(one=[[("plan", {})], "unused"])
def a_tools_value_as_the_output(server):
    @function_tool
    def plan() -> Trip:
        return Trip("Ada", ["1A"])

    return server.agent("one", tools=[plan], tool_use_behavior="stop_on_first_tool", output_type=Trip), {}


@pattern(one=[[("fail", {}), ("explain", {}), ("add", {"a": "x"}), ("hang", {})], "RESULTS"])
def tools_that_fail(server):
    def fail() -> str:
        raise KeyError("gone")

    @function_tool(timeout=0.01)
    async def hang() -> str:
        await asyncio.Future()

    explain = function_tool(
        fail, name_override="explain", failure_error_function=lambda _, error: repr(error)
    )
    return server.agent("one", tools=[function_tool(fail), explain, add, hang]), {}


@pattern(one=[[("draw", {}), ("raw", {"n": 1})], "RESULTS"])
def images_and_a_tool_made_by_hand(server):
    @function_tool
    def draw() -> list:
        return [
            agents.ToolOutputText(text="a dot"),
            agents.ToolOutputImage(image_url="data:image/png;base64,AA=="),
        ]

    async def invoke(context, text):
        return f"{context.tool_name} {text}"

    raw = agents.FunctionTool("raw", "", {"type": "object", "properties": {"n": {"type": "integer"}}}, invoke)
    return server.agent("one", tools=[draw, raw]), {}


@pattern(one=[ADDING[0], ADDING[0], "unused"])
def a_provider_and_an_error_handler(server):
    client = AsyncOpenAI(base_url=server.url, api_key="none")
    models = agents.OpenAIProvider(openai_client=client, use_responses=server.wire is Items)
    options = {"run_config": agents.RunConfig(model_provider=models), "max_turns": 1}
    agent = server.agent("one", tools=[add], model="gpt-5")
    return agent, options | {"error_handlers": {"max_turns": lambda _: "too long"}}


@pattern(one=ADDING)
def a_session(server):
    return server.agent("one", tools=[add]), {"session": agents.SQLiteSession("chat")}


async def observed(start, is_streamed, options):
    """All that a caller can see of a run."""
    result, events = start(**options), []
    if is_streamed:
        async for event in result.stream_events():
            if event.type != "raw_response_event":
                events.append(getattr(event, "name", None) or event.new_agent.name)
    else:
        result = await result
    usage = result.context_wrapper.usage
    return {
        "output": result.final_output,
        "items": result.to_input_list(),
        "values": [getattr(item, "output", None) for item in result.new_items],
        "agents": [one.name for one in (result.last_agent, *(item.agent for item in result.new_items))],
        "context": result.context_wrapper.context,
        "usage": (usage.requests, usage.total_tokens),
        "guardrails": [one.output.output_info for one in result.input_guardrail_results],
        "events": events,
    }


@pytest.mark.parametrize(("wire", "is_streamed"), [(Items, False), (Chat, True)], ids=["whole", "streamed"])
@pytest.mark.parametrize(("build", "scripts"), PATTERNS)
def test_the_same_with_and_without_the_adapter(runtime, request, build, scripts, wire, is_streamed):
    method = "run_streamed" if is_streamed else "run"

    async def run(server, key):
        agent, options = build(server)
        durable = Durable(agent, runtime=runtime)

        def start(**given):
            return (
                getattr(durable, method)("go", key=key, **given)
                if key
                else getattr(Runner, method)(agent, "go", **given)
            )

        seen = await observed(start, is_streamed, options)
        sent, server.received = sorted(repr(one.body) for one in server.received), []
        return seen, sent, "session" in options and await options["session"].get_items()

    async def main():
        with scripted(wire, **scripts) as server:
            plain = await run(server, None)
            assert await run(server, request.node.name) == plain
            seen, sent, _ = await run(server, request.node.name)
            assert (seen, sent) == (plain[0], [])

    asyncio.run(main())


SERVER = """
from mcp.server.mcpserver import MCPServer

server, calls = MCPServer("counter", log_level="WARNING"), []

@server.tool()
def count(name: str) -> str:
    calls.append(name)
    return str(calls)

server.run()
"""


def test_an_mcp_servers_tools_are_steps_and_its_approvals_are_ours(runtime):
    asked = []

    async def main():
        command = {"command": sys.executable, "args": ["-c", SERVER]}
        with scripted(one=[[("count", {"name": "a"})], "RESULTS"]) as server:
            async with MCPServerStdio(
                command, require_approval="always", client_session_timeout_seconds=60
            ) as mcp:
                agent = server.agent("one", mcp_servers=[mcp])
                durable = Durable(agent, runtime=runtime, approver=lambda one: asked.append(one.tool) or True)
                return [
                    (await durable.run("go", key=key)).final_output for key in ("mcp-1", "mcp-1", "mcp-2")
                ]

    first, again, second = asyncio.run(main())
    assert "['a']" in first and again == first and "['a', 'a']" in second
    assert asked == ["count", "count"]
