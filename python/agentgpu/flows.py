"""Flows: your own functions, whose steps are stored so that they go on after a crash."""

import functools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack, overload

from agentgpu import _keys
from agentgpu._flows import functions, identity, inbox, launch, waits
from agentgpu._flows.calls import Attempt, Spec, here, in_flow
from agentgpu._flows.plan import FlowPlan
from agentgpu._runs.plan import RunOptions
from agentgpu._runs.start import Start
from agentgpu.errors import InvalidError
from agentgpu.limits import Limits
from agentgpu.messages import UserMessage
from agentgpu.result import Result
from agentgpu.run import Run
from agentgpu.runtime import Runtime, default_runtime
from agentgpu.steps import Approver

__all__ = ["Flow", "FlowOptions", "flow", "receive", "signal", "sleep", "step"]


class FlowOptions(TypedDict, total=False):
    """The keyword arguments of `flow` and `Flow`."""

    name: str | None
    """The name by which `serve` and `recover` find the flow's runs. The default is the function's name."""
    limits: Limits | None
    """What each run may use. The default is `Limits()`."""
    approver: Approver | None
    """A function that answers the steps that need approval."""
    runtime: Runtime | None
    """The daemon and the payload store to use."""


class Runner:
    """The base class of `Flow` and of the adapters."""

    def __init__(self, function: Callable[..., Any], options: FlowOptions, is_ordered: bool) -> None:
        if unknown := options.keys() - FlowOptions.__annotations__.keys():
            known = ", ".join(FlowOptions.__annotations__)
            raise InvalidError(f"there is no option {unknown.pop()!r}; there are {known}")
        runtime = options.get("runtime")
        if runtime is not None and not isinstance(runtime, Runtime):
            raise InvalidError(f"runtime must be a Runtime, such as Runtime('a_folder'), not {runtime!r}")
        limits = options.get("limits") or Limits()
        self._plan = FlowPlan(function, options.get("name"), limits, options.get("approver"), is_ordered)
        self._runtime = runtime
        self.name = self._plan.name
        """The name under which its runs are stored."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def runtime(self) -> Runtime:
        """The runtime that it was given, or else the process's default runtime."""
        return self._runtime or default_runtime()

    def recover(self, *keys: str) -> list[Run]:
        """Continues its unfinished runs whose process has gone, or only those with these keys."""
        return self.runtime._recover(self._plan, keys)

    def retry(self, key: str, *, limits: Limits | None = None) -> Result:
        """Goes on with a run that did not end as `DONE`, and waits for the result.

        A step that was stopped, or whose failure ended the run, runs again if it is safe to repeat. Any other
        gives its stored result. `limits` are changes to the run's own.
        """
        return self.runtime._retry(self._plan, _keys.of_kept_run(key), limits, False, blocking=True).result()

    async def aretry(self, key: str, *, limits: Limits | None = None) -> Result:
        """The same as `retry`, for asyncio."""
        return await self.runtime._retry(self._plan, _keys.of_kept_run(key), limits, False, blocking=False)


class Flow(Runner):
    """A function, plain or async, that runs as a flow. `flow` makes one.

    Its methods take the function's arguments, and these for the run: `key`, which names it so that it happens
    once, and the `labels` and `limits` of `RunOptions`.
    """

    def __init__(self, function: Callable[..., Any], **options: Unpack[FlowOptions]) -> None:
        super().__init__(function, options, is_ordered=True)
        self.function = function
        """The function itself."""
        self.__doc__ = function.__doc__

    def __call__(self, *_: object, **__: object) -> None:
        """Raises `InvalidError`, since the call would look like a run and be none."""
        raise InvalidError(f"{self.name!r} is a flow: call its `run`, `arun` or `start`")

    def run(self, /, *args: Any, key: str | None = None, **kwargs: Any) -> Result:
        """Runs the flow and waits for the result, whose `output` is what the function returned.

        If the function raises, the run ends as `FAILED`. Inside another flow, this is a step.
        """
        return launch.run(self, self._first_record(args, kwargs), _keys.checked_if_given(key))

    async def arun(self, /, *args: Any, key: str | None = None, **kwargs: Any) -> Result:
        """The same as `run`, for asyncio."""
        return await launch.arun(self, self._first_record(args, kwargs), _keys.checked_if_given(key))

    def start(self, /, *args: Any, key: str | None = None, **kwargs: Any) -> Run:
        """Starts a run and returns at once. It uses the caller's event loop if there is one."""
        start = self._first_record(args, kwargs)
        return launch.begin(self, start, _keys.checked_if_given(key), blocking=False)

    async def astart(self, /, *args: Any, key: str | None = None, **kwargs: Any) -> Run:
        """Starts a run like `start`, and returns once it is stored, so that no crash can lose it."""
        return await launch.astart(self, self._first_record(args, kwargs), _keys.checked_if_given(key))

    def _first_record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Start:
        options: Any = {name: kwargs.pop(name) for name in ("labels", "limits") if name in kwargs}
        return start_of(self._plan, args, kwargs, options)


