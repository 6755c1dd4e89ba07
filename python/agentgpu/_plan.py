"""An agent's settings, checked, and in the form that each step wants them."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from agentgpu._jobs import is_async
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
        for one in self.tools.values():
            if one._sub_agent is not None:  # Its own calls are given up if they keep killing the process.
                self.tool_vars[one.schema.name]["max_losses"] = NO_LIMIT
        self._polling = {name for name, one in self.tools.items() if one._is_polling}
        # So that two agents without names don't recover each other's runs.
        self.name = name or f"agent-{_hash((instructions, sorted(self.tools))):08x}"

    def signature(self, calls: Sequence[ToolCall]) -> int:
        """The same in every process and for every order of calls or arguments. Polling adds 0."""
        total = 0
        for call in calls:
            if call.name not in self._polling:
                given = call.arguments
                total += 1 + _hash((call.name, given if isinstance(given, str) else sorted(given.items())))
        return total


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
