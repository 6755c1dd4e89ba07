"""Graphs whose process is killed, and graphs beside other processes."""

import asyncio
import gc
import itertools
import multiprocessing
import os
import runpy
import signal
import threading
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import agentgpu
import pytest
from agentgpu import Agent, Budget, Ending, Limits, Runtime, UnknownOutcomeError
from agentgpu.integrations._steps import ModelCalls
from agentgpu.integrations.langgraph import Checkpointer, Durable, LimitError
from agentgpu.integrations.langgraph._execution import Execution
from agentgpu.models import OpenAI
from frameworks import Deeds, provider, until_ownerless, victims
from graphs import (  # noqa: F401
    ADD,
    Wire,
    add,
    agent_of,
    answer,
    awaited,
    by_hand,
    chat_model,
    in_a_row,
    llm,
    no_langsmith,
    respond,
    script,
    shared_llm,
    sync,
)
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt
from scripted import stored_keys, until

BUDGET = Budget("both", tokens=200, reserve=13)
DELEGATES = {"safe_to_repeat": True, "attempts": 1}


def warm_up():
    """The libraries load much on first use, which every victim would do again."""
    os.environ |= {"LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false"}
    with provider(Wire, respond) as server:
        ModelCalls("m", server.url, None)
        for invoke in sync, awaited:
            invoke(agent_of(chat_model(server.url), add), script(ADD, "Done."))
    gc.freeze()
    gc.disable()  # A collection would make a victim copy its parent's pages.


if multiprocessing.current_process().name != "MainProcess":
    warm_up()


def thread(name):
    return {"configurable": {"thread_id": name}}


def shop(model, deeds):
    """A sub-agent beside a tool, then a handoff and an approval."""

    @tool
    def act(what: str) -> str:
        """Has an effect."""
        deeds.add(what)
        return what

    helper = agent_of(model, act)

    @tool
    def delegate() -> str:
        """Delegates."""
        return answer(helper.invoke(script([("act", {"what": "pack"})], "Packed.")))

    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hands over."""
        said = [*runtime.state["messages"], ToolMessage("Over.", tool_call_id=runtime.tool_call_id)]
        return Command(goto="till", update={"messages": said}, graph=Command.PARENT)

    builder = StateGraph(MessagesState).add_node("desk", agent_of(model, act, delegate, transfer))
    builder.add_node("till", agent_of(model, act)).add_edge(START, "desk")
    tools = {
        "delegate": DELEGATES,
        "transfer": DELEGATES,
        "act": {"needs_approval": lambda what: what == "pay"},
    }
    graph = builder.compile(name="shop", checkpointer=InMemorySaver())
    given = script(
        [("delegate", {}), ("act", {"what": "mail"})], [("transfer", {})], [("act", {"what": "pay"})], "Bye."
    )
    return partial(Durable, graph, tools=tools, approver=lambda _: True), given


def twins(model, deeds):
    """Two sub-agents in one task of a hand-built graph."""

    @tool
    def delegate(what: str) -> str:
        """Delegates."""
        return answer(agent_of(model).invoke(script(what)))

    graph = by_hand(model, delegate, checkpointer=InMemorySaver())
    agent = partial(Durable, graph, tools={"delegate": DELEGATES}, safe_nodes=["chat"])
    return agent, script([("delegate", {"what": what}) for what in ("one", "two")], "{results}")


def effects(model, deeds):
    """Nodes with effects, of which the safe ones make equal steps."""

    def first(state):
        agentgpu.step(deeds.add, "step")

    def mail(state):
        deeds.add("mail")
        return {"messages": "mailed"}

    def last(state):
        agentgpu.step(deeds.add, "step")

    builder = StateGraph(MessagesState).add_node(first).add_node(last)
    builder.add_node(mail, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    builder.add_edge(START, "first").add_edge("first", "mail").add_edge("mail", "last")
    return partial(Durable, builder.compile(name="effects"), safe_nodes=["first", "last"]), script()


def questions(model, deeds):
    @tool
    def ask() -> str:
        """Asks twice."""
        return f"{interrupt('Who?')} {interrupt('Where?')}"

    builder = StateGraph(MessagesState).add_node("inner", agent_of(model, ask)).add_edge(START, "inner")
    graph = builder.compile(name="questions", checkpointer=InMemorySaver())
    agent = partial(Durable, graph, tools={"ask": {"safe_to_repeat": True}})
    return agent, Command(resume="Ada", update={"messages": "note"})


def gated(model, deeds):
    def plan(state):
        return {"messages": "planned"}

    def launch(state):
        deeds.add("launch")

    graph = in_a_row(plan, launch, checkpointer=InMemorySaver(), interrupt_before=["launch"])
    return partial(Durable, graph), script()


@cache
def built(build, url, folder):
    wrap, given = build(chat_model(url), Deeds(folder))
    wrap()  # For what that loads on first use.
    return wrap, given


class Prebuilt:
    """Unpickles as `built(...)`. The victims' parent does that, so they all inherit one graph."""

    def __init__(self, *arguments):
        self._arguments = arguments

    def __reduce__(self):
        return built, self._arguments