def start_of(
    plan: FlowPlan,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    options: RunOptions,
    prompt: str | None = None,
) -> Start:
    """`prompt` is what readers are shown in place of the arguments."""
    arguments = plan.dump_arguments(args, kwargs)
    if prompt is None:
        parts = (
            f"{name}={one['text'] if 'as' in one else repr(one['text'])}" for name, one in arguments.items()
        )
        prompt = identity.cut(", ".join(parts))
    own = plan.for_run(options)
    return Start.of(own, [UserMessage(prompt)], flow=arguments, **own.options)


@overload
def flow(function: Callable[..., Any], /, **options: Unpack[FlowOptions]) -> Flow: ...
@overload
def flow(**options: Unpack[FlowOptions]) -> Callable[[Callable[..., Any]], Flow]: ...
def flow(function: Callable[..., Any] | None = None, /, **options: Unpack[FlowOptions]) -> Any:
    """Makes a `Flow` from a function. Use it as a decorator, with or without options."""
    return functools.partial(flow, **options) if function is None else Flow(function, **options)


def step(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function, plain or async, and stores its result. In an async flow, await it.

    Args:
        function: What to call. If it is a `Tool`, its options count.
        *args: The function's arguments.
        **kwargs: Its keyword arguments, and the step's options: `name`, `safe_to_repeat`, `needs_approval`,
            `timeout`, `attempts` and `approval_timeout` as in `ToolOptions`, and `usage`. That is a function
            from the step's result to its `Usage`, and makes the step a model call.
    """
    if isinstance(function, Flow):
        raise InvalidError(f"the flow {function.name!r} is a step by itself: call its `run` or `arun`")
    return in_flow("step").take(functions.spec_of(function, args, kwargs))


def sleep(seconds: float) -> Any:
    """Waits on a timer in the daemon, which a crash doesn't reset. In an async flow, await it."""
    return in_flow("sleep").take(waits.sleep(seconds))


def receive(name: str, *, timeout: float | None = None, output: Any = None) -> Any:
    """Waits for the next signal with this name, and returns its value. In an async flow, await it.

    Args:
        name: The name of the signal.
        timeout: The seconds after which it raises `StepTimeoutError`. By default there is no limit.
        output: A type to validate the value as. By default the value is plain JSON.
    """
    return in_flow("receive").take(waits.receive(name, timeout, output))


def signal(key: str, name: str, value: Any = None) -> Any:
    """Sends a signal from one flow to another, once. In an async flow, await it.

    It returns False if no flow with that key is under way. Outside a flow, use `Runtime.signal`.
    """
    if (place := here()) is None:
        raise InvalidError("`signal` works only inside a flow; elsewhere, use Runtime.signal")
    inbox.encode(name, value, None, 0)
    text = identity.as_text({"key": _keys.checked(key), "name": name, "value": value})
    call = partial(_send, place.steps.runtime, key, name, value)
    return place.take(
        Spec(
            "signal",
            identity.digest("signal", text),
            identity.shown(text),
            call=call,
            settings={"safe_to_repeat": 1},
        )
    )


def _send(runtime: Runtime, key: str, name: str, value: Any, attempt: Attempt) -> bool:
    return runtime.signal(key, name, value, id=attempt.idempotency_key())
