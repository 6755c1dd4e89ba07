"""The `invoke_agent` span of a run or a turn, and the spans of its steps.

A run is one span however many processes carry it out. The first stores the span's ids and start. A process
that leaves the run unfinished doesn't end the span, and the one that finishes the run exports it.
"""

import time
from collections.abc import Callable
from contextvars import Context

from agentgpu import _keys
from agentgpu._daemon.clock import Clock
from agentgpu._runs.plan import Plan
from agentgpu._spend import Spend
from agentgpu._storage import records
from agentgpu._storage.flow_log import MODEL, tool_call_of
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu._tracing import call, content
from agentgpu._tracing.call import Recorder, Wait
from agentgpu._tracing.model_span import ModelSpan, ProviderSpans
from agentgpu._tracing.span import Attributes, Ids, Span, Tracer, current_in, from_headers, to_headers
from agentgpu._tracing.switch import current_observer
from agentgpu._tracing.tool_span import ToolSpan
from agentgpu.errors import ClosedError
from agentgpu.messages import Reply, Request, ToolCall, ToolResult, UserMessage
from agentgpu.result import Ending, Result, Usage

_NS_PER_MS = 1_000_000
# Shorter waits for shared limits are only the time that it takes to ask.
_WAIT_MIN_NS = 20 * _NS_PER_MS


class RunSpans:
    def __init__(
        self,
        transcript: Transcript,
        context: Context,
        clock: Clock,
        *,
        caller: "RunSpans | None",
        is_taken_over: bool,
        may_move: bool,
    ) -> None:
        """A run `may_move` if another process could finish it."""
        tracer, now_ns = Tracer(), time.time_ns()
        self._clock = clock
        begun = transcript.find(records.TRACE)
        if begun is not None and begun["turn"] != transcript.turn:
            begun = None
        earlier = from_headers(begun["span"] if begun else {})
        is_same_span = begun is not None and begun["open"] and tracer.chooses_ids

        if begun is not None:
            parent = from_headers(begun["parent"]) if is_same_span else earlier
        elif caller is not None and (tool := caller._tools.get(transcript.key)):
            parent = tool.span.identity
        else:
            parent = current_in(context)
        agent, key = transcript.begun["agent"], transcript.key
        self._conversation: str = caller._conversation if caller else key
        shared = {"gen_ai.agent.name": agent, "gen_ai.conversation.id": self._conversation}
        start_ns: int = begun["began_ns"] if begun and is_same_span else now_ns
        span = Span(
            tracer,
            context,
            f"invoke_agent {agent}",
            {**shared, **_describe(transcript)},
            parent=parent,
            ids=Ids(earlier.trace_id, earlier.span_id) if is_same_span else Ids(),
            start_ns=start_ns,
        )
        self._recorder = Recorder(tracer, span, shared, content.is_wanted())
        span.context.run(current_observer.set, ProviderSpans(self._recorder))
        self.context = span.context
        """For the run's hooks."""

        self._transcript = transcript
        self._stays_open = may_move and tracer.chooses_ids
        self._before = begun["before"] if begun else _used_before(transcript, is_taken_over)
        self._model: ModelSpan | None = None
        self._tools: dict[str, ToolSpan] = {}
        self._wait: Wait | None = None
        self._step_ns = _step_start_ns(self._clock, transcript.last_reply, start_ns) if is_same_span else None
        """When the step began that another process left unfinished."""
        self.record: Record | None = None
        """To be stored, for whoever takes the run over."""
        if may_move and not is_same_span and span.identity.is_valid:
            self.record = {"turn": transcript.turn, "open": self._stays_open}
            self.record |= {"span": to_headers(span.identity), "parent": to_headers(parent)}
            self.record |= {"began_ns": now_ns, "before": self._before}
        if is_taken_over and caller is None:
            Span(tracer, span.context, "take_over", shared, link=current_in(context)).end({})

    def await_limits(self) -> None:
        if self._model is not None:
            self._model.end_retry()
        self._wait = self._wait or Wait("wait_for_limits", {})

    def end_wait(self) -> None:
        """Between two attempts it is part of their call."""
        wait, self._wait = self._wait, None
        if wait is not None and time.time_ns() - wait.start_ns >= _WAIT_MIN_NS:
            wait.end(self._recorder, self.context if self._model is None else self._model.span.context)

    def call_model(self, plan: Plan, request: Request) -> Context:
        """An attempt starts. Gives the context for it."""
        self.end_wait()
        if self._model is None:
            step, start_ns = self._transcript.steps + 1, self._step_ns or time.time_ns()
            self._model = ModelSpan(self._recorder, plan.model, step, request, start_ns)
        self._step_ns = None
        return self._model.attempt(request)

    def reject_reply(self, reply: Reply) -> None:
        if self._model is not None:
            self._model.reject(reply)

    def back_off(self, error: BaseException | None) -> None:
        """The attempt at a model call has failed, or without an error has timed out."""
        if self._model is not None:
            self._model.back_off(error)

    def accept_reply(self, plan: Plan, reply: Reply) -> None:
        """Before the transcript has it."""
        if self._model is None:  # A process had stored it just before it died.
            self.call_model(plan, Request(plan.instructions, self._transcript.messages, plan.schemas))
        assert self._model is not None
        self._model.succeed(reply)
        self._model = None

    def call_tool(self, plan: Plan, call_id: str, tool_call: ToolCall) -> ToolSpan:
        sub_agent = plan.sub_agents.get(tool_call.name)
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool_call.name if tool_call.name in plan.tools else call.UNKNOWN_TOOL,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": tool_call.id,
            "gen_ai.transfer.mode": sub_agent and "return_to_caller",
            "gen_ai.transfer.target.name": sub_agent and sub_agent.name,
        }
        span = ToolSpan(self._recorder, call_id, tool_call, attributes, self._step_ns or time.time_ns())
        self._tools[_keys.sub_agent(call_id)] = span
        return span

    def conclude_tool(
        self, call_id: str, result: ToolResult, record: Record, is_news: bool
    ) -> Callable[[], None]:
        """Gives what is to be done once the result is stored."""
        span = self._tools.pop(_keys.sub_agent(call_id))
        if is_news:
            self._step_ns = None
            return span.conclude(result)
        if self._step_ns is not None:
            self._step_ns = _step_start_ns(self._clock, record, self._step_ns)
        return lambda: None

    def call_step(self, record: Record, tool_call: ToolCall) -> ToolSpan:
        """For a call in a flow's log."""
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": tool_call.name}
        if record["kind"] != MODEL:
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool_call.name}
            attributes |= {"gen_ai.tool.type": "function", "gen_ai.tool.call.id": tool_call.id}
        attributes["agentgpu.step.kind"] = record["kind"]
        # The call's date is cut to milliseconds.
        is_new = record["at"] >= self._clock.date_ms() - 1
        start_ns = time.time_ns() if is_new else self._clock.local_ns(record["at"])
        span = ToolSpan(self._recorder, record["id"], tool_call, attributes, start_ns)
        self._tools[_keys.sub_agent(record["id"])] = span
        return span

    def conclude_step(self, record: Record, result: Record) -> Callable[[], None]:
        """Gives what is to be done once the result is stored."""
        reply = result.get("reply")
        usage = reply and call.usage(Spend(*reply["use"])._replace(estimated=reply.get("estimated", False)))
        span = self._tools.pop(_keys.sub_agent(record["id"]))
        return span.conclude(records.to_result(tool_call_of(record), result), usage)

    def end(self, outcome: Result | BaseException) -> None:
        self.end_wait()
        if isinstance(outcome, Result):
            return self._finish(outcome)
        recorder, error_type = self._recorder, call.type_of(outcome)
        steps = [step for step in (self._model, *self._tools.values()) if step is not None]
        if self._stays_open:
            for step in steps:
                step.end_retry()
            if not _keys.is_sub_agent(self._transcript.key):
                failure = {"error.type": None if isinstance(outcome, ClosedError) else error_type}
                leave = Span(recorder.tracer, self.context, "leave", recorder.attributes)
                leave.end(failure, recorder.error_text(outcome))
            return None
        for step in steps:
            step.fail(error_type)
        return recorder.run.end({"error.type": error_type}, recorder.error_text(outcome))

    def _finish(self, result: Result) -> None:
        recorder, ending = self._recorder, result.ending
        if (model := self._model) is not None:
            model.fail(
                model.type_of(result.error) if ending is Ending.FAILED else ending.value, result.reason
            )
        if recorder.has_content:
            last = result.messages[-1] if result.messages else None
            recorder.run.capture("gen_ai.input.messages", content.input_messages, _prompt(result))
            if isinstance(last, Reply):
                recorder.run.capture("gen_ai.output.messages", content.output_messages, last)
        attributes = {
            **({} if self._before is None else call.usage(_since(self._before, result.usage))),
            "agentgpu.run.ending": ending.value,
            "error.type": None if ending in (Ending.DONE, Ending.CANCELLED) else ending.value,
        }
        recorder.run.end(attributes, recorder.error_text(result.reason))


