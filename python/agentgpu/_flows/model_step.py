"""A step that calls a model: it waits for its turn at shared limits, and reports what it has used."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from agentgpu import _keys
from agentgpu._flows.step_run import StepRun
from agentgpu._native import Decision
from agentgpu._runs import attempts, outcomes
from agentgpu._runs.claims import Claimant
from agentgpu._runs.limit_sessions import Limit
from agentgpu._runs.plan import no_price
from agentgpu._runs.throttling import ModelPace, is_rate_limit
from agentgpu._spend import Invocation
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu.errors import ModelError, TryAgainError
from agentgpu.limits import Budget
from agentgpu.messages import ToolCall
from agentgpu.result import Ending
from agentgpu.steps import TextDelta


class ModelStep(StepRun):
    claimant: Claimant | None = None
    _invocation: Invocation

    def give_way(self) -> None:
        """That one must not wait for what this one holds."""
        if self.claimant is not None:
            self.claimant.release()

    def check_session(self) -> None:
        super().check_session()
        if self.claimant is not None:
            self.claimant.check_session()

    def only_waits(self) -> bool:
        return self._state != "reserving" and super().only_waits()

    def is_at_rest(self, waits_for_model: bool) -> bool:
        may_be_left = not waits_for_model and self._job is not None and "safe" in self.record
        return may_be_left or super().is_at_rest(waits_for_model)

    def _settings(self) -> dict[str, int]:
        limits = self._scope.plan.loop_vars
        settings = {"safe_to_repeat": 1, "max_losses": attempts.LOSSES_MAX - 1}
        settings |= {"timeout_ms": limits["model_timeout_ms"], "max_attempts": limits["max_attempts"]}
        settings |= {"backoff_ms": limits["backoff_ms"], **self._spec.settings}
        if self._is_limited():
            settings["reserve"] = 1
        if not settings.get("needs_approval"):
            settings.pop("needs_approval", None)
        return settings

    def _is_limited(self) -> bool:
        scope = self._scope
        may_be = scope.plan.limits.shared or self._flow.account.caller is not None or scope.budgets.slowed
        return bool(may_be and self._claimant().limits())

    def _claimant(self) -> Claimant:
        if self.claimant is None:
            model: Any = SimpleNamespace(_pace=self._spec.model or (self._spec.name, self._scope.plan.name))
            self.claimant = Claimant(self._scope, self._flow.account, self.key, ModelPace.of(model, ""))
        return self.claimant

    def _hear_resumed(self, decision: Decision) -> None:
        """The daemon has charged what a dead process held. A repeat, or an entry, takes the place of that."""
        link, key = self._scope.link, _keys.claim(self.key)
        is_repeated = not self._is_cancelling and "safe" in self.record
        if is_repeated or "metered" in self.record:
            link.send_now(link.client.event, key, "refund")
        link.send_now(link.client.close, key)
        super()._hear_resumed(decision)

    def _follow(self) -> None:
        if self._state != "reserving":
            return super()._follow()
        if self._is_draining:
            return None
        claimant, estimate = self._claimant(), self._spec.tokens
        counts_tokens = any(one.tokens_per_minute for one in self._scope.plan.rates)
        tokens = self._scope.as_caller(estimate) if estimate and counts_tokens else 0
        self._times.wait(", ".join(one.name for one in claimant.limits()))
        return claimant.claim(tokens, partial(self._hear_turn, self._decision, tokens))

    def _hear_turn(self, decision: Decision, tokens: int, denied_by: Limit | None) -> None:
        if denied_by is None:
            self._scope.send(self._scope.client.answer, decision, "grant")
        elif isinstance(denied_by, Budget):
            reason = f"the shared budget {denied_by.name!r} has too little left for another model call"
            self._flow.stop(reason, Ending.OUT_OF_BUDGET)
        else:
            cause = (
                f"it has about {tokens:,} tokens, more than the rate {denied_by.name!r} allows in a minute"
            )
            self._conclude(self._failure_of(ModelError(cause, retry=False)))

    def _run(self) -> None:
        scope, account = self._scope, self._flow.account
        if self._is_draining:
            return None
        if account.unpriced:
            return self._flow.stop(no_price(account.unpriced))
        if account.caller is not None and account.has_spent_a_callers_budget():
            return self._flow.stop("its caller's shared budget has too little left", Ending.OUT_OF_BUDGET)
        if self._is_limited() and not self._claimant().use_turn():
            return scope.send(scope.client.answer, self._decision, "defer")
        super()._run()
        if (job := self._job) is not None:
            self._invocation, job.on_late = job.invocation, self._count_late
        return None

    def _emitter(self) -> Callable[[str], None]:
        return partial(self._emit, self._decision) if self._scope.root.plan.deltas else super()._emitter()

    def _emit(self, decision: Decision, text: str) -> None:
        with self._scope.link.lock:
            if text and decision is self._decision and self._job is not None:
                self._scope.publish(TextDelta(text))

    def _shown_call(self) -> ToolCall | None:
        return None

    def _count_late(self, value: Any, invocation: Invocation) -> None:
        assert self._spec.reply is not None
        try:
            reply = self._scope.as_caller(self._spec.reply, value)
        except Exception:  # Nobody is left to tell.
            return
        self._flow.account.add_late_reply(reply, invocation)

    def _result_of(self, value: Any) -> Record:
        assert self._spec.reply is not None
        reply = self._spec.reply(value)
        self._flow.account.add_step_reply(reply, self._invocation)  # Even if it can't be stored.
        if self.claimant is not None:
            self.claimant.hear_reply(reply.input_tokens + reply.output_tokens)
        return super()._result_of(value) | {"reply": records.from_reply(reply)}

    def _answer_failure(self, failure: Record, error: BaseException) -> None:
        fields = outcomes.model_failure(error) | {"harmless": isinstance(error, TryAgainError)}
        answer = partial(self._excuse, failure, self._decision, fields)
        if is_rate_limit(error, outcomes.describe(error)):
            pause_ms = fields["retry_after_ms"] or self._scope.plan.loop_vars["backoff_ms"]
            return self._claimant().hear_rate_limit(pause_ms, answer)
        self.give_way()
        return answer(False)

    def _excuse(self, failure: Record, decision: Decision, fields: dict[str, int], is_excused: bool) -> None:
        if not self.has_result:
            self._send_failure(failure, decision, fields | {"excused": is_excused})

    def _stop_attempt(self, is_leaving: bool = False) -> None:
        is_cut_short = self._job is not None or is_leaving or self.has_result
        super()._stop_attempt(is_leaving)
        if is_cut_short:
            self.give_way()
