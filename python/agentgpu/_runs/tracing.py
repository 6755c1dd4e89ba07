"""Gives a run its spans. It is imported only once a tracer provider has been set up."""

from agentgpu._runs.scope import Scope
from agentgpu._storage import records
from agentgpu._storage.transcript import Transcript
from agentgpu._tracing.run_spans import RunSpans
from agentgpu.store import MemoryStore


def begin(scope: Scope, transcript: Transcript, is_taken_over: bool) -> None:
    scope.spans = spans = RunSpans(
        transcript,
        scope.context,
        scope.link.clock,
        caller=scope.parent.spans if scope.parent else None,
        is_taken_over=is_taken_over,
        may_move=not isinstance(scope.link.own_store, MemoryStore),
    )
    scope.context = spans.context
    if spans.record is not None:
        scope.put(scope.key, records.TRACE, records.encode(spans.record))
