"""The checkpointer on the payload store, with LangGraph alone."""

import asyncio
import dataclasses
import datetime
import json
import operator
from typing import Annotated, TypedDict

import pytest
from agentgpu import InvalidError, MemoryStore, Runtime, VersionError
from agentgpu.integrations.langgraph import Checkpointer, Durable
from graphs import THREAD, add, agent_of, in_a_row, llm, no_langsmith, script, shared_llm  # noqa: F401
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from scripted import stored_keys


@dataclasses.dataclass
class Point:
    x: int


class Box(TypedDict):
    value: object


def keep(state):
    return None


class CountingStore(MemoryStore):
    written = reads = 0

    def _put(self, key, name, data):
        self.written += len(data)
        super()._put(key, name, data)

    def read(self, key, name):
        self.reads += 1
        return super().read(key, name)


@pytest.mark.parametrize("where", ["runtime", "durable"])
def test_it_passes_langgraphs_conformance_tests(request, where):
    @checkpointer_test(name="agentgpu")
    async def saver():
        yield Checkpointer(runtime)

    runtime = request.getfixturevalue(where)
    results = asyncio.run(validate(saver)).results
    assert [failure for one in results.values() for failure in one.failures] == []
    passed = {name for name, one in results.items() if one.passed}
    assert passed == {"put", "put_writes", "get_tuple", "list", "delete_thread", "copy_thread", "prune"}


@pytest.mark.parametrize(
    "value",
    [
        ("user", ["a", ("b",)]),
        {1: {"$": "tuple"}, (2, 3): {4, 5}},
        [b"\xff", "\ud800", float("inf"), 2**70],
        [Point(1), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)],
        AIMessage("a", id="1", extra_field=1),
        "long " * 100,
        {},
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was_and_is_stored_as_json(value):
    with Runtime(store=(store := MemoryStore())) as runtime:
        in_a_row(keep, state=Box, checkpointer=Checkpointer(runtime)).invoke({"value": value}, THREAD)
        found = Checkpointer(runtime).get(THREAD)["channel_values"]["value"]
    assert repr(found) == repr(value)
    assert all(
        json.loads(data) for key in stored_keys(store) for data in store.read_all(key).values() if data
    )


def test_what_only_a_pickle_could_store_is_refused(durable):
    with pytest.raises(InvalidError, match="a range can't be stored"):
        in_a_row(keep, state=Box, checkpointer=Checkpointer(durable)).invoke({"value": range(3)}, THREAD)


def test_edits_removals_and_forks_give_the_same_history_as_langgraphs_own_saver(durable):
    def reply(state):
        count = len(state["messages"])
        return {"messages": [AIMessage(f"reply {count}", id=f"r{count}")]}

    def tidy(state):
        messages = state["messages"]
        messages[0].additional_kwargs["seen"] = len(messages)  # In place, and it isn't returned.
        return {"messages": [RemoveMessage(messages[2].id)] if len(messages) == 6 else []}

    def history(saver):
        graph = in_a_row(reply, tidy, checkpointer=saver)
        for text in "abcd":
            graph.invoke({"messages": text}, THREAD, durability="sync")
        fork = graph.update_state([*graph.get_state_history(THREAD)][6].config, {"messages": "fork"})
        graph.invoke({"messages": "e"}, fork, durability="sync")
        states = [graph.get_state(THREAD), *graph.get_state_history(THREAD)]
        return [
            (
                one.next,
                one.metadata,
                [(said.content, said.additional_kwargs) for said in one.values["messages"]],
            )
            for one in states
        ]

    assert history(Checkpointer(durable)) == history(InMemorySaver())


def test_a_turn_writes_no_more_as_its_thread_grows(llm):  # noqa: F811
    with Runtime(store=(store := CountingStore())) as runtime:
        agent = Durable(agent_of(llm.chat, add, checkpointer=InMemorySaver()), runtime=runtime)

        def bytes_of_a_turn(key):
            before = store.written
            agent.invoke(script([("add", {"a": 1, "b": 1})], "Two."), THREAD, key=key)
            return store.written - before

        short = [bytes_of_a_turn(key) for key in "ab"][1]
        agent.update_state(THREAD, {"messages": [AIMessage("word " * 50) for _ in range(300)]}, "model")
        assert bytes_of_a_turn("c") < 1.1 * short


def test_a_dict_that_grows_is_not_written_again_and_a_replaced_item_is_not_read_again():
    class Files(TypedDict):
        files: Annotated[dict, operator.or_]

    with Runtime(store=(store := CountingStore())) as runtime:
        graph = in_a_row(keep, state=Files, checkpointer=Checkpointer(runtime))
        graph.invoke({"files": {"large": "x" * 100_000}}, THREAD)
        before = store.written
        graph.invoke({"files": {"small": "y"}}, THREAD)
        assert store.written - before < 10_000
        for number in range(60):
            graph.invoke({"files": {"small": number}}, THREAD)
        before = store.reads
        assert graph.get_state(THREAD).values["files"] == {"large": "x" * 100_000, "small": 59}
        assert store.reads - before < 25


def test_a_newer_format_and_a_list_of_all_threads_are_refused(durable):
    saver = Checkpointer(durable)
    in_a_row(keep, state=Box, checkpointer=saver).invoke({"value": 1}, THREAD)
    with pytest.raises(InvalidError, match="name a thread"):
        next(saver.list(None))
    key = min(stored_keys(durable), key=len)
    stored = durable.store.read_all(key).items()
    durable.store.write([(key, name, data.replace(b'"format":1', b'"format":2')) for name, data in stored])
    with pytest.raises(VersionError, match="has format 2"):
        saver.get_tuple(THREAD)
