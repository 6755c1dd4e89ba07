"""The threads of a `Durable`: whose turn it is, and how they are forked, copied, pruned and erased."""

# ruff: noqa: F811

import asyncio
import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Annotated, TypedDict

import pytest
from agentgpu import Ending, InvalidError, Limits, MemoryStore, RunError, Runtime
from agentgpu.integrations.langgraph import Checkpointer, Durable, LimitError, _turns
from graphs import (  # noqa: F401
    ADD,
    THREAD,
    add,
    agent_of,
    answer,
    both_ways,
    by_hand,
    in_a_row,
    llm,
    no_langsmith,
    script,
    shared_llm,
)
from langchain.tools import tool
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from scripted import PATIENCE_S, stored_keys, until


def test_a_run_is_not_retried_once_its_thread_has_moved_on(durable, llm):
    agent = Durable(agent_of(llm.chat, add, checkpointer=InMemorySaver()), runtime=durable)
    with pytest.raises(LimitError):
        agent.invoke(script(ADD, "Done."), THREAD, key="k", limits=Limits(steps=1))
    agent.invoke(script("Hi."), THREAD)
    assert "a later run has used its thread" in agent.retry("k", limits=Limits(steps=5)).reason


@both_ways
def test_a_cancelled_run_frees_its_thread_which_no_other_run_could_use(durable, llm, invoke):
    graph = agent_of(llm.chat, add, checkpointer=Checkpointer(durable))
    agent = Durable(graph, tools={"add": {"needs_approval": True}})
    with ThreadPoolExecutor() as pool:
        first = pool.submit(invoke, agent, script(ADD), THREAD, key="k")
        until(durable.approvals)
        with pytest.raises(RunError, match="the thread '1' is in use by the run 'k'"):
            invoke(agent, None, THREAD)
        with pytest.raises(RunError, match="carrying out the run 'k' of the thread '1'"):
            agent.checkpointer.forget_thread("1")
        assert durable.cancel("k")
        assert first.exception().result.ending is Ending.CANCELLED
    assert answer(invoke(agent, script("Hi."), THREAD)) == "Hi."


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
    until(lambda: [one.rpartition("/")[2] for one in stored_keys(durable)] == ["deleted"])
    agent.checkpointer.delete_thread("1")
    assert not stored_keys(durable)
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


def stored_bytes(runtime):
    return b"".join(data for key in stored_keys(runtime) for data in runtime.store.read_all(key).values())


def files_have(folder, text):
    with suppress(FileNotFoundError):
        return any(text in one.read_bytes() for one in folder.rglob("*") if one.is_file())
    return True


def test_a_forgotten_thread_takes_its_runs_along_and_its_text_leaves_the_disk(tmp_path, llm):
    with Runtime(tmp_path) as runtime:
        agent = Durable(by_hand(llm.chat, add, checkpointer=InMemorySaver()), runtime=runtime)
        for key in "kept", None, "reused":
            agent.invoke(script(ADD, "Ada's secret"), THREAD, key=key, labels={"about": "Ada's secret"})
        runtime.forget("reused")
        agent.invoke(script("Sam's question"), other := {"configurable": {"thread_id": "2"}}, key="reused")
        assert files_have(tmp_path, b"Ada's secret")
        assert asyncio.run(agent.checkpointer.aforget_thread("1")) == 2
        assert [one.key for one in runtime.runs()] == ["reused"]
        assert answer(agent.get_state(other).values) == "Sam's question"
    until(lambda: not files_have(tmp_path, b"Ada's secret"))
    assert files_have(tmp_path, b"Sam's question")


def test_a_thread_that_was_deleted_is_still_forgotten_with_its_runs(durable):
    agent = Durable(in_a_row(lambda _: None, checkpointer=InMemorySaver()), runtime=durable)
    for key in "first", None, "reused":
        agent.invoke({"messages": "Ada's secret"}, THREAD, key=key)
        agent.checkpointer.delete_thread("1")
    agent.invoke({"messages": "Ada's secret"}, THREAD, key="last")
    durable.forget("reused")
    agent.invoke({"messages": "Sam's question"}, {"configurable": {"thread_id": "2"}}, key="reused")
    assert agent.checkpointer.forget_thread("1") == 3
    assert [one.key for one in durable.runs()] == ["reused"] and b"Ada's secret" not in stored_bytes(durable)
    assert agent.checkpointer.forget_thread("2") == 1
    until(lambda: not stored_keys(durable))


