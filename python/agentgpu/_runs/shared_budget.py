"""A link's side of a `budget` session, which many of its runs share.

What was spent is added up in the daemon's store, once for each receipt. The session is told that sum, and
takes the highest that it has heard. So whatever a crash repeats or loses between the two does no harm.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial

from agentgpu._daemon import presets
from agentgpu._link.link import Link
from agentgpu._link.store_queue import Owner
from agentgpu._native import Decision
from agentgpu._runs.plan import Plan
from agentgpu._spend import Spend
from agentgpu._storage import requests
from agentgpu._storage.requests import Answer
from agentgpu.limits import Budget

_RESERVE_TAG, _INSPECT_TAG, _OPEN_TAG = 1, 2, 3
_KEPT_MAX = 1024  # Beyond this many, a link lets go of the idle budgets that it has used least lately.


class SharedBudget:
    def __init__(self, link: Link, budget: Budget, resizes: bool) -> None:
        self.budget = budget
        self.resizes = resizes
        self.is_broken = False
        self._link = link
        self._key = budget._key
        self._is_declared = self._has_room = False
        self._unsent: list[Callable[[], None]] | None = None
        """While the session is being looked at and opened."""
        self._waiting: deque[tuple[Owner, int, Callable[[Decision], None]]] = deque()
        link.listeners[self._key] = self, self._hear

    @property
    def is_idle(self) -> bool:
        return self._unsent is None and not self._waiting

    def resize(self, budget: Budget) -> None:
        self.budget, self.resizes = budget, True
        self._send("resize", {"total": budget._vars["total"]})

    def reserve(self, owner: Owner, amount: int, then: Callable[[Decision], None]) -> None:
        self._waiting.append((owner, amount, then))
        self._send("reserve", {"amount": amount}, _RESERVE_TAG)

    def settle(self, ticket: int, amount: int, total: int = 0) -> None:
        """Frees a reservation, even while the link is going down. `total` is the store's sum."""
        self._send("charge", {"ticket": ticket, "amount": amount, "sum": total})

    def after_settling(self, owner: Owner, then: Callable[[], None]) -> None:
        """What `then` sends takes effect after all that was sent to the budget so far."""
        if self._link.client.shards == 1 and self._unsent is None:
            then()
        else:
            self.reserve(owner, 0, lambda _: then())  # It holds nothing.

    def fail(self, error: BaseException) -> None:
        """Only those who wait for it fail. The next run starts it anew."""
        self.drop()
        while self._waiting:
            self._waiting.popleft()[0].fail(error)

    def drop(self) -> None:
        if not self.is_broken:
            self.is_broken = True
            self._link.listeners.pop(self._key, None)

    def _send(self, event: str, fields: dict[str, int], tag: int = 0) -> None:
        link = self._link
        send = partial(link.send_now, link.client.event, self._key, event, fields, 0, 0, 0, tag)
        if self._is_declared:
            return send()
        if self._unsent is None:
            self._unsent = []
            link.send_now(link.client.inspect, self._key, _INSPECT_TAG)
        return self._unsent.append(send)

    def _hear(self, decision: Decision) -> None:
        if decision.tag == _INSPECT_TAG:
            return self._ask(requests.read_sum(self._key), partial(self._reconcile, decision))
        if decision.tag == _OPEN_TAG:
            self._has_room = decision.status != "refused"
        # Somebody has closed it, or there was no room. It is opened again when it is next needed.
        if decision.status == "refused":
            self._is_declared = False
        if decision.tag == _RESERVE_TAG:
            owner, amount, then = self._waiting.popleft()
            if decision.reason == "no such session" and self._has_room:
                self.reserve(owner, amount, then)
            elif not owner.is_broken:
                self._link.do(owner, then, decision)
            elif ticket := decision.values.get("ticket"):
                self.settle(ticket, amount)
        return None

    def _reconcile(self, seen: Decision, total: int) -> None:
        """The store learns what only the session knows: all, if that is of a preset that had no sums."""
        values = seen.inspection.vars if seen.inspection else {"charged": 0}
        is_old = "charged" not in values
        missing = values["spent"] if is_old else values["charged"] - total
        if missing <= 0:
            return self._declare(seen.run if is_old else 0, total)
        receipt = f"carried {seen.run} {values.get('charged', '')}"
        carry = requests.charge(self._key, receipt, self._key, missing)
        return self._ask(carry, partial(self._declare, seen.run if is_old else 0))

    def _declare(self, old_run: int, total: int) -> None:
        link, settings = self._link, self.budget._vars
        if old_run:
            link.send_now(link.client.close, self._key, old_run)
        link.send_now(
            link.client.open, self._key, presets.own_name("budget"), settings, True, _OPEN_TAG, True
        )
        self._is_declared = True
        if self.resizes:
            self.resize(self.budget)
        self.settle(0, 0, total)
        unsent, self._unsent = self._unsent or [], None
        for send in unsent:
            send()

    def _ask(self, request: requests.Request, then: Callable[[int], None]) -> None:
        answers: list[Answer] = []
        batch = self._link.stores.filling
        batch.daemon.add(self, request, answers)
        batch.held.append((self, lambda: then(answers[0][-1]), ()))
        self._link.wake()


class SharedBudgets:
    def __init__(self, link: Link, charge_late: Callable[[str, Spend], None]) -> None:
        self.charge_late = charge_late
        """For spend that has no run any more. It needs no link, since the run's event loop may be gone."""
        self._link = link
        self._by_key: OrderedDict[str, SharedBudget] = OrderedDict()

    def get(self, plan: Plan) -> SharedBudget:
        budget, resizes = plan.limits.shared, plan.resizes_budget
        assert budget is not None
        shared = self._by_key.get(budget._key)
        if shared is None or shared.is_broken:
            shared = self._by_key[budget._key] = SharedBudget(self._link, budget, resizes)
        elif resizes and (shared.budget != budget or not shared.resizes):
            shared.resize(budget)
        self._by_key.move_to_end(budget._key)
        while len(self._by_key) > _KEPT_MAX and next(iter(self._by_key.values())).is_idle:
            self._by_key.popitem(last=False)[1].drop()
        return shared
