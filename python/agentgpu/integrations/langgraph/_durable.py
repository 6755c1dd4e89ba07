"""A compiled graph whose every call is a run."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Generator, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Unpack

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph.state import CompiledStateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command

from agentgpu._flows import launch
from agentgpu._flows.calls import here, in_flow
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError, RunError
from agentgpu.integrations._adapter import Adapter, AdapterOptions, AdapterRunOptions
from agentgpu.integrations.langgraph import _nodes, _relay, _values
from agentgpu.integrations.langgraph._checkpointer import Checkpointer
from agentgpu.integrations.langgraph._execution import Execution, Setup
from agentgpu.integrations.langgraph._inputs import GraphCall
from agentgpu.integrations.langgraph._nodes import Graph
from agentgpu.integrations.langgraph._positions import position
from agentgpu.integrations.langgraph._relay import Relay
from agentgpu.integrations.langgraph._results import End
from agentgpu.result import Ending, Result

# Beside the run's arguments and not among them, so that `invoke` and `ainvoke` can share a key.
_IS_ASYNC = "awaited"


class StoppedError(RunError):
    """The run has not ended as `DONE`, and there is no exception of the graph's own to raise."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result
        """How the run ended, and what it used."""

    def __str__(self) -> str:
        return self.result.reason


class LimitError(StoppedError, GraphRecursionError):
    """A limit has ended the run. Code that handles LangGraph's own limit handles this too."""