def carry_out(prebuilt, invoke, socket, key, dies_at_end=False):
    if dies_at_end:
        Execution.carry_out = dying_after(Execution.carry_out)
    with Runtime(socket=socket) as runtime, suppress(UnknownOutcomeError):
        wrap, given = prebuilt
        invoke(wrap(runtime=runtime), given, thread(key), key=key)


def dying_after(method):
    async def carry_out_and_die(execution):
        await method(execution)
        scope = execution._saver._run_store._flow.scope
        scope.link.do(scope, scope.after_store, lambda: os.kill(os.getpid(), signal.SIGKILL))
        await asyncio.Future()

    return carry_out_and_die


def call(function, *arguments):
    function(*arguments)


@pytest.fixture(scope="module")
def victim(processes):
    with victims(processes, call) as run:
        yield run


@pytest.fixture
def kills(victim, durable, llm, tmp_path):  # noqa: F811
    """Yields an agent, its input, a key and the deeds after a kill at each point."""

    def each(build, invoke, before=lambda agent, key: None):
        def is_killed(point, key):
            Path(tmp_path, "deeds").unlink(missing_ok=True)
            before(agent, key)
            return victim(
                point, carry_out, Prebuilt(build, llm.url, tmp_path), invoke, durable.socket, key, not point
            )

        wrap, given = build(llm.chat, Deeds(tmp_path))
        agent = wrap(runtime=durable)
        for point in itertools.count(1):
            if is_last := not is_killed(point, key := f"{point}"):
                key = "after the last checkpoint"
                assert is_killed(0, key)
            until_ownerless(durable)
            yield agent, given, key, Deeds(tmp_path)
            if is_last:
                return

    return each


def test_a_kill_at_any_point_repeats_no_stored_reply_and_no_unsafe_tool(kills, durable, llm):  # noqa: F811
    points = 0
    for agent, given, key, deeds in kills(shop, awaited):
        points += 1
        stored = durable.get(key).usage.steps
        llm.received.clear()
        if points % 2:
            assert [run.result().output["text"] for run in agent.recover()] == ["Bye."]
        messages = awaited(agent, given, thread(key), key=key)["messages"]
        assert [one.type for one in messages] == [
            "human",
            "ai",
            "tool",
            "tool",
            "ai",
            "tool",
            "ai",
            "tool",
            "ai",
        ]
        assert (stored + len(llm.received), durable.get(key).usage.steps) == (6, 6)
        done = Counter(deeds)
        unknown = sum(getattr(one, "outcome", "") == "unknown" for one in durable.get(key).messages)
        assert set(done.values()) == {1}
        assert len(done) + unknown >= 3
    assert points > 30


def test_sub_agents_side_by_side_keep_their_own_answers_after_a_kill(kills):
    answers = [
        answer(sync(agent, given, thread(key), key=key)) for agent, given, key, _ in kills(twins, sync)
    ]
    assert answers == ["one, two"] * max(len(answers), 15)


