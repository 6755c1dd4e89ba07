"""A flow's calls: which are replayed and which start, and in what order the code gets their results.

A result is logged when the code is given it, and the code goes on while that is being stored. What it asks
for next reaches the daemon only afterwards, so a step never follows from a result that a crash could lose.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import partial
from itertools import chain
from operator import is_
from typing import Any, Protocol

from agentgpu import _keys
from agentgpu._daemon import presets
from agentgpu._flows import nested
from agentgpu._flows.calls import Call, Place
from agentgpu._flows.conversations import Conversations
from agentgpu._flows.function_run import FunctionRun
from agentgpu._flows.inbox import Inbox
from agentgpu._flows.model_step import ModelStep
from agentgpu._flows.plan import FlowPlan
from agentgpu._flows.replay import Replay, Settling
from agentgpu._flows.rest import Rest
from agentgpu._flows.step_run import StepRun
from agentgpu._flows.stored_calls import Stored, StoredCalls
from agentgpu._flows.waits import Receive, Sleep
from agentgpu._runs.claims import Claimant
from agentgpu._runs.run_account import RunAccount
from agentgpu._runs.scope import Scope
from agentgpu._runs.start import Start
from agentgpu._storage import records
from agentgpu._storage.flow_log import INTERNAL, MODEL, RECEIVE, RUN, SLEEP, STEP, UNCOUNTED, FlowLog
from agentgpu._storage.records import Record
from agentgpu.errors import RunError
from agentgpu.messages import Message, Reply
from agentgpu.result import Ending

CALLS_MAX = 100_000
_SLOW_S = 0.05  # If the code takes longer to come to a call, a replay is told to wait for it.
_KINDS: dict[str, type[StepRun]] = {
    STEP: StepRun,
    INTERNAL: StepRun,
    MODEL: ModelStep,
    RUN: nested.NestedRun,
    SLEEP: Sleep,
    RECEIVE: Receive,
}


class Session(Protocol):
    """What the steps need of their flow's loop."""

    def stop(self, reason: str, ending: Ending = ...) -> None: ...

    def hear_replayed(self) -> None: ...

    def hear_step_closed(self) -> None: ...


