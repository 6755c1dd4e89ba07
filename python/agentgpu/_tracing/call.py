"""What the spans of one run have in common, and the waits that interrupt its calls."""

import hashlib
import time
from contextvars import Context
from dataclasses import dataclass

from agentgpu._runs import outcomes
from agentgpu._spend import Spend
from agentgpu._tracing import content
from agentgpu._tracing.span import Attributes, Ids, Span, Tracer
from agentgpu.errors import ModelError

UNKNOWN_TOOL = "_OTHER"
"""In place of a name that the model has made up, which is content like the rest of its reply."""


@dataclass(frozen=True, slots=True)
class Recorder:
    """It starts the spans below a run's. It doesn't refer to the run, since the user's tasks may keep it."""

    tracer: Tracer
    run: Span
    attributes: Attributes
    has_content: bool

    def start(
        self, step: str, name: str, attributes: Attributes, start_ns: int, is_client: bool = False
    ) -> Span:
        """The span of a step has the same id in every process."""
        digest = hashlib.blake2b(f"{self.run.identity.span_id} {step}".encode(), digest_size=8).digest()
        return Span(
            self.tracer,
            self.run.context,
            name,
            {**self.attributes, **attributes},
            is_client=is_client,
            ids=Ids(span=int.from_bytes(digest)),
            start_ns=start_ns,
        )

    def error_text(self, cause: BaseException | str | None) -> str | None:
        """It may quote prompts, arguments and results."""
        if not (cause and self.has_content):
            return None
        return content.text(cause if isinstance(cause, str) else outcomes.describe(cause))


class Wait:
    """It has nothing below it, so its span is made only once it is over."""

    def __init__(
        self, name: str, attributes: Attributes, error_text: str | None = None, start_ns: int | None = None
    ) -> None:
        self.name = name
        self.start_ns = start_ns or time.time_ns()
        self._attributes = attributes
        self._error_text = error_text

    def end(self, recorder: Recorder, outer: Context) -> None:
        span = Span(recorder.tracer, outer, self.name, recorder.attributes, start_ns=self.start_ns)
        span.end(self._attributes, self._error_text)


def retry(attempt: int, error_type: str, error_text: str | None) -> Wait:
    """From the failure of that attempt to the start of the next."""
    return Wait("retry", {"agentgpu.attempt": attempt, "error.type": error_type}, error_text)


def type_of(error: BaseException) -> str:
    kind = type(error)
    is_known = kind.__module__ in ("builtins", "__main__") or kind.__module__.startswith("agentgpu.")
    return kind.__qualname__ if is_known else f"{kind.__module__}.{kind.__qualname__}"


def status_of(error: BaseException) -> str | None:
    status = getattr(error, "status", None) if isinstance(error, ModelError) else None
    return str(status) if isinstance(status, int) else None


def usage(spend: Spend) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": spend.input_tokens,
        "gen_ai.usage.output_tokens": spend.output_tokens,
        "agentgpu.usage.cost": float(spend.cost) or None,
        "agentgpu.usage.estimated": bool(spend.estimated) or None,
    }
