"""Opens, reads, resizes and drops the session of a budget or a rate.

What a budget has spent is added up in the daemon's store, once for each receipt. The session is told that
sum, and takes the highest that it has heard. So a crash between the two does no harm.

Links and blocking calls both need this, so each procedure is a generator. It yields an input and gets the
decision, or yields a list of store requests and gets the answers.
"""

from collections.abc import Generator
from functools import partial
from typing import Any, TypeAlias, TypeVar

from agentgpu._daemon import presets
from agentgpu._daemon.clock import Clock
from agentgpu._native import Connection, Decision
from agentgpu._runs.throttling import ModelPace
from agentgpu._storage import requests
from agentgpu._storage.requests import Request
from agentgpu._units import NO_LIMIT
from agentgpu.errors import FullError, RunError
from agentgpu.limits import Balance, Budget, Rate

T = TypeVar("T")
Limit: TypeAlias = Budget | Rate | ModelPace
Input: TypeAlias = tuple[Any, ...]
"""A method of `Connection`, a key, and the method's further arguments."""
Procedure: TypeAlias = Generator[Input | list[Request], Any, T]

REOPEN_S = 3600
"""Whoever goes on using a limit opens it again this often, which puts off the expiry of its sum."""
_SUM_OUTLASTS_MS = 86_400_000
_OPEN = partial(Connection.open, child=True)  # A daemon that drains lets runs under way finish.


def open_limit(limit: Limit, declares: bool, clock: Clock) -> Procedure[int]:
    """Gives the session's run. With `declares`, the limit's terms replace those that the session has."""
    key = limit._key
    while True:
        seen = yield Connection.inspect, key
        if seen.final:
            yield Connection.close, key, seen.run
        elif seen.inspection is not None:
            if isinstance(limit, Budget):
                yield from _update_budget(limit, declares, seen, clock)
            elif declares:
                yield Connection.event, key, "declare", limit._terms, seen.run
            return int(seen.run)
        else:
            settings = (
                (yield from _first_settings(limit, clock)) if isinstance(limit, Budget) else limit._vars
            )
            program = presets.own_name("budget" if isinstance(limit, Budget) else "rate")
            opened = yield _OPEN, key, program, settings
            if opened.status == "refused":
                raise refusal(opened, f"the shared limit {limit.name!r}")
            if opened.status == "applied":
                return int(opened.run)


def resize(limit: Budget | Rate, sizes: dict[str, int], clock: Clock) -> Procedure[None]:
    while True:
        run = yield from open_limit(limit, declares=False, clock=clock)
        if not is_gone((yield Connection.event, limit._key, "resize", sizes, run)):
            return


def drop(limit: Budget | Rate) -> Procedure[bool]:
    """The sum goes first, since runs that wait open the budget again as soon as it is closed."""
    closes = []
    if isinstance(limit, Budget):
        yield [(requests.FORGET, limit._account, "", b"", 0)]
        closes.append((yield Connection.close, limit._account))
    closes.append((yield Connection.close, limit._key))
    return any(one.status == "applied" for one in closes)


def balance(budget: Budget, clock: Clock) -> Procedure[Balance]:
    if (yield Connection.inspect, budget._account).inspection is not None:
        yield from open_limit(budget, declares=False, clock=clock)
    seen = yield Connection.inspect, budget._key
    ((*_, summed),) = yield [requests.read_sum(budget._account)]
    if seen.inspection is None or seen.final:
        return budget._balance(budget._total, 0 if budget._starts_afresh else summed, 0, 0)
    values = seen.inspection.vars
    untold = max(summed - values["charged"], 0)  # A process may have died before it told the session.
    return budget._balance(values["total"], values["spent"] + untold, seen.values["held"], values["waiting"])


def is_gone(answer: Decision) -> bool:
    """Whether an event came after its session had lapsed or was closed."""
    if answer.status == "refused" and answer.reason != "no such session":
        raise refusal(answer, f"an event for {answer.key!r}")
    return answer.status in ("refused", "stale")


def refusal(decision: Decision, what: str) -> RunError | FullError:
    kind = RunError if "unknown" in (decision.reason or "unknown") else FullError
    return kind(f"the daemon refused {what}: {decision.reason}")


def _first_settings(budget: Budget, clock: Clock) -> Procedure[dict[str, int]]:
    """An earlier release kept the session under the key of the sum. That one is taken in and closed."""
    old = yield Connection.inspect, budget._account
    summed = yield from _read_sum(budget, budget._terms["lapse_ms"])
    total, is_afresh = budget._total, budget._starts_afresh
    if old.inspection is not None:
        values = old.inspection.vars
        total, is_afresh = values["total"], False
        missing = values["spent"] - (summed if "charged" in values else 0)  # The first release had no sums.
        summed = yield from _carry(budget, old, summed, missing)
        yield Connection.close, budget._account, old.run
    progress = {"total": total, "spent": 0 if is_afresh else summed, "charged": summed}
    return budget._terms | progress | {"date_ms": clock.date_ms()}


def _update_budget(budget: Budget, declares: bool, seen: Decision, clock: Clock) -> Procedure[None]:
    assert seen.inspection is not None
    values = seen.inspection.vars
    terms = budget._terms if declares else {name: values[name] for name in budget._terms}
    summed = yield from _read_sum(budget, terms["lapse_ms"])
    summed = yield from _carry(budget, seen, summed, values["charged"] - summed)
    if summed > values["charged"]:
        yield Connection.event, budget._key, "charge", {"sum": summed}, seen.run
    if not terms.items() <= values.items():
        yield Connection.event, budget._key, "configure", terms | {"date_ms": clock.date_ms()}, seen.run


def _read_sum(budget: Budget, lapse_ms: int) -> Procedure[int]:
    """The sum of a budget that lapses expires after its session. Only a key with a payload can expire."""
    account, expiry_ms = budget._account, lapse_ms + _SUM_OUTLASTS_MS
    batch: list[Request] = [(requests.PUT, account, "lapses", b"", 0)] if expiry_ms < NO_LIMIT else []
    batch += (requests.EXPIRE, account, "", b"", expiry_ms if batch else 0), requests.read_sum(account)
    return int((yield batch)[-1][-1])


def _carry(budget: Budget, seen: Decision, summed: int, missing: int) -> Procedure[int]:
    """The store learns what only the session knows. Gives the sum."""
    if missing <= 0:
        return summed
    assert seen.inspection is not None
    receipt = f"carried {seen.run} {seen.inspection.vars.get('charged', '')}"
    return int((yield [requests.charge(budget._account, receipt, budget._account, missing)])[-1][-1])
