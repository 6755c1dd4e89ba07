"""What a flow's code asks for, and how it waits for the answer, in a task or on a thread."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from agentgpu._flows import exceptions, values
from agentgpu._link.feed import resolve
from agentgpu._storage.flow_log import RECEIVE, STEP
from agentgpu._storage.records import Record
from agentgpu.errors import (
    ChangedFlowError,
    DeniedError,
    InvalidError,
    RunError,
    StepError,
    StepTimeoutError,
    UnknownOutcomeError,
)
from agentgpu.messages import Reply

_ERRORS: dict[str, tuple[type[StepError], str]] = {
    "unknown": (UnknownOutcomeError, "was running when its process stopped, and may have taken effect"),
    "cancelled": (UnknownOutcomeError, "was cancelled while it ran, and may have taken effect"),
    "timed_out": (StepTimeoutError, "has not finished in time, and may have taken effect"),
    "denied": (DeniedError, "was denied"),
    "unanswered": (DeniedError, "was not approved in time"),
    "not_run": (StepError, "was not run"),
}


def _dump(value: Any) -> Record:
    return values.dump("a step's result", value)


class UnfitError(RunError):
    """An adapter raises this if it can't carry the run out. The run stays as it is, for one that can."""


class FlowStopped(BaseException):
    """Unwinds a plain function, as a cancellation does an async one."""


@dataclass(slots=True)
class Attempt:
    """What a step's function may need to know."""

    number: int
    edits: Mapping[str, Any]
    """The arguments that an approver has changed, as JSON."""
    idempotency_key: Callable[[], str]
    emit: Callable[[str], None]
    """Shows watchers a piece of a model's text, if the run has `deltas`. Any thread may call it."""


@dataclass(slots=True)
class Spec:
    """One call, as the code asks for it."""

    name: str
    identity: str
    """Equal for the same call in a replay. Calls with one identity are matched in their order."""
    arguments: Mapping[str, Any] | str
    """As JSON, for people. It may be cut short, unless the call can need approval."""
    kind: str = STEP
    call: Callable[[Attempt], Any] | None = None
    awaits: bool = False
    """`call` is async. If not, it runs on a thread."""
    settings: Mapping[str, int] = field(default_factory=dict)
    """Variables of the `tool_call` preset."""
    dump: Callable[[Any], Record] = _dump
    """Gives `text`, which is shown, and any fields of its own that `load` needs."""
    load: Callable[[Record], Any] = values.load
    needs_approval: Callable[[], Any] | None = None
    """Decides before a new call starts. It runs on a thread, and may return an awaitable."""
    schema: Callable[[], Mapping[str, Any]] = dict
    """Gives the JSON Schema for an approver's edits."""
    is_polling: bool = False
    translate: Callable[[BaseException], BaseException] | None = None
    """To the `ModelError`, `ToolError` or `TryAgainError` that says whether to try again."""
    conversation: str | None = None
    """Loops are looked for among the model calls and tool calls that share this."""
    tool_call: str | None = None
    """The id that a model has given the call."""
    reply: Callable[[Any], Reply] | None = None
    """Of a model call: what its value says, and what it has used."""
    tokens: Callable[[], int] | None = None
    """Of a model call: an estimate, for a rate of tokens."""
    model: tuple[str, str] | None = None
    """A name and an address. Calls with the same slow down together after a 429."""
    is_metered: bool = False
    """The model call counts itself, in `Metered`."""
    nested: Any = None
    """The `Start` of a run."""
    awaits_run: bool = False
    """It only waits for a run that has a key."""


