"""Agents in the styles of Pydantic AI's manual do the same without the adapter, with it, and in a replay."""

import asyncio
import dataclasses
import datetime
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pydantic
import pydantic_site
import pytest
from mcp.server.mcpserver import MCPServer
from pydantic_ai import (
    Agent,
    BinaryImage,
    CallDeferred,
    DeferredToolRequests,
    FunctionToolset,
    ModelRetry,
    NativeOutput,
    RunContext,
    TextOutput,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability, Capability, CapabilityState, Hooks, ProcessHistory
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.toolsets import CombinedToolset
from pydantic_site import Wire, model_at, pay

site = pydantic_site.site
PATTERNS = []


def pattern(function):
    """It is given the site and `wrap`, and returns an agent and a function that gives a run's arguments."""
    PATTERNS.append(function)
    return function


class City(pydantic.BaseModel):
    name: str
    founded: datetime.date


@dataclass
class Basket:
    owner: str
    items: list[str] = field(default_factory=list)
    tags: set[str] = field(default_factory=set)
    total: int = 0


@pattern
def typed_output_with_a_validator(site, wrap):
    site.says(*([("final_result", {"name": name, "founded": "1147-10-25"})] for name in ("lisbon", "Lisbon")))
    agent = Agent(site.model, output_type=City)

    @agent.output_validator
    def capitalised(city: City) -> City:
        if not city.name.istitle():
            raise ModelRetry("Use a capital letter.")
        return city

    return agent, dict


@pattern
def native_output(site, wrap):
    site.says(lambda _: Wire.reply('{"name": "Porto", "founded": "1123-01-01"}'))
    return Agent(site.model, output_type=NativeOutput(City)), dict


@pattern
def deps_that_parallel_tools_change(site, wrap):
    site.says([("add", {"item": "tea"}), ("add", {"item": "jam"}), ("tag", {})], [("count", {})], "{}")
    agent = Agent(site.model, deps_type=Basket)

    @agent.instructions
    def greet(ctx: RunContext[Basket]) -> str:
        return f"{ctx.deps.owner} has {sorted(ctx.deps.items)} for {ctx.deps.total}, {sorted(ctx.deps.tags)}"

    @agent.tool
    async def add(ctx: RunContext[Basket], item: str):
        site.deeds.append("add")
        ctx.deps.items.append(item)
        await asyncio.sleep(0)
        ctx.deps.total += 3

    @agent.tool
    async def tag(ctx: RunContext[Basket]):
        ctx.deps.tags |= {"gift", "urgent"}
        ctx.metadata["tagged"] = True
        raise ModelRetry("Tagged, but try another way.")

    @agent.tool
    def count(ctx: RunContext[Basket]) -> int:
        return ctx.deps.total

    return agent, lambda: {"deps": Basket("Ann"), "metadata": {"tagged": False}}


@pattern
def rich_tool_results_and_prompts(site, wrap):
    site.says([("look", {}), ("cities", {}), ("mixed", {}), ("picture", {})], "{}")
    image = BinaryImage(b"\x89PNG\xff", media_type="image/png")
    lisbon = City(name="Lisbon", founded=datetime.date(1147, 10, 25))
    hooks = Hooks()

    @hooks.on.after_tool_execute
    async def shorten(ctx, *, call, tool_def, args, result):
        return [city.founded.year for city in result] if call.tool_name == "cities" else result

    agent = Agent(site.model, capabilities=[hooks])
    agent.tool_plain(name="look")(lambda: ToolReturn("seen", content=["Here:", image], metadata={"n": 1}))
    agent.tool_plain(name="cities")(lambda: [lisbon, lisbon])
    agent.tool_plain(name="mixed")(lambda: {"city": lisbon, "at": (1, 2.5), "raw": b"\xff"})
    agent.tool_plain(name="picture")(lambda: image)
    return agent, lambda: {"user_prompt": ["go", image]}


@pattern
def delegation(site, wrap):
    site.says([("ask", {}), ("ask", {})], "{}", help=[pay(2), "{}"])
    helper, agent = wrap(site.agent()), Agent(site.model)

    @agent.tool
    async def ask(ctx: RunContext) -> str:
        return (await helper.run("help", usage=ctx.usage)).output

    return agent, dict


@pattern
def a_handoff_in_an_output_function(site, wrap):
    city = {"name": "Faro", "founded": "1249-03-27"}
    site.says(*([("final_result", {"task": task})] for task in ("", "help")), help=[[("final_result", city)]])
    helper = wrap(Agent(site.model, output_type=City))

    async def hand_off(ctx: RunContext, task: str) -> City:
        site.deeds.append(task)
        if not task:
            raise ModelRetry("Name the task.")
        return (await helper.run(task, usage=ctx.usage)).output

    return Agent(site.model, output_type=hand_off), dict


@pattern
def text_output_and_a_processed_history(site, wrap):
    site.says("unused", "red green")

    def note(messages):
        return [ModelRequest([UserPromptPart("go")], instructions="Shortened."), *messages[1:]]

    def words(text: str) -> list[str]:
        return text.split()

    def arguments():
        history = [ModelRequest([UserPromptPart("go")]), ModelResponse([TextPart("Which colours?")])]
        return {"user_prompt": "these", "message_history": history, "model_settings": {"temperature": 0.5}}

    return Agent(site.model, output_type=TextOutput(words), capabilities=[ProcessHistory(note)]), arguments


@pattern
def composed_and_dynamic_toolsets(site, wrap):
    site.says([("shop_stock", {}), ("late", {})], "{}")
    shop, late = FunctionToolset(), FunctionToolset()
    shop.add_function(lambda: site.deeds.append("stock") or 4, name="stock")
    late.add_function(lambda: site.deeds.append("late") or "here", name="late")
    return Agent(site.model, toolsets=[shop.prefixed("shop"), lambda _: late]), dict


@pattern
def an_mcp_server(site, wrap):
    site.says([("square", {"n": 7})], "{}")
    server = MCPServer("sums")

    @server.tool()
    def square(n: int) -> int:
        site.deeds.append(n)
        return n * n

    return Agent(site.model, toolsets=[MCPToolset(server)]), dict


@pattern
def a_fallback_model(site, wrap):
    site.says(lambda body: Wire.error(404) if body["model"] == "gone" else Wire.reply("from the second"))
    return Agent(FallbackModel(model_at(site.server.url, "gone"), site.model)), dict


@pattern
def an_external_tool(site, wrap):
    site.says([("render", {}), *pay(1)])
    agent = site.agent(output_type=[str, DeferredToolRequests])

    @agent.tool_plain
    def render():
        site.deeds.append(0)
        raise CallDeferred({"job": 17})

    return agent, dict


@pattern
def a_tool_that_steers_the_run(site, wrap):
    site.says([("steer", {})], [("secret", {})], "{}")
    hidden = Capability(id="hidden", description="More tools.", defer_loading=True)
    hidden.tool_plain(name="secret")(lambda: "found")
    agent = Agent(site.model, capabilities=[hidden])

    @agent.tool
    def steer(ctx: RunContext):
        site.deeds.append("steer")
        ctx.enqueue("Be brief.")
        ctx.enqueue(UserPromptPart("Be kind."))
        ctx.load_capability("hidden")

    return agent, dict


@dataclass
class Notes(AbstractCapability[Any]):
    """Its wrapper adds a tool, which changes its state."""

    deeds: list

    @dataclass
    class Kept:
        lines: list[str] = field(default_factory=list)

    kept: ClassVar[CapabilityState[Kept]] = CapabilityState(Kept, tool_access="copy")

    def get_instructions(self):
        return lambda ctx: f"Notes: {self.kept(ctx).lines}"

    def get_wrapper_toolset(self, toolset):
        def note(ctx: RunContext, line: str):
            self.deeds.append(line)
            self.kept(ctx).lines.append(line)

        return CombinedToolset([toolset, FunctionToolset([note])])


@pattern
def a_capability_with_state_and_tools(site, wrap):
    site.says([("note", {"line": "a"})], [("load_capability", {"id": "more"})], pay(1), "{}")
    more = Capability(id="more", description="More.", instructions="Pay once.", defer_loading=True)
    return site.agent(capabilities=[Notes(site.deeds), more]), dict


def outline(result):
    """What the caller can see, but for times and ids."""

    def of(part):
        if isinstance(part, ToolReturnPart):
            return part.tool_name, part.model_response_str(), part.files, part.outcome, part.metadata
        return part.part_kind, getattr(part, "content", None), getattr(part, "args", None)

    messages = [(getattr(one, "instructions", ""), [*map(of, one.parts)]) for one in result.all_messages()]
    return result.output, result.usage, result.metadata, messages


async def whole(agent, **arguments):
    return await agent.run(**{"user_prompt": "go"} | arguments)


async def streamed(agent, **arguments):
    async with agent.run_stream_events(**{"user_prompt": "go"} | arguments) as events:
        return [one async for one in events][-1].result


@pytest.mark.parametrize("run", [whole, streamed])
@pytest.mark.parametrize("build", PATTERNS)
def test_an_agent_does_the_same_with_the_adapter(site, build, run):
    async def observe(wrap, **options):
        site.server.received.clear()
        site.deeds.clear()
        agent, arguments = build(site, wrap)
        given = arguments()
        result = await run(wrap(agent), **given, **options)
        deps = dataclasses.asdict(given["deps"]) if "deps" in given else {}
        deps = {name: sorted(one) if isinstance(one, list) else one for name, one in deps.items()}
        sent = sorted(repr(one.body) for one in site.server.received)
        return (outline(result), deps), sent, sorted(site.deeds, key=repr)

    async def main():
        usual = await observe(lambda agent: agent)
        assert await observe(site.durable, key=site.key) == usual
        assert await observe(site.durable, key=site.key) == (usual[0], [], [])

    asyncio.run(main())
