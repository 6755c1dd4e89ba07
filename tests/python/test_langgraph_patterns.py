"""Agents and graphs in the shapes of LangChain's manual give the same with and without `Durable`."""

import asyncio
import json
import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from agentgpu.integrations.langgraph import Durable
from graphs import (  # noqa: F401
    ADD,
    THREAD,
    add,
    agent_of,
    answer,
    by_hand,
    in_a_row,
    llm,
    no_langsmith,
    script,
    shared_llm,
)
from langchain.agents import AgentState
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
    before_model,
    dynamic_prompt,
)
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Interrupt, Send, interrupt
from mcp.server import MCPServer
from pydantic import BaseModel


class Sum(BaseModel):
    total: int
    note: str = ""


@dataclass
class User:
    name: str


def parallel_tools_and_bad_arguments(model):
    return agent_of(model, add), [script([*ADD, ("add", {"a": "x"}), ("missing", {})], "{results}")]


def typed_output_by_a_tool(model):
    graph = agent_of(model, add, response_format=ToolStrategy(Sum))
    return graph, [script(ADD, [("Sum", {"total": "many"})], [("Sum", {"total": 3})])]


def typed_output_by_the_provider(model):
    return agent_of(model, response_format=ProviderStrategy(Sum)), [script('{"total": 3}')]


def context_state_and_store(model):
    class Counted(AgentState):
        visits: int

    @tool
    def visit(runtime: ToolRuntime[User]) -> Command:
        """Counts."""
        visits = runtime.state.get("visits", 0) + 1
        runtime.store.put(("users",), runtime.context.name, {"visits": visits})
        runtime.stream_writer(f"visit {visits}")
        said = ToolMessage(str(runtime.store.get(("users",), "Ada").value), tool_call_id=runtime.tool_call_id)
        return Command(update={"visits": visits, "messages": [said]})

    prompt = dynamic_prompt(lambda request: f"You help {request.runtime.context.name}.")
    options = {"state_schema": Counted, "context_schema": User, "store": InMemoryStore()}
    graph = agent_of(model, visit, middleware=[prompt], checkpointer=InMemorySaver(), **options)
    return graph, [script([("visit", {})], "{results}"), script([("visit", {})], "Again: {results}")]


def guardrails_and_retried_tools(model):
    tries = []

    @tool
    def flaky() -> str:
        """Fails at first."""
        tries.append(1)
        return f"{1 // (len(tries) - 1)} on try {len(tries)}"

    @before_model(can_jump_to=["end"])
    def censor(state, runtime):
        return {"messages": [AIMessage("No.")], "jump_to": "end"} if "bomb" in answer(state) else None

    middleware = [PIIMiddleware("email"), censor, ToolRetryMiddleware(initial_delay=0)]
    inputs = [{"messages": "I am a@b.org"}, {"messages": "bomb"}, script([("flaky", {})], "{results}")]
    return agent_of(model, flaky, middleware=middleware), inputs


def a_summarized_conversation(model):
    summary = SummarizationMiddleware(model, trigger=("messages", 4), keep=("messages", 1))
    graph = agent_of(model, middleware=[summary], checkpointer=InMemorySaver())
    return graph, [{"messages": text} for text in "abcd"]


def a_human_in_the_loop(model):
    graph = agent_of(
        model, add, middleware=[HumanInTheLoopMiddleware({"add": True})], checkpointer=InMemorySaver()
    )
    edit = {"type": "edit", "edited_action": {"name": "add", "args": {"a": 5, "b": 5}}}
    return graph, [script(ADD, "{results}"), Command(resume={"decisions": [edit]})]


def a_sub_agent_that_asks(model):
    @tool
    def ask() -> str:
        """Asks."""
        return f"{interrupt('Who?')} {interrupt('Where?')}"

    helper = agent_of(model, ask)

    @tool
    def delegate() -> str:
        """Delegates."""
        return answer(helper.invoke(script([("ask", {})], "{results}")))

    graph = by_hand(model, delegate, checkpointer=InMemorySaver())
    return graph, [script([("delegate", {})], "{results}"), Command(resume="Ada"), Command(resume="here")]


def a_handoff(model):
    @tool
    def transfer(runtime: ToolRuntime[User]) -> Command:
        """Hands over."""
        said = [runtime.state["messages"][-1], ToolMessage("Over.", tool_call_id=runtime.tool_call_id)]
        return Command(goto="sums", update={"messages": said}, graph=Command.PARENT)

    builder = StateGraph(MessagesState).add_node("desk", agent_of(model, transfer))
    builder.add_node("sums", agent_of(model, add)).add_edge(START, "desk")
    return builder.compile(name="handoff"), [script([("transfer", {})], ADD, "{results}")]


