"""An agent's settings, checked, and in the form that each step wants them."""

import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from agentgpu._daemon import presets
from agentgpu._link.jobs import is_async
from agentgpu._units import NO_LIMIT
from agentgpu.errors import InvalidError
from agentgpu.limits import Limits
from agentgpu.messages import Model, ToolCall
from agentgpu.steps import Approver
from agentgpu.tools import Tool


class Plan:
    def __init__(
        self,
        model: Model,
        tools: Iterable[Callable[..., Any]],
        instructions: str,
        limits: Limits,
        approver: Approver | None,
        name: str | None,
    ) -> None:
        _check(model, instructions, limits)
        if approver is not None and not callable(approver):
            raise InvalidError(f"an approver is a function that takes an Approval, not {approver!r}")
        self.model = model
        self.model_is_async = is_async(model)
        self.instructions = instructions
        self.limits = limits
        self.approver = approver
        self.loop_vars = limits._vars()
        self.tools = _by_name(tools)
        self.schemas = tuple(one.schema for one in self.tools.values())
        backoff = {"backoff_ms": self.loop_vars["backoff_ms"]}
        self.tool_vars = {name: one._vars | backoff for name, one in self.tools.items()}
        self.sub_agents: dict[str, Plan] = {
            name: one._sub_agent for name, one in self.tools.items() if isinstance(one._sub_agent, Plan)
        }
        for one in self.sub_agents:  # Its own calls are given up if they keep killing the process.
            self.tool_vars[one]["max_losses"] = NO_LIMIT
        self.loop_overrides = presets.overrides("tool_loop", self.loop_vars)
        self.tool_overrides = {
            name: presets.overrides("tool_call", one) for name, one in self.tool_vars.items()
        }
        self._polling = {name for name, one in self.tools.items() if one._is_polling}
        # So that two agents without names don't recover each other's runs.
        self.name = name or f"agent-{_hash((instructions, sorted(self.tools))):08x}"
        self.budget_key = limits.shared._key if limits.shared else None
        _plans[id(self)] = self

    def may_take(self, begun: Mapping[str, Any], reserve: int | None) -> bool:
        """Whether it may go on with a run or turn, given its first record and its session's `reserve`."""
        return bool(begun["agent"] == self.name) and self.may_pay_for(begun, reserve)

    def may_pay_for(self, begun: Mapping[str, Any], reserve: int | None) -> bool:
        if "budget" in begun:
            return bool(begun["budget"] == self.budget_key)
        return reserve in (None, self.loop_vars["reserve"])  # Records of format 1 name no budget.

    def signature(self, calls: Sequence[ToolCall]) -> int:
        """The same in every process and for every order of calls or arguments. Polling adds 0."""
        total = 0
        for call in calls:
            if call.name not in self._polling:
                given = call.arguments
                described = ascii((call.name, given if isinstance(given, str) else sorted(given.items())))
                total += 1 + zlib.crc32(described.encode())
        return total


_plans: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()


def living_plans() -> list[Plan]:
    return [plan for reference in _plans.valuerefs() if (plan := reference())]


def _hash(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _check(model: Model, instructions: str, limits: Limits) -> None:
    if not callable(model):
        raise InvalidError(f"a model is a callable, such as agentgpu.models.OpenAI(...), not {model!r}")
    if not isinstance(instructions, str):
        raise InvalidError(f"instructions must be a str, not {type(instructions).__name__}")
    if not isinstance(limits, Limits):
        raise InvalidError(f"limits must be a Limits, not {type(limits).__name__}")
    limits_cost = limits.cost is not None or (limits.shared is not None and limits.shared.cost is not None)
    if limits_cost and not getattr(model, "priced", True):
        raise InvalidError("a limit on cost would never be reached: give the model a `price`")


def _by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool[..., Any]]:
    tools: dict[str, Tool[..., Any]] = {}
    for function in functions:
        one = function if isinstance(function, Tool) else Tool(function)
        if tools.setdefault(one.schema.name, one) is not one:
            raise InvalidError(f"two tools are named {one.schema.name!r}")
    return tools