class Call:
    __slots__ = (
        "began", "context", "error", "first", "is_abandoned", "is_main", "is_new", "number", "place",
        "result", "spec", "wake",
    )  # fmt: skip

    def __init__(self, spec: Spec, place: "Place", wake: Callable[[], object], is_main: bool) -> None:
        self.spec = spec
        self.place = place
        self.wake = wake
        """Without a `result`, it tells the caller that the flow has stopped."""
        self.is_main = is_main
        """The flow's function has made it itself, and not a task or a thread that it started."""
        self.context = copy_context()
        self.began = time.monotonic()
        self.number = 0
        self.first: str | None = None
        """The id of the stored call whose place it takes."""
        self.is_new = False
        self.result: Record | None = None
        self.error: BaseException | None = None
        """What the step has raised, if that was in this process."""
        self.is_abandoned = False

    def waited_ms(self) -> int:
        return round(1000 * (time.monotonic() - self.began))

    def outcome(self) -> Any:
        result, name = self.result, self.spec.name
        assert result is not None
        if (outcome := result["outcome"]) == "succeeded":
            return self._value(result)
        if "error" in result:
            raise exceptions.load(result["error"], type(self.error) if self.error else None) from self.error
        kind, words = _ERRORS[outcome]
        if reason := result.get("reason"):
            words += f": {reason}"
        raise kind(result.get("words") or f"the step {name!r} {words}", name, outcome, result["text"])

    def _value(self, result: Record) -> Any:
        try:
            return self.spec.load(result)
        except Exception as error:
            if self.is_new or self.spec.kind == RECEIVE:
                raise
            # The code never saw this exception, so it must not act on it.
            steps = self.place.steps
            problem = f"the stored result of {self.spec.name!r} no longer loads: {error}"
            steps.refuse(
                ChangedFlowError(f"the flow {steps.key!r} can't go on until its code is put back: {problem}")
            )
            raise (asyncio.CancelledError if asyncio._get_running_loop() else FlowStopped) from error


class Steps(Protocol):
    """Takes a flow's calls. Any thread may use it."""

    key: str
    runtime: Any
    main: object
    """The task or the thread of the flow's function."""
    loop: asyncio.AbstractEventLoop | None

    def submit(self, call: Call) -> None: ...

    def abandon(self, call: Call) -> bool:
        """Its caller has been cancelled. False if it must wait for its result all the same."""

    def stored_results(self) -> list[Record]:
        """Those that an earlier process has logged, in any order."""

    def refuse(self, error: RunError) -> None:
        """Leaves the run as it is."""


class Place:
    """Where code runs: in a flow's function, or in one attempt of a step."""

    __slots__ = ("inside", "is_over", "steps")

    def __init__(self, steps: Steps, inside: tuple[int, int] | None = None) -> None:
        self.steps = steps
        self.inside = inside
        """The number of the step's call, and of its attempt."""
        self.is_over = False
        """The attempt has ended. What it has left running is no part of the flow."""

    def check_start(self, is_repeated: bool) -> None:
        """Before a run starts in the usual way."""
        if is_repeated and self.inside is None:
            raise InvalidError(
                "a flow would start this run or turn again each time it is replayed. Use `run` or `arun`, "
                "start a run with a `key`, or do this inside a step"
            )

    def take(self, spec: Spec) -> Any:
        """Gives the call's value or, on an event loop, a coroutine that does."""
        return self.wait_for(spec) if asyncio._get_running_loop() is None else self.await_for(spec)

    def wait_for(self, spec: Spec) -> Any:
        running = asyncio._get_running_loop()
        if running is not None and running is self.steps.loop:
            raise InvalidError(f"this would block the flow's event loop; await {spec.name!r} with `arun`")
        done = threading.Lock()
        done.acquire()
        call = Call(spec, self, done.release, threading.current_thread() is self.steps.main)
        self.steps.submit(call)
        done.acquire()
        if call.result is None:
            raise FlowStopped
        return call.outcome()

    async def await_for(self, spec: Spec) -> Any:
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        call = Call(spec, self, partial(resolve, done), asyncio.current_task() is self.steps.main)
        self.steps.submit(call)
        while True:
            try:
                # A stored result comes no sooner than the loop's next turn, as it did at first.
                await (asyncio.sleep(0) if done.done() else done)
                break
            except asyncio.CancelledError:
                done = loop.create_future()
                call.wake = partial(resolve, done)
                if self.steps.abandon(call):
                    raise
        if call.result is None:
            raise asyncio.CancelledError
        return call.outcome()


current_place: ContextVar[Place | None] = ContextVar("agentgpu_place", default=None)
os.register_at_fork(after_in_child=lambda: current_place.set(None))  # The flow stays with the parent.


def here() -> Place | None:
    """None outside a flow."""
    place = current_place.get()
    return None if place is None or place.is_over else place


def in_flow(what: str) -> Place:
    if (place := here()) is None:
        raise InvalidError(
            f"`{what}` works only inside a flow. A thread that a flow starts needs its context: "
            "contextvars.copy_context().run(...)"
        )
    return place
