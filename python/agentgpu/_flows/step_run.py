"""Carries out the decisions of one step's `tool_call` session, and reports its result to the flow's loop."""

import logging
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, Protocol

from agentgpu import _keys
from agentgpu._daemon import presets
from agentgpu._flows import exceptions, thread_queue
from agentgpu._flows.calls import Attempt, Call, Place, Spec, Steps, current_place
from agentgpu._flows.inbox import Inbox
from agentgpu._flows.rest import Rest
from agentgpu._flows.stored_calls import first_of
from agentgpu._link.jobs import Job, is_async
from agentgpu._link.link import Owned
from agentgpu._native import Decision
from agentgpu._runs import approval_answers, idleness, outcomes, sessions
from agentgpu._runs.approval_state import ApprovalState
from agentgpu._runs.run_account import RunAccount
from agentgpu._runs.scope import Calls, Scope
from agentgpu._runs.step_times import NO_TIMES, StepTimes
from agentgpu._storage import records
from agentgpu._storage.flow_log import tool_call_of
from agentgpu._storage.records import Record
from agentgpu.errors import ChangedFlowError, ClosedError, FullError, NoDaemonError, RunError, StoreError
from agentgpu.messages import ToolCall
from agentgpu.result import Ending
from agentgpu.steps import Approval, Retry

_log = logging.getLogger("agentgpu")
_PROGRAM = presets.own_name("tool_call")
PASSING_ERRORS = ChangedFlowError, ClosedError, FullError, NoDaemonError, StoreError
"""They are no outcome of an inner run, which goes on later. So its flow is left as it is, too."""


class Flow(Steps, Protocol):
    """What a step needs of its flow."""

    scope: Scope
    account: RunAccount
    inbox: Inbox
    rest: Rest
    usual_settings: dict[str, int]
    start_nested: Callable[[Scope, Any], None]

    def admit(self, step: "StepRun") -> None:
        """Asks the flow's session, and then calls `hear_admitted`."""

    def conclude(self, step: "StepRun", result: Record) -> None: ...

    def end_attempt(self, place: Place) -> None: ...

    def share(self, context: Context) -> Context:
        """Gives the last step's if that has the very same values, so that its task can take this step too."""

    def list_open(self, at_once: bool) -> None:
        """Stores which steps may wait for approval."""

    def stop(self, reason: str, ending: Ending = ...) -> None: ...


