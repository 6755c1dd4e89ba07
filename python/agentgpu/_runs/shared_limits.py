"""A link's side of the budgets and rates that its runs share."""

import itertools
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from agentgpu import _keys
from agentgpu._link.link import Link
from agentgpu._link.store_queue import Owner
from agentgpu._native import Connection, Decision
from agentgpu._runs import limit_sessions
from agentgpu._runs.limit_sessions import Input, Limit, Procedure
from agentgpu._spend import Spend
from agentgpu._storage.requests import Answer
from agentgpu._units import NO_LIMIT
from agentgpu.limits import Budget

_log = logging.getLogger("agentgpu")
_KEPT_MAX = 1024  # Beyond this many, a link lets go of the idle limits that it has used least lately.
_JITTER_MS = 15  # A rate's margin takes this much.
_tags = itertools.count()


def new_tag() -> int:
    """So that no decision is taken for that of an earlier input with the same key."""
    return next(_tags) % 2**31 + 1


class SharedLimit:
    is_broken = False

    def __init__(self, link: Link, key: str) -> None:
        self.run = 0
        """Of its session, as far as this link knows."""
        self.left = NO_LIMIT
        """Of a budget, after this link's latest charge."""
        self._link = link
        self._key = key
        self._limit: Limit | None = None
        self._terms: dict[str, int] | None = None
        self._reopens_at = 0.0
        self._warned_of = self._usual_delay_ms = 0
        self._opening: Procedure[int] | None = None
        self._waiting: deque[tuple[Owner, Limit, bool, Callable[[int], None]]] = deque()
        self._asked: dict[int, tuple[Owner, Callable[[Decision], None]]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._asked

    def when_open(self, owner: Owner, limit: Limit, declares: bool, then: Callable[[int], None]) -> None:
        """`then` gets the session's run. Callers are served in order."""
        self._waiting.append((owner, limit, declares, then))
        self._serve()

    def lose(self, run: int) -> None:
        """That session is gone. It is opened again when it is next needed."""
        if run == self.run:
            self.run = 0

    def ask(self, owner: Owner, event: str, fields: dict[str, int], then: Callable[[Decision], None]) -> None:
        self._submit(owner, (Connection.event, self._key, event, fields, self.run), then)

    def declare(self, budget: Budget) -> None:
        self.ask(self, "declare", {"total": budget._total}, partial(self._hear_declared, budget))

    def note_delay(self, delay_ms: int) -> None:
        """From a grant of this rate to its request. Only one that is longer than usual bunches requests."""
        self._usual_delay_ms = min(delay_ms, self._usual_delay_ms + 1)
        if (late_ms := delay_ms - self._usual_delay_ms - _JITTER_MS) > 0:
            self.ask(self, "late", {"ms": late_ms}, lambda _: None)

    def tell_sum(self, summed: int) -> None:
        """Even while the link is going down."""
        if self._opening is not None and self._limit is not None:
            self.when_open(self, self._limit, False, lambda _: self.tell_sum(summed))
        else:
            self.ask(self, "charge", {"sum": summed}, partial(self._hear_charged, self.run))

    def fail(self, error: BaseException) -> None:
        """Only those who wait for it fail. The next run opens it anew."""
        waiting, self._waiting = self._waiting, deque()
        self._opening, self.run = None, 0
        for owner, *_ in waiting:
            owner.fail(error)

    def _serve(self) -> None:
        while self._waiting and self._opening is None:
            owner, limit, declares, then = self._waiting[0]
            if (
                self.run
                and time.monotonic() < self._reopens_at
                and (not declares or limit._terms == self._terms)
            ):
                self._waiting.popleft()
                self._link.do(owner, then, self.run)
            else:
                self._limit, self._terms = limit, limit._terms if declares else None
                self._opening = limit_sessions.open_limit(limit, declares, self._link.clock)
                self._link.do(self, self._go_on, self._opening, None)

    def _go_on(self, opening: Procedure[int], answer: Any) -> None:
        if opening is not self._opening:
            return None
        try:
            step = opening.send(answer)
        except StopIteration as end:
            self._opening, self.run = None, end.value
            self._reopens_at = time.monotonic() + limit_sessions.REOPEN_S
            return self._serve()
        if not isinstance(step, list):
            return self._submit(self, step, partial(self._go_on, opening))
        answers: list[Answer] = []
        batch = self._link.stores.filling
        for request in step:
            batch.daemon.add(self, request, answers)
        return batch.held.append((self, self._go_on, (opening, answers)))

    def _submit(self, owner: Owner, step: Input, then: Callable[[Decision], None]) -> None:
        link, tag, (submit, key, *arguments) = self._link, new_tag(), step
        self._asked[tag] = owner, then
        link.listeners[key] = self, self._hear
        link.send_now(partial(submit, link.client, key, *arguments, tag=tag))

    def _hear(self, decision: Decision) -> None:
        if decision.notice or (asked := self._asked.pop(decision.tag, None)) is None:
            return
        if not self._asked or decision.key != self._key:
            self._link.listeners.pop(decision.key, None)
        self._link.do(*asked, decision)

    def _hear_declared(self, budget: Budget, answer: Decision) -> None:
        total = answer.values["left"] + answer.values["spent"] if answer.status == "applied" else NO_LIMIT
        if total < budget._total != self._warned_of:
            self._warned_of = budget._total
            _log.warning(
                "the budget %r was lowered, and keeps its total of %s; only Runtime.resize() raises it to %s",
                budget.name,
                budget._amount(total),
                budget._amount(budget._total),
            )

    def _hear_charged(self, run: int, answer: Decision) -> None:
        if answer.status == "applied":
            self.left = answer.values["left"]
            return
        self.lose(run)
        if answer.status == "stale" and self._limit is not None:  # Another session may have its place.
            self.when_open(self, self._limit, False, lambda _: None)


class SharedLimits:
    def __init__(self, link: Link, charge_late: Callable[[str, Spend], None]) -> None:
        self.charge_late = charge_late
        """For spend that has no run any more. It needs no link, since the run's event loop may be gone."""
        self.slowed: set[str] = set()
        """The keys of the `ModelPace` of each model that has had a 429 lately."""
        self._link = link
        self._by_key: OrderedDict[str, SharedLimit] = OrderedDict()

    def get(self, key: str) -> SharedLimit:
        if (shared := self._by_key.get(key)) is not None:
            self._by_key.move_to_end(key)
            return shared
        while len(self._by_key) >= _KEPT_MAX and next(iter(self._by_key.values())).is_idle:
            self._by_key.popitem(last=False)
        shared = self._by_key[key] = SharedLimit(self._link, key)
        return shared

    def left_of(self, budget: Budget) -> int:
        """Any thread may ask."""
        shared = self._by_key.get(budget._key)
        return NO_LIMIT if shared is None else shared.left

    def tell_sum(self, account: str, answers: list[Answer]) -> None:
        """With the store's answer to a charge."""
        if answers:
            self.get(_keys.budget_session(account)).tell_sum(answers[0][-1])
