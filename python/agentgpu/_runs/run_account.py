"""One account of what a run or turn spends, for its usage, its limits, its shared budgets and its callers.

Each spend is an entry, stored under the key of every run that it counts for, outermost first. So a sub-agent
may be cancelled or forgotten at any moment, and its callers have lost nothing. Only the reply of a user's own
model, in a run with no budget and no caller, goes without an entry: the stored reply is its record.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from agentgpu import _keys
from agentgpu._link.feed import resolve
from agentgpu._link.link import Link
from agentgpu._runs import charges, outcomes
from agentgpu._runs.scope import Scope
from agentgpu._spend import (
    Account,
    Charged,
    HeldAccount,
    Invocation,
    Spend,
    current_account,
    current_invocation,
    total,
)
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu._subtasks import Subtask
from agentgpu._units import NO_LIMIT, cost_units
from agentgpu.limits import SHARED_MAX, Budget
from agentgpu.messages import Reply

# A caller may be blocking the very event loop that would finish the write.
_STORE_PATIENCE_S = 10
_NOTHING = Spend()


class RunAccount:
    """Any thread may call the methods of `Account`. The rest need the link's lock."""

    can_tell = True
    """The session's preset has the event `spend`. If not, the next reply carries all that is untold."""
    has_entries = has_used_budget = False
    has_declared = False
    """The daemon has heard the sizes of its shared limits."""
    claim = 0
    """The number of the claim that its model call holds."""
    give_way: Callable[[Link], None] | None = None
    """Releases what its model call holds of shared limits, through that link."""
    _untold_tokens = _untold_cost = _begun = 0
    _open: dict[str, tuple[Spend, Sequence[str]]]
    """The estimates of calls under way, and the accounts that this run charges them to."""
    _held_by: HeldAccount | None = None
    """In place of a caller, if a task started it that may be serving other runs."""
    _restored: Collection[str] = ()
    _behind_reply: list[Spend] | None = None
    """What the providers and runs that the model has called have spent."""

    def __init__(self, scope: Scope, transcript: Transcript) -> None:
        caller = scope.context.get(current_account)
        self._started_by = scope.context.get(current_invocation)
        """The model, hook or tool call of its caller that started this run, if one did."""
        self.caller: RunAccount | None = None
        if isinstance(caller, RunAccount):
            self.caller = caller if self._is_awaited() else caller._first_open()
        elif isinstance(caller, HeldAccount):
            self._held_by = caller
        self._behind_callers_reply = self.caller._list_for_reply() if self.caller else None
        self._link = scope.link
        self._budgets, self._plan = scope.budgets, scope.plan
        self.is_in_model_call = False
        """What is spent meanwhile goes to the daemon with the call's answer."""
        self.unpriced = ""
        """A model without a price that was called in spite of a limit on cost."""
        self._run: tuple[Scope, Transcript] | None = scope, transcript
        self.wants_replies = bool(self.caller or self._held_by or scope.plan.budget_key)
        """Even those of a user's own model need an entry."""
        scope.context = scope.context.copy()
        scope.context.run(current_account.set, self)
        if self._started_by is not None:
            scope.context.run(current_invocation.set, None)

    def begin(self, estimate: Spend, so_far: Callable[[], Spend]) -> str:
        with self._link.lock:
            self._prepare()
            self._begun += 1
            call = f"{self._token}-call{self._begun}"
            self._own_calls[call] = so_far, self._list_for_reply()
            self._enter(call, estimate, is_final=False)
        return call

    async def stored(self) -> None:
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        with self._link.lock:
            if self._run is not None:
                self._waiters.add(done)
                self._run[0].send(self._release, done)
            if done not in self._waiters:
                return
        timer = loop.call_later(_STORE_PATIENCE_S, resolve, done)
        try:
            await done
        finally:
            timer.cancel()

    def end(self, call: str, spend: Spend) -> None:
        with self._link.lock:
            if call not in self._own_calls:  # The run has ended, and counted the estimate.
                return self.add(records.new_token(), _excess(spend, self._open[call][0]))
            if (behind_reply := self._own_calls.pop(call)[1]) is None:
                self._note_unpriced(spend.unpriced)
            else:
                behind_reply.append(spend)
            return self._enter(call, spend, is_final=True)

    def add_late_reply(self, reply: object, invocation: Invocation) -> None:
        if (claimed := self.spend_of_unusable(reply)) is not None:
            with self._link.lock:
                self.add(records.new_token(), _uncounted(claimed, (invocation.spent, *invocation.spends)))

    def add_step_reply(self, reply: Reply, invocation: Invocation) -> None:
        """For a flow, whose model calls may overlap."""
        self.add_late_reply(reply, invocation)
        if not reply.cost:
            self._note_unpriced(self.spend_of(reply).unpriced if not invocation.spends else "")

    def held_for(self, subtask: Subtask) -> Account:
        def count(spend: Spend, charged: Charged) -> None:
            self._link.post_urgently(partial(self._add_held, spend, charged))

        return HeldAccount(subtask, count) if len(self._link.owners) > 1 else self

    def spend_of(self, reply: Reply) -> Spend:
        unpriced = "" if reply.priced else getattr(self._plan.model, "__name__", "of this agent")
        return Spend(reply.input_tokens, reply.output_tokens, reply.cost, bool(reply.estimated), unpriced)

    def spend_of_unusable(self, reply: object) -> Spend | None:
        """It has been paid for all the same. None unless it is a `Reply` with valid figures."""
        with suppress(Exception):
            if isinstance(reply, Reply):
                outcomes.reply_fields(Reply("", (), reply.input_tokens, reply.output_tokens, reply.cost))
                return self.spend_of(reply)
        return None

    def add(self, entry: str, spend: Spend) -> None:
        """Once for each id, however often a crash repeats it."""
        self._prepare()
        if spend[:3] != _NOTHING[:3] and entry not in self._restored:
            self._enter(entry, spend, is_final=True)

    def add_reply(self, entry: str, claimed: Spend) -> None:
        """Counts what a reply says it used, but for what the providers that it came from have reported."""
        calls = self._behind_reply or []
        candidates = *reversed(calls), total(calls), total(one for one in calls if not one.estimated)
        self.add(entry, _uncounted(claimed, candidates))
        if not claimed.cost:  # Else a wrapper has priced it.
            self._note_unpriced(next((one.unpriced for one in (*calls, claimed) if one.unpriced), ""))

    def end_model_call(self) -> None:
        self.is_in_model_call, self._behind_reply = False, None

    def budgets_in_daemon(self) -> list[Budget]:
        """Its own, and then those of its callers that use the same daemon."""
        if self.caller is None:
            return list(self._plan.budgets)
        budgets: dict[str, Budget] = {}
        for account in self._in_daemon():
            for budget in account._plan.budgets:
                budgets.setdefault(budget._key, budget)
        return list(budgets.values())

    def make_callers_give_way(self) -> None:
        """A run must not wait for what is held by the very call that waits for it."""
        for account in self._in_daemon() if self.caller is not None else ():
            if account is not self and account.give_way is not None:
                account.give_way(self._link)

    def has_spent_a_callers_budget(self) -> bool:
        """One that this run may not be claiming from: another daemon's, or one of too many."""
        is_crowded = len(self.budgets_in_daemon()) + max(len(self._plan.rates), 1) > SHARED_MAX
        return any(
            account._budgets.left_of(budget) < budget._reserve_units
            for account in self._open_ones()
            if account is not self and (is_crowded or account._link.socket != self._link.socket)
            for budget in account._plan.budgets
        )

    def take_untold(self) -> dict[str, int]:
        """For an event that adds them to the session's totals."""
        fields = {"tokens": min(self._untold_tokens, NO_LIMIT), "cost": min(self._untold_cost, NO_LIMIT)}
        self._untold_tokens = self._untold_cost = 0
        return fields

    def give_back(self, fields: dict[str, int]) -> None:
        """That event came too late."""
        self._untold_tokens += fields["tokens"]
        self._untold_cost += fields["cost"]
        self.tell()

    def tell(self) -> None:
        if self._run is not None and self.can_tell and (self._untold_tokens or self._untold_cost):
            scope = self._run[0]
            scope.send(scope.client.event, scope.key, "spend", self.take_untold(), scope.run)

    def restore(self, entries: dict[str, Record], told: Record) -> None:
        """Takes in the entries of a process that has gone. `told` has the session's totals."""
        assert self._run is not None
        scope, transcript = self._run
        self._prepare()
        self._restored = entries.keys()
        for account, charge in charges.of_entries(scope.key, entries):
            scope.charge(account, charge)
            self.has_used_budget = True
        totals = transcript.totals(0)
        self.give_back({name: max(totals[name] - told[name], 0) for name in ("tokens", "cost")})

    def close(self) -> None:
        """Whatever is still under way counts as far as it has come."""
        self.can_tell = False
        if self._link.urgent:
            self._link.run_urgent()
        if self.has_entries and self._run is not None:
            under_way = dict(self._open)
            for call, (so_far, _) in list(self._own_calls.items()):
                under_way[call] = (spend := so_far()), under_way.get(call, (spend, ()))[1]
                self.end(call, spend)
            for entry, (estimate, due) in list(self._open.items()):
                self._write(entry, estimate, True, due)
            self._open = under_way  # If their reports still come, only an excess is charged.
        self.leave()

    def leave(self) -> None:
        """The stored entries stay as they are, for whoever takes the run next."""
        self._run = self.give_way = None
        if self.caller is not None:
            self.caller = self.caller._first_open()
        for waiter in list(self._waiters) if self.has_entries else ():
            self._release(waiter)

    def _prepare(self) -> None:
        """Most runs of a user's own model never have an entry, and make none of this."""
        if self.has_entries:
            return
        self._token = records.new_token()
        self._own_calls: dict[str, tuple[Callable[[], Spend], list[Spend] | None]] = {}
        self._open = {}
        self._waiters: set[asyncio.Future[None]] = set()
        self.has_entries = self.wants_replies = True

    def _add_held(self, spend: Spend, charged: Charged) -> None:
        self._prepare()
        if (behind_reply := self._list_for_reply()) is None:
            self._note_unpriced(spend.unpriced)
        else:
            behind_reply.append(spend)
        self._enter_upwards(records.new_token(), spend, True, self._run is None, charged)

    def _list_for_reply(self) -> list[Spend] | None:
        if self.is_in_model_call and self._behind_reply is None:
            self._behind_reply = []
        return self._behind_reply

    def _note_unpriced(self, model: str) -> None:
        is_limited = False
        for account in reversed([*self._and_callers()] if model else []):
            if (run := account._run) is not None and (is_limited := is_limited or run[0].plan.limits_cost):
                account.unpriced = model

    def _is_awaited(self) -> bool:
        """If so, it is still part of the function that started it, even if that has outlasted its run."""
        return self._started_by is not None and not self._started_by.has_returned

    def _first_open(self) -> "RunAccount | None":
        """So that runs which each start the next make no endless chain."""
        return next(self._open_ones(), None)

    def _open_ones(self) -> Iterator["RunAccount"]:
        return (one for one in self._and_callers() if one._run is not None)

    def _in_daemon(self) -> Iterator["RunAccount"]:
        return (one for one in self._open_ones() if one._link.socket == self._link.socket)

    def _and_callers(self) -> Iterator["RunAccount"]:
        account: RunAccount | None = self
        while account is not None:
            yield account
            account = account.caller

    def _enter(self, entry: str, spend: Spend, is_final: bool) -> None:
        self._enter_upwards(entry, spend, is_final, self._run is None, frozenset())

    def _enter_upwards(
        self, entry: str, spend: Spend, is_final: bool, is_late: bool, charged: Charged
    ) -> None:
        """Late spend is that of a function which outlasted its run. It is too late for all but the budget."""
        here: list[tuple[RunAccount, bool]] = []
        elsewhere = None
        for account in self._and_callers():
            if account._link is not self._link and account._run is not None:
                elsewhere = account
                break
            here.append((account, is_late))
            is_late = is_late or account._is_awaited()
        for account, pays_late in reversed(here):
            socket = account._link.socket
            due: Sequence[str] = [
                one._account for one in account._plan.budgets if (socket, one._account) not in charged
            ]
            if account._run is not None:
                self._link.do(account._run[0], account._write, entry, spend, is_final, due)
            elif is_final and account.has_entries and entry in account._open:
                estimate, due = account._open[entry]
                account._charge_late(due, _excess(spend, estimate))
            elif is_final and pays_late:
                account._charge_late(due, spend)
            else:
                continue
            charged = charged.union((socket, one) for one in due)
        if elsewhere is not None:  # To take a second link's lock could deadlock.
            elsewhere._link.post_urgently(
                partial(elsewhere._enter_upwards, entry, spend, is_final, is_late, charged)
            )
        elif is_final and (held := here[-1][0]._held_by) is not None:
            held.add(spend, charged)

    def _write(self, entry: str, spend: Spend, is_final: bool, due: Sequence[str]) -> None:
        assert self._run is not None
        scope, transcript = self._run
        self._prepare()
        if entry in self._open:  # A caller that has ended since has charged the estimate.
            due = self._open[entry][1]
        record: Record = {"use": spend[:4], "turn": transcript.turn}
        if due:
            record["budget"] = _keys.joined_accounts(due)
        if self.claim:
            record["claim"] = self.claim
        scope.put(scope.key, records.entry_name(entry), records.encode(record))
        if not is_final:
            self._open[entry] = spend, due
            return
        self._open.pop(entry, None)
        transcript.add_spend(spend)
        for account, charge in charges.of_spend(scope.key, entry, due, spend):
            scope.charge(account, charge)
            self.has_used_budget = True
        if self.caller is not None:
            scope.await_charges()
        self._untold_tokens += spend.input_tokens + spend.output_tokens
        self._untold_cost += cost_units("cost", spend.cost)
        if self._behind_callers_reply is not None:
            self._behind_callers_reply.append(spend)
        if self._started_by is not None:
            self._started_by.note(spend)
        if not self.is_in_model_call:
            self.tell()

    def _charge_late(self, accounts: Sequence[str], spend: Spend) -> None:
        for account in accounts if spend[:3] != _NOTHING[:3] else ():
            self._budgets.charge_late(account, spend)

    def _release(self, waiter: asyncio.Future[None]) -> None:
        if waiter in self._waiters:
            self._waiters.remove(waiter)
            resolve(waiter)


def _uncounted(claimed: Spend, counted: Iterable[Spend]) -> Spend:
    """What a reply claims beyond the counted spend that has the same tokens, if there is one."""
    known = next((one for one in counted if one[:2] == claimed[:2] != (0, 0)), None)
    if known is None:
        return claimed
    is_dearer = cost_units("cost", claimed.cost) > cost_units("cost", known.cost)
    return Spend(cost=claimed.cost - known.cost, estimated=known.estimated) if is_dearer else _NOTHING


def _excess(spend: Spend, counted: Spend) -> Spend:
    """A charge can't be taken back, so an estimate that was too high stands."""
    return spend._replace(
        input_tokens=max(spend.input_tokens - counted.input_tokens, 0),
        output_tokens=max(spend.output_tokens - counted.output_tokens, 0),
        cost=max(spend.cost - counted.cost, 0.0),
    )