def test_a_run_without_a_thread_leaves_nothing_once_it_is_forgotten_or_old(durable, llm):
    agent = Durable(agent_of(llm.chat, add), runtime=durable)
    for key in "forgotten", "old":
        agent.invoke(script(ADD, "Done."), THREAD, key=key, labels={"is": key})
    assert (durable.forget(labels={"is": "forgotten"}), stored_keys(durable)) == (1, ["old"])
    with Runtime(socket=durable.socket, retention=0.001):
        until(lambda: not stored_keys(durable))


def test_a_thread_in_use_is_not_deleted_pruned_or_copied(durable, llm, monkeypatch):
    def node(state):
        for change in (
            saver.delete_thread,
            lambda one: saver.prune([one]),
            partial(saver.copy_thread, "2"),
            partial(saver.copy_thread, target_thread_id="2"),
        ):
            with pytest.raises(RunError, match="the thread '1' is in use by the run 'k'"):
                change("1")
        return {"messages": "whole"}

    monkeypatch.setattr(_turns, "_PATIENCE_S", 0)
    saver = Checkpointer(durable)
    assert answer(Durable(in_a_row(node, checkpointer=saver)).invoke(script(), THREAD, key="k")) == "whole"


def test_a_pruned_thread_is_no_larger_for_its_history_and_keeps_its_runs_results(llm):
    def trim(state):
        return {"messages": [RemoveMessage(one.id) for one in state["messages"][:-1]]}

    builder = StateGraph(MessagesState).add_node(trim).add_node(by_hand(llm.chat, add))
    graph = (
        builder.add_edge(START, "trim")
        .add_edge("trim", "by-hand")
        .compile(name="long", checkpointer=InMemorySaver())
    )
    with Runtime(store=MemoryStore()) as runtime:
        agent, sizes = Durable(graph, runtime=runtime), []
        first = agent.invoke(script("Kept."), THREAD, key="kept")
        for turns in 1, 4:
            for turn in range(turns):
                agent.invoke(script(ADD, f"Turn {turn}."), THREAD, key="k")
                runtime.forget("k")
            state = agent.get_state(THREAD)
            agent.checkpointer.prune(["1"])
            assert [*agent.get_state_history(THREAD)] == [state]
            sizes.append(len(stored_bytes(runtime)))
        assert sizes[1] - sizes[0] < 4 * 50  # What names each run.
        assert b"Turn 2." not in stored_bytes(runtime)
        assert agent.invoke(script("Kept."), THREAD, key="kept") == first
        agent.checkpointer.forget_thread("1")
        assert not stored_keys(runtime)


def test_a_pruned_thread_and_its_copy_go_on_from_an_interrupt_in_a_subgraph(runtime, llm):
    paid = []

    @tool
    def pay() -> str:
        """Pays."""
        paid.append(1)
        return "paid"

    @tool
    def ask() -> str:
        """Asks."""
        return interrupt("Really?")

    builder = StateGraph(MessagesState).add_node(by_hand(llm.chat, pay, ask)).add_edge(START, "by-hand")
    agent = Durable(builder.compile(name="outer", checkpointer=InMemorySaver()), runtime=runtime)
    agent.invoke(script([("pay", {}), ("ask", {})], "{results}"), THREAD)
    agent.checkpointer.prune(["1"])
    agent.checkpointer.copy_thread("1", "2")
    with pytest.raises(InvalidError, match="the thread '2' has checkpoints"):
        agent.checkpointer.copy_thread("1", "2")
    for name in "1", "2":
        state = agent.invoke(Command(resume=name), {"configurable": {"thread_id": name}})
        assert (answer(state), paid) == (f"paid, {name}", [1])
        agent.checkpointer.prune([name], strategy="delete")
    assert len(llm.received) == 3


def test_pruning_keeps_what_a_delta_channel_and_a_subgraph_with_a_memory_need(runtime):
    class Log(TypedDict):
        lines: Annotated[list, DeltaChannel(lambda old, new: [*chain(old, *new)], snapshot_frequency=3)]

    class Count(TypedDict):
        calls: Annotated[int, operator.add]

    def count(state):
        return {"calls": 1}

    def note(state):
        return {"lines": [counter.invoke({"calls": 0})["calls"]]}

    saver, counter = Checkpointer(runtime), in_a_row(count, state=Count, checkpointer=True)
    graph = in_a_row(note, state=Log, checkpointer=saver)
    for turn in range(1, 6):
        graph.invoke({"lines": []}, THREAD)
        saver.prune(["1"])
        assert graph.get_state(THREAD).values["lines"] == [*range(1, turn + 1)]
    assert len([*graph.get_state_history(THREAD)]) < 6
    for given, options, reason in (
        ("1", {}, "a list of thread ids"),
        (["1"], {"strategy": "all"}, "'keep_latest' or"),
    ):
        with pytest.raises(InvalidError, match=reason):
            saver.prune(given, **options)
