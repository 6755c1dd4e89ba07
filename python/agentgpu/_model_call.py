"""Carries out the `reserve` and `call_model` calls of one `tool_loop` session."""

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from agentgpu import _outcomes, _payloads
from agentgpu._desk import Desk
from agentgpu._jobs import Job
from agentgpu._native import Decision
from agentgpu.errors import RunError
from agentgpu.messages import Reply, Request

if TYPE_CHECKING:
    from agentgpu._loop import AgentLoop


class ModelCaller:
    def __init__(self, loop: "AgentLoop") -> None:
        self.offered: dict[int, Reply] = {}
        """Replies that the daemon has yet to accept, by their call, which is also their event's tag."""
        self.error: BaseException | None = None
        """Of the last attempt, unless that timed out."""
        self._loop: AgentLoop = weakref.proxy(loop)  # So that a run is freed as soon as it is dropped.
        self._link = loop.link
        self._budget = loop.plan.limits.shared
        self._decision: Decision | None = None
        self._job: Job | None = None
        self._ticket = self._reserved = 0

    def stop(self, keeps_ticket: bool = False) -> None:
        """The daemon has moved on from whatever is under way."""
        self._decision = None
        if self._job is not None:
            self._job.cancel()
            self._job = None
            keeps_ticket = False
        if self._ticket and not keeps_ticket:
            assert self._budget is not None
            Desk.of(self._link, self._budget).give_back(self._ticket, self._reserved)
            self._ticket = self._reserved = 0

    def reserve(self, decision: Decision) -> None:
        if self._budget is None:
            return self._loop.fail(
                RunError(f"the run {self._loop.key!r} needs the budget that it began with")
            )
        self._decision = decision
        desk = Desk.of(self._link, self._budget)
        return desk.reserve(decision.values["amount"], partial(self._relay_reservation, decision))

    def call(self, decision: Decision) -> None:
        loop, values = self._loop, decision.values
        plan, transcript = loop.plan, loop.transcript
        if values["messages"] > transcript.seen:
            for message in transcript.add_messages(values["messages"]):
                loop.feed.publish(message)
        self.error = None
        if decision.redelivered:
            return self._recover(decision)
        request = Request(
            plan.instructions,
            tuple(transcript.messages),
            plan.schemas,
            values["wrap_up"] != 0,
            values["attempt"],
            plan.limits.model_timeout,
        )
        self._decision = decision
        call = partial(plan.model, request)
        self._job = Job(self._link, loop.context, call, plan.model_is_async, self._report)
        return None

    def _relay_reservation(self, call: Decision, answer: Decision) -> None:
        if answer.status == "refused":
            return self._loop.fail(RunError(f"the daemon refused the shared budget: {answer.reason}"))
        assert self._budget is not None
        ticket, amount = answer.values["ticket"], call.values["amount"]
        if call is not self._decision:
            return Desk.of(self._link, self._budget).give_back(ticket, amount)
        self._ticket, self._reserved = ticket, amount
        fields = {"granted": ticket, "left": answer.values["left"]}
        return self._link.send(self._link.client.answer, call, "reservation", fields, 0, 0)

    def _recover(self, decision: Decision) -> None:
        """A reply that was stored just before the crash is not asked for again."""
        transcript = self._loop.transcript
        record = transcript.find(_payloads.reply_name(transcript.steps + 1))
        if record is None or record["call"] != decision.call:
            return self._link.send(self._link.client.answer, decision, "lost", None, 0, 0)
        reply = _payloads.to_reply(record)
        # Its reservation is left to lapse. It may be settled, and a second time would free another run's.
        return self._offer(decision, reply, self._fields_of(reply))

    def _report(self, value: Any, error: BaseException | None) -> None:
        decision, transcript = self._decision, self._loop.transcript
        assert decision is not None
        self._job = None
        if error is not None:
            return self._report_failure(decision, error)
        try:
            reply = _outcomes.as_reply(value, len(transcript.messages))
            record = _payloads.from_reply(reply)
            record["call"], record["seen"] = decision.call, transcript.seen
            data, fields = _payloads.encode(record), self._fields_of(reply)
        except Exception as problem:
            return self._report_failure(decision, problem)
        self._link.put(transcript.key, _payloads.reply_name(transcript.steps + 1), data)
        return self._offer(decision, reply, fields)

    def _report_failure(self, decision: Decision, error: BaseException) -> None:
        self.error = error
        self._link.send(self._link.client.answer, decision, "failure", _outcomes.model_failure(error), 0, 0)

    def _fields_of(self, reply: Reply) -> dict[str, int]:
        return _outcomes.reply_fields(reply, self._loop.plan.signature(reply.tool_calls))

    def _offer(self, decision: Decision, reply: Reply, fields: dict[str, int]) -> None:
        self.offered[decision.call] = reply
        budget = self._budget
        if budget is None:
            return self._answer(decision, fields)
        # The charge comes first: a crash between the two then repeats it, and never loses it.
        desk = Desk.of(self._link, budget)
        used = fields.get("cost", 0) if budget.tokens is None else fields["tokens"]
        desk.settle(self._ticket, self._reserved, used)
        self._ticket = self._reserved = 0
        return desk.after_settling(partial(self._answer, decision, fields))

    def _answer(self, decision: Decision, fields: dict[str, int]) -> None:
        self._link.send(self._link.client.answer, decision, "reply", fields, 0, decision.call)
