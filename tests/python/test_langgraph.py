"""LangChain agents and LangGraph graphs as runs: limits, approvals, streams, threads, and what is refused."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import agentgpu
import openai
import pytest
from agentgpu import Ending, InvalidError, Limits, Rate, Reply, RunError
from agentgpu.integrations.langgraph import (
    Checkpointer,
    Durable,
    DurableMiddleware,
    DurableToolNode,
    LimitError,
    StoppedError,
)
from agentgpu.models import Price
from agentgpu.steps import TextDelta
from frameworks import provider, until_ownerless
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, wrap_model_call
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, interrupt
from provider_wires import ChatCompletions
from pydantic import SecretStr
from scripted import PATIENCE_S, Script, calls, stored_keys, until

THREAD = {"configurable": {"thread_id": "1"}}


class Wire(ChatCompletions):
    @classmethod
    def check(cls, body):
        assert body["messages"]


def respond(body):
    """The last user's message is the script: texts, which may quote the `{results}`, and lists of calls."""
    messages = body["messages"]
    last = max(place for place, one in enumerate(messages) if one["role"] == "user")
    text, since = messages[last]["content"], messages[last:]
    replies = json.loads(text) if text.startswith("[") else [f"Heard {len(messages)}: {text[:20]}"]
    reply = replies[min(sum(one["role"] == "assistant" for one in since), len(replies) - 1)]
    if isinstance(reply, str):
        answer = Wire.reply(
            reply.replace("{results}", ", ".join(map(str, Wire.results({"messages": since}))))
        )
    else:  # Its ids repeat, as those of some providers do.
        answer = Wire.reply(calls=[(f"call_{place}", *one) for place, one in enumerate(reply)])
    answer.body["id"] = f"chatcmpl-{len(messages)}-{hash(text)}"
    return answer


def script(*replies):
    return {"messages": [{"role": "user", "content": json.dumps(replies)}]}


def chat_model(url, name="m"):
    """It keeps no connection, since it is used on many event loops."""
    headers = {"connection": "close"}
    return ChatOpenAI(model=name, base_url=url, api_key="none", stream_usage=True, default_headers=headers)


def agent_of(model, *tools, middleware=(), **options):
    return create_agent(model, tools, middleware=[*middleware, DurableMiddleware()], name="agent", **options)


