"""Where in a graph a call is made. It is part of its identity, since a recovered run skips earlier ones."""

import asyncio
from dataclasses import replace
from typing import Any, NamedTuple

from langchain_core.runnables.config import var_child_runnable_config

from agentgpu._flows import identity
from agentgpu._flows.calls import Place, Spec, current_place
from agentgpu.errors import InvalidError


class Position(NamedTuple):
    graph: str
    """Differs for each call of a subgraph."""
    node: str
    path: str
    """Differs for each `Send` of a superstep."""
    superstep: str

    @property
    def conversation(self) -> str:
        return identity.digest(self.graph)

    @property
    def task(self) -> str:
        return identity.digest(*self)

    @property
    def is_sent(self) -> bool:
        """The path of a task that an edge leads to has its node's name, and that of a `Send` a number."""
        return bool(self.node) and repr(self.node) not in self.path


def position() -> Position:
    metadata = (var_child_runnable_config.get() or {}).get("metadata") or {}
    return Position(
        metadata.get("langgraph_checkpoint_ns", "").rpartition("|")[0],
        metadata.get("langgraph_node", ""),
        str(metadata.get("langgraph_path", "")),
        str(metadata.get("langgraph_step", "")),
    )


class GraphPlace(Place):
    """Adds the position to every call, the user's own steps and nested runs too."""

    __slots__ = ("_outer",)

    def __init__(self, outer: Place) -> None:
        super().__init__(outer.steps, outer.inside)
        self._outer = outer

    def wait_for(self, spec: Spec) -> Any:
        check_may_block(self, spec.name)
        return self._outer.wait_for(_positioned(spec))

    async def await_for(self, spec: Spec) -> Any:
        return await self._outer.await_for(_positioned(spec))


def task_id() -> str:
    """LangGraph's, by which it names the task's writes."""
    metadata = (var_child_runnable_config.get() or {}).get("metadata") or {}
    return str(metadata.get("langgraph_checkpoint_ns", "")).rpartition(":")[2]


def graph_place() -> GraphPlace:
    place = current_place.get()
    if place is None:
        raise InvalidError(
            "this call is made on a thread without the run's context, where no limit could apply. Use "
            "langchain_core.runnables.config.ContextThreadPoolExecutor, or contextvars.copy_context().run"
        )
    return place if isinstance(place, GraphPlace) else GraphPlace(place)


def check_may_block(place: Place, name: str) -> None:
    if (running := asyncio._get_running_loop()) is not None and running is place.steps.loop:
        raise would_block(name)


def would_block(name: str) -> InvalidError:
    return InvalidError(
        f"the call of {name!r} would block the run's event loop: in async code, await `ainvoke` or `arun`"
    )


def _positioned(spec: Spec) -> Spec:
    return replace(spec, identity=identity.digest(*position(), spec.identity))