class Durable(Adapter):
    """A LangChain agent or a LangGraph graph, whose runs have limits and go on after a crash.

    Its methods take the arguments of the graph's, and those of `AdapterRunOptions`.

    Args:
        graph: What `create_agent` or `StateGraph.compile` has returned. It is not changed.
        safe_nodes: The nodes of a hand-built graph that may run again after a crash, or True for all.
        context: The context of runs that are given none, or a function from a run's config to that. It is
            not stored, so it can hold connections and secrets.
        classes: Those that may be loaded under LangGraph's strict MessagePack, besides the state's.
        **options: Those of `AdapterOptions`. The default `name` is the graph's.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        safe_nodes: Collection[str] | bool = False,
        context: Any = None,
        classes: Collection[type] = (),
        **options: Unpack[AdapterOptions],
    ) -> None:
        if not isinstance(graph, CompiledStateGraph):
            raise InvalidError(
                f"Durable takes what create_agent or StateGraph.compile returns, not {graph!r:.80}. "
                "In place of an `entrypoint` and its tasks, use agentgpu.flow and agentgpu.step"
            )
        _adopt_checkpointer(graph.checkpointer, options)
        if not options.get("name") and graph.name != "LangGraph":
            options["name"] = graph.name
        super().__init__(**options)
        self.checkpointer = Checkpointer(self._runtime)
        """Has the graph's threads."""
        self.checkpointer.serde = serde = _values.serializer_of(graph, classes)
        self.graph = graph.copy({"checkpointer": self.checkpointer}) if graph.checkpointer else graph
        """The graph with that checkpointer, if it had any. Its own `invoke` is no run, and has no limits."""
        stepped = _nodes.with_steps(graph, safe_nodes, self._tools)
        self._setup = Setup(stepped, bool(graph.checkpointer), self._tools, self._price, context, serde)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        """Runs the graph, and returns what its `invoke` does."""
        call = _Call(self, input, config, options, is_async=False)
        return call.returned(call.end_of(call.run.run()))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        """The same as `invoke`, for asyncio."""
        call = _Call(self, input, config, options, is_async=True)
        return call.returned(await call.aend_of(await call.run.arun()))

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Generator[Any]:
        """Runs the graph, and yields what its `stream` does."""
        call = _Call(self, input, config, options, is_async=False, method="stream")
        return _relay.blocking(call.chunks(), launch.runtime_of(self)._executor.background_loop())

    def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncGenerator[Any]:
        """The same as `stream`, for asyncio."""
        return _Call(self, input, config, options, is_async=True, method="astream").chunks()

    def astream_events(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncGenerator[Any]:
        """Runs the graph, and yields the events of its `astream_events`, version 2."""
        if options.setdefault("version", "v2") != "v2":
            raise InvalidError(f"astream_events has only version 'v2' here, not {options['version']!r}")
        return _Call(self, input, config, options, is_async=True, method="astream_events").chunks()

    def get_state(self, config: RunnableConfig, **options: Any) -> Any:
        """As the graph's."""
        return self.graph.get_state(config, **options)

    async def aget_state(self, config: RunnableConfig, **options: Any) -> Any:
        """As the graph's."""
        return await self.graph.aget_state(config, **options)

    def get_state_history(self, config: RunnableConfig, **options: Any) -> Iterator[Any]:
        """As the graph's."""
        return self.graph.get_state_history(config, **options)

    def aget_state_history(self, config: RunnableConfig, **options: Any) -> Any:
        """As the graph's."""
        return self.graph.aget_state_history(config, **options)

    def update_state(self, config: RunnableConfig, values: Any, *args: Any, **options: Any) -> Any:
        """As the graph's."""
        return self.graph.update_state(config, values, *args, **options)

    async def aupdate_state(self, config: RunnableConfig, values: Any, *args: Any, **options: Any) -> Any:
        """As the graph's."""
        return await self.graph.aupdate_state(config, values, *args, **options)

    async def _carry_out(self, inputs: Any) -> Any:
        flow = in_flow("a graph's run").steps
        start = await asyncio.to_thread(flow.runtime.store.read, flow.key, records.START)
        call = GraphCall.load(inputs, _IS_ASYNC in records.decode(start), self._setup.serde)
        return await Execution(self._setup, call, "", None, keeps_end=True).carry_out()


class _Call:
    """One call of a `Durable`, as its caller sees it."""

    _execution: Execution | None = None

    def __init__(
        self,
        owner: Durable,
        input: Any,
        config: Any,
        options: dict[str, Any],
        is_async: bool,
        method: str = "",
    ) -> None:
        own: Any = {name: options.pop(name) for name in AdapterRunOptions.__annotations__ if name in options}
        self._setup, self._method, self._relay = owner._setup, method, Relay() if method else None
        self._saver = Checkpointer(launch.runtime_of(owner))
        self._saver.serde = self._setup.serde
        config, context = _checked_config(self._setup, input, config), options.pop("context", None)
        self._call = GraphCall(input, config, context, options, is_async)
        self._keeps_end = own.get("key") is not None or here() is not None
        inputs = self._call.dump(self._setup.serde)
        self.run = owner._new_run(inputs, self._call.prompt(), self._carry_out, lambda output: output, own)
        self.run.start.plan.hands_over_steps = False  # type: ignore[attr-defined]  # Its output has its end.
        if is_async:
            start, mark = self.run.start, {_IS_ASYNC: True}
            data = records.encode(records.decode(start.data) | mark)
            self.run.start = replace(start, record=start.record | mark, data=data)

    def end_of(self, result: Result) -> End | None:
        """None if the caller has had all from the graph itself."""
        if result.ending is Ending.FAILED and isinstance(error := result.error or self.run.error, Exception):
            raise error
        if not result.ok:
            raise (StoppedError if result.ending in (Ending.FAILED, Ending.CANCELLED) else LimitError)(result)
        if self._is_live:
            return None
        thread = self._saver._thread(result.output["thread_id"])
        return End.load(self._saver._store, thread, result.output, self._saver.serde)

    async def aend_of(self, result: Result) -> End | None:
        if result.ok and not self._is_live:
            return await asyncio.to_thread(self.end_of, result)
        return self.end_of(result)

    def returned(self, end: End | None) -> Any:
        if end is not None:
            return end.returned(self._call.options, self._setup.graph.builder.output_schema)
        assert self._execution is not None
        return self._execution.returned[0]

    async def chunks(self) -> AsyncGenerator[Any]:
        assert self._relay is not None
        ends: list[End | None] = []

        async def run() -> None:
            ends.append(await self.aend_of(await self.run.arun()))

        async with aclosing(self._relay.chunks(run, outlasts_caller=self.run.key is not None)) as chunks:
            async for chunk in chunks:
                yield chunk
        if (end := ends[0]) is not None and self._method != "astream_events":
            graph, options = self._setup.graph, self._call.options
            modes = options.get("stream_mode") or graph.stream_mode
            for chunk in end.chunks(modes, options, graph.builder.output_schema):
                yield chunk

    @property
    def _is_live(self) -> bool:
        return self._execution is not None and self._execution.has_ended

    async def _carry_out(self) -> Record:
        self._execution = Execution(self._setup, self._call, self._method, self._relay, self._keeps_end)
        return await self._execution.carry_out()


def _adopt_checkpointer(checkpointer: Any, options: AdapterOptions) -> None:
    if isinstance(checkpointer, Checkpointer):
        theirs = checkpointer._runtime
        if theirs is not None and (options.get("runtime") or theirs) is not theirs:
            raise InvalidError("the graph's Checkpointer has another runtime than its Durable")
        options["runtime"] = options.get("runtime") or theirs
    elif checkpointer and not isinstance(checkpointer, InMemorySaver):
        raise InvalidError(
            f"the graph's checkpointer is a {type(checkpointer).__name__}, whose writes can't be kept in "
            "order with the run's steps; compile the graph with a Checkpointer"
        )


def _checked_config(setup: Setup, input: Any, config: Any) -> dict[str, Any]:
    """With the thread, wherever LangGraph would find it."""
    if config is not None and not isinstance(config, dict):
        raise InvalidError(f"config must be a dict, not {config!r:.80}")
    given = (config or {}).get("configurable") or {}
    if any(isinstance(one, Runtime) for one in given.values()):
        raise InvalidError(
            "this is the config of a graph's node. Give a Durable inside another graph a config of its "
            "own, or call its graph as a subgraph"
        )
    inherited = None if position().node else var_child_runnable_config.get()
    sources = setup.graph.config, inherited, config
    merged = {
        name: value for one in sources for name, value in ((one or {}).get("configurable") or {}).items()
    }
    if setup.has_threads and merged.get("thread_id") is None:
        raise InvalidError("a graph with a checkpointer needs config={'configurable': {'thread_id': ...}}")
    if not setup.has_threads and isinstance(input, Command) and input.resume is not None:
        raise InvalidError("Command(resume=...) needs a thread; compile the graph with a Checkpointer")
    thread = {"thread_id": merged["thread_id"]} if merged.get("thread_id") is not None else {}
    return {**(config or {}), "configurable": given | thread}
