"""What a run keeps when its process, its classes, its graph or its libraries are not the same any more."""

import dataclasses
import enum
import functools
import operator
import tarfile
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Generic, NamedTuple, TypedDict, TypeVar

import agentgpu
import graphs
import openai
import pytest
from agentgpu import InvalidError, Limits, RunError
from agentgpu.integrations.langgraph import (
    Checkpointer,
    Durable,
    DurableToolNode,
    _gate,
    _tools,
)
from fixtures import till
from graph_recovery import ASKS, leave_waiting, recovered
from graphs import (
    ADD,
    THREAD,
    add,
    agent_of,
    answer,
    awaited,
    both_kinds,
    by_hand,
    in_a_row,
    script,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import tool
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.language_models import FakeListChatModel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send
from pydantic import BaseModel, Field, field_validator

llm, no_langsmith, shared_llm = graphs.llm, graphs.no_langsmith, graphs.shared_llm


T = TypeVar("T")


class Size(enum.Enum):
    LARGE = "large"


class Item(BaseModel):
    size: Size


class Order(BaseModel):
    items: list[Item] = Field(alias="lineItems")
    note: str = ""

    @field_validator("note")
    @classmethod
    def exclaim(cls, note):
        return note + "!"


class Page(BaseModel, Generic[T]):
    first: T


ORDER = {"lineItems": [{"size": "large"}], "note": "now"}


class Box(TypedDict):
    value: Annotated[dict, operator.or_]


def keep(state):
    return None


def strict_saver():
    return InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=None))


def test_a_typed_answer_keeps_its_type_or_is_refused_under_strict_msgpack(durable, llm):
    graph = agent_of(llm.chat, response_format=ToolStrategy(Order), checkpointer=strict_saver())
    given, advice = script([("Order", ORDER)]), r"classes=\[Order\]"
    with pytest.raises(InvalidError, match=advice):
        Durable(graph, runtime=durable).invoke(given, {"configurable": {"thread_id": "2"}})
    assert not llm.received
    agent = Durable(graph, runtime=durable, classes=[Order])
    answers = [agent.invoke(given, THREAD, key="k")["structured_response"] for _ in range(2)]
    assert answers == [Order(**ORDER)] * 2
    with pytest.raises(RunError, match=advice):
        Durable(graph, runtime=durable).invoke(given, THREAD, key="k")
    with pytest.raises(InvalidError, match="a list of classes"):
        Durable(graph, runtime=durable, classes=Order)


def test_values_of_classes_that_cannot_be_imported_keep_their_types(durable):
    class Colour(enum.Enum):
        RED = 1

    class Pair(NamedTuple):
        colour: Colour

    @dataclasses.dataclass(frozen=True)
    class Counted:
        pair: Pair
        count: int = dataclasses.field(init=False, default=0)

    value = {"local": Counted(Pair(Colour.RED)), "generic": Page[Order](first=ORDER)}
    in_a_row(keep, state=Box, checkpointer=Checkpointer(durable)).invoke({"value": value}, THREAD)
    assert repr(Checkpointer(durable).get(THREAD)["channel_values"]["value"]) == repr(value)


def test_a_value_whose_class_has_changed_or_gone_is_refused(durable, monkeypatch):
    graph = in_a_row(keep, state=Box, checkpointer=Checkpointer(durable))
    graph.invoke({"value": {"item": Item(size="large")}}, THREAD)
    monkeypatch.setitem(globals(), "Item", Order)
    with pytest.raises(RunError, match="does not fit that class as it is now: it has no 'items'"):
        graph.get_state(THREAD)
    monkeypatch.setitem(globals(), "Item", print)
    with pytest.raises(RunError, match="Item, and this process has no such class"):
        graph.get_state(THREAD)


def test_an_item_that_is_replaced_by_an_equal_one_of_another_type_is_stored(durable):
    graph = in_a_row(keep, state=Box, checkpointer=Checkpointer(durable))
    for flag in 1, True, 1.0:
        graph.invoke({"value": {"flag": flag}}, THREAD)
        assert repr(graph.get_state(THREAD).values["value"]["flag"]) == repr(flag)


@pytest.mark.parametrize("way", ["edge", "send", "subgraph"])
def test_a_run_whose_next_node_was_renamed_waits_for_the_earlier_graph(durable, llm, way):
    def graph(name):
        builder = StateGraph(MessagesState).add_node(name, DurableToolNode([add]))
        builder.add_node("chat", lambda state: {"messages": llm.chat.invoke(state["messages"])})
        builder.add_edge(START, "chat")
        builder.add_conditional_edges("chat", lambda state: [Send(name, state)] if way == "send" else name)
        inner = builder.compile(name="row")
        outer = StateGraph(MessagesState).add_node(inner).add_edge(START, "row")
        return outer.compile(name="row") if way == "subgraph" else inner

    leave_waiting(durable, graph("sums"), script(ADD))
    with pytest.raises(RunError, match="on its way to the node 'sums'"):
        recovered(durable, graph("renamed"))
    assert recovered(durable, graph("sums")) == ["3"]


def test_a_key_that_was_forgotten_and_used_again_does_not_hold_its_earlier_thread(durable, llm):
    agent = Durable(agent_of(llm.chat, add, checkpointer=InMemorySaver()), runtime=durable, **ASKS)
    agent.invoke(script("Hi."), THREAD, key="k", labels={"user": "ada"})
    assert durable.forget(labels={"user": "ada"}) == 1
    leave_waiting(
        durable,
        agent.graph.copy({"checkpointer": InMemorySaver()}),
        script(ADD),
        config={"configurable": {"thread_id": "2"}},
    )
    assert answer(agent.invoke(script("Again."), THREAD)) == "Again."


