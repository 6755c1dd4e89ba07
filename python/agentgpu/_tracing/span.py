"""All calls of OpenTelemetry's API. Nothing that an SDK, a processor or an exporter raises gets out.

A span is exported when it ends, so a process that dies takes its open spans with it, and leaves the exported
ones below them without a parent. The process that goes on therefore starts those spans again with the same
ids. The API has no way to ask for an id, so that needs a tracer with an `id_generator`, as the SDK's has.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any, NamedTuple, TypeAlias

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.trace import SpanContext, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

Attributes: TypeAlias = Mapping[str, Any]
"""Those that are None are left out."""

_log = logging.getLogger("agentgpu")
_TEXT_CHARS_MAX = 256
_W3C = TraceContextTextMapPropagator()


class Ids(NamedTuple):
    trace: int = 0
    span: int = 0
    """0 leaves either to the SDK."""


_ANY_IDS = Ids()
_wanted_ids: ContextVar[Ids] = ContextVar("agentgpu_span_ids", default=_ANY_IDS)


class _IdGenerator:
    """Gives the ids that are wanted, and else those of the generator that it stands in front of."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def generate_trace_id(self) -> int:
        return _wanted_ids.get().trace or self._usual.generate_trace_id()

    def generate_span_id(self) -> int:
        wanted = _wanted_ids.get().span
        _wanted_ids.set(_ANY_IDS)  # A processor may start spans of its own.
        return wanted or self._usual.generate_span_id()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)


class Tracer:
    """The package's own tracer. Those of other libraries keep their generator."""

    def __init__(self) -> None:
        self.api: Any = trace.NoOpTracer()
        self.chooses_ids = False
        with _contained():
            self.api = trace.get_tracer("agentgpu")
            if (usual := getattr(self.api, "id_generator", None)) is not None:
                if not isinstance(usual, _IdGenerator):
                    self.api.id_generator = _IdGenerator(usual)
                self.chooses_ids = True


class Span:
    """The SDK is called in `outer`, since processors read context variables and the task may be any run's."""

    def __init__(
        self,
        tracer: Tracer,
        outer: Context,
        name: str,
        attributes: Attributes,
        *,
        is_client: bool = False,
        parent: SpanContext | None = None,
        ids: Ids = _ANY_IDS,
        start_ns: int | None = None,
        link: SpanContext | None = None,
    ) -> None:
        """Without a `parent`, it goes below the span that is current in `outer`."""
        self._api: trace.Span = trace.INVALID_SPAN

        def start() -> None:
            _wanted_ids.set(ids)
            self._api = tracer.api.start_span(
                _clean(name),
                None if parent is None else trace.set_span_in_context(trace.NonRecordingSpan(parent)),
                SpanKind.CLIENT if is_client else SpanKind.INTERNAL,
                _cleaned(attributes),
                [trace.Link(link)] if link is not None and link.is_valid else [],
                start_ns,
            )

        self.context = outer.copy()
        """In which it is the current span."""
        self.identity = trace.INVALID_SPAN_CONTEXT
        with _contained():
            outer.copy().run(start)
            self.identity = self._api.get_span_context()
            self.context.run(self._attach)

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = self._attach()
        try:
            yield
        finally:
            otel_context.detach(token)

    def make_current_in(self, context: Context) -> None:
        with _contained():
            context.run(self._attach)

    def capture(self, name: str, encode: Callable[..., str | None], *arguments: Any) -> None:
        """Sets an attribute that holds content, which is encoded only if the span is sampled."""
        with _contained():
            if self._api.is_recording() and (text := self.context.copy().run(encode, *arguments)):
                self._api.set_attribute(name, text)

    def end(self, attributes: Attributes, error_text: str | None = None, end_ns: int | None = None) -> None:
        """It has failed if the attributes have an `error.type`."""

        def end() -> None:
            self._api.set_attributes(_cleaned(attributes))
            if attributes.get("error.type"):
                self._api.set_status(trace.Status(StatusCode.ERROR, error_text))
            self._api.end(end_ns)

        with _contained():
            self.context.copy().run(end)

    def _attach(self) -> Any:
        current = self._api if self.identity.is_valid else trace.get_current_span()
        return otel_context.attach(trace.set_span_in_context(current))


def current_in(context: Context) -> SpanContext:
    return context.copy().run(trace.get_current_span).get_span_context()


def to_headers(span: SpanContext) -> dict[str, str]:
    """W3C Trace Context. It is empty if there is no span."""
    headers: dict[str, str] = {}
    _W3C.inject(headers, trace.set_span_in_context(trace.NonRecordingSpan(span), otel_context.Context()))
    return headers


def from_headers(headers: Mapping[str, str]) -> SpanContext:
    return trace.get_current_span(_W3C.extract(headers, otel_context.Context())).get_span_context()


def encodable(text: str) -> str:
    """One lone surrogate would make an exporter drop its whole batch."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _clean(value: Any) -> Any:
    if isinstance(value, str):
        return encodable(value[:_TEXT_CHARS_MAX])
    return [*map(_clean, value)] if isinstance(value, Sequence) else value


def _cleaned(attributes: Attributes) -> dict[str, Any]:
    return {_clean(name): _clean(value) for name, value in attributes.items() if value is not None}


_has_warned = False


@contextmanager
def _contained() -> Iterator[None]:
    global _has_warned
    try:
        yield
    except (Exception, SystemExit):
        level, _has_warned = logging.DEBUG if _has_warned else logging.WARNING, True
        _log.log(level, "a span could not be recorded; the run goes on", exc_info=True)
