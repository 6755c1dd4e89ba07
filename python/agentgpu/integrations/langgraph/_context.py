"""What the hooks inside a graph need to know of the run that they are part of."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from agentgpu._flows.calls import current_place
from agentgpu._flows.flow_steps import FlowSteps
from agentgpu._runs.plan import no_price
from agentgpu.errors import InvalidError, StepError
from agentgpu.integrations._steps import ModelCalls
from agentgpu.integrations.langgraph._context_changes import ContextChanges
from agentgpu.integrations.langgraph._positions import Position
from agentgpu.integrations.langgraph._thread import Thread
from agentgpu.models._price import Price
from agentgpu.store import Store
from agentgpu.tools import ToolOptions


@dataclass(slots=True)
class GraphRun:
    flow: FlowSteps
    store: Store
    serde: SerializerProtocol
    thread: Thread | None
    """None if no later run can continue it."""
    token: str
    continues_tasks: bool
    """Its input is None or a `Command`, so it takes up what an earlier run has left."""
    tools: Mapping[str, ToolOptions]
    price: Price | Mapping[str, Price] | None
    changes: ContextChanges | None
    failed_models: set[tuple[Position, str]] = field(default_factory=set)
    lost_nodes: dict[Position, StepError] = field(default_factory=dict)
    running_tools: dict[str, set[Any]] = field(default_factory=dict)
    """A future for each call, by the id of its task."""

    def model_calls(self, name: str, url: str) -> ModelCalls:
        calls = ModelCalls(name, url, self.price)
        if self.flow.scope.plan.limits_cost and not calls.is_priced:
            raise InvalidError(no_price(repr(name)))
        return calls


current_run: ContextVar[GraphRun | None] = ContextVar("agentgpu_graph_run", default=None)


def active_run() -> GraphRun | None:
    """None also inside an `Agent` that a node runs, which has no steps of a flow."""
    return None if current_place.get() is None else current_run.get()
