"""LangChain agents and LangGraph graphs as runs: limits, approvals, nesting, and what is refused."""

# ruff: noqa: F811

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import agentgpu
import openai
import pytest
from agentgpu import Budget, Ending, InvalidError, Limits, Rate, Reply
from agentgpu.integrations.langgraph import Durable, DurableMiddleware, LimitError, StoppedError
from agentgpu.models import Price
from frameworks import until_ownerless
from graphs import (  # noqa: F401
    ADD,
    THREAD,
    Wire,
    add,
    agent_of,
    answer,
    awaited,
    both_kinds,
    both_ways,
    by_hand,
    in_a_row,
    llm,
    no_langsmith,
    respond,
    script,
    shared_llm,
    sync,
)
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, wrap_model_call
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy
from pydantic import SecretStr
from scripted import calls, until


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


@pytest.mark.parametrize("limits", [Limits(shared=Rate("minute", per_minute=60_000)), Limits(attempts=2)])
def test_a_nodes_own_call_is_refused_if_its_sdk_would_retry_past_a_limit(durable, llm, limits):
    def node(state):
        return {
            "messages": model.with_retry(stop_after_attempt=2, wait_exponential_jitter=False).invoke("hi")
        }

    llm.respond, model = lambda body: respond(body) if len(llm.received) > 1 else Wire.error(500), llm.chat
    agent = Durable(in_a_row(node), runtime=durable, limits=limits)
    with pytest.raises(
        InvalidError, match=r"up to 2 times, which .* can't see. Give the model max_retries=0"
    ):
        agent.invoke(script())
    assert not llm.received
    model = ChatOpenAI(model="m", base_url=llm.url, api_key="none", max_retries=0)
    assert answer(agent.invoke(script(), key="k")) == "Heard 1: hi"
    assert len(llm.received) == 2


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


@both_ways
def test_a_plain_agent_in_a_node_is_a_step_and_its_calls_of_langchain_count_once(durable, llm, invoke):
    def ask() -> str:
        return llm.chat.invoke("hi").text

    async def ask_twice() -> str:
        return (await llm.chat.ainvoke("hi")).text + (await llm.chat.ainvoke("ho")).text

    async def blocking() -> str:
        return ask()

    def model(request):
        used = llm.chat.invoke("hi").usage_metadata
        reply = next(replies)
        reply.input_tokens, reply.output_tokens = used["input_tokens"], used["output_tokens"]
        return reply

    def node(state):
        return {"messages": [one.text for one in plain.run("go").messages[2::2]]}

    replies = iter([calls("ask"), calls("ask_twice"), calls("blocking"), Reply("Done.")])
    plain = agentgpu.Agent(model, tools=[ask, ask_twice, blocking], name="plain")
    limits = Limits(shared=[budget := Budget("all", tokens=1000, reserve=13), Rate("one", concurrent=1)])
    state = invoke(Durable(in_a_row(node), runtime=durable, limits=limits), script(), key="k")
    assert [one.text for one in state["messages"][1:3]] == ["Heard 1: hi", "Heard 1: hiHeard 1: ho"]
    assert "would block" in answer(state)
    assert durable.get("k").usage.tokens == durable.balance(budget).spent == 13 * len(llm.received) == 13 * 7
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