class FlowSteps:
    """Any thread may call `submit` and `abandon`. The rest need the link's lock."""

    main: object = None
    function: FunctionRun | None = None
    replay: Replay | None = None
    last_claimant: Claimant | None = None
    is_stopped = _is_list_due = _is_delivering = False
    _closing = 0
    _last_context: Context | None = None

    def __init__(
        self,
        session: Session,
        scope: Scope,
        log: FlowLog,
        account: RunAccount,
        inbox: Inbox,
        start_nested: Callable[[Scope, Start | None], None],
    ) -> None:
        self.scope, self.key = scope, scope.key
        self.runtime: Any = scope.runtime
        self.loop: asyncio.AbstractEventLoop | None = scope.link.loop
        self.account, self.inbox, self.start_nested = account, inbox, start_nested
        self.usual_settings = presets.overrides(
            "tool_call", {"backoff_ms": scope.plan.loop_vars["backoff_ms"]}
        )
        self.rest = Rest(scope, log, self)
        self.open: dict[int, StepRun] = {}
        """Those whose result is not in the log yet, by number."""
        self._session = session
        self._log = log
        self._is_ordered = isinstance(scope.plan, FlowPlan) and scope.plan.is_ordered
        self._keeps_log = isinstance(scope.plan, FlowPlan) and scope.plan.hands_over_steps
        self._stored = StoredCalls(log.loaded, self._is_ordered, log.again, log.kept)
        self._conversations = Conversations(log.loaded)
        self._settling = Settling(self, scope.link.loop, self._go_on)
        self._inside: dict[tuple[int, int], set[int]] = {}
        self._waiting: dict[Call, None] = {}
        self._ready: OrderedDict[StepRun, Record] = OrderedDict()
        self._admitting: dict[int, StepRun] = {}
        self._findable: dict[int, Stored] = {}
        """Open calls that a later call may be matched with, and that so need their result."""
        scope.feed.on_end.append(self._break_cycles)

    @property
    def are_closed(self) -> bool:
        return not (self.open or self._closing)

    def submit(self, call: Call) -> None:
        link = self.scope.link
        if not link.lock.acquire(False):
            link.await_lock()
        try:
            if self._has_let_go() or call.place.is_over:
                call.wake()
            else:
                self._waiting[call] = None
                link.do(self.scope, self._submit, call)
        finally:
            link.lock.release()

    def abandon(self, call: Call) -> bool:
        with self.scope.link.lock:
            if self._has_let_go():
                return True
            if self.replay is not None and self.replay.keeps(call):
                return False
            self.scope.link.do(self.scope, self._give_up, call)
        return True

    def stored_results(self) -> list[Record]:
        with self.scope.link.lock:
            return self._stored.results()

    def refuse(self, error: RunError) -> None:
        self.scope.link.do(self.scope, self.scope.fail, error)

    # For the flow's loop.

    def close_left(self) -> None:
        """The sessions that a process which died may have left, of calls that have their result."""
        for record in self._log.maybe_unclosed():
            self._closing += 1
            if record["kind"] == RUN:
                nested.dismiss(self, record["id"], None, partial(self._close_session, record))
            else:
                self._close_session(record)

    def begin(self, function: FunctionRun) -> None:
        self.function = function
        if self._stored.entries:
            self.replay = Replay(self.key, self._stored, self, self._settling, self.scope.link.loop)
        if not self._keeps_log:
            self._log.loaded = []

    def hear_admitted(self, number: int) -> None:
        if (step := self._admitting.pop(number, None)) and not self.is_stopped:
            step.hear_admitted()

    def halt(self) -> None:
        """No call starts from here on, not even from a `finally`."""
        if self.is_stopped:
            return
        self.is_stopped = True
        self.rest.stop()
        if self.function is not None:
            self.function.cancel()
        if (replay := self.replay) is not None:
            self.replay = None
            for stored in replay.stop():
                self._stored.leave(stored)
        for call in list(self._waiting):
            self._release(call)

    def wind_up(self) -> None:
        """Gives each call its result."""
        self.halt()
        self._closing += 1
        while self._ready:
            self._deliver(*self._ready.popitem(last=False))
        self.cancel_left()
        for step in list(self.open.values()):
            step.cancel()
        self._hear_closed()

    def are_at_rest(self, waits_for_model: bool) -> bool:
        """Code between two steps may be about to return, so it is waited for."""
        if self.is_stopped or self._closing or not (self._waiting or self.replay):
            return False
        return all(step.is_at_rest(waits_for_model) for step in self.open.values())

    # For its rest.

    def only_wait(self) -> bool:
        if self.is_stopped or self.replay or self._closing or self._is_list_due or self.inbox.is_reading:
            return False
        is_blocked = self.function is not None and self.function.is_blocked(self._waiting)
        return is_blocked and bool(self.open) and all(step.only_waits() for step in self.open.values())

    def cancel_left(self, inside: int | None = None) -> bool:
        """The calls without a result that the code has not made again, or only those inside that step."""
        left = self._stored.take_unfinished(inside)
        for stored in left:
            stored.call = None
            self._resume(stored)
        return bool(left)

    # For its replay.

    def do(self, action: Callable[[], None]) -> None:
        self.scope.link.do(self.scope, action)

    def on_loop(self, action: Callable[[], None]) -> None:
        self.scope.link.on_loop(self.scope.link, action)

    def go_live(self, unfinished: list[Stored], new: list[Call]) -> None:
        self.replay = None
        for stored in unfinished:
            self._resume(stored)
        for call in new:
            if not call.is_abandoned:
                self._open(call)
        self._session.hear_replayed()

    # For each step.

    def admit(self, step: StepRun) -> None:
        if (kind := step.record["kind"]) in UNCOUNTED:
            return step.hear_admitted()
        scope, self._admitting[step.number] = self.scope, step
        fields = {"number": step.number, "is_model": 1} if kind == MODEL else {"number": step.number}
        return scope.send(scope.client.event, scope.key, "step", fields, scope.run, 0, 0, step.number)

    def conclude(self, step: StepRun, result: Record) -> None:
        call = step.call
        if call is not None and call.is_abandoned:
            result["abandoned"] = call.waited_ms()
        has_turn = self._is_ordered and not self.is_stopped and "in" not in step.record
        is_alone = not (self._ready or self._settling.is_needed or self._is_delivering or self.replay)
        if call is None or call.is_abandoned or not has_turn or is_alone:
            return self._deliver(step, result)
        self._ready[step] = result
        return self._go_on()

    def end_attempt(self, place: Place) -> None:
        place.is_over = True
        assert place.inside is not None
        for number in sorted(self._inside.pop(place.inside, ())):
            if (step := self.open.get(number)) is not None:
                self._release(step.call)
                step.cancel()

    def share(self, context: Context) -> Context:
        last = self._last_context
        if last is None or len(last) != len(context) or not all(map(is_, _parts(last), _parts(context))):
            self._last_context = last = context
        return last

    def list_open(self, at_once: bool) -> None:
        if at_once:
            self._list_open()
        elif not self._is_list_due:  # Many may start at once.
            self._is_list_due = True
            self.scope.link.post(self.scope, self._list_open)

    def stop(self, reason: str, ending: Ending = Ending.FAILED) -> None:
        self._session.stop(reason, ending)

    def _break_cycles(self) -> None:
        """So that its messages are freed at once, and not by a full collection."""
        self.function = self.main = self._last_context = None
        if self.are_closed:
            del self._session, self._settling, self.rest

    def _has_let_go(self) -> bool:
        return self.is_stopped or self.function is None or self.function.is_unwinding

    def _release(self, call: Call | None) -> None:
        if call is not None and self._waiting.pop(call, False) is None and call.result is None:
            call.wake()

    def _submit(self, call: Call) -> None:
        inside = call.place.inside
        if inside is None and self._is_ordered and (self._settling.is_needed or not call.is_main):
            self._settling.is_needed |= not call.is_main and asyncio._get_running_loop() is self.loop
            self._settling.restart()
        if self.replay is not None:
            return self.replay.submit(call)
        if outer := inside and self.open[inside[0]]:
            outer.give_way()
        if (stored := self._stored.take(call, outer.record if outer else None)) is None:
            return self._open(call)
        if stored.result is not None:
            self._answer(call, stored.result)
        elif (left := self.open.get(stored.number)) is not None:
            left.call = call
        else:
            self._resume(stored)
        return None

    def _open(self, call: Call) -> None:
        if self.scope.is_draining and call.place.inside is None:
            return None
        if self._log.length >= 2 * CALLS_MAX:
            return self.stop(f"a flow can make {CALLS_MAX:,} calls; let it start another that goes on")
        call.number, call.is_new = self._log.length + 1, True
        self._append(record := self._record_of(call))
        if (inside := call.place.inside) is not None:
            self._findable[call.number] = self._stored.add_inside(call, record, self.open[inside[0]].record)
        return self._add_step(call.number, record, call).open()

    def _record_of(self, call: Call) -> Record:
        spec = call.spec
        record: Record = {
            "call": spec.name,
            "kind": spec.kind,
            "identity": spec.identity,
            "arguments": spec.arguments,
            "id": f"{self.scope.token}-{call.number}",
            "at": self.scope.link.clock.date_ms(),
        }
        if call.first is not None:
            record["first"] = call.first
        if call.is_main:
            record["main"] = True
        if spec.settings.get("safe_to_repeat", spec.kind == MODEL) and spec.kind != RUN:
            record["safe"] = True
        if spec.conversation is not None:
            record["conversation"] = spec.conversation
            optional = {"tool_call": spec.tool_call, "polling": spec.is_polling, "metered": spec.is_metered}
            record |= {name: one for name, one in optional.items() if one}
        if call.place.inside is not None:
            record["in"] = call.place.inside
        elif (after_s := call.began - self.rest.active_at) > _SLOW_S:
            record["after_ms"] = round(1000 * after_s)
        return record

    def _resume(self, stored: Stored) -> None:
        self._findable[stored.number] = stored
        step = self._add_step(stored.number, stored.record, stored.call)
        self.scope.drive(step.resume(self._log.find(records.failure_name(stored.number))))

    def _add_step(self, number: int, record: Record, call: Call | None) -> StepRun:
        self.open[number] = step = _KINDS[record["kind"]](self, number, record, call)
        if call is not None and call.place.inside is not None:
            self._inside.setdefault(call.place.inside, set()).add(number)
        self.rest.note_activity()
        return step

    def _give_up(self, call: Call) -> None:
        call.is_abandoned = True
        self._waiting.pop(call, None)
        if call.place.inside is None:
            self._settling.restart()
        if self.replay is not None:
            return self.replay.advance()
        if (step := self.open.get(call.number)) is not None:
            return self.conclude(step, self._ready.pop(step)) if step in self._ready else step.cancel()
        if (given := call.result) is not None and "abandoned" not in given:
            self._append({"dropped": call.number, "abandoned": call.waited_ms()})
            if "message" in given:
                self.inbox.give_back(given["signal"], given["message"], given)
        return None

    def _go_on(self) -> None:
        if self.replay is not None:
            return self.replay.advance()
        if not self._ready or self._settling.turns or self._is_delivering:
            return None
        self._is_delivering, is_first = True, True
        while self._ready:
            step, result = self._ready.popitem(last=False)
            self._deliver(step, result if is_first else result | {"together": True})
            is_first = False
        self._is_delivering = False
        return self._settling.restart()

    def _deliver(self, step: StepRun, result: Record) -> None:
        result["of"] = step.number
        del self.open[step.number]
        if (message := self._append(result)) is not None:
            self.scope.publish(message)
            self._look_for_loop(step.record, message)
        self.rest.note_activity()
        if isinstance(step, ModelStep) and step.claimant is not None:
            self.last_claimant = step.claimant
        if step.call is not None:
            self._answer(step.call, result)
        if (stored := self._findable.pop(step.number, None)) is not None:
            stored.result, stored.call = result, None
        if self._stored.has_unfinished:
            self.cancel_left(inside=step.number)
        self._closing += 1
        step.close(result, self._hear_closed)

    def _answer(self, call: Call, result: Record) -> None:
        if self._waiting.pop(call, False) is None:
            call.result = result
            call.wake()

    def _append(self, record: Record) -> Message | None:
        message = self._log.add(record)
        if self._keeps_log:
            self._log.loaded.append(record)
        self.scope.put(self.key, records.step_name(self._log.length), records.encode(record))
        return message

    def _look_for_loop(self, call: Record, message: Message) -> None:
        scope, repeats = self.scope, self._conversations.add(call, message)
        if isinstance(message, Reply) and (repeats or len(message.tool_calls) > scope.plan.limits.parallel):
            fields = {"tool_calls": len(message.tool_calls), "repeats": repeats}
            scope.send(scope.client.event, self.key, "reply", fields, scope.run)

    def _list_open(self) -> None:
        is_due, self._is_list_due = self._is_list_due, False
        if is_due and not self.is_stopped:
            ids = [step.record["id"] for step in self.open.values() if step.is_listed]
            self.scope.put(self.key, records.OPEN, records.encode({"ids": ids}))

    def _close_session(self, record: Record) -> None:
        scope, key = self.scope, _keys.tool_call(record["id"])
        scope.forget(key)
        scope.send(scope.client.close, key)
        if record["kind"] == MODEL:  # What it has used is in an entry.
            scope.send(scope.client.event, _keys.claim(key), "refund")
            scope.send(scope.client.close, _keys.claim(key))
        self._hear_closed()

    def _hear_closed(self) -> None:
        self._closing -= 1
        if self.is_stopped:
            self._session.hear_step_closed()
        elif not self._closing and self.open:
            self.rest.note_wait()


def _parts(context: Context) -> Iterator[object]:
    return chain(context, context.values())
