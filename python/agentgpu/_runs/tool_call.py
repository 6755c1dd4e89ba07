"""Carries out the decisions of one `tool_call` session, and reports its end to the agent's loop."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

from agentgpu import _keys
from agentgpu._daemon import presets
from agentgpu._link.jobs import Job, is_async
from agentgpu._link.link import Report
from agentgpu._native import Decision
from agentgpu._runs import approval_answers, attempts, idleness, outcomes, pre_call_checks, sessions
from agentgpu._runs.approval_state import ApprovalState
from agentgpu._runs.job_chain import JobChain
from agentgpu._runs.plan import Plan
from agentgpu._runs.scope import Calls, Scope
from agentgpu._runs.step_times import NO_TIMES, StepTimes
from agentgpu._storage import records, requests
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu.errors import FullError, RunError, ToolError
from agentgpu.messages import ToolCall, ToolResult
from agentgpu.steps import Approval, Retry

_log = logging.getLogger("agentgpu")
_PLAIN = {str, int, float, bool, type(None)}  # Their serializers are not the user's.
_PROGRAM = presets.own_name("tool_call")


class SubAgent(Protocol):
    child: Scope

    def cancel(self) -> None: ...

    def abandon(self) -> None: ...


class Caller(Protocol):
    """What a tool call needs of its loop."""

    def join(self) -> None:
        """One of the tool calls has its result."""

    def note_wait(self) -> None:
        """One has begun to wait for a person or a timer."""

    def stop(self, reason: str) -> None:
        """Ends the run as failed."""

    def delegate(self, plan: Plan, call_id: str, task: str, report: Report) -> SubAgent: ...

    def dismiss(self, call_id: str, plan: Plan | None) -> None:
        """Cancels a sub-agent that a process which died may have left behind."""


class ToolRun:
    __slots__ = (
        "_approval_state",
        "_arguments",
        "_call",
        "_caller",
        "_decision",
        "_has_named_run",
        "_has_started",
        "_id",
        "_index",
        "_is_opened",
        "_is_resumed",
        "_job",
        "_name",
        "_parent",
        "_scope",
        "_span",
        "_state",
        "_step",
        "_stored",
        "_sub_agent",
        "_times",
        "_tool",
        "ending",
        "first_unstarted_call",
        "key",
    )  # fmt: skip

    def __init__(
        self, scope: Scope, caller: Caller, call: ToolCall, reply_id: str, step: int, index: int
    ) -> None:
        self.ending: tuple[ToolResult, Record] | None = None
        """The result, once the tool has succeeded or the daemon has said how else the call ended."""
        self.first_unstarted_call = 1
        """Of its session. 0 while that is not known."""
        self._scope = scope
        self._caller = caller
        self._call = call
        self._step, self._index = step, index
        self._tool = scope.plan.tools.get(call.name)
        self._id = f"{reply_id}-{index}"
        self.key = _keys.tool_call(self._id)
        self._name = records.result_name(step, index)
        self._parent: Decision | None = None
        self._arguments: dict[str, Any] | None = None
        self._job: Job | JobChain | SubAgent | None = None
        self._sub_agent: Scope | None = None
        """Unless its call is not safe to repeat, and so can't change hands."""
        self._state: str | None = None
        self._stored: Record | None = None
        self._approval_state: ApprovalState | None = None
        """Only for a call that is checked, approved or resumed."""
        self._times = StepTimes(scope.link.clock) if scope.link.own_store is None else NO_TIMES
        self._span = scope.spans and scope.spans.call_tool(scope.plan, self._id, call)
        self._has_started = self._is_opened = self._is_resumed = self._has_named_run = False

    def open(self, parent: Decision | None) -> None:
        """`parent` is the loop's call of its tools, or None if it has moved on."""
        scope, self._parent = self._scope, parent
        if parent is None:
            return self._conclude(self._store(outcomes.no_result("not_run")))
        try:
            self._arguments = scope.context.copy().run(self._bind)
        except BaseException as error:  # Validators are the user's code.
            return self._fail_unopened(error)
        assert self._tool is not None
        if pre_call_checks.is_due(scope.plan, self._tool):
            return self._check(self._hear_checked)
        return self._open_session(scope.plan.tool_overrides[self._call.name])

    async def resume(self, parent: Decision | None, transcript: Transcript) -> None:
        scope, self._parent, self._is_resumed = self._scope, parent, True
        self._stored = record = transcript.find(self._name)
        self.first_unstarted_call = 0
        # A failure may be followed by another attempt. Any other result is the last word.
        is_answered = transcript.stored_reply(transcript.steps + 1) is not None
        if record is not None and ("failure" not in record or is_answered):
            self._has_started = True
            return self._conclude(record, is_news=False, has_session=True)
        self._times.restore(record or {})
        await self._cleared().read()
        scope.listen(self.key, self._hear_resumed)
        return scope.send(scope.client.resume, self.key, 0, 0, False, True)

    def cancel(self) -> None:
        """The session decides how that ends: the tool may just have finished."""
        if self.ending is None and self._parent is not None:
            self._parent = None
            if self._is_opened:
                self._send_cancel()
            elif (job := self._job) is not None:  # It is being checked.
                job.cancel()
                self.open(None)

    def check_session(self) -> None:
        if self._is_opened and self.ending is None:
            self._scope.send(self._scope.client.inspect, self.key, sessions.CHECK_TAG)

    def abandon(self) -> None:
        self._scope.stop_listening(self.key)
        if self._job is not None:
            self._job.abandon()

    def only_waits(self) -> bool:
        if self._job is None:
            return self._state == "backing_off" or (self._state == "asking" and self._scope.approver is None)
        work = self._sub_agent.work if self._sub_agent else None
        return work is not None and work.only_waits()

    def prepare_to_idle(self) -> Calls:
        self._name_run()
        work = self._sub_agent.work if self._sub_agent else None
        calls = work.prepare_to_idle() if work else []
        return [*calls, (self.key, self._decision.call)] if self._decision.call else calls

    def drain(self) -> None:
        if self._sub_agent is not None:
            self._sub_agent.drain()

    def is_at_rest(self, waits_for_model: bool) -> bool:
        """An approver is not waited for: the next process asks its own."""
        if self._job is None or self._state == "asking":
            return self._state is not None  # Until then, it is not known what its session asks for.
        return self._sub_agent is not None and self._sub_agent.is_at_rest(waits_for_model)

    def _name_run(self) -> None:
        if not self._has_named_run:
            self._has_named_run = True
            idleness.name_run(self._scope, self.key)

    def _cleared(self) -> ApprovalState:
        self._approval_state = self._approval_state or ApprovalState(self._scope, self.key)
        return self._approval_state

    def _check(self, report: Report) -> None:
        plan = self._scope.plan
        assert self._tool is not None
        self._job = chain = JobChain(
            self._scope, pre_call_checks.check(plan, self._tool, self._call, self._bind_as), report
        )
        chain.start(plan.tool_vars[self._call.name]["timeout_ms"])

    def _hear_checked_late(self, checked: Record, error: BaseException | None) -> None:
        """A deploy has added the hook since the session was opened."""
        self._job = None
        if error is not None:
            return self._give_up("unknown") if self._has_started else self._report(None, error)
        if checked["needs_approval"] and self._cleared().approval is None:
            return self._give_up("unknown" if self._has_started else "barred")
        self._cleared().store_check(checked)
        return self._run()

    def _hear_checked(self, checked: Record, error: BaseException | None) -> None:
        scope, self._job, self._arguments = self._scope, None, None
        if error is not None:
            return self._fail_unopened(error)
        self._cleared().store_check(checked)
        settings = scope.plan.tool_overrides[self._call.name]
        return self._open_session(settings | {"needs_approval": 1} if checked["needs_approval"] else settings)

    def _open_session(self, settings: dict[str, int]) -> None:
        scope = self._scope
        if "needs_approval" in settings:
            try:
                approval = scope.as_caller(self._describe)
            except BaseException as error:
                return self._fail_unopened(error)
            self._cleared().store_approval(approval)
            self._name_run()  # In the same commit, so that the marks wait for none.
        self._is_opened = True
        scope.link.listeners[self.key] = scope, self._hear
        return scope.send(scope.client.open, self.key, _PROGRAM, settings, True, 0, True, True)

    def _fail_unopened(self, error: BaseException) -> None:
        _log.info("a call of the tool %r was refused", self._call.name, exc_info=error)
        if self._approval_state is not None and self._approval_state.checked is not None:
            self._approval_state.forget()
        self._conclude(self._store(self._scope.as_caller(outcomes.tool_failure, error)))

    def _hear_resumed(self, decision: Decision) -> None:
        scope = self._scope
        is_in_doubt = decision.redelivered and decision.effect == "run_tool"
        self.first_unstarted_call = decision.call + 1 if is_in_doubt else 1
        if decision.status != "refused":
            scope.listen(self.key, self._hear)
            self._is_opened = True
            # One that has ended may have been running when its process cancelled it, and died.
            self._has_started = decision.final or decision.state == "backing_off" or is_in_doubt
            if self._parent is None:
                self._send_cancel()
            return self._hear(decision)
        scope.stop_listening(self.key)
        if self._stored is not None:
            return self._conclude(self._stored, is_news=False)
        # A session is closed only after its result is stored. So with neither, the call is yet to start.
        approval_state, self._approval_state = self._cleared(), None
        if approval_state.checked or approval_state.approval:
            approval_state.forget()
        if self._parent is not None and self._parent.redelivered:
            return scope.drive(self._open_after_loss())
        return self.open(self._parent)

    async def _open_after_loss(self) -> None:
        """Its hooks or validators may be what has killed the process."""
        scope, name = self._scope, records.losses_name(self._step, self._index)
        losses = 1 + int((await scope.read(scope.key, name)).get(name, 0))
        if losses >= attempts.LOSSES_MAX:
            return self._fail_unopened(ToolError(f"the tool has not run: {attempts.loss_phrase(losses)}"))
        await scope.ask((requests.PUT, scope.key, name, b"%d" % losses, 0))
        return self.open(self._parent)

    def _hear(self, decision: Decision) -> None:
        if (state := decision.state) is None:
            return self._lose_session(decision)
        if decision.status not in ("applied", "timer") or decision.tag == sessions.CHECK_TAG:
            return None
        if state == self._state and not decision.call:
            return None
        if self._span and self._state is None and self._approval_state and self._approval_state.approval:
            self._span.hear_approval(state, decision.redelivered)
        self._state = state
        if self._has_named_run:
            idleness.wake(self._scope)
        if (job := self._job) is not None:
            self._job = None
            job.cancel()
        if decision.final:
            return self._end(state, decision)
        if decision.elsewhere:
            self._scope.run = 0
            raise RunError(f"another process has taken over the run {self._scope.key!r}")
        self._decision = decision
        if self._parent is None:
            return None
        if state == "running":
            if decision.redelivered:
                return self._recover()
            if (
                (approval_state := self._approval_state)
                and approval_state.approval
                and approval_state.verdict is None
            ):
                return self._scope.drive(self._run_as_approved(decision))
            return self._run()
        if state == "asking":
            return self._ask()
        cause = self._stored if self._stored and job is None else outcomes.no_result("timed_out")
        self._times.fail(cause["text"])
        if self._span:
            self._span.back_off(cause["text"])
        self._scope.publish(Retry(self._call, cause["text"]))
        return self._caller.note_wait()

    def _lose_session(self, decision: Decision) -> None:
        """It was refused, or another client has closed it."""
        self._scope.stop_listening(self.key)
        idleness.wake(self._scope)
        if self._job is not None:
            self._job.cancel()
        if self._state is None:
            self._caller.stop(f"the daemon refused a call of {self._call.name!r}: {decision.reason}")
        record = self._stored
        if record is None or "failure" in record:
            record = self._store(outcomes.no_result("cancelled" if self._has_started else "not_run"))
        self._conclude(record, has_session=True)

    def _bind(self) -> dict[str, Any]:
        if self._tool is None:
            names = ", ".join(self._scope.plan.tools) or "none"
            raise ToolError(f"there is no tool {self._call.name!r}; the tools are: {names}")
        if self._approval_state is None:
            return self._tool._bind(self._call.arguments, self._idempotency_key, self._scope.plan.context)
        return self._approval_state.arguments(self._tool, self._bind_as, self._call.arguments)

    def _bind_as(self, written: Mapping[str, Any] | str) -> dict[str, Any]:
        assert self._tool is not None
        return self._tool._bind(written, self._idempotency_key, self._scope.plan.context)

    def _describe(self) -> bytes:
        arguments, self._arguments = self._arguments or self._bind(), None  # Showing uses up iterators.
        assert self._tool is not None
        return self._cleared().describe(self._id, self._tool, arguments)

    def _idempotency_key(self) -> str:
        return _keys.idempotency(self._scope.root.key, self._id)

    async def _run_as_approved(self, decision: Decision) -> None:
        await self._cleared().read()
        is_due = decision is self._decision and self._state == "running" and self.ending is None
        if is_due and self._parent is not None:
            self._run()

    def _run(self) -> None:
        if self._scope.is_draining:
            return None
        if self._is_resumed:
            if outcome := self._barred_by_new_options():
                return self._give_up(outcome)
            if (
                self._cleared().checked is None
                and self._tool
                and pre_call_checks.is_due(self._scope.plan, self._tool)
            ):
                return self._check(self._hear_checked_late)
        # An earlier attempt may have changed the arguments that it was given.
        arguments, self._arguments = self._arguments, None
        try:
            arguments = self._scope.as_caller(self._bind) if arguments is None else arguments
            sub_agent = self._scope.plan.sub_agents.get(self._call.name)
            if sub_agent is not None:
                sub_agent = self._scope.as_caller(sub_agent.for_caller, self._scope.plan)
        except BaseException as error:
            # The code has changed since an earlier attempt, which may have taken effect.
            return self._give_up("unknown") if self._has_started else self._report(None, error)
        tool, scope = self._tool, self._scope
        assert tool is not None
        self._has_started, self.first_unstarted_call = True, self._decision.call + 1
        self._times.begin()
        context = self._span.attempt(self._decision.values["attempt"]) if self._span else scope.context
        if sub_agent is None:
            call = partial(tool.function, **arguments)
            self._job = Job(scope.link, scope, context, call, tool._is_async, self._report)
        else:
            self._job = job = self._caller.delegate(
                sub_agent, self._id, arguments["task"], self._report_of_sub_agent
            )
            self._sub_agent = job.child if scope.plan.tool_vars[self._call.name]["safe_to_repeat"] else None
        return None

    def _barred_by_new_options(self) -> str | None:
        """The session has the options of the code that opened it. Stricter ones of today's count too."""
        options = self._scope.plan.tool_vars.get(self._call.name)
        is_harmless = self._stored is not None and "harmless" in self._stored.get("failure", ())
        if options is None or (
            (options["safe_to_repeat"] or is_harmless or not self._has_started)
            and (self._cleared().approval is not None or not options["needs_approval"])
        ):
            return None
        return "unknown" if self._has_started and not is_harmless else "barred"

    def _give_up(self, outcome: str) -> None:
        self._scope.stop_listening(self.key)
        self._conclude(self._store(outcomes.no_result(outcome)), has_session=True)

    def _recover(self) -> None:
        scope, record = self._scope, self._stored
        if record is not None and record.get("call") == self._decision.call:
            scope.send(scope.client.answer, self._decision, "failure", record["failure"])
        else:
            self._stored = None  # It is an earlier attempt's.
            scope.send(scope.client.answer, self._decision, "lost")

    def _report_of_sub_agent(self, value: Any, error: BaseException | None) -> None:
        if isinstance(error, FullError):
            self._caller.stop(str(error))
        result, use = value or (None, None)
        self._report(result, error, use)

    def _report(self, value: Any, error: BaseException | None, use: object = None) -> None:
        scope, decision, self._job = self._scope, self._decision, None
        if error is not None:
            _log.info("tool %r failed", self._call.name, exc_info=error)
            if self._span:
                self._span.note(error)
        try:
            if error is None and type(value) in _PLAIN:
                record = outcomes.tool_success(value)
            elif error is None:
                record = scope.as_caller(outcomes.tool_success, value)
            else:
                record = scope.as_caller(outcomes.tool_failure, error)
            record["call"] = decision.call
            if use is not None:
                record["use"] = use
            if self._approval_state is not None and self._approval_state.verdict:
                approval_answers.add_to_result(record, self._approval_state.verdict)
            data = self._encode(record)
        except BaseException as problem:  # The value's classes are the user's.
            unusable = ToolError(f"the tool ran, but its result can't be shown: {outcomes.describe(problem)}")
            record = outcomes.tool_failure(unusable) | {"call": decision.call}
            data = self._encode(record)
        self._stored = record
        scope.put(scope.key, self._name, data)
        if "failure" in record:
            scope.send(scope.client.answer, decision, "failure", record["failure"])
        else:
            # A stored success is the last word, even if a timeout has just come. So no sync is waited for.
            del scope.link.listeners[self.key]
            scope.send(scope.client.answer, decision, "success")
            self._conclude(record, has_session=True)

    def _ask(self) -> None:
        scope, call = self._scope, self._call
        approval_state = self._cleared()
        if approval_state.approval is None:  # Format 1 stored it only once the daemon had asked.
            try:
                approval_state.store_approval(scope.as_caller(self._describe))
            except ToolError:
                return self._send_cancel()
        root = scope.root
        assert approval_state.approval is not None
        shown = records.decode(
            records.encode(approval_state.approval["arguments"])
        )  # The approver may change it.
        approval = Approval(self._id, root.key, call.name, shown, scope.runtime)
        if scope.approver is None:
            self._caller.note_wait()
        scope.send(root.feed.publish, approval)
        if scope.is_draining:
            return None
        if approver := scope.approver:
            self._job = scope.start_job(partial(approver, approval), is_async(approver), self._judged)
        elif not root.feed.is_watched:
            is_expected = root.host is not None and root.host.is_served(root.plan)
            level = logging.INFO if is_expected else logging.WARNING
            _log.log(level, "tool %r waits for approval %s; see Runtime.approvals()", call.name, self._id)
        return None

    def _judged(self, verdict: Any, error: BaseException | None) -> None:
        self._job = None
        if error is not None:
            _log.error("the approver failed, so %r is denied", self._call.name, exc_info=error)
        if verdict is True:
            self._scope.drive(approval_answers.approve_in_run(self._scope, self.key, self._decision))
        else:
            self._scope.send(self._scope.client.answer, self._decision, "deny")

    def _end(self, outcome: str, decision: Decision) -> None:
        del self._scope.link.listeners[self.key]
        record = self._stored
        if record is not None and record["outcome"] == outcome:
            self._conclude(record, has_session=True)
        else:
            self._scope.drive(self._explain(outcome, decision.values))

    async def _explain(self, outcome: str, values: dict[str, int]) -> None:
        if outcome == "cancelled" and not self._has_started and values["attempts"] == 0:
            outcome = "not_run"
        record = outcomes.no_result(outcome)
        if note := values.get("note"):
            for data in (await self._scope.read(self.key, records.denial_name(note))).values():
                approval_answers.add_denial_to_result(record, records.decode(data))
        elif (
            self._approval_state and self._approval_state.verdict and outcome not in ("denied", "unanswered")
        ):
            approval_answers.add_to_result(record, self._approval_state.verdict)
        self._conclude(self._store(record), has_session=True)

    def _store(self, record: Record) -> Record:
        self._scope.put(self._scope.key, self._name, self._encode(record))
        return record

    def _encode(self, record: Record) -> bytes:
        self._times.stamp(record)
        if self._approval_state and (asked := (self._approval_state.approval or {}).get("at")):
            record["asked"] = asked
        return records.encode(record)

    def _conclude(self, record: Record, is_news: bool = True, has_session: bool = False) -> None:
        scope = self._scope
        result = records.to_result(self._call, record)
        self.ending = result, record
        if scope.spans:
            scope.after_store(scope.spans.conclude_tool(self._id, result, record, is_news))
        if is_news:
            scope.publish(result)
        if self._parent is not None:
            is_plain = result.outcome == "succeeded" and "use" not in record
            fields = None if is_plain else outcomes.result_fields(record)
            scope.send(scope.client.answer, self._parent, "result", fields, self._index, 0)
        if has_session:
            has_payloads = self._is_resumed or self._approval_state or self._has_named_run
            if has_payloads or self._call.name in scope.plan.sub_agents:
                self._clean_up(record)
            scope.send(scope.client.close, self.key)
        self._caller.join()

    def _clean_up(self, record: Record) -> None:
        scope = self._scope
        if self._is_resumed or self._call.name in scope.plan.sub_agents:
            if "use" in record:
                scope.forget(_keys.sub_agent(self._id))
            elif self._has_started:
                self._caller.dismiss(self._id, scope.plan.sub_agents.get(self._call.name))
        if self._is_resumed or self._approval_state or self._has_named_run:
            scope.forget(self.key)

    def _send_cancel(self) -> None:
        self._scope.send(self._scope.client.event, self.key, "cancel")
