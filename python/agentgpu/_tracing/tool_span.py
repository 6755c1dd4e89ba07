"""The `execute_tool` span of a tool call or a step, with its wait for approval and all its attempts."""

import time
from collections.abc import Callable
from contextvars import Context
from functools import cached_property, partial

from agentgpu._tracing import call, content
from agentgpu._tracing.call import Recorder, Wait
from agentgpu._tracing.span import Attributes, Span
from agentgpu.messages import ToolCall, ToolResult

_APPROVAL = "wait_for_approval"
_ERRORS = {"failed": "failed", "timed_out": "timeout", "unknown": "unknown", "unanswered": "unanswered"}


class ToolSpan:
    def __init__(
        self, recorder: Recorder, call_id: str, tool_call: ToolCall, attributes: Attributes, start_ns: int
    ) -> None:
        self.error_type: str | None = None
        """Of the latest attempt."""
        self._recorder = recorder
        self._id = call_id
        self._call = tool_call
        self._attributes = attributes
        self._start_ns = start_ns
        self._attempt = 0
        self._wait: Wait | None = None

    @cached_property
    def span(self) -> Span:
        """It starts when it is needed, since another process may have ended this call and its span."""
        attributes = self._attributes
        subject = attributes.get("gen_ai.tool.name") or attributes["gen_ai.request.model"]
        name = f"{attributes['gen_ai.operation.name']} {subject}"
        span = self._recorder.start(self._id, name, attributes, self._start_ns)
        if self._recorder.has_content and "gen_ai.tool.name" in attributes:
            span.capture("gen_ai.tool.call.arguments", content.arguments, self._call)
        return span

    def hear_approval(self, state: str, is_redelivered: bool) -> None:
        """With the first state that this process hears of. The answer may have come while none had the run.

        The wait counts from the call's start, which is the same in every process.
        """
        if state in ("asking", "denied", "unanswered") or (state == "running" and not is_redelivered):
            self._wait = Wait(_APPROVAL, {"agentgpu.approval.id": self._id}, start_ns=self._start_ns)

    def attempt(self, number: int) -> Context:
        """Gives the context to call the tool in."""
        self._end_wait()
        self._attempt = number
        self.error_type = None
        return self.span.context

    def note(self, error: BaseException) -> None:
        self.error_type = call.type_of(error)

    def back_off(self, cause: str) -> None:
        self._end_wait()
        if self._attempt:  # Else only a process that has gone knows what had failed.
            error_text = self._recorder.error_text(cause)
            self._wait = call.retry(self._attempt, self.error_type or "timeout", error_text)

    def conclude(self, result: ToolResult, usage: Attributes | None = None) -> Callable[[], None]:
        """Gives what ends the span. That must wait for the store, or the next process would end it again."""
        recorder, span = self._recorder, self.span
        self._end_wait()
        if recorder.has_content and result.outcome == "succeeded" and usage is None:
            span.capture("gen_ai.tool.call.result", content.text, result.text)
        attributes = {
            **(usage or {}),
            "agentgpu.tool.outcome": result.outcome,
            "agentgpu.approval.answered_by": result.answered_by if recorder.has_content else None,
            "error.type": (result.outcome == "failed" and self.error_type) or _ERRORS.get(result.outcome),
        }
        return partial(span.end, attributes, recorder.error_text(result.text), time.time_ns())

    def end_retry(self) -> None:
        if self._wait is not None and self._wait.name != _APPROVAL:
            self._end_wait()

    def fail(self, error_type: str) -> None:
        self._end_wait()
        self.span.end({"error.type": error_type})

    def _end_wait(self) -> None:
        if self._wait is not None:
            self._wait.end(self._recorder, self.span.context)
            self._wait = None
