"""A replay has each callback's change to the context once, although a tool beside it has stored it too."""

import asyncio
import json

import agents
import pytest
from agentgpu.errors import InvalidError
from agentgpu.integrations.openai_agents import Durable
from agents import GuardrailFunctionOutput, RunContextWrapper, Runner, function_tool
from agents.mcp import MCPServer
from agents.run import ModelInputData
from provider_server import HANG
from scripted import until
from shared_state import Tally, live_and_replayed
from test_openai_agents_script import ADDING, Items, add, in_turn, model_at, scripted

ALLOW = agents.ToolGuardrailFunctionOutput.allow()
PASS = GuardrailFunctionOutput(None, False)


@pytest.fixture
def replayed(runtime, request):
    """Runs an agent and replays it. Gives the one log that both contexts must have."""

    def run_twice(agent, **options):
        durable, results = Durable(agent, runtime=runtime, approver=lambda _: False), []

        def run(context):
            results.append(durable.run_sync("go", key=request.node.name, context=context, **options))

        live, again = live_and_replayed(run)
        assert again == live and results[1].to_input_list() == results[0].to_input_list()
        return live.log

    return run_twice


def noting(line, value=None):
    """A callback whose first argument is the context's wrapper."""
    return lambda run, *_: run.context.add(line) or value


def beside_slow(server, tool):
    """An agent whose `slow` runs from the other tool's first callback to its last."""
    has_begun, has_ended, extract = asyncio.Event(), asyncio.Event(), tool.custom_data_extractor

    @function_tool
    async def slow(run: RunContextWrapper[Tally]) -> str:
        has_begun.set()
        await has_ended.wait()
        run.context.add("slow")
        return "ok"

    async def begin(_):
        await has_begun.wait()
        return ALLOW

    tool.tool_input_guardrails = [agents.ToolInputGuardrail(begin), *(tool.tool_input_guardrails or ())]
    tool.custom_data_extractor = lambda about: has_ended.set() or (extract and extract(about))
    return server.agent("one", tools=[slow, tool])


BOTH = [[("slow", {}), ("other", {"input": "x"})], "RESULTS"]


class Listing(MCPServer):
    name = "listing"
    tool_filter = staticmethod(noting("tool_filter"))
    connect = cleanup = call_tool = list_prompts = get_prompt = None

    async def list_tools(self, run_context=None, agent=None):
        return self.tool_filter(run_context) or []


@pytest.mark.parametrize("on_stream", [None, id])
def test_each_callback_of_a_sub_agent(replayed, on_stream):
    def filter_input(data):
        return data.context.add("model filter") or data.model_data

    def filter_handoff(data):
        return data.run_context.context.add("handoff filter") or data

    async def extract(result):
        return result.context_wrapper.context.add("extractor") or result.final_output

    async def choose(run, _):
        return run.context.add("own handoff") or last

    def fail(run):
        raise KeyError

    class Subclass(agents.Agent):
        async def get_system_prompt(self, run):
            return run.context.add("get_system_prompt") or "last"

    class Session(agents.SQLiteSession):
        async def get_items(self, limit=None, *, wrapper=None):
            return wrapper.context.add("session") or []

        async def add_items(self, items=None, *, wrapper=None):
            pass

        pop_item = clear_session = add_items

    rounds = [("add", {"a": 1, "b": 2})], [("broken", {})], [("three", {})]
    with scripted(one=BOTH, two=[*rounds, ""], three=[[("last", {})], ""], last=["end"]) as server:
        check = agents.OutputGuardrail(noting("output guardrail", PASS))
        last = Subclass("last", model=model_at(server.url), output_guardrails=[check])
        three = server.agent("three", handoffs=[agents.Handoff("last", "", {}, choose, "last")])
        handoffs = [
            agents.handoff(
                three, "three", input_filter=filter_handoff, is_enabled=noting("handoff is_enabled", True)
            ),
            agents.handoff(
                three, "broken", on_handoff=fail, failure_error_function=noting("no handoff", "no")
            ),
        ]
        two = server.agent(
            "two",
            instructions=noting("instructions", "two"),
            prompt=lambda data: data.context.context.add("prompt") or {"id": "p"},
            tools=[function_tool(add.__wrapped__, is_enabled=noting("is_enabled", True))],
            mcp_servers=[Listing()],
            handoffs=handoffs,
            input_guardrails=[agents.InputGuardrail(noting("input guardrail", PASS))],
            tool_use_behavior=noting("tool_use_behavior", agents.ToolsToFinalOutputResult(False)),
        )
        config = {"call_model_input_filter": filter_input}
        tool = two.as_tool("other", "", extract, on_stream=on_stream, run_config=config, session=Session("s"))
        assert set(replayed(beside_slow(server, tool))) == {
            "extractor", "get_system_prompt", "handoff filter", "handoff is_enabled", "input guardrail",
            "instructions", "is_enabled", "model filter", "no handoff", "output guardrail", "own handoff",
            "prompt", "session", "slow", "tool_filter", "tool_use_behavior",
        }  # fmt: skip


