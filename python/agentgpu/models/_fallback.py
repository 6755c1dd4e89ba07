"""A model that stands for several, and uses the first that works."""

import asyncio
import inspect
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from agentgpu._link.jobs import is_async
from agentgpu._spend import Invocation, current_account, current_invocation, paying_account
from agentgpu.errors import InvalidError, ModelError
from agentgpu.messages import Model, Reply, Request
from agentgpu.models import _threads


@dataclass
class _Choice:
    model: Model
    rests_until: float = -math.inf
    refuses_until: float = -math.inf
    """By its own `retry_after`."""


class _Relay:
    """Passes one model's text on, until that model is given up. Its thread may go on after that."""

    def __init__(self, emit: Callable[[str], None] | None) -> None:
        self.emit = emit
        self.has_emitted = False

    def __call__(self, text: str) -> None:
        if text and (emit := self.emit):
            self.has_emitted = True
            emit(text)


class Fallback:
    """A model that tries several models in order.

    After a failure that could be retried, it calls the next model. It then skips the model that failed for
    `rest` seconds, or for the error's `retry_after` if that is longer.
    """

    def __init__(self, *models: Model, rest: float = 30.0) -> None:
        if not models or not all(map(callable, models)):
            raise InvalidError(f"Fallback takes one or more models, each as an argument, not {models!r}")
        if not isinstance(rest, int | float) or not 0 <= rest < math.inf:
            raise InvalidError(f"rest must be a number of seconds, 0 or more, not {rest!r}")
        self.models = models
        """The models, in the order in which they are tried."""
        self._choices = [_Choice(model) for model in models]
        self._rest = rest
        self._is_metered = all(getattr(model, "_is_metered", False) for model in models)

    @property
    def priced(self) -> bool:
        """Whether the prices of all the models are known."""
        return all(getattr(model, "priced", True) for model in self.models)

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self.models))})"

    async def __call__(self, request: Request) -> Reply | str:
        began = time.monotonic()
        choices = self._to_try(began)
        failures: list[Exception] = []
        for place, choice in enumerate(choices):
            share = request.timeout
            if share is not None:  # So a model that hangs leaves time for those after it.
                share = (share - (time.monotonic() - began)) / (len(choices) - place)
            relay = _Relay(request.emit)
            try:
                return await self._try(choice, replace(request, timeout=share, emit=request.emit and relay))
            except (ModelError, ConnectionError, TimeoutError) as error:
                if not getattr(error, "retry", True):
                    raise
                failures.append(error)
                self._leave_alone(choice, getattr(error, "retry_after", 0))
            finally:
                relay.emit = None
            if relay.has_emitted:  # Only a new attempt takes that text back.
                break
        causes = "; ".join(str(error) or type(error).__name__ for error in failures)
        wait = max(0.0, min(choice.refuses_until for choice in self._choices) - time.monotonic())
        failure = ModelError(causes or f"each model of {self!r} has asked for a wait", retry_after=wait)
        raise failure from (failures[-1] if failures else None)

    def _to_try(self, now: float) -> list[_Choice]:
        if rested := [choice for choice in self._choices if choice.rests_until <= now]:
            return rested
        willing = (choice for choice in self._choices if choice.refuses_until <= now)
        return sorted(willing, key=lambda choice: choice.rests_until)

    async def _try(self, choice: _Choice, request: Request) -> Reply | str:
        began = time.monotonic()
        try:
            async with asyncio.timeout(request.timeout):
                return await _call(choice.model, request)
        except asyncio.CancelledError:
            # The last model's time ends with the call's, and then the daemon's cancel may come first.
            if request.timeout is not None and time.monotonic() - began > request.timeout / 2:
                self._leave_alone(choice, 0)
            raise

    def _leave_alone(self, choice: _Choice, retry_after: float) -> None:
        now = time.monotonic()
        if isinstance(retry_after, int | float) and 0 < retry_after < math.inf:
            choice.refuses_until = max(choice.refuses_until, now + retry_after)
        choice.rests_until = max(choice.refuses_until, now + self._rest)


async def _call(model: Model, request: Request) -> Reply | str:
    value = model(request) if is_async(model) else await _call_in_thread(model, request)
    return await value if inspect.isawaitable(value) else value


async def _call_in_thread(model: Model, request: Request) -> Reply | str | Awaitable[Reply | str]:
    """The thread can't be stopped, and what it spends after the model is given up still counts."""
    account, outer, invocation = paying_account(), current_invocation.get(), Invocation()

    def call() -> Reply | str | Awaitable[Reply | str]:
        current_account.set(account)
        current_invocation.set(invocation)
        try:
            return model(request)
        finally:
            invocation.has_returned = True

    def count_late(_: object) -> None:
        if account and not (outcome.cancelled() or outcome.exception()):
            account.add_late_reply(outcome.result(), invocation)

    outcome = _threads.start(call)
    try:
        value = await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        outcome.add_done_callback(count_late)
        raise
    if outer is not None:
        for spend in invocation.spends:
            outer.note(spend)
    return value
