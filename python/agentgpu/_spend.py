"""How a provider's calls reach the account of the run that makes them, through any wrapper, hook or tool."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from typing import NamedTuple, Protocol, Self


class Spend(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    estimated: bool = False
    unpriced: str = ""
    """The model, if it has no price."""


def total(spends: Iterable[Spend]) -> Spend:
    input_tokens, output_tokens, cost, estimated = 0, 0, 0.0, False
    for one in spends:
        input_tokens += one.input_tokens
        output_tokens += one.output_tokens
        cost += one.cost
        estimated |= one.estimated
    return Spend(input_tokens, output_tokens, cost, estimated)


class Account(Protocol):
    def begin(self, estimate: Spend, so_far: Callable[[], Spend]) -> str:
        """Gives the call's id."""

    async def stored(self) -> None:
        """Waits until a crash can't lose what has begun."""

    def end(self, call: str, spend: Spend) -> None: ...

    def add_late_reply(self, reply: object) -> None:
        """What a user's own model returned after its caller had stopped waiting."""


class Invocation:
    """One call of a user's model, hook or tool. The tasks that it starts inherit it."""

    has_returned = False
    """A task that goes on after that may serve any run, so it no longer spends for this one."""
    has_spent = False
    """It has called a provider or an agent, and those count themselves."""


current_account: ContextVar[Account | None] = ContextVar("agentgpu_account", default=None)
os.register_at_fork(after_in_child=lambda: current_account.set(None))  # The run stays with the parent.
current_invocation: ContextVar[Invocation | None] = ContextVar("agentgpu_invocation", default=None)


def paying_account() -> Account | None:
    """The account of the run, if any, that pays for what the caller is about to spend."""
    if (invocation := current_invocation.get()) is not None:
        if invocation.has_returned:
            return None
        invocation.has_spent = True
    return current_account.get()


def context_for_run() -> Context:
    """The caller's context. Who pays for the run is settled now, since the caller may not wait for it."""
    context = copy_context()
    if current_invocation.get() is not None:
        context.run(current_account.set, paying_account())
        context.run(current_invocation.set, None)
    return context


class Metered:
    """Around one request to a provider. However the block is left, `spend` is then counted.

    If the run ends first, `so_far()` is counted, and if the process dies, the first estimate.
    Outside a run it does nothing.
    """

    __slots__ = ("_account", "_call", "_has_begun", "_so_far", "spend")

    def __init__(self, estimate: Spend, so_far: Callable[[], Spend] | None = None) -> None:
        self.spend = estimate
        self._so_far = so_far
        self._has_begun = False
        self._account = paying_account()

    async def __aenter__(self) -> Self:
        if self._account is not None:
            self._call = self._account.begin(self.spend, self._latest)
            try:
                await self._account.stored()
            except BaseException:
                self._account.end(self._call, Spend())  # Nothing was sent.
                raise
        self._has_begun = True
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._account is not None:
            self._account.end(self._call, self.spend)

    def _latest(self) -> Spend:
        if not self._has_begun:
            return Spend()
        with suppress(RuntimeError):  # Another thread may be adding to the reply.
            if self._so_far is not None:
                return self._so_far()
        return self.spend
