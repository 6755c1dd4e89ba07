"""One try at carrying out a graph's run: from its input or, if an earlier try has got further, from there."""

import asyncio
import dataclasses
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import aclosing, closing
from functools import partial
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command, StateSnapshot

from agentgpu._flows.calls import FlowStopped, UnfitError, current_place, in_flow
from agentgpu._flows.flow_steps import FlowSteps
from agentgpu._storage.records import Record
from agentgpu.integrations.langgraph import _deploys, _turns, _values
from agentgpu.integrations.langgraph._context import GraphRun, current_run
from agentgpu.integrations.langgraph._context_changes import ContextChanges, as_schema
from agentgpu.integrations.langgraph._gate import install_gate
from agentgpu.integrations.langgraph._inputs import GraphCall, with_own_messages
from agentgpu.integrations.langgraph._nodes import Graph, untracked_in
from agentgpu.integrations.langgraph._positions import GraphPlace, position
from agentgpu.integrations.langgraph._relay import Relay
from agentgpu.integrations.langgraph._results import INTERRUPT, End
from agentgpu.integrations.langgraph._run_store import RunCheckpointer, RunStore
from agentgpu.integrations.langgraph._thread import Writer
from agentgpu.integrations.langgraph._work import current_work, on_thread
from agentgpu.models._price import Price
from agentgpu.tools import ToolOptions

_INTERRUPT_ID_CHARS = 32


@dataclasses.dataclass(frozen=True, slots=True)
class Setup:
    graph: Graph
    has_threads: bool
    """If not, the graph has no checkpointer of its own, and each run starts from nothing."""
    tools: Mapping[str, ToolOptions]
    price: Price | Mapping[str, Price] | None
    context: Any
    serde: SerializerProtocol


