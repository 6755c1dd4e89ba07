"""An agent's settings, checked, and in the form that each step wants them. A run may have a changed copy."""

import copy
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias, TypedDict

from agentgpu import _keys
from agentgpu._daemon import presets
from agentgpu._link.jobs import is_async
from agentgpu._runs.context_type import ContextType
from agentgpu._runs.hooks import Hook
from agentgpu._runs.output import Output, output_of
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu._units import NO_LIMIT
from agentgpu.errors import InvalidError
from agentgpu.limits import SHARED_MAX, Budget, Limits, Rate
from agentgpu.messages import Model
from agentgpu.result import Result
from agentgpu.steps import Approver
from agentgpu.tools import Tool, Toolset

Instructions: TypeAlias = str | Callable[..., Any]

_NO_CONTEXT_TYPE = "to have a context, an agent needs its type: Agent(..., context=Customer)"
_LABELS_MAX = 32
_LABEL_CHARS_MAX = 200


class RunOptions(TypedDict, total=False):
    """The keyword arguments for one run, or for one turn of a chat. They are stored for recovery."""

    output: Any
    """The type of the answer, in place of the agent's. `str` means plain text."""
    context: Any
    """The data that the instructions, tools and hooks get. It must be of the agent's `context` type."""
    labels: Mapping[str, str] | None
    """Names and values of your choice, which come back in `Result.labels`."""
    limits: Limits | None
    """Limits for this run. Those that you set replace the agent's, and the others stay in force."""
    deltas: bool
    """Whether the steps include each `TextDelta` as the model writes."""


