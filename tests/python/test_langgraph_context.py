"""A recovered run has its context, with each change made once."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import agentgpu
import graphs
import pytest
from agentgpu import InvalidError, RunError
from agentgpu.integrations.langgraph import (
    Durable,
    DurableMiddleware,
)
from frameworks import until_ownerless
from graph_recovery import ASKS, leave_waiting, recovered
from graphs import (
    ADD,
    add,
    agent_of,
    answer,
    by_hand,
    in_a_row,
    script,
)
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain.tools import ToolRuntime, tool
from langgraph.graph import START, MessagesState, StateGraph
from scripted import until
from shared_state import Basket, Shopper

llm, no_langsmith, shared_llm = graphs.llm, graphs.no_langsmith, graphs.shared_llm


def test_a_recovered_run_has_its_own_context_and_not_the_default(durable, llm):
    @dataclasses.dataclass
    class Customer:
        name: str

    @tool("add")
    def whose(runtime: ToolRuntime[Customer]) -> str:
        """Says."""
        return runtime.context.name

    graph = agent_of(llm.chat, whose, context_schema=Customer)
    leave_waiting(durable, graph, script([("add", {})], "{results}"), context=Customer("Ada"))
    assert recovered(durable, graph, context=Customer("somebody else")) == ["Ada"]


@dataclasses.dataclass
class Cart:
    items: list
    visits: int = 0
    connection: object = None


@pytest.mark.parametrize("way", ["object", "dict", "function"])
def test_a_recovered_run_has_what_its_nodes_and_tools_changed_in_the_context(durable, llm, way):
    def greet(state, runtime):
        runtime.context.visits += 1

    @tool
    def pick(runtime: ToolRuntime[Cart]) -> str:
        """Picks. Its node is still under way when the process goes."""
        runtime.context.items.append("tea")
        runtime.context.connection = threading.Lock()
        return "picked"

    @tool("add")
    def total(runtime: ToolRuntime[Cart]) -> str:
        """Says."""
        return str(runtime.context)

    builder = StateGraph(MessagesState, Cart).add_node(greet).add_node(by_hand(llm.chat, pick, total))
    graph = builder.add_edge(START, "greet").add_edge("greet", "by-hand").compile(name="cart")
    options = {"context": lambda _: Cart(["jam"])} if way == "function" else {}
    context = {"object": Cart(["jam"]), "dict": {"items": ["jam"]}}.get(way)
    with ThreadPoolExecutor() as pool, agentgpu.Runtime(socket=durable.socket) as first:
        given = script([("pick", {}), ("add", {})], "{results}")
        pool.submit(Durable(graph, runtime=first, **ASKS, **options).invoke, given, key="k", context=context)
        until(lambda: durable.approvals() and "picked" in [one.text for one in durable.get("k").messages])
    until_ownerless(durable)
    assert recovered(durable, graph, **options) == [f"picked, {Cart(['jam', 'tea'], 1)}"]


@pytest.mark.parametrize("author", ["hook", "tools"])
def test_a_hooks_change_that_a_parallel_tool_has_stored_is_not_made_twice(durable, llm, author):
    @wrap_tool_call
    def count(request, handler):
        request.runtime.context.visits += author == "hook" and request.tool_call["name"] == "add"
        return handler(request)

    @tool
    def pick(runtime: ToolRuntime[Cart]) -> str:
        """Picks."""
        until(durable.approvals)
        runtime.context.visits += author == "tools"
        return "picked"

    @tool("add")
    def total(runtime: ToolRuntime[Cart]) -> str:
        """Says."""
        runtime.context.visits += 1
        return str(runtime.context.visits)

    graph = create_agent(llm.chat, [pick, total], middleware=[count, DurableMiddleware()], name="cart")
    with ThreadPoolExecutor() as pool, agentgpu.Runtime(socket=durable.socket) as first:
        given = script([("pick", {}), ("add", {})], "{results}")
        pool.submit(Durable(graph, runtime=first, **ASKS).invoke, given, key="k", context=Cart([]))
        until(lambda: durable.approvals() and "picked" in [one.text for one in durable.get("k").messages])
    until_ownerless(durable)
    if author == "tools":
        assert recovered(durable, graph) == ["picked, 2"]
    else:
        with pytest.raises(InvalidError, match="has run again and changed the context's 'visits'"):
            Durable(graph, runtime=durable, **ASKS).invoke(given, key="k", context=Cart([]))


@pytest.mark.parametrize("cause", ["crash", "failure"])
def test_a_safe_nodes_change_that_a_sibling_has_stored_counts_twice_only_after_a_failure(durable, cause):
    has_counted, has_gone = threading.Event(), threading.Event()

    def count(state, runtime):
        runtime.context.visits += 1
        if has_counted.is_set():
            return {"messages": str(runtime.context.visits)}
        has_counted.set()
        until(has_gone.is_set if cause == "crash" else is_saved)
        raise KeyError

    def is_saved():
        return durable.store.read("k", "context edits 0")

    builder = StateGraph(MessagesState, Cart).add_node(count)
    builder.add_node("other", lambda _: until(has_counted.is_set) and None)
    graph = builder.add_edge(START, "count").add_edge(START, "other").compile(name="cart")
    agent, options = Durable(graph, runtime=durable, safe_nodes=True), {"key": "k", "context": Cart([])}
    if cause == "failure":
        with pytest.raises(KeyError):
            agent.invoke(script(), **options)
        assert agent.retry("k").output["text"] == "2"
        return
    with ThreadPoolExecutor() as pool:
        with agentgpu.Runtime(socket=durable.socket) as first:
            pool.submit(Durable(graph, runtime=first, safe_nodes=True).invoke, script(), **options)
            until(is_saved)
        has_gone.set()
    until_ownerless(durable)
    with pytest.raises(InvalidError, match="has run again and changed the context's 'visits'"):
        agent.invoke(script(), key="k", context=Cart([]))


def crash_once_saved(durable, graph, given, has_gone, **options):
    """Then calls the run again."""
    with ThreadPoolExecutor() as pool:
        with agentgpu.Runtime(socket=durable.socket) as first:
            pool.submit(Durable(graph, runtime=first, **options).invoke, given, key="k", context=Cart([]))
            until(lambda: durable.store.read("k", "context edits 0"))
        has_gone.set()
    until_ownerless(durable)
    return Durable(graph, runtime=durable, **options).invoke(given, key="k", context=Cart([]))


@pytest.mark.parametrize("when", ["in a tool", "before its agent", "after its agent", "after a tool"])
def test_a_safe_tools_or_a_hooks_change_is_not_made_twice_whatever_it_has_called(durable, llm, when):
    has_counted, has_gone, helper = threading.Event(), threading.Event(), agent_of(llm.chat)

    def count(context, now):
        if now == when:
            context.visits += 1
            if now != "before its agent":
                has_counted.set()
                until(has_gone.is_set)

    @tool("add")
    def delegate(runtime: ToolRuntime[Cart]) -> str:
        """Asks."""
        count(runtime.context, "in a tool")
        count(runtime.context, "before its agent")
        helper.invoke(script("Hi."))
        count(runtime.context, "after its agent")
        if when == "before its agent":
            has_counted.set()
            until(has_gone.is_set)
        return "asked"

    @tool
    def pick() -> str:
        """Picks."""
        until(has_counted.is_set)
        return "picked"

    @wrap_tool_call
    def hook(request, handler):
        result = handler(request)
        if request.tool_call["name"] == "add":
            count(request.runtime.context, "after a tool")
        return result

    graph = create_agent(llm.chat, [pick, delegate], middleware=[hook, DurableMiddleware()], name="cart")
    given, tools = script([("pick", {}), ("add", {})], "Done."), {"add": {"safe_to_repeat": True}}
    with pytest.raises(InvalidError, match="has run again and changed the context's 'visits'"):
        crash_once_saved(durable, graph, given, has_gone, tools=tools)


def test_the_tools_of_a_safe_tools_agent_may_change_one_field_before_and_after_a_crash(durable, llm):
    def tally(runtime: ToolRuntime[Shopper]) -> str:
        """Counts."""
        (items := runtime.context.basket.items).append(1)
        return str(items)

    helper = agent_of(llm.chat, tool("pick")(tally), tool("add")(tally))

    @tool
    def delegate() -> str:
        """Asks."""
        return answer(helper.invoke(script([("pick", {})], [("add", {})], "{results}")))

    graph, given = agent_of(llm.chat, delegate), script([("delegate", {})], "{results}")
    options = {
        "tools": ASKS["tools"] | {"delegate": {"safe_to_repeat": True}},
        "context": lambda _: Shopper(),
    }
    with ThreadPoolExecutor() as pool, agentgpu.Runtime(socket=durable.socket) as first:
        pool.submit(Durable(graph, runtime=first, **options).invoke, given, key="k")
        until(durable.approvals)
    until_ownerless(durable)
    agent = Durable(graph, runtime=durable, approver=lambda _: True, **options)
    assert answer(agent.invoke(given, key="k")).endswith("[1, 1]")


@pytest.mark.parametrize("safe_nodes", [False, True])
def test_a_change_of_the_context_that_cannot_be_stored_is_refused(runtime, safe_nodes):
    def node(state, runtime):
        runtime.context.items.append(threading.Lock())

    with pytest.raises(InvalidError, match="a lock was put in the context's 'items'"):
        Durable(in_a_row(node), runtime=runtime, safe_nodes=safe_nodes).invoke(script(), context=Cart([]))
    Durable(in_a_row(node), runtime=runtime, context=(shared := Cart([]))).invoke(script())
    assert len(shared.items) == 1


def test_a_worker_that_cannot_make_the_context_leaves_the_run_to_another(durable, llm):
    leave_waiting(durable, graph := agent_of(llm.chat, add), script(ADD, "{results}"))
    with pytest.raises(RunError, match="`context` function has raised KeyError"):
        recovered(durable, graph, context=lambda config: config["database"])
    assert recovered(durable, graph) == ["3"]


def test_a_change_that_a_safe_tools_thread_makes_during_its_agents_tool_is_not_made_twice(durable, llm):
    has_begun, has_counted = threading.Event(), threading.Event()

    @tool
    def pick() -> str:
        """Picks."""
        has_begun.set()
        until(has_counted.is_set)
        return "picked"

    def count(context):
        until(has_begun.is_set)
        context.visits += 1
        has_counted.set()

    helper = agent_of(llm.chat, pick)

    @tool
    def delegate(runtime: ToolRuntime[Cart]) -> str:
        """Asks."""
        with ThreadPoolExecutor() as pool:
            pool.submit(count, runtime.context)
            helper.invoke(script([("pick", {})], "Done."))
        until(has_gone.is_set)
        return str(runtime.context.visits)

    has_gone, graph = threading.Event(), agent_of(llm.chat, delegate)
    given, tools = script([("delegate", {})], "{results}"), {"delegate": {"safe_to_repeat": True}}
    with pytest.raises(InvalidError, match="has run again and changed the context's 'visits'"):
        crash_once_saved(durable, graph, given, has_gone, tools=tools)


def test_a_private_field_is_not_recovered_and_a_change_inside_a_key_is_refused(durable, llm):
    @tool
    def pick(runtime: ToolRuntime[dict]) -> str:
        """Picks."""
        runtime.context["_picks"] += 1
        for basket in runtime.context.get("owners", ()):
            basket.items.append(1)
        return "picked"

    @tool("add")
    def total(runtime: ToolRuntime[dict]) -> str:
        """Says."""
        return str(runtime.context)

    graph, given = agent_of(llm.chat, pick, total), script([("pick", {})], [("add", {})], "{results}")
    leave_waiting(durable, graph, given, context={"_picks": 0})
    assert recovered(durable, graph) == ["picked, {'_picks': 0}"]
    agent = Durable(graph, runtime=durable, context=lambda _: {"_picks": 0, "owners": {Basket(): "Ann"}})
    with pytest.raises(InvalidError, match="a dict's key in the context's 'owners'"):
        agent.invoke(given)
