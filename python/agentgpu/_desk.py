"""A link's side of one `budget` session, which many of its runs share."""

from collections import deque
from collections.abc import Callable

from agentgpu._link import Link
from agentgpu._native import Decision
from agentgpu.limits import Budget

_RESERVE_TAG = 1


class Desk:
    def __init__(self, link: Link, key: str) -> None:
        self._link = link
        self._key = key
        self._declared: Budget | None = None
        self._waiting: deque[Callable[[Decision], None]] = deque()
        link.listeners[key] = self._hear

    @staticmethod
    def of(link: Link, budget: Budget) -> "Desk":
        key = budget._key
        desk = link.desks.get(key) or link.desks.setdefault(key, Desk(link, key))
        if desk._declared != budget:
            desk._declared = budget
            link.send(link.client.open, key, "budget", budget._vars, True, 0, True)
            link.send(link.client.event, key, "resize", {"total": budget._vars["total"]})
        return desk

    def reserve(self, amount: int, then: Callable[[Decision], None]) -> None:
        self._waiting.append(then)
        link = self._link
        link.send(link.client.event, self._key, "reserve", {"amount": amount}, 0, 0, 0, _RESERVE_TAG)

    def settle(self, ticket: int, amount: int, used: int) -> None:
        fields = {"ticket": ticket, "amount": amount, "used": used}
        self._link.send(self._link.client.event, self._key, "settle", fields)

    def after_settling(self, then: Callable[[], None]) -> None:
        """What `then` sends takes effect after all that was sent to the budget so far."""
        if self._link.client.shards == 1:
            then()
        else:
            self.reserve(0, lambda _: then())  # It holds nothing.

    def give_back(self, ticket: int, amount: int) -> None:
        """Settles to 0, even while the link is going down."""
        fields = {"ticket": ticket, "amount": amount}
        self._link.send_now(self._link.client.event, self._key, "settle", fields)

    def _hear(self, decision: Decision) -> None:
        if decision.status == "refused":
            self._declared = None  # Somebody closed it, or there was no room; the next run opens it again.
        if decision.tag == _RESERVE_TAG:
            self._waiting.popleft()(decision)
