"""A run's turn at its budgets and rates. Each model call has a `claim` session, which waits in the daemon.

A claim only holds. Budgets are charged through the store, so a claim is settled to 0 for them. If its process
dies during the call, the daemon charges what it held. A process that charges the call in another way then
sends `refund`.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from agentgpu import _keys
from agentgpu._daemon import presets
from agentgpu._link.link import Link
from agentgpu._native import Decision
from agentgpu._runs import limit_sessions
from agentgpu._runs.limit_sessions import Limit
from agentgpu._runs.run_account import RunAccount
from agentgpu._runs.scope import Scope, Then, suspend
from agentgpu._runs.shared_limits import SharedLimit, new_tag
from agentgpu._runs.throttling import PAUSE_MAX_MS, ModelPace
from agentgpu._storage.records import Record
from agentgpu._units import NO_LIMIT, milliseconds
from agentgpu.limits import SHARED_MAX, Budget

_PROGRAM = presets.own_name("claim")
# A process that stalls loses its turn after this long. Turns saved up at a rate would make a burst.
_BUDGET_SEND_MS, _RATE_SEND_MS = 10_000, 1000
_SETTLE_MS = 10_000  # Beyond the call's own timeout.
_PASSED_LATELY_S = 10
_EXCUSES_MAX = 20  # A request may be refused for its own sake while all others pass.

Verdict = Callable[[Limit | None], None]
"""Gets None, or else the limit that can never grant the call."""


@dataclass(slots=True)
class _Claim:
    tag: int
    limits: Sequence[Limit]
    sizes: Sequence[int]
    send_ms: int
    on_decision: Then | None
    run: int = 0
    accepted_at: float | None = None
    """When `send` went out. The turn is ours only if that came in time, which its answer says."""
    since_grant_ms: int | None = None
    """From that answer, for as long as the claim is held."""
    called_at: float | None = None


class Claimant:
    """It has at most one claim at a time."""

    def __init__(
        self, scope: Scope, account: RunAccount, step: str | None = None, pace: ModelPace | None = None
    ) -> None:
        """A flow may have several model calls at once. So it has a claimant for each `step`, by its key."""
        self._scope = scope
        self._account = account
        self._key = _keys.claim(step or scope.key)
        self._is_alone = step is None
        self._claim: _Claim | None = None
        self._releases = 0
        """What was under way at a release goes no further."""
        self._pace = pace
        self._refused_at: float | None = None
        self._excuses = self._lost_turns = 0
        if self._is_alone:
            account.give_way = self._give_way

    def limits(self) -> list[Limit]:
        """Its budgets, then those of its callers that there is room for, and then its rates."""
        plan, slowed = self._scope.plan, self._scope.budgets.slowed
        rates: Sequence[Limit] = plan.rates
        if slowed and not rates and self._model_pace()._key in slowed:
            rates = [self._model_pace()]
        budgets = self._account.budgets_in_daemon()[: max(SHARED_MAX - len(rates), len(plan.budgets))]
        return [*budgets, *rates][:SHARED_MAX]

    def look(self, then: Verdict) -> None:
        """Whether the budgets have enough left for a call. It holds nothing, and waits for no turn."""
        self._scope.drive(self._look(self._releases, then))

    def claim(self, tokens: int, then: Verdict) -> None:
        self.release()
        self._account.make_callers_give_way()
        self._scope.drive(self._await_turn(self._releases, tokens, then))

    def use_turn(self) -> bool:
        """The call is about to be made. False if it has no turn, or has let it pass."""
        claim, now = self._claim, time.monotonic()
        if claim is None or claim.accepted_at is None or claim.since_grant_ms is None:
            return False
        delay_ms = claim.since_grant_ms + round(1000 * (now - claim.accepted_at))
        if rates := [one for one in claim.limits if not isinstance(one, Budget)]:
            if delay_ms > claim.send_ms:
                self._lost_turns += 1
                return False
            for rate in rates:
                self._scope.budgets.get(rate._key).note_delay(delay_ms)
        claim.called_at, self._account.claim = now, claim.run if self._is_alone else 0
        return True

    def release(self, tokens: int | None = None) -> None:
        """`tokens` is what the call really used, if that is known."""
        scope, claim, self._claim = self._scope, self._claim, None
        self._releases += 1
        self._account.claim = 0
        if claim is None:
            return
        scope.stop_listening(self._key)
        end = partial(self._end, scope.link, claim, tokens)
        if scope.is_broken:
            end()
        else:
            scope.after_store(end)  # After the charge that takes its place.

    def hear_reply(self, tokens: int) -> None:
        self._refused_at, self._excuses = None, 0
        self.release(tokens or None)

    def hear_rate_limit(self, pause_ms: int, then: Callable[[bool], None]) -> None:
        """Pauses all who share the call's rates. `then` learns whether other calls are getting through."""
        scope, claim = self._scope, self._claim
        rates: Sequence[Limit] = scope.plan.rates
        if not rates:
            rates, pause_ms = [self._model_pace()], min(pause_ms, PAUSE_MAX_MS)
            scope.budgets.slowed.add(rates[0]._key)
        fields = {"pause_ms": pause_ms}
        if claim is not None and claim.called_at is not None and rates[0] in claim.limits:
            fields |= {"claimed": 1, "sent_ms": milliseconds("", time.monotonic() - claim.called_at)}
        for rate in rates:
            scope.drive(self._slow_down(rate, fields, then if rate is rates[-1] else None))
        self.release(0)

    def check_session(self) -> None:
        if self._claim is not None and self._claim.run:
            self._scope.link.send_now(self._scope.client.inspect, self._key, self._claim.tag)

    def after_release(self, then: Callable[[], None]) -> None:
        """Once all that was sent to the limits has taken effect. They may be on another shard."""
        scope, tag = self._scope, new_tag()
        if scope.client.shards == 1:
            return then()

        def hear(decision: Decision) -> None:
            if decision.tag == tag:
                scope.stop_listening(self._key)
                then()

        scope.listen(self._key, hear)
        return scope.link.send_now(scope.client.inspect, self._key, tag)

    def _model_pace(self) -> ModelPace:
        self._pace = self._pace or ModelPace.of(self._scope.plan.model, self._scope.plan.name)
        return self._pace

    async def _open(self, limit: Limit) -> SharedLimit:
        """A run declares its limits only once, so it doesn't undo a later run's."""
        scope = self._scope
        declares = not self._account.has_declared and limit in scope.plan.declared
        shared = scope.budgets.get(limit._key)
        await suspend(partial(shared.when_open, scope, limit, declares))
        if declares and isinstance(limit, Budget):
            shared.declare(limit)
        return shared

    async def _ask(self, limit: Limit, event: str, fields: dict[str, int]) -> dict[str, int]:
        while True:
            shared = await self._open(limit)
            run = shared.run
            answer: Decision = await suspend(partial(shared.ask, self._scope, event, fields))
            if not limit_sessions.is_gone(answer):
                return answer.values
            shared.lose(run)

    async def _look(self, releases: int, then: Verdict) -> None:
        spent = None
        for limit in self.limits():
            if not isinstance(limit, Budget):
                await self._open(limit)
            elif (await self._ask(limit, "charge", {}))["left"] < limit._reserve_units:
                spent = spent or limit
        if releases == self._releases:
            self._account.has_declared = True
            then(spent)

    async def _await_turn(self, releases: int, tokens: int, then: Verdict) -> None:
        scope = self._scope
        while limits := self.limits():
            runs = [(await self._open(limit)).run for limit in limits]
            await suspend(lambda go_on: scope.after_store(partial(scope.link.do, scope, go_on, None)))
            if releases != self._releases:
                return None
            answer: Decision = await suspend(partial(self._queue, limits, runs, tokens))
            if answer.status == "refused" and answer.reason != "no such session":
                raise limit_sessions.refusal(answer, f"the claim of the run {scope.key!r}")
            if answer.state == "granted" and answer.status != "duplicate":
                answer = await suspend(self._accept)
                if answer.state == "sent":
                    break
            self.release()
            releases = self._releases
            if answer.state == "denied" and answer.status != "duplicate":
                need = answer.values["need"] - 1
                if not answer.values["gone"]:
                    return then(limits[need])
                scope.budgets.get(limits[need]._key).lose(runs[need])
                scope.budgets.slowed.discard(limits[need]._key)
        self._account.has_declared = True
        return then(None)

    def _queue(self, limits: Sequence[Limit], runs: Sequence[int], tokens: int, then: Then) -> None:
        scope = self._scope
        budgets = [one for one in limits if isinstance(one, Budget)]
        sizes = [one._reserve_units for one in budgets] + [tokens] * (len(limits) - len(budgets))
        call_ms = min(scope.plan.loop_vars["model_timeout_ms"] + _SETTLE_MS, NO_LIMIT)
        hold_ms = max([call_ms, *(one._hold_ms for one in budgets)])
        send_ms = _RATE_SEND_MS if len(limits) > len(budgets) else _BUDGET_SEND_MS
        send_ms <<= min(self._lost_turns, 10)
        settings = {"refundable": len(budgets), "send_ms": send_ms, "hold_ms": hold_ms}
        for need, (run, size) in enumerate(zip(runs, sizes, strict=True), 1):
            settings[f"amount_{need}"], settings[f"size_{need}"] = run, size
        self._claim = _Claim(new_tag(), limits, sizes, send_ms, then)
        scope.listen(self._key, self._hear)
        scope.link.send_now(
            scope.client.open, self._key, _PROGRAM, settings, False, self._claim.tag, True, True
        )

    def _accept(self, then: Then) -> None:
        scope, claim = self._scope, self._claim
        assert claim is not None
        claim.accepted_at, claim.on_decision = time.monotonic(), then
        scope.link.send_now(scope.client.event, self._key, "send", None, claim.run, 0, 0, claim.tag)

    def _hear(self, decision: Decision) -> None:
        """A `duplicate` was left by a dead process. Like any claim that isn't granted, it is closed."""
        claim = self._claim
        if claim is None or decision.tag != claim.tag:
            return
        claim.run = claim.run or decision.run
        if decision.state != "sent":
            claim.since_grant_ms = None
            self._lost_turns += decision.state == "withdrawn" and decision.notice
        elif claim.since_grant_ms is None:
            claim.since_grant_ms = decision.values.get("since_grant_ms")
        if claim.on_decision is not None and (decision.state != "waiting" or decision.status == "duplicate"):
            then, claim.on_decision = claim.on_decision, None
            then(decision)

    def _end(self, link: Link, claim: _Claim, tokens: int | None) -> None:
        if claim.accepted_at is not None:
            tokens = 0 if claim.called_at is None else tokens
            used = {
                f"used_{need}": size if tokens is None else min(tokens, NO_LIMIT)
                for need, (limit, size) in enumerate(zip(claim.limits, claim.sizes, strict=True), 1)
                if not isinstance(limit, Budget)
            }
            link.send_now(link.client.event, self._key, "settle", used, claim.run)
        link.send_now(link.client.close, self._key, claim.run)

    def _give_way(self, link: Link) -> None:
        """For a run that the model has started. It uses its own link, since it may be blocking this one."""
        if (claim := self._claim) is not None and claim.called_at is not None:
            self._end(link, claim, None)

    async def _slow_down(
        self, rate: Limit, fields: dict[str, int], then: Callable[[bool], None] | None
    ) -> None:
        passed_s = (await self._ask(rate, "slow_down", fields))["passed_ms"] / 1000
        if then is not None:
            now = time.monotonic()
            is_passing = passed_s < (_PASSED_LATELY_S if self._refused_at is None else now - self._refused_at)
            self._refused_at = now
            self._excuses += is_passing
            then(is_passing and self._excuses <= _EXCUSES_MAX)


def named_by(entries: Mapping[str, Record]) -> set[int]:
    """The claims whose calls have an entry. Nothing tells what any other call has used."""
    return {record["claim"] for record in entries.values() if "claim" in record}


def refund(scope: Scope, entries: Mapping[str, Record], *, is_repeated: bool, closes: bool) -> None:
    """Takes back what the daemon has charged for a dead process's call, if another charge takes its place.

    That is the charge for its `entries`, or for the call when it `is_repeated`.
    """
    link, key = scope.link, _keys.claim(scope.key)
    is_metered = getattr(scope.plan.model, "_is_metered", False)  # It sends nothing before it has an entry.
    for run in {0} if is_repeated or is_metered else named_by(entries):
        scope.after_store(partial(link.send_now, link.client.event, key, "refund", None, run))
    if closes:
        scope.after_store(partial(link.send_now, link.client.close, key))
