"""Carries out the `reserve` and `call_model` calls of one `tool_loop` session."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from agentgpu import _tokens
from agentgpu._link.jobs import Job
from agentgpu._native import Decision
from agentgpu._runs import attempts, outcomes
from agentgpu._runs.claims import Claimant
from agentgpu._runs.job_chain import Calls, JobChain
from agentgpu._runs.limit_sessions import Limit
from agentgpu._runs.output import InvalidAnswerError
from agentgpu._runs.plan import no_price
from agentgpu._runs.repeats import Repeats
from agentgpu._runs.run_account import RunAccount
from agentgpu._runs.scope import Scope
from agentgpu._runs.step_times import NO_TIMES, StepTimes
from agentgpu._runs.throttling import is_rate_limit
from agentgpu._spend import Spend
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu.errors import InvalidError, ModelError
from agentgpu.limits import Budget
from agentgpu.messages import Message, Reply, Request, UserMessage
from agentgpu.steps import Retry, TextDelta

_CORRECTION = "That answer can't be used: {}\nAnswer again, with only JSON that matches the schema."
_DEFERRED = object()


class ModelCaller:
    """A call that must wait for shared limits does so in `reserving`, after its hooks have run."""

    can_defer = True
    """The session's preset is this release's. If not, a claim comes before the hooks, and a 429 counts."""
    denial = ""
    """Why a shared budget has ended the run."""
    claimant: Claimant | None = None
    cause = ""
    """Why the last attempt failed, perhaps in another process."""
    _losses = 0
    _prepared: Request | None = None
    """Of a call that was deferred."""
    _prepared_to_wrap_up = False
    _too_large: ModelError | None = None

    def __init__(self, scope: Scope, transcript: Transcript, account: RunAccount) -> None:
        plan = scope.plan
        self.offered: dict[int, tuple[Reply, Record, dict[str, int], object]] = {}
        """Replies that the daemon has yet to accept, by their call, which is also their event's tag."""
        self.error: BaseException | None = None
        """Of the last attempt, unless that timed out."""
        self.is_preparing = False
        """The last attempt is, or ended, in a hook or a listing of tools, before the model was called."""
        self.has_replayed = False
        """The last reply came from the store."""
        self.has_deltas = False
        """Some were published, and neither their reply nor a retry has been."""
        self.repeats = Repeats(transcript.messages, plan.polling)
        self.times = StepTimes(scope.link.clock) if scope.link.own_store is None else NO_TIMES
        self.is_busy = False
        """It may have something to stop."""
        self._scope = scope
        self._transcript = transcript
        self._account = account
        self._decision: Decision | None = None
        self._job: Job | JobChain | None = None
        self._is_limited = bool(plan.limits.shared) or account.caller is not None
        self._instructions: str | None = None
        self._rejection: Record | None = None
        self._is_plain = not (
            plan.toolsets or plan.instruct or plan.before_model or plan.output or plan.deltas
        )

    @property
    def is_calling(self) -> bool:
        return self._job is not None

    def stop(self, keeps_claim: bool = False) -> None:
        """The daemon has moved on from whatever is under way."""
        self._decision = None
        if (job := self._job) is not None:
            job.on_late = self._account.add_late_reply
            job.cancel()
            self._job, keeps_claim = None, False
            self._account.end_model_call()
            self._account.tell()
        if not keeps_claim and self.claimant is not None:
            self.claimant.release()

    def reserve(self, decision: Decision) -> None:
        scope, claimant = self._scope, self._claimant()
        self._decision = decision
        if scope.spans:
            scope.spans.await_limits()
        self.times.wait(", ".join(one.name for one in claimant.limits()))
        if self.can_defer and self._prepared is None and self._has_hooks():
            return claimant.look(partial(self._answer_reservation, decision, 0))
        tokens = self._estimate() if any(one.tokens_per_minute for one in scope.plan.rates) else 0
        return claimant.claim(tokens, partial(self._answer_reservation, decision, tokens))

    def call(self, decision: Decision, values: dict[str, int]) -> None:
        scope, transcript, account = self._scope, self._transcript, self._account
        plan = scope.plan
        self.error, self.cause = None, ""
        self.has_replayed = self.is_preparing = False
        if transcript.stored and self._offer_stored(decision):
            self.has_replayed = True
            return None
        if decision.redelivered:
            return self._report_loss(decision)
        if account.unpriced:
            return self._report_failure(decision, InvalidError(no_price(account.unpriced)))
        if self._too_large is not None:
            self.is_preparing = True
            return self._report_failure(decision, self._too_large)
        request = Request(
            plan.instructions,
            tuple(transcript.messages),
            plan.schemas,
            values["wrap_up"] != 0,
            values["attempt"],
            plan.limits.model_timeout,
            None,
            plan.context,
        )
        self._decision, self.is_busy = decision, True
        self.times.begin()
        if self._is_plain:
            if (self._is_limited or scope.budgets.slowed) and not self._may_send():
                return scope.send(scope.client.answer, decision, "defer", None, 0, 0)
            account.is_in_model_call = True
            call = partial(plan.model, request)
            context = scope.spans.call_model(plan, request) if scope.spans else scope.context
            self._job = Job(scope.link, scope, context, call, plan.model_is_async, self._report)
            return None
        self.void_deltas("the run's time ran out")
        self._job = chain = JobChain(scope, self._prepare_and_call(decision, request), self._report)
        return chain.start()

    def hear_verdict(self, call: int, is_accepted: bool) -> None:
        """The daemon's, on the reply that was offered for that call."""
        reply, record, fields, calls = self.offered.pop(call)
        if is_accepted:
            if self._scope.spans:
                self._scope.spans.accept_reply(self._scope.plan, reply)
            self._transcript.add_reply(reply, record)
            self.repeats.add(calls, fields["signature"])
            self.has_deltas, self._losses = False, 0
            self.times.clear()
            self._scope.publish(reply)
        elif "entered" in record:
            self._account.give_back(fields)
        else:
            self._account.add(record["id"], self._account.spend_of(reply))

    def restore(self) -> None:
        if (record := attempts.find(self._transcript)) is not None:
            self._losses, self.cause = record["losses"], record["cause"]
            self.times.restore(record)

    def note_failure(self, cause: str) -> None:
        self.cause = cause
        self.times.fail(cause)
        attempts.store(self._scope, self._transcript, self.times, self._losses, cause)

    def count_unused_replies(self) -> None:
        """At the run's end."""
        for call in list(self.offered):
            self.hear_verdict(call, is_accepted=False)
        if self._transcript.stored:
            self._count_stored_reply()

    def void_deltas(self, cause: str) -> None:
        if self.has_deltas:
            self.has_deltas = False
            self._scope.publish(Retry(None, cause))

    def _count_stored_reply(self) -> Record | None:
        """One that a process stored just before it died was paid for, whether or not it is used."""
        scope, transcript = self._scope, self._transcript
        record = transcript.stored_reply(transcript.steps + 1)
        name = records.reply_name(transcript.steps + 1)
        transcript.stored.pop(name, None)
        if record is not None and "entered" not in record:
            self._account.add(records.reply_id(record, scope.run), Spend(*record["use"]))
            record["entered"] = True
            scope.put(scope.key, name, records.encode(record))
        return record

    def list_tools(self) -> Calls[None]:
        listed = []
        for toolset in self._scope.plan.toolsets:
            listed += yield toolset._list, True
        self._scope.plan = plan = self._scope.plan.with_listed(listed)
        self.repeats.polling = plan.polling

    def _prepare_and_call(self, decision: Decision, request: Request) -> Calls[Any]:
        prepared, self._prepared = self._prepared, None
        if prepared is None or self._prepared_to_wrap_up != request.wrap_up:
            self._prepared_to_wrap_up = request.wrap_up
            prepared = yield from self._prepare(request)
        is_leaving = self._scope.is_draining and self.can_defer
        if is_leaving or ((self._is_limited or self._scope.budgets.slowed) and not self._may_send()):
            self._prepared = prepared
            return _DEFERRED
        plan, request = self._scope.plan, prepared
        if plan.deltas:  # Only now, so that a summary which the hook asks for is not streamed.
            request = replace(request, emit=partial(self._emit, decision))
        self._account.is_in_model_call = True
        if self._scope.spans:
            context = self._scope.spans.call_model(plan, request)
            return (yield partial(plan.model, request), plan.model_is_async, context)
        return (yield partial(plan.model, request), plan.model_is_async)

    def _prepare(self, request: Request) -> Calls[Request]:
        self.is_preparing = True
        if self._scope.spans:
            self._scope.spans.end_wait()
        if self.claimant is not None and self.can_defer and self._has_hooks():
            self.claimant.release()  # A wrap-up may have taken the place of the call that it was for.
        if self._scope.plan.toolsets:
            yield from self.list_tools()
        plan = self._scope.plan
        if plan.instruct is not None and self._instructions is None:
            instructions = yield plan.instruct.call(plan.context, plan.context)
            if not isinstance(instructions, str):
                raise InvalidError(f"instructions must give a str, not {type(instructions).__name__}")
            self._instructions = instructions
        request.instructions, request.tools = self._instructions or plan.instructions, plan.schemas
        if plan.output is not None:
            request.output = plan.output.schema
        if plan.before_model is not None:
            request.messages = tuple(map(copy.copy, request.messages))  # It may change them in place.
            request = yield plan.before_model.call(request, plan.context)
            if not isinstance(request, Request):
                raise InvalidError(f"before_model must return a Request, not {type(request).__name__}")
        if correction := plan.output and self._correction():  # No hook is to take it for the user's task.
            request = replace(request, messages=(*request.messages, *correction), is_correction=True)
        self.is_preparing = False
        return request

    def _emit(self, decision: Decision, text: str) -> None:
        if not isinstance(text, str):
            raise InvalidError(f"emit takes a str, not {type(text).__name__}")
        with self._scope.link.lock:
            if text and decision is self._decision and self._job is not None:
                self.has_deltas = True
                self._scope.publish(TextDelta(text))

    def _correction(self) -> tuple[Message, ...]:
        """The last invalid answer to these very messages, and what is wrong with it."""
        transcript = self._transcript
        record = self._rejection or transcript.find(records.rejection_name(transcript.steps + 1))
        if record is None or record["at"] != [transcript.turn, len(transcript.messages)]:
            return ()
        return records.to_reply(record), UserMessage(_CORRECTION.format(record["problems"]))

    def _claimant(self) -> Claimant:
        if self.claimant is None:
            self.claimant, self.is_busy = Claimant(self._scope, self._account), True
        return self.claimant

    def _has_hooks(self) -> bool:
        plan = self._scope.plan
        return bool(plan.toolsets or plan.before_model or (plan.instruct and self._instructions is None))

    def _may_send(self) -> bool:
        claimant = self._claimant()
        return claimant.use_turn() or not self.can_defer or not claimant.limits()

    def _estimate(self) -> int:
        plan = self._scope.plan
        instructions = self._instructions or plan.instructions
        return _tokens.in_request(
            self._prepared or Request(instructions, self._transcript.messages, plan.schemas)
        )

    def _answer_reservation(self, decision: Decision, tokens: int, denied_by: Limit | None) -> None:
        fields = {"granted": 1, "prepared": 1} if self._prepared is not None else {"granted": 1}
        if isinstance(denied_by, Budget):
            self.denial = f"the shared budget {denied_by.name!r} has too little left for another model call"
            fields = {"left": -1}
        elif denied_by is not None:
            cause = (
                f"it has about {tokens:,} tokens, more than the rate {denied_by.name!r} allows in a minute"
            )
            self._too_large = ModelError(cause, retry=False)
        self._scope.send(self._scope.client.answer, decision, "reservation", fields, 0, 0)

    def _offer_stored(self, decision: Decision) -> bool:
        """No reply is paid for again: one from just before a crash, or one that a salvaged journal lacks."""
        scope, transcript = self._scope, self._transcript
        if transcript.stored_reply(transcript.steps + 1) is None:
            return False
        self._account.is_in_model_call = True
        record = self._count_stored_reply()
        self._account.end_model_call()
        assert record is not None
        if record["seen"] < transcript.seen:
            self._account.tell()
            return False
        if record["seen"] > transcript.seen:
            transcript.add_messages(record["seen"])
            scope.send(scope.client.event, scope.key, "message", {"number": record["seen"]}, scope.run)
        reply = records.to_reply(record)
        fields = outcomes.reply_fields(reply)
        fields["signature"], calls = self.repeats.signature(reply.tool_calls, transcript.steps + 1)
        if self.claimant is not None:
            self.claimant.release(0)
        self._offer(decision, reply, record, fields | self._account.take_untold(), calls)
        return True

    def _report(self, value: Any, error: BaseException | None) -> None:
        decision, scope, transcript, account = self._decision, self._scope, self._transcript, self._account
        assert decision is not None
        self._job, self.is_busy = None, self.claimant is not None
        if error is not None:
            return self._report_failure(decision, error)
        if value is _DEFERRED:
            return scope.send(scope.client.answer, decision, "defer", None, 0, 0)
        entry = f"{scope.token}-{decision.call}"
        try:
            reply = outcomes.as_reply(value, len(transcript.messages))
            fields = outcomes.reply_fields(reply)
            fields["signature"], calls = self.repeats.signature(reply.tool_calls, transcript.steps + 1)
            record = records.from_reply(reply)
            record["id"], record["seen"] = entry, transcript.seen
            if transcript.turn:
                record["turn"] = transcript.turn
            if account.wants_replies or not self._is_plain or "priced" in record:
                record["entered"] = True
            self.times.stamp(record)
            data = records.encode(record)
        except BaseException as problem:  # The reply's classes may be the user's.
            if (spend := account.spend_of_unusable(value)) is not None:
                account.add_reply(entry, spend)
            return self._report_failure(decision, problem)
        if "entered" in record:
            account.add_reply(entry, account.spend_of(reply))
        if self.claimant is not None:
            self.claimant.hear_reply(reply.input_tokens + reply.output_tokens)
        if "entered" in record:
            if (problem_with_reply := self._vet(decision, reply, record)) is not None:
                if scope.spans:
                    scope.spans.reject_reply(reply)
                return self._report_failure(decision, problem_with_reply)
            account.end_model_call()
            fields |= account.take_untold()
        account.is_in_model_call = False
        scope.put(scope.key, records.reply_name(transcript.steps + 1), data)
        return self._offer(decision, reply, record, fields, calls)

    def _vet(self, decision: Decision, reply: Reply, record: Record) -> BaseException | None:
        scope, plan, transcript = self._scope, self._scope.plan, self._transcript
        if self._account.unpriced:
            return InvalidError(no_price(self._account.unpriced))
        if plan.deltas and reply.text and not self.has_deltas:  # Its model doesn't stream.
            self.has_deltas = True
            scope.publish(TextDelta(reply.text))
        if plan.output is None or reply.tool_calls or reply.stop != "finished" or decision.values["wrap_up"]:
            return None
        try:
            scope.answer = reply.text, scope.as_caller(plan.output.parse, reply.text, plan.context)
        except InvalidAnswerError as problems:
            place = [transcript.turn, len(transcript.messages)]
            self._rejection = record | {"problems": str(problems), "at": place}
            scope.put(
                scope.key, records.rejection_name(transcript.steps + 1), records.encode(self._rejection)
            )
            return ModelError(f"the answer is not of the `output` type: {problems}")
        except BaseException as error:  # Validators are the user's code.
            return error
        return None

    def _report_loss(self, decision: Decision) -> None:
        scope = self._scope
        self._losses += 1
        self.times.begin()
        self.note_failure(attempts.loss_phrase(self._losses))
        fields = attempts.after_loss(self._losses, scope.plan.loop_vars["backoff_ms"])
        if fields is None:
            return scope.send(scope.client.answer, decision, "lost", None, 0, 0)
        self.error = ModelError(self.cause)
        return self._answer_failure(decision, fields, is_excused="permanent" not in fields)

    def _report_failure(self, decision: Decision, error: BaseException) -> None:
        self.error = error
        self.note_failure(cause := outcomes.describe(error))
        self._account.end_model_call()
        self._account.tell()
        fields = outcomes.model_failure(error)
        if self.is_preparing or not is_rate_limit(error, cause):
            return self._answer_failure(decision, fields, is_excused=False)
        pause_ms = fields["retry_after_ms"] or self._scope.plan.loop_vars["backoff_ms"]
        return self._claimant().hear_rate_limit(pause_ms, partial(self._answer_failure, decision, fields))

    def _answer_failure(self, decision: Decision, fields: dict[str, int], is_excused: bool) -> None:
        if is_excused and self.can_defer:
            fields["excused"] = 1
        self._scope.send(self._scope.client.answer, decision, "failure", fields, 0, 0)

    def _offer(
        self, decision: Decision, reply: Reply, record: Record, fields: dict[str, int], calls: object
    ) -> None:
        self.offered[decision.call] = reply, record, fields, calls
        self._scope.send(self._scope.client.answer, decision, "reply", fields, 0, decision.call)