def _step_start_ns(clock: Clock, before: Record, earliest_ns: int) -> int | None:
    """Given the record of the step before, if any. In a user's own store it has no times."""
    if not before:
        return earliest_ns
    return max(clock.local_ns(before["times"][1]), earliest_ns) if "times" in before else None


def _describe(transcript: Transcript) -> Attributes:
    labels = transcript.begun.get("labels") or {}
    return {
        "gen_ai.operation.name": "invoke_agent",
        "agentgpu.run.key": transcript.key,
        "agentgpu.run.turn": transcript.turn or None,
        **{f"agentgpu.label.{name}": value for name, value in labels.items()},
    }


def _used_before(transcript: Transcript, is_taken_over: bool) -> list[float] | None:
    """What earlier turns have used, which a result includes. None if that can't be told any more."""
    if is_taken_over:
        return None if transcript.before["steps"] else [0, 0, 0]
    used = transcript.usage(0)
    return [used.input_tokens, used.output_tokens, used.cost]


def _since(before: list[float], now: Usage) -> Spend:
    input_tokens, output_tokens = now.input_tokens - int(before[0]), now.output_tokens - int(before[1])
    return Spend(input_tokens, output_tokens, round(now.cost - before[2], 12), now.estimated)


def _prompt(result: Result) -> list[UserMessage]:
    """The user's last messages."""
    prompt: list[UserMessage] = []
    for message in reversed(result.messages):
        if isinstance(message, UserMessage):
            prompt.append(message)
        elif prompt:
            break
    return prompt[::-1]
