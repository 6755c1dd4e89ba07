"""Whether there is anything to trace for. This imports nothing of OpenTelemetry's."""

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from agentgpu._spend import Spend
from agentgpu.messages import Reply, Request

_UNOBSERVED = nullcontext()


def is_on() -> bool:
    """Whoever has set up a tracer provider has imported the API."""
    api = sys.modules.get("opentelemetry.trace")
    if api is None:
        return False
    try:
        if type(api.get_tracer_provider()) in (api.ProxyTracerProvider, api.NoOpTracerProvider):
            return False
    except Exception:  # Another thread is still importing it, or the environment names a missing provider.
        return False
    disabled = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "")
    return "agentgpu" not in map(str.strip, disabled.split(","))


class Endpoint(NamedTuple):
    """Where a built-in model sends its requests."""

    package: str
    model: str
    url: str
    options: Mapping[str, Any]


class Exchange(Protocol):
    """One request to a provider."""

    reply: Reply | None

    def report(self, spend: Spend, body: Any, cache_read: int, cache_write: int) -> None: ...


class Observer(Protocol):
    def observe(self, endpoint: Endpoint, request: Request) -> AbstractAsyncContextManager[Exchange]: ...


current_observer: ContextVar[Observer | None] = ContextVar("agentgpu_observer", default=None)


def observed(endpoint: Endpoint, request: Request) -> AbstractAsyncContextManager[Exchange | None]:
    """Around one request to a provider. Outside a traced run it gives None."""
    observer = current_observer.get()
    return _UNOBSERVED if observer is None else observer.observe(endpoint, request)