class Plan:
    __slots__ = (
        "__weakref__", "_agents_limits", "_agents_reserve", "agent", "agents_budget_key", "approver",
        "before_model", "before_tool", "budget_key", "budgets", "context", "context_type", "declared",
        "deltas", "instruct", "instructions", "limits", "limits_cost", "loop_overrides", "loop_vars", "model",
        "model_is_async", "name", "needs_context", "options", "output", "polling", "rates", "schemas",
        "sub_agents", "tool_overrides", "tool_vars", "tools", "toolsets",
    )  # fmt: skip

    is_flow = False
    program = presets.own_name("tool_loop")

    def __init__(
        self,
        model: Model,
        tools: Iterable[Callable[..., Any] | Toolset],
        instructions: Instructions,
        limits: Limits,
        approver: Approver | None,
        name: str | None,
        *,
        output: Any = None,
        context: Any = None,
        before_model: Callable[..., Any] | None = None,
        before_tool: Callable[..., Any] | None = None,
    ) -> None:
        _check(model, instructions, limits, approver)
        self.agent = object()
        """The same in all copies of one agent's plan."""
        self.model = model
        self.model_is_async = is_async(model)
        self.instructions = instructions if isinstance(instructions, str) else ""
        self.instruct = (
            None if isinstance(instructions, str) else Hook.of_context("instructions", instructions)
        )
        self.before_model = None if before_model is None else Hook("before_model", before_model)
        self.before_tool = None if before_tool is None else Hook("before_tool", before_tool)
        self.approver = approver
        self.output = output_of(output)
        self.context_type = None if context is None else ContextType(context)
        self.context: Any = None
        self.deltas = False
        self.declared: tuple[Budget | Rate, ...] = limits._shared
        """The shared limits that the code has now. What a run has stored may be out of date."""
        self.options: Record = {}
        """What a run's first record keeps of its `RunOptions`."""

        tools = list(tools)
        self.toolsets = [one for one in tools if isinstance(one, Toolset)]
        """Those that have yet to be listed."""
        self.tools = _by_name(one for one in tools if not isinstance(one, Toolset))
        self._set_limits(limits)
        self._agents_limits = limits
        self.agents_budget_key = self.budget_key
        """Tells tenants apart, whatever budget a run has."""
        self._agents_reserve = self.loop_vars["reserve"]
        # So that two agents without names don't recover each other's runs.
        words = instructions if isinstance(instructions, str) else getattr(instructions, "__qualname__", "")
        self.name = name or f"agent-{_hash((words, sorted(self.tools))):08x}"
        _plans[id(self)] = self

    def for_run(self, options: RunOptions) -> "Plan":
        if not options and not self.needs_context:
            return self
        if unknown := options.keys() - RunOptions.__annotations__.keys():
            raise TypeError(f"a run has no option {unknown.pop()!r}")
        plan = copy.copy(self)
        stored: Record = {}
        if self.context_type is not None:
            plan.context, stored["context"] = self.context_type.dump(options.get("context"))
        elif options.get("context") is not None or self.needs_context:
            raise InvalidError(_NO_CONTEXT_TYPE)
        if options.get("output") is not None:
            plan.output = output_of(options["output"])
            stored["output"] = plan.output and plan.output.own_schema
        if (limits := options.get("limits")) is not None:
            stored["limits"] = checked_limits(limits)._changes()
            plan._set_limits(self.limits._changed(stored["limits"]))
            plan.declared = plan.limits._shared
        if labels := options.get("labels"):
            stored["labels"] = checked_labels(labels)
        if options.get("deltas"):
            plan.deltas = stored["deltas"] = True
        plan.options = stored
        return plan

    def for_turn(self, defaults: RunOptions, options: RunOptions) -> "Plan":
        """A turn's own limits add to its chat's, and count from its own start."""
        own, shared = options.get("limits"), defaults.get("limits")
        merged = defaults | options
        if shared is not None:
            merged["limits"] = checked_limits(shared)._with(checked_limits(own or Limits()))
        plan = self.for_run(merged)
        if own is not None:
            plan.options["own_limits"] = list(own._changes())
        return plan

    def declaring(self, limits: Limits) -> "Plan":
        """For a retry, whose shared limits are as up to date as the agent's."""
        plan = copy.copy(self)
        plan.declared = self.declared + limits._shared
        return plan

    def with_output_of(self, begun: Record) -> "Plan":
        """A type can't be stored. So unless it is at hand, a run's own `output` is checked by its schema."""
        if "output" not in begun or "output" in self.options:
            return self
        plan, schema = copy.copy(self), begun["output"]
        if self.output is None or self.output.own_schema != schema:
            plan.output = None if schema is None else Output(schema)
        return plan

    def as_begun(self, begun: Record) -> "Plan":
        """For going on with a run, with the options in its first record."""
        if self.needs_context and self.context_type is None:
            raise InvalidError(_NO_CONTEXT_TYPE)
        plan = copy.copy(self)
        limits = self._agents_limits
        plan._set_limits(limits._changed(begun["limits"]) if "limits" in begun else limits)
        plan.declared = self.declared + limits._shared
        if self.context_type is not None and ("context" in begun or "context" not in self.options):
            plan.context = self.context_type.load(begun.get("context"))
            plan.options = self.options | {"context": begun.get("context")}
        plan.deltas = self.deltas or "deltas" in begun
        return plan

    def for_caller(self, caller: "Plan") -> "Plan":
        """A sub-agent has its caller's context and, where it has none of its own, its budgets and rates."""
        plan = copy.copy(self)
        plan.context = caller.context
        plan.options = {name: value for name, value in caller.options.items() if name == "context"}
        if self.context_type is not None:
            plan.context = self.context_type.load(caller.options.get("context"))
        plan.share_limits_of(caller)
        return plan

    def share_limits_of(self, caller: "Plan") -> None:
        servers = {getattr(one.model, "_url", None) for one in (self, caller)} - {None}
        budgets = () if self.budgets else caller.budgets
        rates = () if self.rates or len(servers) > 1 else caller.rates
        if budgets or rates:
            self._set_limits(
                replace(self.limits, shared=(*self.limits._shared, *budgets, *rates)[:SHARED_MAX])
            )

    def with_listed(self, listed: Iterable[Tool[..., Any]]) -> "Plan":
        plan = copy.copy(self)
        plan.toolsets = []
        plan.tools = _by_name((*self.tools.values(), *listed))
        plan._set_limits(self.limits)
        return plan

    def may_take(self, begun: Mapping[str, Any], reserve: int | None) -> bool:
        """Whether it may go on with a run or turn, given its first record and its session's `reserve`."""
        return self.has_begun(begun) and self.may_pay_for(begun, reserve)

    def has_begun(self, begun: Mapping[str, Any]) -> bool:
        return bool(begun["agent"] == self.name) and ("flow" in begun) == self.is_flow

    def session_vars(self) -> dict[str, int]:
        return self.loop_vars

    def result_of(self, transcript: Transcript) -> Result:
        """Of a run that has ended."""
        return transcript.result()

    def may_pay_for(self, begun: Mapping[str, Any], reserve: int | None) -> bool:
        if "budget" in begun:
            return bool(begun["budget"] == self.agents_budget_key)
        return reserve in (None, self._agents_reserve)  # Records of format 1 name no budget.

    def _set_limits(self, limits: Limits) -> None:
        """With all that follows from them and the tools."""
        tools = self.tools
        self.limits = limits
        self.budgets: tuple[Budget, ...] = tuple(one for one in limits._shared if isinstance(one, Budget))
        self.rates: tuple[Rate, ...] = tuple(one for one in limits._shared if isinstance(one, Rate))
        self.budget_key = _keys.joined_accounts(sorted(one._account for one in self.budgets))
        self.loop_vars = limits._vars()
        self.loop_overrides = presets.overrides("tool_loop", self.loop_vars)
        self.schemas = tuple(one.schema for one in tools.values())
        self.polling = {name for name, one in tools.items() if one._is_polling}
        self.sub_agents: dict[str, Plan] = {
            name: one._sub_agent for name, one in tools.items() if isinstance(one._sub_agent, Plan)
        }
        backoff = {"backoff_ms": self.loop_vars["backoff_ms"]}
        self.tool_vars = {name: one._vars | backoff for name, one in tools.items()}
        for name in self.sub_agents:  # Its own calls are given up if they keep killing the process.
            self.tool_vars[name]["max_losses"] = NO_LIMIT
        self.tool_overrides = {
            name: presets.overrides("tool_call", one) for name, one in self.tool_vars.items()
        }
        self.needs_context: bool = (
            self.context_type is not None
            or any(one._wants_context for one in tools.values())
            or any(one.needs_context and one.context_type is None for one in self.sub_agents.values())
        )
        self.limits_cost = limits.cost is not None or any(one.cost is not None for one in self.budgets)
        if self.limits_cost:
            self._check_priced()

    def _check_priced(self) -> None:
        if not getattr(self.model, "priced", True):
            raise InvalidError(no_price(repr(self.model)))
        for one in self.sub_agents.values():
            one._check_priced()