class Execution:
    returned: list[Any]
    """What `invoke` has returned, if it was called."""
    has_ended = False
    """The graph has run here, to its end."""

    def __init__(
        self, setup: Setup, call: GraphCall, method: str, relay: Relay | None, keeps_end: bool
    ) -> None:
        """`method` is the graph's for a stream. `keeps_end` if anyone else can ask for it."""
        self._setup, self._call, self._method, self._relay = setup, call, method, relay
        self._keeps_end = keeps_end
        self.returned = []

    async def carry_out(self) -> Record:
        """Gives the run's output."""
        place = in_flow("a graph's run")
        flow = place.steps
        assert isinstance(flow, FlowSteps)
        if position().node:  # The graph around this run has other checkpoints, and another gate.
            var_child_runnable_config.set(None)
        current_place.set(GraphPlace(place))
        current_work.set(None)
        run, is_at_breakpoint = await on_thread(lambda: self._prepare(flow))
        current_run.set(run)
        install_gate(run)
        if not is_at_breakpoint:
            await (self._arun_graph() if self._call.is_async else on_thread(self._run_graph))
            self.has_ended = True
        is_plain = not self._call.options.keys() & {"stream_mode", "version"}
        end = End.of(self.returned[0], untracked_in(self._graph)) if self.returned and is_plain else None
        if end is None and (self._keeps_end or is_at_breakpoint):
            end = await on_thread(self._end_from_state)
        return self._output(run, end, self._keeps_end or is_at_breakpoint)

    def _prepare(self, flow: FlowSteps) -> tuple[GraphRun, bool]:
        setup, call, store = self._setup, self._call, RunStore(flow)
        given = {"thread_id": flow.key, **call.config.get("configurable", {})}
        writer = Writer("run", secrets.token_hex(8))
        self._saver = saver = RunCheckpointer(store, writer, None if setup.has_threads else flow.key)
        saver.serde = setup.serde
        self._thread_id, base = str(given["thread_id"]), None
        if setup.has_threads:
            turn = _turns.take(flow.runtime, store, saver._thread(self._thread_id), flow.key)
            saver._writer, base = writer._replace(run=turn.token), turn.base
        thread = saver._thread(self._thread_id)
        self._graph = setup.graph.copy({"checkpointer": saver})
        self._config: Any = call.config | {"configurable": given}
        is_given = call.context is not None
        self._context = as_schema(
            call.context if is_given else self._default_context(), setup.graph.context_schema
        )
        # An object that all runs share belongs to the process, and to none of them.
        if self._context is not None and (is_given or callable(setup.context)):
            saver.changes = ContextChanges(self._context, store, flow.key, is_given)
        has_begun = thread.latest_id("") != base
        if has_begun:
            self._input, self._config = None, self._latest()
            saver.check = partial(_deploys.check_nodes, setup.graph)
        else:
            self._input = self._addressed(with_own_messages(call.input))
        continues_tasks = call.input is None or isinstance(call.input, Command)
        kept = thread if setup.has_threads else None
        run = GraphRun(
            flow,
            store,
            saver.serde,
            kept,
            saver._writer.run,
            continues_tasks,
            setup.tools,
            setup.price,
            saver.changes,
        )
        return run, has_begun and self._is_at_breakpoint()

    def _default_context(self) -> Any:
        context = self._setup.context
        try:
            return context(self._config) if callable(context) else context
        except Exception as error:
            if self._call.has_caller:
                raise
            raise UnfitError(f"the `context` function has raised {error!r:.200}") from error

    def _latest(self) -> Any:
        given = self._config["configurable"]
        hidden = "checkpoint_id", "checkpoint_ns", "checkpoint_map"
        return self._config | {
            "configurable": {name: one for name, one in given.items() if name not in hidden}
        }

    def _addressed(self, given: Any) -> Any:
        """An answer without an id goes to whichever `interrupt` asks next. After a crash that is another."""
        if not isinstance(given, Command) or given.resume is None or _is_by_id(given.resume):
            return given
        if (found := self._saver.get_tuple(self._config)) is None:
            return given
        writes = found.pending_writes or ()
        finished = {task for task, channel, _ in writes if channel not in WRITES_IDX_MAP}
        asked = {
            one.id
            for task, channel, some in writes
            if channel == INTERRUPT and task not in finished
            for one in some
        }
        return dataclasses.replace(given, resume={asked.pop(): given.resume}) if len(asked) == 1 else given

    def _is_at_breakpoint(self) -> bool:
        """LangGraph takes an input of None as leave to pass one."""
        graph, options = self._graph, self._call.options
        before = options.get("interrupt_before") or graph.interrupt_before_nodes
        after = options.get("interrupt_after") or graph.interrupt_after_nodes
        if not (before or after):
            return False
        state = graph.get_state(self._config)
        if (state.metadata or {}).get("source") != "loop":
            return False
        parent = state.parent_config
        return _has_any(state, before) or (parent is not None and _has_any(graph.get_state(parent), after))

    def _bound(self, method: str) -> Callable[[], Any]:
        options = self._call.options | {"context": self._context, "durability": "sync"}
        return lambda: getattr(self._graph, method)(self._input, self._config, **options)

    def _run_graph(self) -> None:
        if self._relay is None:
            return self.returned.append(self._bound("invoke")())
        with closing(self._bound(self._method)()) as chunks:
            for chunk in chunks:
                try:
                    self._relay.send(chunk).result()
                except CancelledError:
                    raise FlowStopped from None
        return None

    async def _arun_graph(self) -> None:
        if self._relay is None:
            return self.returned.append(await self._bound("ainvoke")())
        async with aclosing(self._bound(self._method)()) as chunks:
            async for chunk in chunks:
                await asyncio.wrap_future(self._relay.send(chunk))
        return None

    def _end_from_state(self) -> End:
        state = self._graph.get_state(self._latest())
        keys = self._call.options.get("output_keys") or self._graph.output_channels
        values = state.values
        if not isinstance(self._graph.stream_channels_asis, str):
            values = (
                values.get(keys)
                if isinstance(keys, str)
                else {one: values[one] for one in keys if one in values}
            )
        return End(values, state.interrupts)

    def _output(self, run: GraphRun, end: End | None, keeps_end: bool) -> Record:
        output: Record = {"thread_id": self._thread_id if run.thread else None} | (
            end.summary() if end else {}
        )
        if end is None or not keeps_end:
            return output
        if run.thread is None:
            return output | {"state": _values.dump(list(end), run.serde)}
        return output | end.save(
            run.thread, run.token, self._saver._recent.latest(self._thread_id), run.serde
        )


def _is_by_id(resume: Any) -> bool:
    return isinstance(resume, dict) and all(
        isinstance(name, str) and len(name) == _INTERRUPT_ID_CHARS and not name.strip("0123456789abcdef")
        for name in resume
    )


def _has_any(state: StateSnapshot, nodes: Any) -> bool:
    return any(task.name != "__start__" if nodes == "*" else task.name in nodes for task in state.tasks)
