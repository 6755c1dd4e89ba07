"""The durable run that the SDK's code is a part of, and the conversation in it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from agents import Agent

from agentgpu._flows import identity
from agentgpu._flows.calls import Spec, Steps, here, in_flow
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations._authors import AuthoredChanges
from agentgpu.integrations._changes import Changes, InnerChanges
from agentgpu.integrations._steps import ModelCalls
from agentgpu.integrations.openai_agents._errors import original
from agentgpu.integrations.openai_agents._estimates import Estimates
from agentgpu.models._price import Price
from agentgpu.tools import ToolOptions

CONTEXT = "context"
_REMEDY = "Change the context after the last `await` of a callback, or of a tool that is safe_to_repeat"


@dataclass
class RunState:
    """What the conversations of one run share. Each replay has its own."""

    steps: Steps
    tools: Mapping[str, ToolOptions]
    calls_of: Callable[[Any], ModelCalls]
    stored_changes: list[Record]
    price: Price | Mapping[str, Price] | None
    limits_cost: bool
    changes: dict[tuple[int, object], tuple[object, Changes]] = field(default_factory=dict)
    """By a context's id and the step around it. A tool or a guardrail may run an agent with another."""
    turn: int = 0
    """The main conversation's model calls so far, unless steps run beside them. No step spans two turns."""
    copies: dict[int, Agent[Any]] = field(default_factory=dict)
    """Of the user's agents, by their id."""
    unstepped: Counter[int] = field(default_factory=Counter)
    """By a context's id, the calls of `Runner` that are under way in callbacks which are no steps."""
    before_overlap: dict[int, str] = field(default_factory=dict)
    """The state of such a context when a second call began."""
    refusal: Exception | None = None
    """The SDK shows an agent tool's exception to the model and goes on. This one must end the run."""

    def options_of(self, tool: Any) -> ToolOptions:
        return self.tools.get(getattr(tool, "qualified_name", "")) or self.tools.get(tool.name) or {}

    def refuse(self, error: Exception) -> Exception:
        self.refusal = self.refusal or error
        return self.refusal


class Scope:
    """One call of the SDK's `Runner` with its handoffs, or one tool call, which may start such."""

    context: Any = None
    """That of its call of `Runner`."""
    has_parallel_guardrails = False
    on_result: Callable[[Any], Awaitable[None]] | None = None
    """Of an agent tool. It gets the agent's result before the tool does."""

    def __init__(self, run: RunState, name: str = "", has_one_child: bool = False, depth: int = 0) -> None:
        self.run = run
        self.name = name
        """The same in every replay."""
        self.has_one_child = has_one_child
        """It is there to call `Runner` once, so that call's input need not be the same in a replay."""
        self._depth = depth
        self.estimates = Estimates()
        self.filtered: list[str] = []
        """The items that the filter of the model's input has last given, as JSON."""
        self.held_hooks: dict[str, list[Callable[[], Awaitable[Any]]]] = {}
        """The `on_tool_start` hooks of calls that may need approval."""
        self.denied: set[str] = set()
        self._steps: Counter[str] = Counter()
        self._children: Counter[tuple[str, ...]] = Counter()

    def child(self, *names: str, has_one_child: bool = False) -> "Scope":
        """Children with the same names are told apart by their order."""
        self._children[names] += 1
        name = identity.digest(self.name, *names, str(self._children[names]))
        return Scope(self.run, name, has_one_child, self._depth + 1)

    def anew(self) -> "Scope":
        """For an attempt of a step. Its children get the names of the last one's, whose steps it reuses."""
        return Scope(self.run, self.name, self.has_one_child, self._depth)

    @property
    def is_main(self) -> bool:
        """It is the conversation that the run began with."""
        return self._depth == 1

    @property
    def shares_context(self) -> bool:
        """A step may be running with its context, even between this conversation's tools."""
        return self.context is not None and (not self.is_main or self.has_parallel_guardrails)

    def changes_in(self, context: object, is_copy: bool = False) -> Changes:
        """`is_copy` says that it was loaded from the store."""
        run, inside = self.run, in_flow("a tool").inside
        if (key := (id(context), inside)) not in run.changes:
            own: Any = {"name": self.name, "may_connect": False, "remedy": _REMEDY}
            changes = InnerChanges() if inside else AuthoredChanges(run.stored_changes, is_copy, False, **own)
            run.changes[key] = context, changes
        return run.changes[key][1]

    def name_call(self, step: str) -> str:
        """Tells the steps with one identity apart, such as each turn's instructions."""
        self._steps[step] += 1
        return f"{step} {self._steps[step]}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Scope | None] = ContextVar("agentgpu_openai_agents_scope", default=None)


def find_scope() -> Scope | None:
    """None outside a durable run, and in another flow that one has started."""
    scope = _current.get()
    place = None if scope is None else here()
    return scope if scope is not None and place is not None and place.steps is scope.run.steps else None


def current_scope() -> Scope:
    if (scope := find_scope()) is None:
        raise InvalidError(
            "this agent is a durable run's copy, and works only inside that run. Use your own Agent object"
        )
    return scope


async def take(spec: Spec) -> Any:
    try:
        return await in_flow(spec.name).await_for(spec)
    except Exception as error:
        raised = original(error)
    raise raised