@both_kinds
def test_approval_is_decided_on_the_arguments_that_the_tool_would_get(runtime, llm, build):
    @tool
    def erase(dry_run: bool, table: str = "users") -> str:
        """Erases."""
        return "erased"

    asked, tools = [], {"erase": {"needs_approval": lambda dry_run: not dry_run}}
    agent = Durable(build(llm.chat, erase), runtime=runtime, tools=tools, approver=asked.append)
    assert "denied" in answer(agent.invoke(script([("erase", {"dry_run": "false"})], "{results}")))
    assert [one.arguments for one in asked] == [{"dry_run": False, "table": "users"}]


def test_what_would_store_a_secret_in_the_clear_is_refused(runtime):
    with pytest.raises(InvalidError, match="EncryptedSerializer would not be used"):
        Durable(in_a_row(keep, checkpointer=InMemorySaver(serde=EncryptedSerializer(None))), runtime=runtime)
    for name in "api_key", "__token":
        with pytest.raises(InvalidError, match=f"'{name}' names a secret"):
            Durable(in_a_row(keep), runtime=runtime).invoke(script(), {"configurable": {name: "sk"}})


def test_a_nodes_config_is_refused_by_another_durable(runtime):
    def node(state, config):
        Durable(in_a_row(keep), name="inner").invoke(state, config)

    with pytest.raises(InvalidError, match="the config of a graph's node"):
        Durable(in_a_row(node), runtime=runtime).invoke(script())


def test_tools_are_refused_if_langgraph_drops_its_scratchpad(runtime, llm, monkeypatch):
    monkeypatch.setattr(_tools, "_SCRATCHPAD", "gone")
    with agentgpu.Runtime(socket=runtime.socket) as own, pytest.raises(RunError, match="LangGraph lacks"):
        Durable(by_hand(llm.chat, add), runtime=own).invoke(script(ADD, "Done."))


def test_an_async_call_is_refused_if_langchain_does_not_await_its_gate_first(runtime, llm, monkeypatch):
    async def node(state):
        await llm.chat.ainvoke("hi")

    monkeypatch.setattr(_gate, "_current_async_gate", ContextVar("unknown to LangChain"))
    with pytest.raises(InvalidError, match="would block"):
        awaited(Durable(in_a_row(node), runtime=runtime), script())
    assert not llm.received


def test_calls_are_counted_once_whatever_callbacks_are_merged_in(durable):
    model = FakeListChatModel(responses=["a"])

    async def node(state, config):
        for _ in range(20):
            others = [BaseCallbackHandler() for _ in range(3)]
            await model.with_config(callbacks=CallbackManager(others, others)).ainvoke("hi", config)
        with suppress(InvalidError):
            model.invoke("hi")

    awaited(Durable(in_a_row(node), runtime=durable), script(), key="k", limits=Limits(steps=30))
    assert durable.get("k").usage.steps == 20


def test_a_model_that_makes_its_client_on_first_use_gets_one_that_does_not_retry(runtime):
    clients = []

    class Lazy(FakeListChatModel):
        """Has the fields of ChatAnthropic."""

        anthropic_api_url: str = "http://127.0.0.1:1"
        max_retries: int = 2

        @functools.cached_property
        def _settings(self):
            return {"base_url": self.anthropic_api_url, "api_key": "none", "max_retries": self.max_retries}

        @functools.cached_property
        def _sdk(self):
            return openai.OpenAI(**self._settings)

        def _call(self, *_, **__):
            clients.append(self._sdk)
            return "Hi."

    agent = Durable(agent_of(model := Lazy(responses=[])), runtime=runtime)
    assert model._settings["max_retries"] == 2
    agent.invoke(script())
    agent.invoke(script())
    model.invoke("hi")
    agent.invoke(script())
    assert ([one.max_retries for one in clients], clients[0] is clients[1]) == ([0, 0, 2, 0], True)


def test_a_misspelt_tool_is_refused_and_does_not_run_unasked():
    graph = (
        StateGraph(MessagesState).add_node("tools", DurableToolNode([add])).add_edge(START, "tools").compile()
    )
    with pytest.raises(InvalidError, match="did you mean 'add'"):
        Durable(graph, name="adding", tools={"adds": {"needs_approval": True}})
    assert Durable(graph, name="adding", tools={"adds": {"needs_approval": True}, "add": {}}).name == "adding"


def test_stored_runs_and_threads_go_on_in_every_later_release(tmp_path):
    with tarfile.open(Path(till.__file__).with_name("till-3.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    deeds = []
    with agentgpu.Runtime(tmp_path / "state") as runtime:
        agent = till.make(runtime, deeds.append)
        assert answer(till.call(agent, "ada pick show")) == "picked | ['tea']"
        (recovered,) = agent.recover()
        picked, paid, shown = recovered.result().output["text"].split(" | ")
        assert (picked, "unknown" in paid, shown) == ("picked", True, "['tea']")
        assert len(till.call(agent, "ada pick pay show")["messages"]) == 6 + 8
        assert [one.value for one in till.call(agent, "sam pick ask")["__interrupt__"]] == ["Name?"]
        assert answer(till.call(agent, "sam", Command(resume="Sam"))) == "picked | Sam"
    assert deeds == ["model 2", "model 3", "model 2"]