_plans: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()


def living_plans() -> list[Plan]:
    return [plan for reference in _plans.valuerefs() if (plan := reference())]


def no_price(model: str) -> str:
    return f"a limit on cost would never be reached: give the model {model} a `price`"


def _hash(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _check(model: Model, instructions: Instructions, limits: Limits, approver: Approver | None) -> None:
    if not callable(model):
        raise InvalidError(f"a model is a callable, such as agentgpu.models.OpenAI(...), not {model!r}")
    if not isinstance(instructions, str) and not callable(instructions):
        raise InvalidError(f"instructions must be a str or a function, not {type(instructions).__name__}")
    if approver is not None and not callable(approver):
        raise InvalidError(f"an approver is a function that takes an Approval, not {approver!r}")
    checked_limits(limits)


def checked_limits(limits: Limits) -> Limits:
    if not isinstance(limits, Limits):
        raise InvalidError(f"limits must be a Limits, not {type(limits).__name__}")
    return limits


def checked_labels(labels: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(labels, Mapping) or len(labels) > _LABELS_MAX:
        raise InvalidError(f"labels are a dict with at most {_LABELS_MAX} items, not {labels!r:.80}")
    for text in (*labels, *labels.values()):
        if not isinstance(text, str) or len(text) > _LABEL_CHARS_MAX:
            raise InvalidError(
                f"labels are texts of at most {_LABEL_CHARS_MAX} characters, unlike {text!r:.80}"
            )
    return dict(labels)


def _by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool[..., Any]]:
    tools: dict[str, Tool[..., Any]] = {}
    for function in functions:
        one = function if isinstance(function, Tool) else Tool(function)
        if tools.setdefault(one.schema.name, one) is not one:
            raise InvalidError(f"two tools are named {one.schema.name!r}")
    return tools
