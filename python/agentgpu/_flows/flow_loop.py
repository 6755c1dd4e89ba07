"""Follows one `flow` session: runs the function for as long as the daemon lets it, and stores its end."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from agentgpu._flows.calls import UnfitError
from agentgpu._flows.flow_steps import FlowSteps
from agentgpu._flows.function_run import FunctionRun
from agentgpu._flows.inbox import Inbox
from agentgpu._flows.plan import FlowPlan
from agentgpu._link.link import Owned
from agentgpu._native import Decision, Inspection
from agentgpu._runs import attempts, idleness, lifecycle, outcomes, sessions
from agentgpu._runs.run_account import RunAccount
from agentgpu._runs.scope import Calls, Scope
from agentgpu._runs.start import Start
from agentgpu._storage import records
from agentgpu._storage.flow_log import FlowLog
from agentgpu._storage.records import Record
from agentgpu._tracing import switch
from agentgpu.errors import ClosedError, RunError
from agentgpu.result import Ending, Result, reason_for

_log = logging.getLogger("agentgpu")


class FlowLoop:
    _output: Record | None = None
    """What the function has returned, or the `reason` why the run has failed."""
    _error: BaseException | None = None
    _final: Decision | None = None
    _latest: Decision
    _has_session = True
    _has_returned = _has_counted_loss = _is_over = False

    def __init__(
        self, scope: Scope, log: FlowLog, start_nested: Callable[[Scope, Start | None], None]
    ) -> None:
        self._scope = scope
        self._log = log
        self._account = RunAccount(scope, log)
        root = scope.root.work if scope.parent else None
        self._inbox: Inbox = root._inbox if isinstance(root, FlowLoop) else Inbox(scope, log.stored)
        self._steps = FlowSteps(self, scope, log, self._account, self._inbox, start_nested)

    def attach(self, heard: Sequence[Decision], taken_over: Inspection | None = None) -> None:
        """`heard` is the decision for the open or the resume, and any since."""
        scope, log = self._scope, self._log
        if switch.is_on():
            from agentgpu._runs import tracing

            tracing.begin(scope, log, taken_over is not None)
        if entries := log.take_entries() if log.stored else {}:
            self._account.restore(entries, log.before if taken_over is None else taken_over.vars)
        scope.on_cancel, scope.on_failure, scope.work = self._cancel, self._abandon, self
        scope.link.on_overflow[scope] = self._check_sessions
        scope.listen(scope.key, self._hear)
        if taken_over is not None:
            self._output = log.find(records.OUTPUT)
            self._steps.close_left()
        lifecycle.announce(scope, log, taken_over is not None)
        for decision in heard:
            self._hear(decision)
        if taken_over is not None and not log.open and not self._steps.is_stopped:
            self._count_loss()
        else:
            self._start_function()

    def stop(self, reason: str, ending: Ending = Ending.FAILED) -> None:
        if not self._steps.is_stopped:
            self._store_output({"reason": reason}, "deny" if ending is Ending.OUT_OF_BUDGET else "fail")

    def hear_replayed(self) -> None:
        if self._has_returned and self._output is not None and not self._steps.is_stopped:
            self._store_output(self._output, "fail" if "reason" in self._output else "finish")

    def hear_step_closed(self) -> None:
        has_ended = self._final is not None or not self._has_session
        if has_ended and self._steps.are_closed and not self._is_over:
            self._is_over = True
            self._scope.drive(self._end())

    def note_wait(self) -> None:
        self._steps.rest.note_wait()

    def only_waits(self) -> bool:
        return self._steps.rest.is_resting and self._steps.only_wait()

    def prepare_to_idle(self) -> Calls:
        scope = self._scope
        if scope.parent is not None:
            idleness.name_run(scope, scope.key)
        calls = [call for step in self._steps.open.values() for call in step.prepare_to_idle()]
        return [*calls, (scope.key, self._latest.call)]

    def drain(self) -> None:
        for step in self._steps.open.values():
            step.drain()

    def is_at_rest(self, waits_for_model: bool) -> bool:
        return self._steps.are_at_rest(waits_for_model)

    def _count_loss(self) -> None:
        """No step was under way, so the flow's own code may be what has killed its process."""
        scope, log = self._scope, self._log
        earlier = log.find(records.ATTEMPTS) or {}
        losses = 1 + (earlier["losses"] if earlier.get("at") == [log.turn, log.length] else 0)
        if losses >= attempts.LOSSES_MAX:
            return self.stop(f"its process stopped between the same two steps, {losses} times in a row")
        self._has_counted_loss = True
        scope.put(
            scope.key, records.ATTEMPTS, records.encode({"at": (log.turn, log.length), "losses": losses})
        )
        return scope.send(self._start_function)

    def _start_function(self) -> None:
        scope, plan, steps = self._scope, self._scope.plan, self._steps
        if steps.is_stopped:
            return
        assert isinstance(plan, FlowPlan)
        function = scope.as_caller(plan.bind, scope.key, self._log.arguments)
        steps.begin(run := FunctionRun(scope, steps, self._hear_returned))
        run.start(function, plan.is_async, plan.is_ordered)

    def _hear_returned(self, value: Any, error: BaseException | None) -> None:
        plan, steps = self._scope.plan, self._steps
        assert isinstance(plan, FlowPlan) and steps.function is not None
        if steps.function.is_unwinding:
            self._scope.fail(ClosedError(f"the task of the flow {self._scope.key!r} was cancelled"))
            return
        if isinstance(error, UnfitError):
            raise error
        if error is None:
            try:
                self._output = self._scope.as_caller(plan.dump_output, value)
                records.encode(self._output)
            except Exception as problem:
                error = problem
        if error is not None:
            self._error, self._output = error, {"reason": f"the flow raised {outcomes.describe(error)}"}
        self._has_returned = True
        if steps.replay is None:
            self.hear_replayed()
        else:
            steps.replay.note_return(error)

    def _store_output(self, output: Record, event: str) -> None:
        scope, self._output = self._scope, output
        self._steps.halt()
        scope.put(scope.key, records.OUTPUT, records.encode(output))
        scope.send(scope.client.event, scope.key, event, None, scope.run)

    def _cancel(self) -> None:
        # It overtakes what waits for the store, since the program may be about to end.
        scope = self._scope
        self._steps.halt()
        scope.link.send_now(scope.client.event, scope.key, "cancel", None, scope.run)

    def _abandon(self) -> list[Owned]:
        if self._has_counted_loss:  # This process lives, as it does if the code has changed.
            self._scope.put_on_leaving(records.ATTEMPTS, b"{}")
        self._account.leave()
        self._steps.halt()
        return [step.abandon() for step in list(self._steps.open.values())]

    def _check_sessions(self) -> None:
        scope = self._scope
        if self._has_session and not self._is_over:
            scope.send(scope.client.inspect, scope.key, sessions.CHECK_TAG)
        for step in self._steps.open.values():
            step.check_session()

    def _hear(self, decision: Decision) -> None:
        scope, is_check = self._scope, decision.tag == sessions.CHECK_TAG
        if self._final is not None or not self._has_session:
            return None
        if decision.state is None or (is_check and decision.run != scope.run):
            if decision.reason not in (None, "no such session"):
                raise RunError(f"the daemon refused an event of the run {scope.key!r}: {decision.reason}")
            self._has_session = False
            return self._steps.wind_up()
        if decision.status not in ("applied", "timer") or is_check:
            return None
        if decision.final:
            self._final = decision
            return self._steps.wind_up()
        if decision.elsewhere:
            scope.run = 0
            raise RunError(f"another process has taken over the run {scope.key!r}")
        if decision.call:
            self._latest = decision
            self._steps.rest.note_activity()
            if scope.parent is None and (last := decision.values["messages"]):
                self._inbox.hear(last, self.note_wait)
        return None if decision.notice else self._steps.hear_admitted(decision.tag)

    def _ending(self, values: dict[str, int]) -> tuple[Ending, Record]:
        if (final := self._final) is None:
            return Ending.CANCELLED, {"reason": "another client closed the run's session"}
        if final.state == "faulted":
            raise RunError(f"the session of the run {self._scope.key!r} faulted: {final.reason}")
        ending = Ending(final.state or "")
        if ending not in (Ending.DONE, Ending.FAILED, Ending.OUT_OF_BUDGET):
            return ending, {"reason": reason_for(ending, values)}
        if self._output is None or ("reason" in self._output) == (ending is Ending.DONE):
            return Ending.FAILED, {"reason": "another client ended the run's session"}
        return ending, self._output

    async def _end(self) -> None:
        scope, log = self._scope, self._log
        values = log.totals(0) if self._final is None else self._final.values
        ending, output = self._ending(values)
        if log.length:  # Once the end is stored, nobody looks for the steps' sessions.
            await sessions.inspect(scope)
        if ending is Ending.FAILED:
            _log.warning("the run %r failed: %r", scope.key, output["reason"], exc_info=self._error)
        self._account.close()
        end: Record = values | {
            "ending": ending.value,
            "reason": "",
            "by": scope.token,
            "at": scope.link.clock.date_ms(),
        }
        end |= {"steps": log.steps, "tool_calls": log.tool_calls, "logged": log.length} | output
        log.end_turn(end := log.with_spent(end))
        result = scope.as_caller(scope.plan.result_of, log)
        if ending is Ending.FAILED:
            result = replace(result, error=self._error)
        scope.listen(scope.key, partial(self._hear_closed, result))
        lifecycle.store_end(scope, log, self._account, end, result)

    def _hear_closed(self, result: Result, decision: Decision) -> None:
        if decision.tag != sessions.CLOSE_TAG:
            return
        scope = self._scope
        scope.run = 0
        if (claimant := self._steps.last_claimant) is not None:
            claimant.after_release(partial(scope.end, result))
        else:
            scope.end(result)