class StepRun:
    """A call of a function. Without a `call`, it is one that another process left, and is only cancelled."""

    _job: Job | None = None
    _place: Place | None = None
    _state: str | None = None
    _decision: Decision
    _failure: Record | None = None
    """Of the latest attempt."""
    _approval_state: ApprovalState | None = None
    _threads: thread_queue.ThreadQueue | None = None
    _first_unstarted_call = 1
    _has_started = _has_session = _has_named_run = _is_admitted = _is_resumed = _is_cancelling = False
    has_result = False

    def __init__(self, flow: Flow, number: int, record: Record, call: Call | None) -> None:
        self.number = number
        self.record = record
        self.call = call
        self.key = _keys.tool_call(record["id"])
        self._flow = flow
        self._scope = flow.scope
        link = self._scope.link
        self._times = StepTimes(link.clock) if link.own_store is None else NO_TIMES
        self._span = self._scope.spans and self._scope.spans.call_step(record, tool_call_of(record))

    @property
    def is_listed(self) -> bool:
        """Whether a search for approvals must look at it."""
        return self._approval_state is not None

    def open(self) -> None:
        spec = self._spec
        if not self._is_resumed:  # That has asked already, and a second answer would start it again.
            self._flow.admit(self)
        if spec.needs_approval is None:
            return self._open_in_turn(self._settings())
        self._job = self._scope.start_job(spec.needs_approval, False, self._hear_checked, self._context(None))
        return None

    async def resume(self, failure: Record | None) -> None:
        """`failure` is the latest that is stored."""
        scope, self._failure, self._is_resumed, self._first_unstarted_call = self._scope, failure, True, 0
        self._is_cancelling = self.call is None or self.call.is_abandoned
        self._times.restore(failure or {})
        if not self._is_cancelling:
            self._flow.admit(self)
        self._approval_state = state = ApprovalState(scope, self.key)
        await state.read()
        self._approval_state = state if state.approval else None
        scope.listen(self.key, self._hear_resumed)
        scope.send(scope.client.resume, self.key, 0, 0, False, True)

    def hear_admitted(self) -> None:
        assert not self._is_admitted
        self._is_admitted = True
        if self._state is not None and not self.has_result:
            self._follow()

    def cancel(self) -> None:
        """Its result comes at once, unless it is not known yet how far another process had got."""
        self._is_cancelling = True
        if not self.has_result and (self._first_unstarted_call or not self._is_resumed):
            self._conclude(outcomes.no_result("cancelled" if self._has_started else "not_run"))

    def close(self, result: Record, then: Callable[[], None]) -> None:
        """Once its result is in the log. `then` follows when nothing of it is left."""
        scope = self._scope
        if scope.spans:
            scope.after_store(scope.spans.conclude_step(self.record, result))
        if self._is_resumed or self._approval_state or self._has_named_run:
            scope.forget(self.key)
        if self._has_session:
            if self._state == "running" and result["outcome"] == "succeeded":
                scope.send(scope.client.answer, self._decision, "success")
            scope.send(scope.client.close, self.key)
        then()

    def abandon(self) -> Owned:
        """The run is leaving this process."""
        self._scope.stop_listening(self.key)
        self._stop_attempt(is_leaving=True)
        self._leave_queue()
        return self.key, 0, self._first_unstarted_call

    def give_way(self) -> None:
        """It has started a step of its own."""

    def check_session(self) -> None:
        if self._has_session and not self.has_result:
            self._scope.send(self._scope.client.inspect, self.key, sessions.CHECK_TAG)

    def drain(self) -> None:
        pass

    def only_waits(self) -> bool:
        is_asking = self._state == "asking" and self._scope.approver is None
        return self._job is None and not self.has_result and (is_asking or self._state == "backing_off")

    def prepare_to_idle(self) -> Calls:
        self._name_run()
        return [(self.key, self._decision.call)] if self._decision.call else []

    def is_at_rest(self, waits_for_model: bool) -> bool:
        """An approver is not waited for: the next process asks its own."""
        if self._threads is not None and self._threads.is_waiting(self):
            return True
        return (
            not self.has_result and self._state is not None and (self._job is None or self._state == "asking")
        )

    @property
    def _spec(self) -> Spec:
        assert self.call is not None
        return self.call.spec

    @property
    def _is_draining(self) -> bool:
        """A step inside another goes on, since that one could not finish otherwise."""
        return self._scope.is_draining and "in" not in self.record

    def _settings(self) -> dict[str, int]:
        settings = self._spec.settings
        return (
            self._flow.usual_settings | presets.overrides("tool_call", settings)
            if settings
            else self._flow.usual_settings
        )

    def _context(self, place: Place | None) -> Context:
        assert self.call is not None
        context = self.call.context.copy()
        context.run(current_place.set, place)
        return context

    def _attempt_context(self, place: Place | None) -> Context:
        context = self._context(place)
        if self._span:
            self._span.attempt(self._decision.values["attempt"])
            self._span.span.make_current_in(context)
        return context

    def _name_run(self) -> None:
        if not self._has_named_run:
            self._has_named_run = True
            idleness.name_run(self._scope, self.key)

    def _hear_checked(self, needs_approval: Any, error: BaseException | None) -> None:
        self._job = None
        if error is not None:
            return self._conclude(self._failure_of(error))
        is_needed = needs_approval is None or needs_approval  # A forgotten `return`.
        return self._open_in_turn(self._settings() | ({"needs_approval": 1} if is_needed else {}))

    def _open_in_turn(self, settings: dict[str, int]) -> None:
        spec = self._spec
        if spec.call is None or spec.awaits or "in" in self.record or "needs_approval" in settings:
            return self._open_session(settings)
        self._threads = thread_queue.of(self._scope.link)
        return self._threads.enter(self, self._scope, partial(self._open_session, settings))

    def _open_session(self, settings: dict[str, int]) -> None:
        scope = self._scope
        if self.has_result:
            return
        if "needs_approval" in settings:
            record: Record = {"id": self.record["id"], "key": scope.root.key, "tool": self._spec.name}
            record |= {"arguments": self._spec.arguments, "schema": scope.as_caller(self._spec.schema)}
            self._approval_state = ApprovalState(scope, self.key)
            self._approval_state.store_approval(
                records.encode(record | {"format": records.FORMAT, "at": scope.link.clock.date_ms()})
            )
            self._name_run()
        if self.is_listed:
            self._flow.list_open(at_once=False)
        self._has_session = True
        scope.link.listeners[self.key] = scope, self._hear
        scope.send(scope.client.open, self.key, _PROGRAM, settings, True, 0, True, True)

    def _hear_resumed(self, decision: Decision) -> None:
        scope = self._scope
        scope.stop_listening(self.key)
        is_in_doubt = decision.redelivered and decision.effect == "run_tool"
        self._first_unstarted_call = decision.call + 1 if is_in_doubt else 1
        self._has_session = decision.status != "refused"
        has_ended_in_doubt = decision.final and decision.state not in ("denied", "unanswered")
        self._has_started = is_in_doubt or has_ended_in_doubt or decision.state == "backing_off"
        self._has_started |= self._failure is not None
        if self._is_cancelling:
            return self.cancel()
        if not self._has_session:  # It is closed only after its result is stored, so it is yet to start.
            self._approval_state = None
            return self.open()
        if self.is_listed:
            self._flow.list_open(at_once=False)
        scope.listen(self.key, self._hear)
        return self._hear(decision)

    def _hear(self, decision: Decision) -> None:
        if (state := decision.state) is None:  # It was refused, or another client has closed it.
            if self._state is None:
                return self._flow.stop(f"the daemon refused the step {self._spec.name!r}: {decision.reason}")
            return self._conclude(outcomes.no_result("unknown" if self._has_started else "denied"))
        if decision.status not in ("applied", "timer") or decision.tag == sessions.CHECK_TAG:
            return None
        if state == self._state and not decision.call:
            return None
        if decision.elsewhere:
            self._scope.run = 0
            raise RunError(f"another process has taken over the run {self._scope.key!r}")
        if self._state is not None:
            self._flow.rest.note_activity()
        elif self._span and self._approval_state is not None:
            self._span.hear_approval(state, decision.redelivered)
        if self._job is not None:
            self._stop_attempt()
            self._failure = None
        self._state, self._decision = state, decision
        return self._follow() if self._is_admitted else None

    def _follow(self) -> None:
        state, decision = self._state, self._decision
        if state == "running":
            if decision.redelivered:
                return self._recover()
            approval_state = self._approval_state
            if approval_state is not None and approval_state.verdict is None:
                return self._scope.drive(self._run_as_approved(approval_state, decision))
            return self._run()
        if decision.final:
            return self._scope.drive(self._explain(state or "", decision.values.get("note", 0)))
        if state == "asking":
            return self._ask()
        if state == "backing_off":
            cause = (self._failure or outcomes.no_result("timed_out"))["text"]
            self._times.fail(cause)
            if self._span:
                self._span.back_off(cause)
            self._scope.publish(Retry(self._shown_call(), cause))
        return self._flow.rest.note_wait()

    def _shown_call(self) -> ToolCall | None:
        return tool_call_of(self.record)

    def _recover(self) -> None:
        scope, failure = self._scope, self._failure
        if failure is not None and failure["attempt"] == self._decision.call:
            scope.send(scope.client.answer, self._decision, "failure", failure["failure"])
        else:
            self._failure = None
            scope.send(scope.client.answer, self._decision, "lost")

    async def _run_as_approved(self, approval_state: ApprovalState, decision: Decision) -> None:
        await approval_state.read()
        if decision is self._decision and not self.has_result:
            self._run()

    def _run(self) -> None:
        scope, spec = self._scope, self._spec
        if self._is_draining:
            return None
        if self._is_resumed and (outcome := self._barred_by_new_options()):
            return self._conclude(outcomes.no_result(outcome))
        self._has_started, self._first_unstarted_call = True, self._decision.call + 1
        self._times.begin()
        number = self._decision.values["attempt"]
        self._place = Place(self._flow, (self.number, number))
        verdict = self._approval_state and self._approval_state.verdict
        attempt = Attempt(
            number, verdict.get("arguments", {}) if verdict else {}, self._idempotency_key, self._emitter()
        )
        assert spec.call is not None
        assert self.call is not None
        context = self._attempt_context(self._place) if self._span else self._flow.share(self.call.context)
        call = partial(spec.call, attempt)
        self._job = Job(
            scope.link, scope, context, call, spec.awaits, self._report, (current_place, self._place)
        )
        return None

    def _emitter(self) -> Callable[[str], None]:
        return _ignore

    def _idempotency_key(self) -> str:
        return _keys.idempotency(self._scope.root.key, first_of(self.record))

    def _barred_by_new_options(self) -> str | None:
        """The session has the options of the code that opened it. Stricter ones of today's count too."""
        settings = self._settings()
        is_harmless = self._failure is not None and "harmless" in self._failure
        may_repeat = settings.get("safe_to_repeat") or is_harmless or not self._has_started
        if self._approval_state is None or (approval := self._approval_state.approval) is None:
            is_approved = "needs_approval" not in settings
        else:  # An adapter's call is matched by its id, and today's validators may give it other arguments.
            shown = self._spec.arguments
            is_approved = isinstance(shown, str) or repr(approval["arguments"]) == repr(shown)
        if may_repeat and is_approved:
            return None
        return "unknown" if self._has_started and not is_harmless else "denied"

    def _leave_queue(self) -> None:
        if self._threads is not None:
            self._threads.leave(self, self._scope.link)

    def _stop_attempt(self, is_leaving: bool = False) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.cancel()
        place, self._place = self._place, None
        if place is not None and not is_leaving:
            self._flow.end_attempt(place)

    def _report(self, value: Any, error: BaseException | None) -> None:
        self._job = None
        self._stop_attempt()
        if error is None:
            try:
                result = self._scope.as_caller(self._result_of, value)
            except BaseException as problem:  # The value's classes are the user's.
                return self._conclude(self._failure_of(problem))
            return self._conclude(result)
        if self._spec.awaits_run and isinstance(error, PASSING_ERRORS):
            return self._scope.fail(error)
        _log.info("the step %r failed", self._spec.name, exc_info=error)
        self._failure = failure = self._failure_of(error)
        translate = self._spec.translate
        return self._answer_failure(failure, self._scope.as_caller(translate, error) if translate else error)

    def _result_of(self, value: Any) -> Record:
        result = self._spec.dump(value)
        result["outcome"] = "succeeded"
        if len(result["text"]) > records.BYTES_MAX // 8:
            records.encode(result)  # It may be too large.
        return result

    def _failure_of(self, error: BaseException) -> Record:
        assert self.call is not None
        self.call.error = error
        if self._span:
            self._span.note(error)
        stored = self._scope.as_caller(exceptions.dump, error)
        return {"text": f"Error: {outcomes.describe(error)}", "outcome": "failed", "error": stored}

    def _answer_failure(self, failure: Record, error: BaseException) -> None:
        self._send_failure(failure, self._decision, outcomes.tool_failure(error)["failure"])

    def _send_failure(self, failure: Record, decision: Decision, fields: dict[str, int]) -> None:
        scope = self._scope
        failure |= {"failure": fields, "attempt": decision.call}
        if fields.get("harmless"):
            failure["harmless"] = True
        self._times.stamp(failure)
        scope.put(scope.key, records.failure_name(self.number), records.encode(failure))
        scope.send(scope.client.answer, decision, "failure", fields)

    def _ask(self) -> None:
        scope, root = self._scope, self._scope.root
        assert self._approval_state is not None and self._approval_state.approval is not None
        shown = records.decode(records.encode(self._approval_state.approval["arguments"]))
        approval = Approval(self.record["id"], root.key, self.record["call"], shown, scope.runtime)
        self._flow.list_open(at_once=True)
        scope.send(root.feed.publish, approval)
        if scope.approver is None:
            self._flow.rest.note_wait()
            is_expected = root.feed.is_watched or (root.host is not None and root.host.is_served(root.plan))
            level = logging.INFO if is_expected else logging.WARNING
            _log.log(
                level, "step %r waits for approval %s; see Runtime.approvals()", approval.tool, approval.id
            )
        elif not self._is_draining:
            ask, awaits = partial(scope.approver, approval), is_async(scope.approver)
            self._job = scope.start_job(ask, awaits, self._judged, self._context(None))

    def _judged(self, verdict: Any, error: BaseException | None) -> None:
        scope, self._job = self._scope, None
        if error is not None:
            _log.error("the approver failed, so %r is denied", self._spec.name, exc_info=error)
        if verdict is True:
            scope.drive(approval_answers.approve_in_run(scope, self.key, self._decision))
        else:
            scope.send(scope.client.answer, self._decision, "deny")

    async def _explain(self, state: str, note: int) -> None:
        if state == "failed" and self._failure is not None:
            hidden = "failure", "attempt"
            return self._conclude({name: one for name, one in self._failure.items() if name not in hidden})
        # Another client may have cancelled it. Only the flow's own cancel is set aside by a replay.
        result = outcomes.no_result("unknown" if state == "cancelled" else state)
        for data in (await self._scope.read(self.key, records.denial_name(note))).values() if note else ():
            approval_answers.add_denial_to_result(result, denial := records.decode(data))
            result["reason"] = denial["text"]
        return None if self.has_result else self._conclude(result)

    def _conclude(self, result: Record) -> None:
        self.has_result = True
        self._scope.stop_listening(self.key)
        self._stop_attempt()
        self._leave_queue()
        if "times" not in result:
            self._times.stamp(result)
        if (approval_state := self._approval_state) is not None and approval_state.approval is not None:
            result["asked"] = approval_state.approval["at"]
            if approval_state.verdict and result["outcome"] not in ("denied", "unanswered"):
                result |= {
                    "edits" if name == "arguments" else name: one
                    for name, one in approval_state.verdict.items()
                }
        self._flow.conclude(self, result)


def _ignore(_: str) -> None:
    pass
