"""Follows one `tool_loop` session. It decides nothing: it does what the latest decision asks for."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from agentgpu import _keys
from agentgpu._link.link import Owned, Report
from agentgpu._native import Decision, Inspection
from agentgpu._runs import claims, idleness, lifecycle, outcomes, sessions
from agentgpu._runs.job_chain import JobChain
from agentgpu._runs.model_call import ModelCaller
from agentgpu._runs.plan import Plan
from agentgpu._runs.run_account import RunAccount
from agentgpu._runs.scope import Calls, Scope
from agentgpu._runs.tool_call import ToolRun
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu._tracing import switch
from agentgpu.errors import RunError
from agentgpu.result import Ending, Result, reason_for
from agentgpu.steps import Retry

_log = logging.getLogger("agentgpu")
_BUSY_STATES = ("thinking", "acting")

StartSubAgent = Callable[[Scope, str | None], None]
"""Starts a run on a task or, without one, goes on with it."""


class AgentLoop:
    def __init__(self, scope: Scope, transcript: Transcript, start: StartSubAgent) -> None:
        self._scope = scope
        self._transcript = transcript
        self._tool_calls: int = transcript.before["tool_calls"]
        self._start_sub_agent = start
        self._account = RunAccount(scope, transcript)
        self._model = ModelCaller(scope, transcript, self._account)
        self._listing: JobChain | None = None
        self._tools: Sequence[ToolRun] = ()
        self._tools_left = 0
        self._has_waited = False
        self._sub_agents: dict[str, Scope] = {}
        self._state: str | None = None
        self._forced: tuple[Ending, str] | None = None
        """An ending that the session knows nothing of."""
        self._is_recovering = self._is_reading = self._is_over = self._has_session = False

    def attach(self, heard: Sequence[Decision], taken_over: Inspection | None = None) -> None:
        """`heard` is the decision for the open or the resume, and any since."""
        scope, transcript = self._scope, self._transcript
        self._has_session = True
        if switch.is_on():
            from agentgpu._runs import tracing

            tracing.begin(scope, transcript, taken_over is not None)
        if taken_over is not None:
            values = taken_over.vars
            self._is_recovering, self._tool_calls = True, values["tool_calls"]
            self._model.repeats.restore(values["steps"] - values["turn_start"], values["last_signature"])
            self._account.can_tell = self._model.can_defer = taken_over.program == scope.plan.program
            self._model.restore()
        entries = transcript.take_entries() if transcript.stored else {}
        if entries:
            self._account.restore(entries, transcript.before if taken_over is None else taken_over.vars)
        if taken_over is not None:
            claims.refund(scope, entries, is_repeated=not heard[0].final, closes=True)
        scope.on_cancel, scope.on_failure, scope.work = self._cancel, self._abandon, self
        scope.link.on_overflow[scope] = self._check_sessions
        scope.listen(scope.key, self._hear)
        lifecycle.announce(scope, transcript, taken_over is not None)
        for decision in heard:
            if listener := scope.link.listeners.get(scope.key):
                listener[1](decision)

    def join(self) -> None:
        self._tools_left -= 1
        if self._tools_left == 0:
            for tool in self._tools:
                assert tool.ending is not None
                self._transcript.add_result(*tool.ending)
            self._tools = self._transcript.awaited = ()
            self._sub_agents.clear()
            if self._state == "acting":
                return
            if self._has_session and self._latest.final:
                self._scope.drive(self._await_closes())
            else:
                self._follow()
        elif self._has_waited:
            idleness.review(self._scope)

    def note_wait(self) -> None:
        """This loop, or a part of it, has begun to wait."""
        self._has_waited = True
        if (parent := self._scope.parent) is None:
            idleness.review(self._scope)
        elif parent.work is not None:
            parent.work.note_wait()

    def only_waits(self) -> bool:
        if self._state != "acting" or self._scope.is_cancelling:
            return self._state == "backing_off" and not self._scope.is_cancelling
        tools = self._unfinished_tools()
        return 0 < len(tools) == self._tools_left and all(tool.only_waits() for tool in tools)

    def prepare_to_idle(self) -> Calls:
        scope = self._scope
        if scope.parent is not None:
            idleness.name_run(scope, scope.key)
        calls = [call for tool in self._unfinished_tools() for call in tool.prepare_to_idle()]
        return [*calls, (scope.key, self._latest.call)] if self._state == "acting" else []

    def drain(self) -> None:
        for tool in self._tools:
            tool.drain()

    def is_at_rest(self, waits_for_model: bool) -> bool:
        is_ending = not self._has_session or self._latest.final
        if is_ending or self._model.offered or (waits_for_model and self._model.is_calling):
            return False
        tools = self._unfinished_tools()
        return len(tools) == self._tools_left and all(tool.is_at_rest(waits_for_model) for tool in tools)

    def stop(self, reason: str, ending: Ending = Ending.FAILED) -> None:
        if not self._scope.is_cancelling:
            self._forced = ending, reason
            self._scope.cancel()

    def delegate(self, plan: Plan, call_id: str, task: str, report: Report) -> "Delegation":
        child = self._scope.child(plan, _keys.sub_agent(call_id))
        self._after_sub_agent(call_id, child, partial(self._start_sub_agent, child, task))
        self._sub_agents[call_id] = child
        return Delegation(child, report)

    def dismiss(self, call_id: str, plan: Plan | None) -> None:
        """The loop waits for this as for a tool, since nothing would find the sub-agent once it moves on."""
        scope = self._scope

        def sweep() -> None:
            child = scope.child(plan or scope.plan, _keys.sub_agent(call_id))
            child.feed.on_end.append(partial(scope.link.post, scope, self.join))
            Delegation(child, None).cancel()
            scope.link.do(child, self._start_sub_agent, child, None)

        self._tools_left += 1
        self._after_sub_agent(call_id, scope, sweep)

    def _after_sub_agent(self, call_id: str, owner: Scope, action: Callable[[], None]) -> None:
        """Two scopes of one key would take each other's decisions."""
        post = partial(self._scope.link.post, owner, action)
        if (earlier := self._sub_agents.get(call_id)) is not None and earlier.feed.outcome is None:
            earlier.feed.on_end.append(post)
        else:
            post()

    def _cancel(self) -> None:
        # It overtakes what waits for the store, since the program may be about to end.
        scope = self._scope
        scope.link.send_now(scope.client.event, scope.key, "cancel", None, scope.run)

    def _unfinished_tools(self) -> list[ToolRun]:
        return [tool for tool in self._tools if tool.ending is None]

    def _abandon(self) -> list[Owned]:
        self._account.leave()
        self._model.stop()
        if self._listing is not None:
            self._listing.cancel()
        for tool in self._tools:
            tool.abandon()
        return [(tool.key, 0, tool.first_unstarted_call) for tool in self._tools]

    def _check_sessions(self) -> None:
        scope = self._scope
        if self._has_session and not self._is_over:
            scope.send(scope.client.inspect, scope.key, sessions.CHECK_TAG)
        if self._model.claimant is not None:
            self._model.claimant.check_session()
        for tool in self._tools:
            tool.check_session()

    def _hear(self, decision: Decision) -> None:
        status, state = decision.status, decision.state
        if state is None:
            return self._lose_session(decision)
        if call := decision.tag:
            if call == sessions.CHECK_TAG:
                return None if decision.run == self._scope.run else self._lose_session(decision)
            self._model.hear_verdict(call, status == "applied")
        if status not in ("applied", "timer") or (state == self._state and not decision.call):
            return None
        if decision.elsewhere:
            self._scope.run = 0
            raise RunError(f"another process has taken over the run {self._scope.key!r}")
        self._latest = decision
        self._state = state
        if self._has_waited:
            idleness.wake(self._scope)
        if self._model.is_busy:
            self._model.stop(state == "thinking")
        return self._follow()

    def _lose_session(self, decision: Decision) -> None:
        if decision.reason not in (None, "no such session"):
            raise RunError(f"the daemon refused an event of the run {self._scope.key!r}: {decision.reason}")
        if self._has_session:
            self._has_session, self._state = False, None
            self._forced = self._forced or (Ending.CANCELLED, "another client closed the run's session")
            self._model.stop()
            self._follow()

    def _follow(self) -> None:
        state, transcript = self._state, self._transcript
        is_final = state not in _BUSY_STATES and (not self._has_session or self._latest.final)
        if self._is_reading or self._is_over or (self._scope.is_cancelling and not is_final):
            return None
        # Whatever comes next, every tool call first gets its one result.
        if transcript.awaited:
            if self._tools:
                return self._cancel_tools()
            if state == "acting" and self._scope.is_draining:
                return None
            return self._list_tools() if self._scope.plan.toolsets else self._start_tools()
        self._is_recovering = False
        if self._scope.is_draining and state in ("thinking", "reserving"):
            return None
        if state == "thinking" or is_final:
            values = self._latest.values if self._has_session else transcript.totals(self._tool_calls)
            if values.get("messages", 0) > transcript.seen:
                return self._scope.drive(self._read_messages(values["messages"]))
            if is_final:
                return self._finish(values)
            if self._account.caller is not None and self._account.has_spent_a_callers_budget():
                return self.stop("its caller's shared budget has too little left", Ending.OUT_OF_BUDGET)
            return self._model.call(self._latest, values)
        if state == "reserving":
            return self._model.reserve(self._latest)
        if state == "backing_off":
            self._model.has_deltas = False
            if self._scope.spans:
                self._scope.spans.back_off(self._model.error)
            if not self._model.cause:
                self._model.note_failure(self._failure())
            self._scope.publish(Retry(None, self._failure()))
            self.note_wait()
        return None

    async def _await_closes(self) -> None:
        """Once the end is stored, nobody looks for the tool calls' sessions. So they must be gone first."""
        await sessions.inspect(self._scope)
        self._scope.listen(self._scope.key, self._hear)
        self._follow()

    async def _read_messages(self, last: int) -> None:
        scope, transcript = self._scope, self._transcript
        self._is_reading = True
        names = map(records.message_name, range(transcript.seen + 1, last + 1))
        transcript.stored |= await scope.read(scope.key, *names)
        self._is_reading = False
        for message in transcript.add_messages(last):
            scope.publish(message)
        self._follow()

    def _list_tools(self) -> None:
        """For calls that another process was given."""
        if self._state != "acting":
            if self._listing is not None:
                self._listing.cancel()
            self._listing = None
            self._start_tools()
        elif self._listing is None:
            self._listing = JobChain(self._scope, self._model.list_tools(), self._hear_listed)
            self._listing.start(self._scope.plan.loop_vars["model_timeout_ms"])

    def _hear_listed(self, _: Any, error: BaseException | None) -> None:
        self._listing = None
        if error is not None:
            raise RunError(
                f"the run {self._scope.key!r} can't go on without its tools: {outcomes.describe(error)}"
            )
        self._follow()

    def _start_tools(self) -> None:
        scope, transcript = self._scope, self._transcript
        parent = self._latest if self._state == "acting" else None
        reply_id, step = records.reply_id(transcript.last_reply, scope.run), transcript.steps
        tools: list[ToolRun] = []
        for call in transcript.awaited:
            tools.append(ToolRun(scope, self, call, reply_id, step, len(tools)))
        self._tools = tools
        self._tools_left = len(tools)
        if parent is not None and not self._is_recovering:
            self._tool_calls += len(tools)
        # After a salvage, the store may have results and the daemon sessions of a reply that is played again.
        if self._is_recovering or self._model.has_replayed:
            for tool in tools:
                scope.drive(tool.resume(parent, transcript))
        else:
            for tool in tools:
                tool.open(parent)

    def _cancel_tools(self) -> None:
        for tool in self._tools:
            tool.cancel()

    def _failure(self) -> str:
        return self._model.cause or "no reply came in time"

    def _finish(self, values: dict[str, int]) -> None:
        scope, transcript = self._scope, self._transcript
        if self._state == "faulted":
            raise RunError(f"the session of the run {scope.key!r} faulted: {self._latest.reason}")
        self._is_over = True
        if self._forced is not None and self._state in (None, "cancelled"):
            ending, reason = self._forced
        else:
            ending = Ending(self._state or "")
            reason = "" if ending is Ending.DONE else reason_for(ending, values, self._failure())
            if ending is Ending.OUT_OF_BUDGET:
                reason = self._model.denial or reason
            if ending is Ending.FAILED and self._model.is_preparing:
                reason = f"preparing the request failed on attempt {values['attempts']}: {self._failure()}"
            if self._model.cause and ending.startswith("out_of"):
                reason += f"; the last attempt had failed: {self._failure()}"
        if ending is Ending.FAILED:
            self._model.times.fail(self._failure())
            _log.warning("the run %r failed: %r", scope.key, reason)
        if self._model.offered or transcript.stored:
            self._account.can_tell = False
            self._model.count_unused_replies()
        self._account.close()
        end: Record = values | {"ending": ending.value, "reason": reason, "by": scope.token}
        if transcript.is_chat:
            end["began"] = transcript.began_ms
        self._model.times.stamp_end(end)
        transcript.end_turn(end := transcript.with_spent(end))
        if scope.parent is not None:
            scope.use_without_entries = transcript.use_without_entries()
        result = transcript.result(self._model.error if ending is Ending.FAILED else None)
        scope.listen(scope.key, partial(self._hear_closed, result))
        lifecycle.store_end(scope, transcript, self._account, end, result)

    def _hear_closed(self, result: Result, decision: Decision) -> None:
        if decision.tag != sessions.CLOSE_TAG:
            return
        scope = self._scope
        scope.run = 0
        if self._model.claimant is not None:
            self._model.claimant.after_release(partial(scope.end, result))
        else:
            scope.end(result)


class Delegation:
    """A sub-agent's run, as the job of its tool call."""

    def __init__(self, child: Scope, report: Report | None) -> None:
        self.child = child
        self._report = report
        child.link.owners[child] = None
        child.feed.on_end.append(self._ended)

    def cancel(self) -> None:
        self._report = None
        self.child.is_kept = False
        self.child.cancel()

    def abandon(self) -> None:
        self._report = None
        self.child.fail(RunError("the run that this one works for has stopped"))

    def _ended(self) -> None:
        child, outcome = self.child, self.child.feed.outcome
        if self._report is None or child.parent is None or child.link.error is not None:
            return
        if isinstance(outcome, BaseException):
            child.link.do(child.parent, self._report, None, outcome)
        else:
            child.link.do(child.parent, self._report, (outcome, child.use_without_entries), None)
