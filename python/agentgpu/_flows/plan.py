"""A flow's settings, checked, and the form in which its arguments and its result are stored."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from agentgpu._daemon import presets
from agentgpu._flows import values
from agentgpu._flows.functions import hint_of
from agentgpu._link.jobs import is_async
from agentgpu._runs.plan import Plan
from agentgpu._storage.flow_log import FlowLog
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu._tools import callables
from agentgpu.errors import InvalidError, RunError
from agentgpu.limits import Limits
from agentgpu.messages import Reply, Request
from agentgpu.result import Result
from agentgpu.steps import Approver

_SETTINGS = "max_steps", "max_tool_calls", "max_tokens", "max_cost", "max_ms", "max_repeats", "max_parallel"
_RUN_OPTIONS = frozenset({"key", "labels", "limits"})


def _of_a_step(request: Request) -> Reply:
    raise AssertionError("a flow's models are its steps")


_of_a_step.__name__ = "of a step"  # As in "give the model of a step a price".


class FlowPlan(Plan):
    __slots__ = ("body", "function", "hands_over_steps", "is_async", "is_ordered", "signature")

    is_flow = True
    program = presets.own_name("flow")

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        limits: Limits,
        approver: Approver | None,
        is_ordered: bool,
    ) -> None:
        if not callable(function) or callables.is_generator(function):
            raise InvalidError(f"a flow is a function that returns its result, unlike {function!r:.80}")
        if name is not None and not isinstance(name, str):
            raise InvalidError(f"a flow's name must be a str, not {name!r:.80}")
        self.function = function
        self.is_async = is_async(function)
        self.is_ordered = is_ordered
        """If not, calls are matched by identity alone, and no change in the code is an error."""
        self.body: Callable[[], Any] | None = None
        """Takes the function's place for one run, in the process that starts it."""
        self.hands_over_steps = False
        """The `output` of its result is its log, for a `Rerun`."""
        self.signature = callables.signature(function)
        super().__init__(_of_a_step, (), "", limits, approver, name or callables.name(function))
        if taken := _RUN_OPTIONS.intersection(self.signature.parameters):
            raise InvalidError(
                f"the flow {self.name!r} can't have a parameter {min(taken)!r}: its runs have that option"
            )

    def session_vars(self) -> dict[str, int]:
        return {name: self.loop_vars[name] for name in _SETTINGS}

    def dump_arguments(self, given: tuple[Any, ...], named: Mapping[str, Any]) -> Record:
        """Defaults are left out, so the same call with the same key is the same run after a deploy."""
        return {
            name: values.dump(f"the argument {name!r}", one, partial(self._hint_of, name))
            for name, one in self.signature.bind(*given, **named).arguments.items()
        }

    def bind(self, key: str, stored: Record) -> Callable[[], Any]:
        if self.body is not None:
            return self.body
        try:
            if unknown := stored.keys() - self.signature.parameters.keys():
                raise TypeError(f"it has no parameter {min(unknown)!r}")
            bound = self.signature.bind_partial()
            for name, one in stored.items():
                bound.arguments[name] = values.load(one, partial(self._hint_of, name))
            self.signature.bind(*bound.args, **bound.kwargs)
        except Exception as error:  # Validators are the user's code.
            raise RunError(
                f"the flow {self.name!r} doesn't take the arguments of {key!r}: {error}"
            ) from error
        return partial(self.function, *bound.args, **bound.kwargs)

    def dump_output(self, value: Any) -> Record:
        return values.dump("the flow's result", value, partial(hint_of, self.function, "return"))

    def load_output(self, record: Record) -> Any:
        return values.load(record, partial(hint_of, self.function, "return"))

    def result_of(self, transcript: Transcript) -> Result:
        result = transcript.result()
        if result.ok and self.hands_over_steps and isinstance(transcript, FlowLog):
            return replace(result, output={"steps": transcript.loaded})
        if not result.ok or transcript.before.get("as") in (None, "json"):
            return result
        try:
            return replace(result, output=self.load_output(transcript.before))
        except Exception as error:
            raise RunError(
                f"the stored result of {result.key!r} is not of the type that the flow returns: {error}"
            ) from error

    def _hint_of(self, parameter: str) -> Any:
        hint, kind = hint_of(self.function, parameter), self.signature.parameters[parameter]
        if hint is not None and kind.kind is kind.VAR_POSITIONAL:
            return tuple[hint, ...]  # type: ignore[valid-type]
        return dict[str, hint] if hint is not None and kind.kind is kind.VAR_KEYWORD else hint  # type: ignore[valid-type]

    def _set_limits(self, limits: Limits) -> None:
        if limits.wrap_up:
            raise InvalidError("a flow can't have `wrap_up`: only its own code could make that last call")
        super()._set_limits(limits)
        self.loop_overrides = presets.overrides("flow", self.session_vars())