def map_and_reduce(model):
    class Jokes(TypedDict):
        topics: list[str]
        jokes: Annotated[list[str], operator.add]
        scratch: Annotated[object, UntrackedValue]

    def joke(state):
        return {"jokes": [model.invoke(state["topic"]).text]}

    def best(state):
        get_stream_writer()("choosing")
        return {"jokes": [max(state["jokes"])], "scratch": range(2)}

    builder = StateGraph(Jokes).add_sequence([joke, best])
    builder.add_conditional_edges(
        START, lambda state: [Send("joke", {"topic": one}) for one in state["topics"]]
    )
    return builder.compile(name="jokes"), [{"topics": ["cats", "dogs", "cats"]}]


def a_loop_with_typed_state_and_a_breakpoint(model):
    def count(state):
        return Command(update={"total": state.total + 1}, goto="count" if state.total < 2 else "sign")

    def sign(state):
        return Sum(total=state.total * 10)

    builder = StateGraph(Sum).add_node(count).add_node(sign).add_edge(START, "count")
    graph = builder.compile(name="loop", checkpointer=InMemorySaver(), interrupt_before=["sign"])
    return graph, [Sum(total=0, note="kept"), None]


def a_plain_tool_node_and_a_tool_with_an_artifact(model):
    def fetch(**arguments):
        return [{"type": "text", "text": json.dumps(arguments)}], {"structured_content": arguments}

    schema = {"type": "object", "properties": {"q": {"type": "string"}}}
    remote = StructuredTool(
        name="fetch",
        description="Fetches.",
        args_schema=schema,
        func=fetch,
        response_format="content_and_artifact",
    )
    return by_hand(model, remote, node=ToolNode), [script([("fetch", {"q": "x"})], "Fetched.")]


PATTERNS = [
    parallel_tools_and_bad_arguments,
    typed_output_by_a_tool,
    typed_output_by_the_provider,
    context_state_and_store,
    guardrails_and_retried_tools,
    a_summarized_conversation,
    a_human_in_the_loop,
    a_sub_agent_that_asks,
    a_handoff,
    map_and_reduce,
    a_loop_with_typed_state_and_a_breakpoint,
    a_plain_tool_node_and_a_tool_with_an_artifact,
]


@pytest.mark.filterwarnings("ignore:.*beta")
def test_an_mcp_servers_tools_are_steps(durable, llm):  # noqa: F811
    from langchain.mcp import MCPAdapter

    server = MCPServer("sums")
    server.tool(name="add")(add.func)

    async def main():
        async with MCPAdapter(server) as adapter:
            graph = agent_of(llm.chat, *await adapter.list_tools())
            agent = Durable(
                graph, runtime=durable, tools={"add": {"needs_approval": True}}, approver=asked.append
            )
            denied = await agent.ainvoke(given)
            agent = Durable(graph, runtime=durable)
            return denied, [
                await graph.ainvoke(given),
                *[await agent.ainvoke(given, key="k") for _ in range(2)],
            ]

    asked, given = [], script(ADD, "Done.")
    denied, states = asyncio.run(main())
    assert ([one.tool for one in asked], denied["messages"][2].status) == (["add"], "error")
    assert [(one["messages"][2].text, one["messages"][2].artifact) for one in states] == [
        ("3", states[0]["messages"][2].artifact)
    ] * 3


def without_ids(value):
    if isinstance(value, BaseMessage):
        return value.model_dump(exclude={"id"})
    if isinstance(value, Interrupt):
        return value.value
    if isinstance(value, dict):
        return {name: without_ids(one) for name, one in value.items() if "fingerprint" not in name}
    return [*map(without_ids, value)] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("pattern", PATTERNS)
def test_invoke_returns_the_same_and_so_does_a_second_call_with_the_key(durable, llm, pattern):  # noqa: F811
    graph, inputs = pattern(llm.chat)
    expected = [without_ids(graph.invoke(one, THREAD, context=User("Ada"))) for one in inputs]
    requests = sorted(json.dumps(one.body) for one in llm.received)
    llm.received.clear()
    agent = Durable(pattern(llm.chat)[0], runtime=durable)
    expected[0].pop("scratch", None)  # No checkpoint has it, and so no second call.
    for _ in range(2):
        found = [agent.invoke(one, THREAD, context=User("Ada"), key=f"{n}") for n, one in enumerate(inputs)]
        assert [
            without_ids({name: one[name] for name in one.keys() - {"scratch"}}) for one in found
        ] == expected
    assert sorted(json.dumps(one.body) for one in llm.received) == requests


@pytest.mark.parametrize("pattern", PATTERNS)
def test_astream_yields_the_same(durable, llm, pattern):  # noqa: F811
    async def chunks(agent):
        options = {"context": User("Ada"), "stream_mode": ["values", "custom"]}
        return [without_ids(chunk) for one in inputs async for chunk in agent.astream(one, THREAD, **options)]

    graph, inputs = pattern(llm.chat)
    assert asyncio.run(chunks(Durable(pattern(llm.chat)[0], runtime=durable))) == asyncio.run(chunks(graph))