def by_hand(model, *tools, node=DurableToolNode, **options):
    def chat(state):
        return {"messages": [model.bind_tools(tools).invoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(chat).add_node(node(tools))
    builder.add_edge(START, "chat").add_conditional_edges("chat", tools_condition).add_edge("tools", "chat")
    return builder.compile(name="by-hand", **options)


def in_a_row(*nodes, state=MessagesState, **options):
    return (
        StateGraph(state)
        .add_sequence(nodes)
        .add_edge(START, nodes[0].__name__)
        .compile(name="row", **options)
    )


def answer(state):
    return state["messages"][-1].content


def sync(agent, *args, **options):
    return agent.invoke(*args, **options)


def awaited(agent, *args, **options):
    return asyncio.run(agent.ainvoke(*args, **options))


def sync_chunks(agent, each, *args, **options):
    for chunk in agent.stream(*args, **options):
        if each(chunk):
            break


def async_chunks(agent, each, *args, **options):
    async def main():
        chunks = agent.astream(*args, **options)
        async for chunk in chunks:
            if each(chunk):
                break
        await chunks.aclose()

    asyncio.run(main())


both_ways = pytest.mark.parametrize("invoke", [sync, awaited])
both_streams = pytest.mark.parametrize("stream", [sync_chunks, async_chunks])
both_kinds = pytest.mark.parametrize("build", [agent_of, by_hand])


@tool
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


ADD = [("add", {"a": 1, "b": 2})]


@pytest.fixture(autouse=True)
def no_langsmith(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


@pytest.fixture(scope="module")
def shared_llm():
    with provider(Wire, respond) as server:
        server.chat = chat_model(server.url)
        yield server


@pytest.fixture
def llm(shared_llm):
    shared_llm.received.clear()
    shared_llm.respond = respond
    return shared_llm


@both_ways
@both_kinds
def test_a_run_is_stored_with_its_calls_and_its_usage(durable, llm, build, invoke):
    agent = Durable(build(llm.chat, add), runtime=durable, price=Price(1000, 2000))
    assert answer(invoke(agent, script(ADD, "It is {results}."), key="k", labels={"a": "b"})) == "It is 3."
    stored = durable.get("k")
    assert (stored.ending, stored.labels) == (Ending.DONE, {"a": "b"})
    assert (stored.usage.steps, stored.usage.tool_calls, stored.usage.tokens) == (2, 1, 26)
    assert stored.usage.cost == pytest.approx(0.032)
    assert [one.text for one in stored.messages[1:]] == ["", "3", "It is 3."]
    assert [one.key for one in durable.runs()] == ["k"]


@both_ways
@pytest.mark.parametrize("build", [agent_of, by_hand, lambda *given: by_hand(*given, node=ToolNode)])
@pytest.mark.parametrize(
    ("limits", "ending", "requests"),
    [
        (Limits(), Ending.LOOPING, 4),
        (Limits(steps=2), Ending.OUT_OF_STEPS, 2),
        (Limits(tool_calls=1), Ending.OUT_OF_TOOL_CALLS, 2),
    ],
)
def test_a_limit_ends_the_run_as_langgraphs_own_does(runtime, llm, build, invoke, limits, ending, requests):
    with pytest.raises(GraphRecursionError) as raised:
        invoke(Durable(build(llm.chat, add), runtime=runtime), script(ADD), limits=limits)
    assert isinstance(raised.value, LimitError)
    assert (raised.value.result.ending, len(llm.received)) == (ending, requests)


@both_kinds
def test_a_limit_on_cost_needs_a_price_before_the_first_call(runtime, llm, build):
    agent = Durable(build(llm.chat, add), runtime=runtime, limits=Limits(cost=1))
    with pytest.raises(InvalidError, match="give the model 'm' a `price`"):
        agent.invoke(script("Hi."))
    assert not llm.received


@both_ways
def test_a_models_calls_in_a_tool_count_even_with_callbacks_of_their_own(durable, llm, invoke):
    @tool
    def ask() -> str:
        """Asks."""
        streamed = "".join(one.text for one in llm.chat.stream("a"))
        return streamed + llm.chat.invoke("b", {"callbacks": []}).text

    agent = Durable(agent_of(llm.chat, ask), runtime=durable)
    assert answer(invoke(agent, script([("ask", {})], "{results}"), key="k")) == "Heard 1: aHeard 1: b"
    assert durable.get("k").usage.tokens == 4 * 13


def test_a_rate_holds_for_more_calls_of_a_node_than_there_are_threads(runtime, llm):
    now, seen = [], []

    def counting(body):
        now.append(0)
        seen.append(len(now))
        try:
            return respond(body)
        finally:
            now.pop()

    async def many(state):
        return {"messages": await llm.chat.abatch(["hi"] * 40)}

    llm.respond = counting
    agent = Durable(in_a_row(many), runtime=runtime, limits=Limits(shared=Rate("graph", concurrent=1)))
    awaited(agent, script())
    assert seen == [1] * 40


def test_typed_output_that_repeats_is_no_loop(runtime, llm):
    grader = llm.chat.with_structured_output(add.args_schema, method="function_calling")

    def grade(state):
        return {"messages": [str([grader.invoke(json.dumps([ADD])).a for _ in range(6)])]}

    assert answer(Durable(in_a_row(grade), runtime=runtime).invoke(script())) == "[1, 1, 1, 1, 1, 1]"


@both_ways
def test_only_the_run_retries_and_the_providers_error_reaches_the_caller(runtime, llm, invoke):
    llm.respond = lambda _: Wire.error(500)
    agent = Durable(agent_of(llm.chat), runtime=runtime, limits=Limits(attempts=2, backoff=0.001))
    with pytest.raises(openai.InternalServerError) as raised:
        invoke(agent, script("Hi."))
    assert (raised.value.response.status_code, len(llm.received)) == (500, 2)
    assert llm.chat.root_client.max_retries == llm.chat.root_async_client.max_retries == 2


def test_a_middleware_that_retries_does_not_multiply_the_attempts(runtime, llm):
    llm.respond = lambda _: Wire.error(500)
    retries = ModelRetryMiddleware(max_retries=2, initial_delay=0, on_failure="error")
    agent = Durable(agent_of(llm.chat, middleware=[retries]), runtime=runtime)
    with pytest.raises(openai.InternalServerError):
        agent.invoke(script("Hi."), limits=Limits(attempts=3, backoff=0.001))
    assert len(llm.received) == 3 + 2


@both_ways
def test_a_nodes_retry_policy_alone_retries_it(runtime, invoke):
    errors = []

    def flaky(state):
        errors.append(ConnectionError("down"))
        raise errors[-1]

    policy = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False)
    graph = StateGraph(MessagesState).add_node(flaky, retry_policy=policy).add_edge(START, "flaky").compile()
    with pytest.raises(ConnectionError) as raised:
        invoke(Durable(graph, name="flaky", runtime=runtime), script())
    assert errors == [errors[0], raised.value]


@both_ways
def test_a_failed_run_is_retried_from_its_checkpoint(durable, llm, invoke):
    llm.respond = lambda body: Wire.error(400) if Wire.results(body) else respond(body)
    agent = Durable(agent_of(llm.chat, add, checkpointer=InMemorySaver()), runtime=durable)
    given = script(ADD, "{results}")
    with pytest.raises(openai.BadRequestError):
        invoke(agent, given, THREAD, key="k")
    with pytest.raises(StoppedError, match="Error code: 400"):
        invoke(agent, given, THREAD, key="k")
    llm.respond = respond
    assert agent.retry("k").output["text"] == "3"
    assert (len(invoke(agent, given, THREAD, key="k")["messages"]), len(llm.received)) == (4, 3)


def test_a_run_is_not_retried_once_its_thread_has_moved_on(durable, llm):
    agent = Durable(agent_of(llm.chat, add, checkpointer=InMemorySaver()), runtime=durable)
    with pytest.raises(LimitError):
        agent.invoke(script(ADD, "Done."), THREAD, key="k", limits=Limits(steps=1))
    agent.invoke(script("Hi."), THREAD)
    assert "a later run has used its thread" in agent.retry("k", limits=Limits(steps=5)).reason


@both_ways
@both_kinds
def test_approvals_edit_and_deny_calls(durable, llm, build, invoke):
    agent = Durable(build(llm.chat, add), runtime=durable, tools={"add": {"needs_approval": lambda a: a > 1}})
    three = [("add", {"a": a, "b": 0}) for a in (1, 2, 3)]
    with ThreadPoolExecutor() as pool:
        state = pool.submit(invoke, agent, script(three, "{results}"), key="k")
        until(lambda: len(durable.approvals()) == 2)
        edited, denied = sorted(durable.approvals(), key=lambda one: one.arguments["a"])
        with pytest.raises(InvalidError):
            edited.approve(arguments={"b": "many"})
        assert edited.approve(arguments={"b": 40})
        assert denied.deny("too much")
        results = state.result()["messages"][2:5]
    assert [(one.content, one.status) for one in results[:2]] == [("1", "success"), ("42", "success")]
    assert ("too much" in results[2].content, results[2].status) == (True, "error")


@both_ways
def test_a_cancelled_run_frees_its_thread_which_no_other_run_could_use(durable, llm, invoke):
    graph = agent_of(llm.chat, add, checkpointer=Checkpointer(durable))
    agent = Durable(graph, tools={"add": {"needs_approval": True}})
    with ThreadPoolExecutor() as pool:
        first = pool.submit(invoke, agent, script(ADD), THREAD, key="k")
        until(durable.approvals)
        with pytest.raises(RunError, match="the thread '1' is in use by the run 'k'"):
            invoke(agent, None, THREAD)
        assert durable.cancel("k")
        assert first.exception().result.ending is Ending.CANCELLED
    assert answer(invoke(agent, script("Hi."), THREAD)) == "Hi."


@both_ways
def test_a_served_run_is_unloaded_while_it_waits(durable, llm, invoke):
    loads, graph, given = [], agent_of(llm.chat, add), script(ADD, "{results}")
    options = {"tools": {"add": {"needs_approval": True}}, "context": loads.append}
    with ThreadPoolExecutor() as pool, agentgpu.Runtime(socket=durable.socket) as first:
        pool.submit(invoke, Durable(graph, runtime=first, **options), given, key="k")
        until(durable.approvals)
    agent = Durable(graph, runtime=durable, **options)
    with durable.serve([agent]):
        until(lambda: len(loads) == 2)
        until_ownerless(durable)
        assert durable.approvals()[0].approve()
        until(lambda: durable.get("k").ending)
    assert (answer(invoke(agent, given, key="k")), len(loads), len(llm.received)) == ("3", 3, 2)


@both_ways
@pytest.mark.parametrize("saver", [None, InMemorySaver()])
def test_a_second_call_with_a_key_gives_the_result_and_leaves_the_thread(durable, llm, saver, invoke):
    agent = Durable(agent_of(llm.chat, checkpointer=saver), runtime=durable)
    given = {"messages": [HumanMessage("one")]}
    first = invoke(agent, given, THREAD, key="1")
    assert answer(invoke(agent, {"messages": "two"}, THREAD)) == f"Heard {3 if saver else 1}: two"
    assert invoke(agent, given, THREAD | {"tags": ["again"]}, key="1") == first
    assert agent.invoke(given, THREAD, key="1", version="v2").value == first
    assert len(llm.received) == 2
    assert saver is None or len(agent.get_state(THREAD).values["messages"]) == 4
    with pytest.raises(RunError, match="other arguments"):
        invoke(agent, given, {"configurable": {"thread_id": "2"}}, key="1")


@both_ways
def test_a_run_can_fork_from_an_earlier_checkpoint(durable, llm, invoke):
    agent = Durable(agent_of(llm.chat, checkpointer=InMemorySaver()), runtime=durable)
    for text in "one", "two":
        invoke(agent, {"messages": text}, THREAD)
    earlier = [one for one in agent.get_state_history(THREAD) if one.next == ("model",)][-1]
    for _ in range(2):
        state = invoke(agent, None, earlier.config, key="fork")
        assert [one.content for one in state["messages"]] == ["one", "Heard 1: one"]
    assert (agent.get_state(THREAD).values, len(llm.received)) == (state, 3)


def test_nothing_is_left_of_a_forgotten_run_and_a_deleted_thread(durable, llm):
    Durable(by_hand(llm.chat, add), runtime=durable).invoke(script(ADD, "Done."))
    agent = Durable(by_hand(llm.chat, add, checkpointer=InMemorySaver()), runtime=durable)
    agent.invoke(script(ADD, "Done."), THREAD, key="k")
    assert len(stored_keys(durable)) > 2
    agent.checkpointer.delete_thread("1")
    with pytest.raises(RunError, match="deleted with the thread"):
        agent.invoke(script(ADD, "Done."), THREAD, key="k")
    durable.forget("k")
    until(lambda: not stored_keys(durable))
    assert answer(agent.invoke({"messages": "anew"}, THREAD, key="k")) == "Heard 1: anew"


@both_ways
def test_a_tool_that_interrupts_does_not_make_its_siblings_run_again(durable, llm, invoke):
    paid, asked = [], threading.Event()

    @tool
    def pay() -> str:
        """Pays."""
        assert asked.wait(PATIENCE_S)
        paid.append(1)
        return "paid"

    @tool
    def ask() -> str:
        """Asks."""
        asked.set()
        return interrupt("Really?")

    agent = Durable(by_hand(llm.chat, pay, ask, checkpointer=InMemorySaver()), runtime=durable)
    given = script([("ask", {}), ("pay", {})], "{results}")
    first = invoke(agent, given, THREAD, key="1")
    assert [one.value for one in first["__interrupt__"]] == ["Really?"]
    assert answer(invoke(agent, Command(resume="yes"), THREAD)) == "yes, paid"
    assert (paid, invoke(agent, given, THREAD, key="1")) == ([1], first)


@both_streams
@both_kinds
def test_tokens_reach_the_caller_and_watchers_before_the_reply_ends(durable, llm, build, stream):
    heard, watched, pieces = threading.Event(), threading.Event(), []

    def slowly(body):
        def edit(events):
            return [*events[:2], lambda: heard.wait(PATIENCE_S) and watched.wait(PATIENCE_S), *events[2:]]

        reply = respond(body)
        reply.edit = edit
        return reply

    def hear(chunk):
        pieces.append((chunk[0].text, heard.is_set()))
        if chunk[0].text:
            heard.set()

    def watch():
        for _, step in durable.watch("k", deltas=True):
            if isinstance(step, TextDelta):
                watched.set()

    llm.respond, agent = slowly, Durable(build(llm.chat, add), runtime=durable)
    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        stream(agent, hear, script("Hello, world."), stream_mode="messages", key="k", deltas=True)
        watcher.result()
    assert [one for one in pieces if one[0]] == [("Hello", False), (", wor", True), ("ld.", True)]
    assert watched.is_set()
    again = []
    stream(agent, again.append, script("Hello, world."), stream_mode=["updates", "values"], key="k")
    assert [(mode, answer(state)) for mode, state in again] == [("values", "Hello, world.")]


@both_streams
@pytest.mark.parametrize(("key", "ending", "requests"), [(None, Ending.CANCELLED, 1), ("k", Ending.DONE, 2)])
def test_leaving_a_stream_cancels_only_a_run_without_a_key(durable, llm, stream, key, ending, requests):
    agent = Durable(agent_of(llm.chat, add), runtime=durable)
    with durable.serve([agent]):  # A run with a key outlasts the caller's event loop too.
        stream(agent, bool, script(ADD, "Done."), key=key)
        until(lambda: [one.ending for one in durable.runs()] == [ending])
    assert len(llm.received) == requests


def test_events_are_streamed_from_nodes_that_are_steps(runtime, llm):
    async def kinds(agent):
        events = agent.astream_events(script(ADD, "Done."), version="v2")
        return [(one["event"], one["name"]) async for one in events if "chain" not in one["event"]]

    graph = by_hand(llm.chat, add)
    assert asyncio.run(kinds(Durable(graph, runtime=runtime))) == asyncio.run(kinds(graph))


@dataclass
class Tenant:
    name: str
    handle: object = None


def test_one_agent_serves_tenants_at_once_with_contexts_that_are_not_stored(runtime, llm):
    @tool
    async def whose(runtime: ToolRuntime[Tenant]) -> str:
        """Says."""
        return runtime.context.name

    agent = Durable(
        agent_of(llm.chat, whose, context_schema=Tenant, checkpointer=InMemorySaver()),
        runtime=runtime,
        context=lambda config: Tenant(config["configurable"]["thread_id"], threading.Lock()),
    )
    names = [f"tenant {number}" for number in range(8)]

    async def main():
        given = script([("whose", {})], "{results}")
        return await asyncio.gather(
            *(agent.ainvoke(given, {"configurable": {"thread_id": one}}) for one in names)
        )

    assert [*map(answer, asyncio.run(main()))] == names


@both_ways
def test_a_durable_is_a_step_of_a_flow_or_of_another_graph(durable, llm, invoke):
    inner = Durable(agent_of(llm.chat), name="inner")

    @tool
    def delegate() -> str:
        """Delegates."""
        return answer(inner.invoke({"messages": "hi"}))

    outer = Durable(agent_of(llm.chat, delegate), runtime=durable)
    assert answer(invoke(outer, script([("delegate", {})], "{results}"), key="k")) == "Heard 1: hi"
    assert durable.get("k").usage.tokens == 3 * 13

    @agentgpu.flow(runtime=durable)
    def twice():
        heard.append(answer(inner.invoke({"messages": "flow"})))
        assert len(heard) > 1

    heard = []
    assert not twice.run(key="f").ok
    assert twice.retry("f").ok
    assert (heard, len(llm.received)) == (["Heard 1: flow"] * 2, 4)


def test_a_plain_agent_in_a_node_is_a_step_and_may_use_langchain(durable, llm):
    def ask() -> str:
        return llm.chat.invoke("hi").text

    def node(state):
        return {"messages": plain.run("go").messages[-2].text}

    plain = agentgpu.Agent(Script(calls("ask"), Reply("Done.")), tools=[ask], name="plain")
    assert answer(Durable(in_a_row(node), runtime=durable).invoke(script(), key="k")) == "Heard 1: hi"
    assert [one.ending for one in durable.runs()][-1] is Ending.DONE


def test_a_run_that_was_awaited_is_recovered_as_async(durable, llm):
    @tool
    async def only_async() -> str:
        """Has no plain form."""
        return "awaited"

    graph, options = agent_of(llm.chat, only_async), {"tools": {"only_async": {"needs_approval": True}}}
    with ThreadPoolExecutor() as pool, agentgpu.Runtime(socket=durable.socket) as first:
        pool.submit(
            awaited,
            Durable(graph, runtime=first, **options),
            script([("only_async", {})], "{results}"),
            key="k",
        )
        until(durable.approvals)
    until_ownerless(durable)
    agent = Durable(graph, runtime=durable, approver=lambda _: True, **options)
    assert [run.result().output["text"] for run in agent.recover()] == ["awaited"]


def test_a_model_with_state_and_no_name_works(runtime):
    class Fake(FakeMessagesListChatModel):
        def bind_tools(self, *_, **__):
            return self

    call = AIMessage("", tool_calls=[{"name": "add", "args": {"a": 1, "b": 1}, "id": "1"}])
    agent = Durable(agent_of(Fake(responses=[call, AIMessage("Two.")]), add), runtime=runtime)
    assert answer(agent.invoke(script())) == "Two."


def test_what_cannot_be_made_safe_is_refused_when_it_is_built(runtime, llm):
    def nothing(state):
        return None

    paused = in_a_row(nothing, interrupt_before=["nothing"])
    for graph, options, reason in [
        (create_agent(llm.chat, name="plain"), {}, "needs DurableMiddleware"),
        (entrypoint()(nothing), {}, "use agentgpu.flow"),
        (in_a_row(nothing, checkpointer=BaseCheckpointSaver()), {}, "compile the graph with a Checkpointer"),
        (in_a_row(nothing), {"safe_nodes": ["typo"]}, "no node 'typo'; it has nothing"),
        (in_a_row(nothing), {"safe_nodes": "nothing"}, "a list of the names"),
        (
            by_hand(llm.chat, add, node=ToolNode),
            {"tools": {"add": {"needs_approval": True}}},
            "DurableToolNode",
        ),
        (
            StateGraph(MessagesState).add_node(paused).add_edge(START, "row").compile(name="n"),
            {},
            "would pass",
        ),
        (
            StateGraph(MessagesState).add_node(nothing).add_edge(START, "nothing").compile(),
            {},
            "needs a `name`",
        ),
    ]:
        with pytest.raises(InvalidError, match=reason):
            Durable(graph, runtime=runtime, **options)


def test_a_call_that_no_limit_or_approval_could_cover_is_refused(runtime, llm):
    @wrap_model_call
    def swap(request, handler):
        return handler(request.override(model=llm.chat.model_copy(update={"model_name": "dear"})))

    def on_a_thread(state, config):
        with ThreadPoolExecutor() as pool:
            pool.submit(llm.chat.invoke, "hi", config).result()

    async def blocking(state):
        llm.chat.invoke("hi")

    def adding(state):
        add.invoke({"a": 1, "b": 2})

    for graph, invoke, reason in [
        (
            create_agent(llm.chat, middleware=[DurableMiddleware(), swap], name="n"),
            sync,
            "DurableMiddleware last",
        ),
        (in_a_row(on_a_thread), sync, "without the run's context"),
        (in_a_row(blocking), awaited, "await `ainvoke`"),
        (in_a_row(adding), sync, "'add' needs approval"),
    ]:
        with pytest.raises(InvalidError, match=reason):
            invoke(Durable(graph, runtime=runtime, tools={"add": {"needs_approval": True}}), script("Hi."))
    assert not llm.received


def test_arguments_that_cannot_be_stored_or_used_are_refused(runtime, llm):
    agent = Durable(agent_of(llm.chat), runtime=runtime)
    for options, reason in [
        ({"context": Tenant("a", threading.Lock())}, r"context is stored, but .* Durable\(context=...\)"),
        ({"context": Tenant("a", SecretStr("key"))}, "context is stored, and holds a secret"),
        ({"config": {"configurable": {"key": SecretStr("key")}}}, "config is stored, and holds a secret"),
        ({"input": Command(resume=1)}, "needs a thread"),
    ]:
        with pytest.raises(InvalidError, match=reason):
            agent.invoke(**{"input": script("Hi.")} | options)
    with pytest.raises(InvalidError, match="thread_id"):
        Durable(agent_of(llm.chat, checkpointer=InMemorySaver()), runtime=runtime).invoke(script("Hi."))