def test_a_node_that_was_cut_short_is_named_and_not_run_again(kills):
    endings = []
    for agent, given, key, deeds in kills(effects, sync):
        try:
            endings.append(answer(sync(agent, given, thread(key), key=key)))
            assert list(deeds) == ["step", "mail", "step"]
        except UnknownOutcomeError as error:
            endings.append(error.step)
            assert error.step != "mail" or "`safe_nodes`" in str(error)
            assert list(deeds) == ["step", "mail", "step"][: len(list(deeds))]
    assert set(endings) == {"mailed", "mail", "add"}


def test_an_answer_is_given_once_however_often_its_run_is_recovered(kills):
    def ask_first(agent, key):
        assert (
            agent.invoke(script([("ask", {})], "{results}"), thread(key))["__interrupt__"][0].value == "Who?"
        )

    for agent, given, key, _ in kills(questions, sync, ask_first):
        assert [one.value for one in sync(agent, given, thread(key), key=key)["__interrupt__"]] == ["Where?"]
        state = agent.invoke(Command(resume="here"), thread(key))
        assert [one.content for one in state["messages"]][-1] == "Ada here"
        assert [one.content for one in state["messages"]].count("note") == 1


def test_a_recovered_run_stops_at_a_breakpoint(kills):
    agent, given, key, deeds = [*kills(gated, sync)][-1]
    assert (answer(sync(agent, given, thread(key), key=key)), list(deeds)) == ("planned", [])
    agent.invoke(None, thread(key))
    assert list(deeds) == ["launch"]


def ask(state):
    return {"messages": [interrupt("What?")]}


def resume_elsewhere(socket, thread_id):
    with Runtime(socket=socket) as runtime:
        graph = in_a_row(ask, state=MessagesState, checkpointer=Checkpointer(runtime))
        graph.invoke(Command(resume=f"to {thread_id}"), {"configurable": {"thread_id": thread_id}})


def test_other_processes_continue_threads_and_one_thread_is_deleted_alone(durable, victim):
    graph = in_a_row(ask, checkpointer=Checkpointer(durable))
    configs = {name: {"configurable": {"thread_id": name}} for name in ("a", "b")}
    for config in configs.values():
        graph.invoke({"messages": "hi"}, config)
    for name in configs:
        victim(0, resume_elsewhere, durable.socket, name)
    assert [graph.get_state(one).values["messages"][-1].content for one in configs.values()] == [
        "to a",
        "to b",
    ]
    graph.checkpointer.delete_thread("a")
    assert [len([*graph.get_state_history(one)]) for one in configs.values()] == [0, 3]
    graph.checkpointer.delete_thread("b")
    assert not stored_keys(durable)


def spend_with_a_plain_agent(socket, url):
    with Runtime(socket=socket) as runtime:
        model = OpenAI("m", base_url=url, api_key="none")
        agent = Agent(model, name="plain", runtime=runtime, limits=Limits(shared=BUDGET))
        while agent.run("hi").ok:
            pass


def test_a_budget_holds_with_a_plain_agent_in_another_process(durable, llm, victim):  # noqa: F811
    graphs = agent_of(llm.chat), by_hand(llm.chat, add)
    agents = [Durable(one, runtime=durable, limits=Limits(shared=BUDGET)) for one in graphs]
    for agent in agents:
        agent.invoke(script("Hi."))
    other = threading.Thread(target=victim, args=[0, spend_with_a_plain_agent, durable.socket, llm.url])
    other.start()
    until(lambda: len(llm.received) > 2)
    for agent in agents:
        with pytest.raises(LimitError) as raised:
            any(agent.invoke(script("Hi.")) is None for _ in range(20))
        assert raised.value.result.ending is Ending.OUT_OF_BUDGET
    other.join()
    assert 200 - 2 * 13 < 13 * len(llm.received) == durable.balance(BUDGET).spent <= 200


def test_the_example_runs(capsys):
    example = Path(__file__).parents[2] / "examples" / "python" / "langgraph_agent.py"
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-2:] == ["Refunded 30 euros.", "Refunds made: 1"]
