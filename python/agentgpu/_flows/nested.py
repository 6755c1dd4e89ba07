"""A run of an agent or a flow inside a flow. It is a step, and goes on from where it was after a crash."""

import copy
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from typing import Any

from agentgpu import _keys
from agentgpu._flows import identity
from agentgpu._flows.calls import Spec
from agentgpu._flows.plan import FlowPlan
from agentgpu._flows.step_run import PASSING_ERRORS, Flow, StepRun
from agentgpu._link.link import Owned
from agentgpu._runs.plan import Plan
from agentgpu._runs.scope import Calls, Scope
from agentgpu._runs.start import Start
from agentgpu._storage import records
from agentgpu._storage.flow_log import RUN
from agentgpu._storage.records import Record
from agentgpu._units import NO_LIMIT
from agentgpu.errors import ClosedError
from agentgpu.messages import UserMessage
from agentgpu.result import Ending, Result, Usage

# Its own calls are given up if they keep killing the process.
_SETTINGS = {"safe_to_repeat": 1, "timeout_ms": NO_LIMIT, "max_attempts": 1, "max_losses": NO_LIMIT}


def spec_of(start: Start, key: str | None, run_with_key: Callable[[], Any]) -> Spec:
    """A run with a key is one in its own right, which the step only waits for."""
    plan, first = start.plan, records.decode(start.data)
    what = identity.as_text({name: first.get(name) for name in ("messages", "flow", "context")})
    prompt = next((one.text for one in reversed(start.messages) if isinstance(one, UserMessage)), "")
    spec = Spec(plan.name, identity.digest(plan.name, what, key or ""), {"task": identity.cut(prompt)})
    spec.settings, spec.dump, spec.load = _SETTINGS, partial(_dump, plan), partial(_load, plan)
    if key is None:
        spec.kind, spec.nested = RUN, start
    else:
        spec.call, spec.awaits, spec.awaits_run = lambda _: run_with_key(), True, True
    return spec


def _dump(plan: Plan, result: Result) -> Record:
    run: Record = {"ending": result.ending.value, "reason": result.reason, "usage": astuple(result.usage)}
    run |= {"key": result.key, "labels": result.labels}
    if not isinstance(plan, FlowPlan):
        return {"text": result.text, "run": run | {"messages": records.from_messages(result.messages)}}
    return (plan.dump_output(result.output) if result.ok else {"text": ""}) | {"run": run}


def _load(plan: Plan, record: Record) -> Result:
    run, output = record["run"], None
    ending, messages = Ending(run["ending"]), tuple(map(records.to_message, run.get("messages", ())))
    if ending is Ending.DONE and isinstance(plan, FlowPlan):
        output = plan.load_output(record)
    elif ending is Ending.DONE and plan.output is not None:
        output = plan.output.parse(record["text"], plan.context)
    usage = Usage(*run["usage"])
    return Result(
        ending, record["text"], run["reason"], usage, run["key"], messages, None, output, run["labels"]
    )


def dismiss(flow: Flow, call_id: str, earlier: Scope | None, then: Callable[[], None]) -> None:
    """Cancels the run of that call, if there is one, and forgets it. Two scopes of one key would clash."""
    scope = flow.scope
    if earlier is not None and earlier.feed.outcome is None:
        earlier.feed.on_end.append(partial(scope.link.post, scope, dismiss, flow, call_id, None, then))
        earlier.is_kept = False
        return earlier.cancel()
    child = scope.child(scope.plan, _keys.sub_agent(call_id))
    scope.link.owners[child] = None
    child.feed.on_end.append(partial(scope.link.post, scope, then))
    child.is_kept = False
    child.cancel()
    return scope.link.do(child, flow.start_nested, child, None)


class NestedRun(StepRun):
    _child: Scope | None = None

    @property
    def is_listed(self) -> bool:
        return True

    def close(self, result: Record, then: Callable[[], None]) -> None:
        if result["outcome"] == "succeeded":
            self._scope.forget(_keys.sub_agent(self.record["id"]))
        elif self._has_started:
            return dismiss(self._flow, self.record["id"], self._child, partial(super().close, result, then))
        return super().close(result, then)

    def abandon(self) -> Owned:
        self.has_result = True
        if self._child is not None:
            self._child.fail(ClosedError("the flow that this run works for has stopped"))
        return super().abandon()

    def drain(self) -> None:
        if self._child is not None and self._is_draining:
            self._child.drain()

    def only_waits(self) -> bool:
        work = self._child.work if self._child else None
        return not self.has_result and work is not None and work.only_waits()

    def prepare_to_idle(self) -> Calls:
        assert self._child is not None and self._child.work is not None
        return [*self._child.work.prepare_to_idle(), *super().prepare_to_idle()]

    def is_at_rest(self, waits_for_model: bool) -> bool:
        if self._child is None:
            return super().is_at_rest(waits_for_model)
        return not self.has_result and self._child.is_at_rest(waits_for_model)

    def _run(self) -> None:
        scope, start = self._scope, self._spec.nested
        if self._is_draining:
            return None
        plan = copy.copy(start.plan)
        try:
            plan.share_limits_of(scope.plan)
        except ValueError as error:
            return self._conclude(self._failure_of(error))
        self._has_started, self._first_unstarted_call = True, self._decision.call + 1
        self._times.begin()
        self._child = child = scope.child(plan, _keys.sub_agent(self.record["id"]))
        child.context = self._attempt_context(None)
        scope.link.owners[child] = None
        child.feed.on_end.append(partial(scope.link.do, scope, self._hear_ended, child))
        return scope.link.post(child, self._flow.start_nested, child, start)

    def _conclude(self, result: Record) -> None:
        """A retry would be a new run, with new idempotency keys. So even a safe tool rules that out."""
        transcript = self._child and self._child.transcript
        is_done = result.get("run", {}).get("ending") == Ending.DONE
        if transcript and transcript.has_only_called_models and not is_done:
            result["harmless"] = True
        super()._conclude(result)

    def _hear_ended(self, child: Scope) -> None:
        outcome = child.feed.outcome
        if self.has_result or child.link.error is not None:
            return None
        if isinstance(outcome, PASSING_ERRORS):
            return self._scope.fail(outcome)
        if isinstance(outcome, BaseException):
            return self._conclude(self._failure_of(outcome))
        return self._report(outcome, None)
