"""Follows one `flow` session: runs the function, logs its calls and their results, and stores its end.

A result is logged when the code is given it, and the code goes on while that is being stored. What it asks
for next reaches the daemon only afterwards, so a step never follows from a result that a crash could lose.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any

from agentgpu import _keys
from agentgpu._flows import nested, timers
from agentgpu._flows.calls import Call, Place
from agentgpu._flows.conversations import Conversation
from agentgpu._flows.function_run import FunctionRun
from agentgpu._flows.inbox import Inbox
from agentgpu._flows.model_step import ModelStep
from agentgpu._flows.plan import FlowPlan
from agentgpu._flows.replay import Replay, Settling, Stored, StoredCalls
from agentgpu._flows.step_run import StepRun
from agentgpu._flows.waits import Receive, Sleep
from agentgpu._link.link import Owned
from agentgpu._native import Decision, Inspection
from agentgpu._runs import idleness, lifecycle, outcomes, sessions
from agentgpu._runs.claims import Claimant
from agentgpu._runs.run_account import RunAccount
from agentgpu._runs.scope import Calls, Scope
from agentgpu._runs.start import Start
from agentgpu._storage import flow_log, records
from agentgpu._storage.flow_log import MODEL, RECEIVE, RUN, SLEEP, STEP, WAITS, FlowLog
from agentgpu._storage.records import Record
from agentgpu._tracing import switch
from agentgpu._units import date_ms
from agentgpu.errors import ClosedError, RunError
from agentgpu.messages import Message, Reply
from agentgpu.result import Ending, Result, reason_for

_log = logging.getLogger("agentgpu")
_KINDS: dict[str, type[StepRun]] = {
    STEP: StepRun,
    MODEL: ModelStep,
    RUN: nested.NestedRun,
    SLEEP: Sleep,
    RECEIVE: Receive,
}
CALLS_MAX = 100_000
# A wait counts once it has lasted this long, and for a long log some ten times as long as a replay takes.
REST_S, _REST_PER_RECORD_S = 2 * timers.FRESH_S, 0.0005


class FlowLoop:
    main: object = None
    _replay: Replay | None = None
    _function: FunctionRun | None = None
    _output: Record | None = None
    """What the function has returned, or why it has failed."""
    _error: BaseException | None = None
    _forced: tuple[Ending, str] | None = None
    _final: Decision | None = None
    _claimant: Claimant | None = None
    _rest_timer: asyncio.TimerHandle | None = None
    _closing = 0
    _has_session = True
    _is_stopped = _is_resting = _is_rest_due = _is_list_due = _is_over = _is_delivering = False

    def __init__(
        self, scope: Scope, log: FlowLog, start_nested: Callable[[Scope, Start | None], None]
    ) -> None:
        self.scope = scope
        self.key = scope.key
        self.runtime: Any = scope.runtime
        self.loop: asyncio.AbstractEventLoop | None = scope.link.loop
        self.account = RunAccount(scope, log)
        self.start_nested = start_nested
        self._log = log
        self._is_ordered = isinstance(scope.plan, FlowPlan) and scope.plan.is_ordered
        self._hands_over_steps = isinstance(scope.plan, FlowPlan) and scope.plan.hands_over_steps
        self._stored = StoredCalls(log.loaded, log.again, self._is_ordered)
        self._settling = Settling(self, scope.link.loop, self._go_on)
        self._steps: dict[int, StepRun] = {}
        """Those whose result is not in the log yet."""
        self._inside: dict[tuple[int, int], set[int]] = {}
        self._waiting: dict[Call, None] = {}
        self._ready: deque[tuple[StepRun, Record]] = deque()
        self._admitting: dict[int, StepRun] = {}
        self._left: dict[int, Stored] = {}
        self._conversations: dict[str, Conversation] = {}
        self._active_at = time.monotonic()
        root = scope.root.work if scope.parent else None
        self.inbox: Inbox = root.inbox if isinstance(root, FlowLoop) else Inbox(scope, log.stored)

    def attach(self, heard: Sequence[Decision], taken_over: Inspection | None = None) -> None:
        """`heard` is the decision for the open or the resume, and any since."""
        scope, log = self.scope, self._log
        if switch.is_on():
            from agentgpu._runs import tracing

            tracing.begin(scope, log, taken_over is not None)
        if entries := log.take_entries() if log.stored else {}:
            self.account.restore(entries, log.before if taken_over is None else taken_over.vars)
        scope.on_cancel, scope.on_failure, scope.work = self._cancel, self._abandon, self
        scope.link.on_overflow[scope] = self._check_sessions
        scope.listen(scope.key, self._hear)
        if taken_over is not None:
            self._output = log.find(records.OUTPUT)
            for record in log.maybe_unclosed():
                self._close_left(record)
        lifecycle.announce(scope, log, taken_over is not None)
        self._restore_conversations()
        for decision in heard:
            self._hear(decision)
        if not self._is_stopped:
            self._start_function()

    # What the flow's code calls, from any thread.

    def submit(self, call: Call) -> None:
        with self.scope.link.lock:
            if self._is_stopped or call.place.is_over or (self._function and self._function.is_unwinding):
                call.wake()
            else:
                self._waiting[call] = None
                self.scope.link.do(self.scope, self._submit, call)

    def abandon(self, call: Call) -> None:
        with self.scope.link.lock:
            if not self._is_stopped and self._function and not self._function.is_unwinding:
                self.scope.link.do(self.scope, self._give_up, call)

    # What its parts call, under the lock.

    def do(self, action: Callable[[], None]) -> None:
        self.scope.link.do(self.scope, action)

    def on_loop(self, action: Callable[[], None]) -> None:
        self.scope.link.on_loop(self.scope.link, action)

    def go_live(self, unfinished: list[Stored], new: list[Call]) -> None:
        self._replay = None
        for stored in unfinished:
            self._resume(stored)
        for call in new:
            if not call.is_abandoned:
                self._open(call)
        if self._output is not None and self._function is not None and self._function.has_ended:
            self._send_output()

    def admit(self, step: StepRun) -> None:
        if (kind := step.record["kind"]) in WAITS:
            return step.hear_admitted()
        scope, self._admitting[step.number] = self.scope, step
        fields = {"number": step.number, "is_model": 1} if kind == MODEL else {"number": step.number}
        return scope.send(scope.client.event, scope.key, "step", fields, scope.run, 0, 0, step.number)

    def conclude(self, step: StepRun, result: Record) -> None:
        call = step.call
        if call is not None and call.is_abandoned:
            result["abandoned"] = round(1000 * (time.monotonic() - call.began))
        if (
            call is None
            or call.is_abandoned
            or self._is_stopped
            or not self._is_ordered
            or "in" in step.record
        ):
            return self._deliver(step, result)
        self._ready.append((step, result))
        return self._go_on()

    def end_attempt(self, place: Place) -> None:
        place.is_over = True
        assert place.inside is not None
        for number in sorted(self._inside.pop(place.inside, ())):
            if (step := self._steps.get(number)) is not None:
                self._release(step.call)
                step.cancel()

    def list_open(self, at_once: bool) -> None:
        if at_once:
            self._list_open()
        elif not self._is_list_due:  # Many may start at once.
            self._is_list_due = True
            self.scope.link.post(self.scope, self._list_open)

    def note_activity(self) -> None:
        self._active_at = time.monotonic()
        if self._is_resting or self.scope.root.idle_calls is not None:
            self._is_resting = False
            idleness.wake(self.scope)

    def note_wait(self) -> None:
        """A step, or a part of one, has begun to wait."""
        if not self._is_rest_due and not self._is_stopped:
            self._is_rest_due = True
            self.on_loop(partial(self._rest_in, REST_S + self._log.length * _REST_PER_RECORD_S))

    def stop(self, reason: str, ending: Ending = Ending.FAILED) -> None:
        scope = self.scope
        if not self._is_stopped:
            self._forced = ending, reason
            self._store_output({"reason": reason}, "deny" if ending is Ending.OUT_OF_BUDGET else "fail")
            scope.link.wake()

    # What its scope calls.

    def only_waits(self) -> bool:
        return self._is_resting and self._waits_for_steps()

    def prepare_to_idle(self) -> Calls:
        if self.scope.parent is not None:
            idleness.name_run(self.scope, self.key)
        calls = [call for step in self._steps.values() for call in step.prepare_to_idle()]
        return [*calls, (self.key, self._latest.call)]

    def drain(self) -> None:
        for step in self._steps.values():
            step.drain()

    def is_at_rest(self, waits_for_model: bool) -> bool:
        """Code between two steps may be about to return, so it is waited for."""
        if self._is_stopped or self._closing or not (self._waiting or self._replay):
            return False
        return all(step.is_at_rest(waits_for_model) for step in self._steps.values())

    # The function.

    def _start_function(self) -> None:
        scope, plan = self.scope, self.scope.plan
        assert isinstance(plan, FlowPlan)
        function = scope.as_caller(plan.bind, self.key, self._log.arguments)
        if self._stored.entries:
            self._replay = Replay(self.key, self._stored, self, self._settling, scope.link.loop)
            self._replay.start()
        self._output = None
        if not plan.hands_over_steps:
            self._log.loaded = []
        self._function = FunctionRun(scope, self, self._hear_returned)
        self._function.start(function, plan.is_async)

    def _hear_returned(self, value: Any, error: BaseException | None) -> None:
        plan = self.scope.plan
        assert isinstance(plan, FlowPlan) and self._function is not None
        if self._function.is_unwinding:
            raise ClosedError(f"the task of the flow {self.key!r} was cancelled")
        if error is None:
            try:
                self._output = self.scope.as_caller(plan.dump_output, value)
                records.encode(self._output)
            except Exception as problem:
                error = problem
        if error is not None:
            self._error, self._output = error, {"reason": f"the flow raised {outcomes.describe(error)}"}
        if self._replay is None:
            self._send_output()
        else:
            self._replay.note_return(error)

    def _send_output(self) -> None:
        assert self._output is not None
        self._store_output(self._output, "fail" if "reason" in self._output else "finish")

    def _store_output(self, output: Record, event: str) -> None:
        scope, self._output = self.scope, output
        self._halt()
        scope.put(self.key, records.OUTPUT, records.encode(output))
        scope.send(scope.client.event, self.key, event, None, scope.run)

    def _halt(self) -> None:
        """No call starts from here on, not even from a `finally`."""
        if self._is_stopped:
            return
        self._is_stopped = True
        if self._function is not None:
            self._function.cancel()
        if self._rest_timer is not None:
            self.on_loop(self._rest_timer.cancel)
        if (replay := self._replay) is not None:
            self._replay = None
            self._stored.unfinished |= {one.number: one for one in replay.stop()}
        for call in list(self._waiting):
            self._release(call)

    def _release(self, call: Call | None) -> None:
        if call is not None and self._waiting.pop(call, False) is None and call.result is None:
            call.wake()

    # Its calls.

    def _submit(self, call: Call) -> None:
        inside = call.place.inside
        if inside is None and self._is_ordered:
            self._settling.is_needed |= not call.is_main and asyncio._get_running_loop() is self.loop
            self._settling.restart()
        if self._replay is not None:
            return self._replay.submit(call)
        if inside is not None and (outer := self._steps.get(inside[0])) is not None:
            outer.give_way()
        if (stored := self._stored.take(call)) is None:
            return self._open(call)
        if stored.result is not None:
            call.result = stored.result
            del self._waiting[call]
            call.wake()
        elif (left := self._steps.get(stored.number)) is not None:
            left.call = call
        else:
            self._resume(stored)
        return None

    def _open(self, call: Call) -> None:
        scope, log, spec = self.scope, self._log, call.spec
        if scope.is_draining and call.place.inside is None:
            return None
        if log.length >= 2 * CALLS_MAX:
            return self.stop(f"a flow can make {CALLS_MAX:,} calls; let it start another that goes on")
        call.number = log.length + 1
        record: Record = {"call": spec.name, "kind": spec.kind, "identity": spec.identity}
        record |= {"arguments": spec.arguments, "id": f"{scope.token}-{call.number}", "at": date_ms()}
        is_safe = spec.settings.get("safe_to_repeat", spec.kind == MODEL) and spec.kind != RUN
        flags = {
            "main": call.is_main,
            "safe": is_safe,
            "polling": spec.is_polling,
            "metered": spec.is_metered,
        }
        record |= {name: True for name, is_set in flags.items() if is_set}
        if spec.conversation is not None:
            record["conversation"] = spec.conversation
        if spec.tool_call is not None:
            record["tool_call"] = spec.tool_call
        if call.place.inside is not None:
            record["in"] = call.place.inside
        elif (after_s := call.began - self._active_at) > 1:
            record["after_ms"] = round(1000 * after_s)
        self._append(record)
        return self._add_step(call.number, record, call).open()

    def _resume(self, stored: Stored) -> None:
        step = self._add_step(stored.number, stored.record, stored.call)
        if stored.call is not None and stored.call.is_abandoned:
            step.cancel()
        self.scope.drive(step.resume(self._log.find(records.failure_name(stored.number))))

    def _add_step(self, number: int, record: Record, call: Call | None) -> StepRun:
        self._steps[number] = step = _KINDS[record["kind"]](self, number, record, call)
        if call is not None and call.place.inside is not None:
            self._inside.setdefault(call.place.inside, set()).add(number)
        self.note_activity()
        return step

    def _give_up(self, call: Call) -> None:
        call.is_abandoned = True
        self._waiting.pop(call, None)
        if call.place.inside is None:
            self._settling.restart()
        if self._replay is not None:
            return self._replay.advance()
        if (step := self._steps.get(call.number)) is not None:
            for index, (ready, result) in enumerate(self._ready) if step.has_result else ():
                if ready is step:
                    del self._ready[index]
                    return self.conclude(step, result)
            return step.cancel()
        if (given := call.result) is not None and "abandoned" not in given:
            self._append({"dropped": call.number, "abandoned": round(1000 * (time.monotonic() - call.began))})
            if "message" in given:
                self.inbox.give_back(given["signal"], given["message"], given)
        return None

    def _go_on(self) -> None:
        if self._replay is not None:
            return self._replay.advance()
        if self._settling.turns or self._is_delivering or not self._ready:
            return None
        self._is_delivering, is_first = True, True
        while self._ready:
            step, result = self._ready.popleft()
            self._deliver(step, result if is_first else result | {"together": True})
            is_first = False
        self._is_delivering = False
        return self._settling.restart()

    def _deliver(self, step: StepRun, result: Record) -> None:
        call, result["of"] = step.call, step.number
        del self._steps[step.number]
        message = self._append(result)
        assert message is not None
        self.scope.publish(message)
        self._hear_message(step.record, message)
        self.note_activity()
        if (left := self._left.pop(step.number, None)) is not None:
            left.result = result
        if isinstance(step, ModelStep) and step.claimant is not None:
            self._claimant = step.claimant
        if call is not None and self._waiting.pop(call, False) is None:
            call.result = result
            call.wake()
        if self._stored.unfinished:
            self._cancel_left(inside=step.number)
        self._closing += 1
        step.close(result, self._hear_step_closed)

    def _append(self, record: Record) -> Message | None:
        message = self._log.add(record)
        if self._hands_over_steps:
            self._log.loaded.append(record)
        self.scope.put(self.key, records.step_name(self._log.length), records.encode(record))
        return message

    def _list_open(self) -> None:
        if self._is_list_due and not self._is_over:
            self._is_list_due = False
            ids = [step.record["id"] for step in self._steps.values() if step.is_listed]
            self.scope.put(self.key, records.OPEN, records.encode({"ids": ids}))

    def _restore_conversations(self) -> None:
        loaded = self._log.loaded
        for record in loaded:
            if "of" in record and "conversation" in (call := loaded[record["of"] - 1]):
                conversation = self._conversations.setdefault(call["conversation"], Conversation())
                conversation.add(call, flow_log.message_of(call, record))

    def _hear_message(self, call: Record, message: Message) -> None:
        if (name := call.get("conversation")) is None:
            return
        conversation = self._conversations.get(name) or self._conversations.setdefault(name, Conversation())
        conversation.add(call, message)
        if isinstance(message, Reply) and (
            conversation.repeats or len(message.tool_calls) > self.scope.plan.limits.parallel
        ):
            fields = {"tool_calls": len(message.tool_calls), "repeats": conversation.repeats}
            self.scope.send(self.scope.client.event, self.key, "reply", fields, self.scope.run)

    # What other processes have left.

    def _cancel_left(self, inside: int | None = None) -> None:
        """The calls without a result that the code has not made again, or only those inside that step."""
        for number, stored in list(self._stored.unfinished.items()):
            if inside is None or stored.record.get("in", (0,))[0] == inside:
                self._left[number] = self._stored.unfinished.pop(number)
                stored.call = None
                self._resume(stored)

    def _close_left(self, record: Record) -> None:
        scope, key = self.scope, _keys.tool_call(record["id"])
        self._closing += 1

        def close() -> None:
            scope.forget(key)
            scope.send(scope.client.close, key)
            if record["kind"] == MODEL:  # Its reply has an entry.
                scope.send(scope.client.event, _keys.claim(key), "refund")
                scope.send(scope.client.close, _keys.claim(key))
            self._hear_step_closed()

        if record["kind"] == RUN:
            nested.dismiss(self, record["id"], None, close)
        else:
            close()

    def _hear_step_closed(self) -> None:
        self._closing -= 1
        if self._is_stopped:
            self._end_if_due()
        elif not self._closing and self._steps:
            self.note_wait()

    # Waiting without a process.

    def _waits_for_steps(self) -> bool:
        is_busy = (
            self._is_stopped or self._replay or self._closing or self._is_list_due or self.inbox.is_reading
        )
        has_steps = (
            bool(self._steps) and self._function is not None and self._function.is_blocked(self._waiting)
        )
        return not is_busy and has_steps and all(step.only_waits() for step in self._steps.values())

    def _rest_in(self, seconds: float) -> None:
        if not self._is_stopped:
            self._rest_timer = self.scope.link.loop.call_later(
                seconds, self.do, self._rest, context=Context()
            )

    def _rest(self) -> None:
        self._rest_timer, self._is_rest_due = None, False
        if not self._waits_for_steps():
            return None
        is_fresh = time.monotonic() - self._active_at < REST_S + self._log.length * _REST_PER_RECORD_S - 0.01
        if is_fresh or timers.has_timer(self.scope.link.loop, self):
            return self.note_wait()
        if self._stored.unfinished:
            return self._cancel_left()
        self._is_resting = True
        if (parent := self.scope.parent) is None:
            return idleness.review(self.scope)
        return parent.work.note_wait() if parent.work is not None else None

    # Its session.

    def _cancel(self) -> None:
        # It overtakes what waits for the store, since the program may be about to end.
        scope = self.scope
        self._halt()
        scope.link.send_now(scope.client.event, scope.key, "cancel", None, scope.run)

    def _abandon(self) -> list[Owned]:
        self.account.leave()
        self._halt()
        return [step.abandon() for step in list(self._steps.values())]

    def _check_sessions(self) -> None:
        scope = self.scope
        if self._has_session and not self._is_over:
            scope.send(scope.client.inspect, scope.key, sessions.CHECK_TAG)
        for step in self._steps.values():
            step.check_session()

    def _hear(self, decision: Decision) -> None:
        if self._final is not None or not self._has_session:
            return None
        if decision.state is None or (decision.tag == sessions.CHECK_TAG and decision.run != self.scope.run):
            if decision.reason not in (None, "no such session"):
                raise RunError(f"the daemon refused an event of the run {self.key!r}: {decision.reason}")
            self._has_session = False
            self._forced = self._forced or (Ending.CANCELLED, "another client closed the run's session")
            return self._wind_up()
        if decision.status not in ("applied", "timer") or decision.tag == sessions.CHECK_TAG:
            return None
        if decision.final:
            self._final = decision
            return self._wind_up()
        if decision.elsewhere:
            self.scope.run = 0
            raise RunError(f"another process has taken over the run {self.key!r}")
        if decision.call:
            self._latest = decision
            self.note_activity()
            if self.scope.parent is None and (last := decision.values["messages"]):
                self.inbox.hear(last, self.note_wait)
        if not decision.notice and (step := self._admitting.pop(decision.tag, None)) and not self._is_stopped:
            step.hear_admitted()
        return None

    def _wind_up(self) -> None:
        self._halt()
        self._closing += 1
        while self._ready:
            self._deliver(*self._ready.popleft())
        self._cancel_left()
        for step in list(self._steps.values()):
            step.cancel()
        self._hear_step_closed()

    def _end_if_due(self) -> None:
        has_ended = self._final is not None or not self._has_session
        if has_ended and not (self._steps or self._closing or self._is_over):
            self._is_over = True
            self.scope.drive(self._end())

    async def _end(self) -> None:
        scope, log, final = self.scope, self._log, self._final
        if final is not None and final.state == "faulted":
            raise RunError(f"the session of the run {self.key!r} faulted: {final.reason}")
        if log.length:  # Once the end is stored, nobody looks for the steps' sessions.
            await sessions.inspect(scope)
        values = final.values if final is not None else log.totals(0)
        if final is None:
            assert self._forced is not None
            ending, output = self._forced[0], {"reason": self._forced[1]}
        elif (ending := Ending(final.state or "")) in (Ending.DONE, Ending.FAILED, Ending.OUT_OF_BUDGET):
            output = self._output or {"reason": "another client ended the run's session"}
            if ending is Ending.DONE and "reason" in output:
                ending = Ending.FAILED
        else:
            output = {"reason": reason_for(ending, values)}
        if ending is Ending.FAILED:
            _log.warning("the run %r failed: %r", self.key, output["reason"], exc_info=self._error)
        self.account.close()
        end: Record = (
            values | {"reason": "", "ending": ending.value, "by": scope.token, "at": date_ms()} | output
        )
        end |= {"steps": log.steps, "tool_calls": log.tool_calls, "logged": log.length}
        log.end_turn(end := log.with_spent(end))
        result = scope.as_caller(scope.plan.result_of, log)
        if ending is Ending.FAILED:
            result = replace(result, error=self._error)
        scope.listen(self.key, partial(self._hear_closed, result))
        lifecycle.store_end(scope, log, self.account, end, result)

    def _hear_closed(self, result: Result, decision: Decision) -> None:
        if decision.tag != sessions.CLOSE_TAG:
            return
        self.scope.run = 0
        if self._claimant is not None:
            self._claimant.after_release(partial(self.scope.end, result))
        else:
            self.scope.end(result)
