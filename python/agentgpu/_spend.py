"""How a provider's calls reach the account of the run that makes them, through any wrapper, hook or tool."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import NamedTuple, Protocol, Self, TypeAlias

from agentgpu._subtasks import Subtask, current_subtask

_SPENDS_KEPT = 64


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


Charged: TypeAlias = frozenset[tuple[str, str]]
"""The budgets, by socket and account, that a spend has been charged to."""


class Account(Protocol):
    def begin(self, estimate: Spend, so_far: Callable[[], Spend]) -> str:
        """Gives the call's id."""

    async def stored(self) -> None:
        """Waits until a crash can't lose what has begun."""

    def end(self, call: str, spend: Spend) -> None: ...

    def add_late_reply(self, reply: object, invocation: "Invocation") -> None:
        """What a user's own model returned after its caller had stopped waiting."""

    def held_for(self, subtask: Subtask) -> "Account":
        """For a call by a task that may be serving other runs."""


class HeldAccount:
    """Passes spend on only if its task turns out to be no worker."""

    def __init__(self, subtask: Subtask, count: Callable[[Spend, Charged], None]) -> None:
        self._subtask = subtask
        self._count = count

    def add(self, spend: Spend, charged: Charged = frozenset()) -> None:
        self._subtask.hold(partial(self._count, spend, charged))

    def begin(self, estimate: Spend, so_far: Callable[[], Spend]) -> str:
        return ""

    async def stored(self) -> None:
        pass

    def end(self, call: str, spend: Spend) -> None:
        self.add(spend)

    def add_late_reply(self, reply: object, invocation: "Invocation") -> None:
        pass

    def held_for(self, subtask: Subtask) -> Account:
        return self


class Invocation:
    """One call of a user's model, hook or tool. The tasks that it starts inherit it."""

    has_returned = False
    """A task that goes on after that may serve any run, so it no longer spends for this one."""
    spends: tuple[Spend, ...] = ()
    """Of the latest calls that it made to providers and agents, which have counted themselves."""
    spent = Spend()
    """The sum of all of them."""
    possible_workers: list[Subtask] | None = None

    def note(self, spend: Spend) -> None:
        self.spends, self.spent = (*self.spends[-_SPENDS_KEPT:], spend), total((self.spent, spend))


current_account: ContextVar[Account | None] = ContextVar("agentgpu_account", default=None)
os.register_at_fork(after_in_child=lambda: current_account.set(None))  # The run stays with the parent.
current_invocation: ContextVar[Invocation | None] = ContextVar("agentgpu_invocation", default=None)


def paying_account() -> Account | None:
    """The account of the run, if any, that pays for what the caller is about to spend."""
    invocation = current_invocation.get()
    if invocation is not None and invocation.has_returned:
        return None
    account, subtask = current_account.get(), current_subtask.get()
    worker = subtask and subtask.note_call(invocation)
    if account is None or invocation is None or worker is None:
        return account
    if invocation.possible_workers is None:
        invocation.possible_workers = []
    invocation.possible_workers.append(worker)
    return account.held_for(worker)


def context_for_run() -> Context:
    """The caller's context. Who pays for the run is settled now, since the caller may not wait for it."""
    context = copy_context()
    if current_invocation.get() is not None:
        context.run(current_account.set, paying_account())
    return context


class Metered:
    """Around one request to a provider. However the block is left, `spend` is then counted.

    If the run ends first, `so_far()` is counted, and if the process dies, the first estimate.
    Outside a run it does nothing.
    """

    __slots__ = ("_account", "_call", "_has_begun", "_invocation", "_so_far", "spend")

    def __init__(self, estimate: Spend, so_far: Callable[[], Spend] | None = None) -> None:
        self.spend = estimate
        self._so_far = so_far
        self._has_begun = False
        self._account = paying_account()
        self._invocation = current_invocation.get()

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
        self.__exit__()

    def __enter__(self) -> Self:
        """It doesn't wait until the estimate is stored, since it may be on the loop that stores it."""
        if self._account is not None:
            self._call = self._account.begin(self.spend, self._latest)
        self._has_begun = True
        return self

    def __exit__(self, *_: object) -> None:
        if self._account is not None:
            self._account.end(self._call, self.spend)
        if self._invocation is not None:
            self._invocation.note(self.spend)

    def _latest(self) -> Spend:
        if not self._has_begun:
            return Spend()
        with suppress(RuntimeError):  # Another thread may be adding to the reply.
            if self._so_far is not None:
                return self._so_far()
        return self.spend