def test_a_sub_agents_tripwire_and_the_function_that_explains_it(replayed):
    with scripted(one=BOTH, two=["hi"]) as server:
        trip = agents.InputGuardrail(noting("trip", GuardrailFunctionOutput(object(), True)))
        two = server.agent("two", input_guardrails=[trip])
        tool = two.as_tool("other", "", failure_error_function=noting("explained", "no"))
        assert replayed(beside_slow(server, tool)) == ["trip", "explained", "slow"]


@pytest.mark.parametrize("is_denied", [False, True])
def test_each_callback_of_a_tool(replayed, is_denied):
    @function_tool(
        needs_approval=noting("needs_approval", is_denied),
        failure_error_function=noting("failure", "failed"),
        tool_input_guardrails=[agents.ToolInputGuardrail(lambda data: noting("in", ALLOW)(data.context))],
        tool_output_guardrails=[agents.ToolOutputGuardrail(lambda data: noting("out", ALLOW)(data.context))],
        custom_data_extractor=lambda about: noting("data", {"a": 1})(about.tool_context),
    )
    def other(input: str) -> str:
        raise KeyError

    config = {"tool_error_formatter": lambda about: noting("denial", "no")(about.run_context)}
    with scripted(one=BOTH) as server:
        log = replayed(beside_slow(server, other), run_config=config)
    assert log == ["in", "needs_approval", "denial" if is_denied else "failure", "out", "data", "slow"]


def test_a_change_that_no_other_step_has_seen_is_not_lost(replayed):
    @function_tool(
        needs_approval=noting("needs_approval", False), failure_error_function=noting("failure", "no")
    )
    def other(input: str) -> str:
        raise KeyError

    with scripted(one=[BOTH[0][1:], "RESULTS"]) as server:
        assert replayed(server.agent("one", tools=[other])) == ["needs_approval", "failure"]


def test_a_parallel_guardrail_and_the_first_turn_beside_it(replayed):
    has_begun, has_asked = asyncio.Event(), asyncio.Event()

    async def check(run, *_):
        has_begun.set()
        await has_asked.wait()
        return run.context.add("guardrail") or PASS

    async def instructions(run, _):
        await has_begun.wait()
        return run.context.add("instructions") or "one"

    @function_tool
    async def other(run: RunContextWrapper[Tally], input: str) -> str:
        has_asked.set()
        while "guardrail" not in run.context.log:
            await asyncio.sleep(0)
        return "ok"

    with scripted(one=[BOTH[0][1:], "done"]) as server:
        guarded = {"instructions": instructions, "input_guardrails": [agents.InputGuardrail(check)]}
        log = replayed(server.agent("one", tools=[other], **guarded))
    assert log == ["instructions", "guardrail", "instructions"]


def test_a_sub_agents_hook_that_gives_it_a_tool_does_so_in_a_replay(replayed):
    class Arming(agents.AgentHooks):
        async def on_start(self, run, agent):
            run.context.add("armed")
            agent.tools.append(add)

    ends = []

    async def extract(result):
        return ends.append(result.final_output) or result.final_output

    with scripted(one=BOTH, two=ADDING) as server:
        tool = server.agent("two", hooks=Arming()).as_tool("other", "", extract)
        assert replayed(beside_slow(server, tool)) == ["armed", "slow"] and ends == ["sum 3"] * 2


