"""Carries out the `reserve` and `call_model` calls of one `tool_loop` session."""

from functools import partial
from typing import Any

from agentgpu._link.jobs import Job
from agentgpu._native import Decision
from agentgpu._runs import outcomes
from agentgpu._runs.scope import Scope
from agentgpu._runs.shared_budget import SharedBudget
from agentgpu._storage import records, requests
from agentgpu._storage.records import Record
from agentgpu._storage.requests import Answer
from agentgpu._storage.transcript import Transcript
from agentgpu._units import NO_LIMIT
from agentgpu.errors import RunError
from agentgpu.messages import Reply, Request


class ModelCaller:
    def __init__(self, scope: Scope, transcript: Transcript) -> None:
        self.offered: dict[int, tuple[Reply, Record]] = {}
        """Replies that the daemon has yet to accept, by their call, which is also their event's tag."""
        self.error: BaseException | None = None
        """Of the last attempt, unless that timed out."""
        self.is_busy = self._is_shared = scope.plan.limits.shared is not None
        """It may have something to stop."""
        self.has_charged = False
        self.has_replayed = False
        """The last reply came from the store."""
        self._scope = scope
        self._transcript = transcript
        self._budget = scope.plan.limits.shared
        self._shared: SharedBudget | None = None
        self._decision: Decision | None = None
        self._job: Job | None = None
        self._ticket = self._reserved = 0

    def shared_budget(self) -> SharedBudget:
        """A run declares its total only once, so it doesn't undo a later run's."""
        assert self._budget is not None
        if self._shared is None or self._shared.is_broken:
            self._shared = self._scope.budgets.get(self._budget)
        return self._shared

    def stop(self, keeps_ticket: bool = False) -> None:
        """The daemon has moved on from whatever is under way."""
        self._decision = None
        if self._job is not None:
            self._job.cancel()
            self._job = None
            keeps_ticket = False
        if self._ticket and not keeps_ticket:
            self._settle(self._ticket, self._reserved)
            self._ticket = self._reserved = 0

    def reserve(self, decision: Decision) -> None:
        scope = self._scope
        if self._budget is None:
            raise RunError(f"the run {scope.key!r} needs the budget that it began with")
        self._decision = decision
        relay = partial(self._relay_reservation, decision)
        self.shared_budget().reserve(scope, decision.values["amount"], relay)

    def call(self, decision: Decision, values: dict[str, int]) -> None:
        scope, transcript = self._scope, self._transcript
        plan = scope.plan
        self.error = None
        self.has_replayed = False
        if transcript.stored and self._offer_stored(decision):
            self.has_replayed = True
            return
        if decision.redelivered:
            scope.send(scope.client.answer, decision, "lost", None, 0, 0)
            return
        request = Request(
            plan.instructions,
            tuple(transcript.messages),
            plan.schemas,
            values["wrap_up"] != 0,
            values["attempt"],
            plan.limits.model_timeout,
        )
        self._decision, self.is_busy = decision, True
        self._job = Job(
            scope.link, scope, scope.context, partial(plan.model, request), plan.model_is_async, self._report
        )

    def _relay_reservation(self, call: Decision, answer: Decision) -> None:
        if answer.status == "refused":
            raise RunError(f"the daemon refused the shared budget: {answer.reason}")
        ticket, amount = answer.values["ticket"], call.values["amount"]
        if call is not self._decision:
            return self._settle(ticket, amount)
        self._ticket, self._reserved = ticket, amount
        fields = {"granted": ticket, "left": answer.values["left"]}
        return self._scope.send(self._scope.client.answer, call, "reservation", fields, 0, 0)

    def _offer_stored(self, decision: Decision) -> bool:
        """No reply is paid for again: one from just before a crash, or one that a salvaged journal lacks."""
        scope, transcript = self._scope, self._transcript
        record = transcript.stored_reply(transcript.steps + 1)
        transcript.stored.pop(records.reply_name(transcript.steps + 1), None)
        if record is None or record["seen"] < transcript.seen:
            return False
        if record["seen"] > transcript.seen:
            transcript.add_messages(record["seen"])
            scope.send(scope.client.event, scope.key, "message", {"number": record["seen"]}, scope.run)
        reply = records.to_reply(record)
        self._offer(
            decision, reply, record, outcomes.reply_fields(reply, scope.plan.signature(reply.tool_calls))
        )
        return True

    def _report(self, value: Any, error: BaseException | None) -> None:
        decision, scope, transcript = self._decision, self._scope, self._transcript
        assert decision is not None
        self._job, self.is_busy = None, self._is_shared
        if error is not None:
            return self._report_failure(decision, error)
        try:
            reply = outcomes.as_reply(value, len(transcript.messages))
            fields = outcomes.reply_fields(reply, scope.plan.signature(reply.tool_calls))
            record = records.from_reply(reply)
            record["id"], record["seen"] = f"{scope.token}-{decision.call}", transcript.seen
            if transcript.turn:
                record["turn"] = transcript.turn
            data = records.encode(record)
        except BaseException as problem:  # The reply's classes may be the user's.
            return self._report_failure(decision, problem)
        scope.put(scope.key, records.reply_name(transcript.steps + 1), data)
        return self._offer(decision, reply, record, fields)

    def _report_failure(self, decision: Decision, error: BaseException) -> None:
        self.error = error
        self._scope.send(self._scope.client.answer, decision, "failure", outcomes.model_failure(error), 0, 0)

    def _offer(self, decision: Decision, reply: Reply, record: Record, fields: dict[str, int]) -> None:
        scope = self._scope
        self.offered[decision.call] = reply, record
        if self._budget is not None:
            used = fields.get("cost", 0) if self._budget.tokens is None else fields["tokens"]
            self._charge(records.reply_id(record, scope.run), min(used, NO_LIMIT))
        scope.send(scope.client.answer, decision, "reply", fields, 0, decision.call)

    def _charge(self, reply_id: str, used: int) -> None:
        """The reservation of a process that died is left to lapse. To free it twice would free another's."""
        scope = self._scope
        assert scope.plan.budget_key is not None
        answers: list[Answer] = []
        charge = requests.charge(scope.key, records.receipt_name(reply_id), scope.plan.budget_key, used)
        scope.request_of_daemon(charge, answers)
        self.has_charged = True
        ticket, amount, self._ticket, self._reserved = self._ticket, self._reserved, 0, 0

        def settle() -> None:
            self._settle(ticket, amount, answers[0][-1] if answers else 0)

        # As the link's, since it is due even if the run has failed.
        scope.link.stores.filling.held.append((scope.link, settle, ()))

    def _settle(self, ticket: int, amount: int, total: int = 0) -> None:
        self.shared_budget().settle(ticket, amount, total)