def test_a_hook_that_edits_a_response_does_so_in_a_replay(replayed):
    class Masking(agents.RunHooks):
        async def on_llm_end(self, run, agent, response):
            run.context.add("masked")
            response.output[0].content[0].text = "***"

    with scripted(one=["secret"]) as server:
        assert replayed(server.agent("one"), hooks=Masking()) == ["masked"]


def test_a_request_that_is_repeated_has_what_its_filter_took_from_the_context(workers, durable):
    def deliver(data):
        notes = [{"role": "system", "content": data.context["notes"].pop()}]
        return ModelInputData(notes + data.model_data.input, data.model_data.instructions)

    def start(runtime):
        model, config = model_at(server.url), {"call_model_input_filter": deliver}
        two = server.agent("two", model=model, tools=[add]).as_tool("other", "", run_config=config)
        agent = Durable(server.agent("one", model=model, tools=[two]), runtime=runtime)
        return agent.run("go", key="k", context=context)

    async def interrupt():
        running = asyncio.ensure_future(start(worker := workers()))
        await asyncio.to_thread(until, lambda: len(server.received) == 3)
        await asyncio.to_thread(worker.close)
        await asyncio.gather(running, return_exceptions=True)

    once = [("other", {"input": "only-once"})]
    with scripted(one=[once, "RESULTS"], two=[ADDING[0], in_turn(HANG, Items.reply("hi"))]) as server:
        context = {"notes": ["third", "second", "first"]}
        asyncio.run(interrupt())
        lost, context = server.last, {"notes": ["third", "second", "first"]}
        assert asyncio.run(start(durable)).final_output == "hi"
        assert server.received[3].body == lost and context == {"notes": ["third"]}
    stored = [
        json.loads(bytes(one)) for one in durable.store.read_all("k").values() if b"second" in bytes(one)
    ]
    assert stored and not any("only-once" in one.get("text", "") for one in stored)


def test_a_finished_run_gives_its_result_to_an_agent_that_has_gained_a_guardrail(runtime):
    with scripted(one=["hi"]) as server:
        for guardrails in [], [agents.InputGuardrail(lambda *_: PASS)]:
            durable = Durable(server.agent("one", input_guardrails=guardrails), runtime=runtime)
            result = durable.run_sync("go", key="gains a guardrail")
        assert len(result.input_guardrail_results) == len(server.received) == 1


@pytest.mark.parametrize("place", ["tool", "guardrail", "instructions"])
def test_runs_side_by_side_with_one_context_are_exact_or_refused(replayed, place):
    @function_tool
    async def note(run: RunContextWrapper[Tally]) -> str:
        return run.context.add("note") or "ok"

    async def consult(run, name):
        await Runner.run(server.agent("two", tools=[note]), name, context=run.context)
        run.context.add(name)

    async def both(run, *_):
        await asyncio.gather(consult(run, "a"), consult(run, "b"))
        return PASS if place == "guardrail" else "one"

    fields = {
        "tool": {"tools": [agents.FunctionTool("other", "", {}, both)]},
        "guardrail": {"input_guardrails": [agents.InputGuardrail(both)]},
        "instructions": {"instructions": both},
    }[place]
    with scripted(one=[*[BOTH[0][1:]] * (place == "tool"), "done"], two=[[("note", {})], "hi"]) as server:
        if place == "instructions":
            with pytest.raises(InvalidError, match="side by side that change one context"):
                replayed(server.agent("one", **fields))
        else:
            assert sorted(replayed(server.agent("one", **fields))) == ["a", "b", "note", "note"]


def test_a_formatter_that_cannot_be_a_step_may_not_change_the_context(replayed):
    config = {"output_guardrail_blocked_message": lambda about: noting("blocked", "no")(about.run_context)}
    with scripted(one=[BOTH[0][1:], "RESULTS"], two=ADDING) as server:
        trip = agents.OutputGuardrail(lambda *_: GuardrailFunctionOutput(None, True))
        two = server.agent(
            "two", tools=[add], tool_use_behavior="stop_on_first_tool", output_guardrails=[trip]
        )
        with pytest.raises(InvalidError, match="output_guardrail_blocked_message has changed"):
            replayed(server.agent("one", tools=[two.as_tool("other", "", run_config=config)]))
