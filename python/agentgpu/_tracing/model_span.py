"""The `chat` spans: one for each step of a run, with all its attempts, and one for any other provider's call.

Tokens are on one span only, so that they can be summed. If the agent's model is a wrapper, as `Fallback` is,
the built-in models that it calls have spans and tokens of their own, and the step's span has no tokens.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import Context, copy_context
from typing import Any
from urllib.parse import urlsplit

from agentgpu._spend import Spend, total
from agentgpu._tracing import call, content
from agentgpu._tracing.call import Recorder, Wait
from agentgpu._tracing.span import Attributes, Span
from agentgpu._tracing.switch import Endpoint, current_observer
from agentgpu.messages import Model, Reply, Request

_TOOL_NAMES_MAX = 1024
_OPTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "seed": "seed",
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
}


class Exchanges:
    """What a provider has reported of the requests of one span. Any thread may add to it."""

    def __init__(self) -> None:
        self.reply: Reply | None = None
        self.error_type: str | None = None
        self.spends: list[Spend] = []
        self._cache_read = self._cache_write = 0
        self._response: Attributes = {}

    def report(self, spend: Spend, body: Any, cache_read: int, cache_write: int) -> None:
        self.spends.append(spend)
        self._cache_read += cache_read
        self._cache_write += cache_write
        fields = body if isinstance(body, Mapping) else {}
        self._response = {
            f"gen_ai.response.{name}": fields[name]
            for name in ("id", "model")
            if isinstance(fields.get(name), str)
        }

    @asynccontextmanager
    async def collect(self) -> AsyncIterator["Exchanges"]:
        self.error_type = None
        try:
            yield self
        except asyncio.CancelledError:  # Only its caller knows why.
            raise
        except Exception as error:
            self.error_type = call.status_of(error) or call.type_of(error.__cause__ or error)
            raise

    def attributes(self) -> Attributes:
        spend = total(self.spends)
        return {
            **self._response,
            **(call.usage(spend) if any(spend) else {}),
            "gen_ai.usage.cache_read.input_tokens": self._cache_read or None,
            "gen_ai.usage.cache_write.input_tokens": self._cache_write or None,
        }


class ProviderSpans:
    """For the built-in models that a run's tools, hooks and wrappers call."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @asynccontextmanager
    async def observe(self, endpoint: Endpoint, request: Request) -> AsyncIterator[Exchanges]:
        recorder, exchanges = self._recorder, Exchanges()
        attributes = {**recorder.attributes, **_describe(endpoint, request)}
        span = Span(recorder.tracer, copy_context(), _name(endpoint), attributes, is_client=True)
        _capture_request(recorder, span, request)
        error_text = None
        try:
            with span.as_current():
                async with exchanges.collect():
                    yield exchanges
        except Exception as error:
            error_text = recorder.error_text(error)
            raise
        finally:
            if exchanges.reply is None:
                outcome: Attributes = {"error.type": exchanges.error_type or "cancelled"}
            else:
                outcome = _answered(recorder, span, exchanges.reply, request)
            span.end({**exchanges.attributes(), **outcome}, error_text)


class ModelSpan:
    def __init__(self, recorder: Recorder, model: Model, step: int, request: Request, start_ns: int) -> None:
        endpoint = vars(model).get("_endpoint") if hasattr(model, "__dict__") else None
        self._endpoint = endpoint if isinstance(endpoint, Endpoint) else None
        self._recorder = recorder
        self._request = request
        self._exchanges = Exchanges()
        self._rejected: list[Spend] = []
        self._has_inner_spans = False
        self._attempt = 0
        self._retry: Wait | None = None
        attributes = {**_describe(self._endpoint, request), "agentgpu.step": step}
        self.span = recorder.start(
            f"step {step}", _name(self._endpoint), attributes, start_ns, is_client=True
        )
        self.span.context.run(current_observer.set, self)

    def observe(self, endpoint: Endpoint, request: Request) -> AbstractAsyncContextManager[Exchanges]:
        if endpoint is self._endpoint:
            return self._exchanges.collect()
        self._has_inner_spans = True
        return ProviderSpans(self._recorder).observe(endpoint, request)

    def attempt(self, request: Request) -> Context:
        """Gives the context to call the model in."""
        self.end_retry()
        self._request = request
        self._attempt = max(self._attempt + 1, request.attempt)  # The daemon doesn't count every 429.
        _capture_request(self._recorder, self.span, request)
        return self.span.context

    def reject(self, reply: Reply) -> None:
        """It was paid for all the same."""
        self._rejected.append(_spend_of(reply))

    def back_off(self, error: BaseException | None) -> None:
        """An attempt without an error has timed out."""
        self.end_retry()
        self._retry = call.retry(self._attempt, self.type_of(error), self._recorder.error_text(error))

    def type_of(self, error: BaseException | None) -> str:
        if error is None:
            return "timeout"
        return self._exchanges.error_type or call.status_of(error) or call.type_of(error)

    def succeed(self, reply: Reply) -> None:
        self._end(_answered(self._recorder, self.span, reply, self._request), [_spend_of(reply)])

    def fail(self, error_type: str, cause: str | None = None) -> None:
        self._end({"error.type": error_type}, [], self._recorder.error_text(cause))

    def _end(self, outcome: Attributes, spends: list[Spend], error_text: str | None = None) -> None:
        self.end_retry()
        spends += self._rejected
        is_counted = self._has_inner_spans or self._exchanges.spends or not spends
        use = self._exchanges.attributes() if is_counted else call.usage(total(spends))
        self.span.end({**use, **outcome}, error_text)
        self.span.context.run(current_observer.set, None)  # The two referred to each other.

    def end_retry(self) -> None:
        if self._retry is not None:
            self._retry.end(self._recorder, self.span.context)
            self._retry = None


def _name(endpoint: Endpoint | None) -> str:
    return "chat" if endpoint is None else f"chat {endpoint.model}"


def _spend_of(reply: Reply) -> Spend:
    return Spend(reply.input_tokens, reply.output_tokens, reply.cost, bool(reply.estimated))


def _describe(endpoint: Endpoint | None, request: Request) -> Attributes:
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "custom",
        "gen_ai.output.type": None if request.output is None else "json",
        "gen_ai.request.stream": request.emit is not None or None,
    }
    if endpoint is None:
        return attributes
    url = urlsplit(endpoint.url)
    is_azure = endpoint.package == "openai" and (url.hostname or "").endswith(".azure.com")
    for option, name in _OPTIONS.items():
        if isinstance(value := endpoint.options.get(option), int | float):
            attributes[f"gen_ai.request.{name}"] = value
    return attributes | {
        "gen_ai.provider.name": "azure.ai.openai" if is_azure else endpoint.package,
        "gen_ai.request.model": endpoint.model,
        "server.address": url.hostname,
        "server.port": url.port or (443 if url.scheme == "https" else 80),
    }


def _capture_request(recorder: Recorder, span: Span, request: Request) -> None:
    if recorder.has_content:
        span.capture("gen_ai.system_instructions", content.instructions, request.instructions)
        span.capture("gen_ai.input.messages", content.input_messages, request.messages)
        span.capture("gen_ai.tool.definitions", content.tool_definitions, request.tools)


def _answered(recorder: Recorder, span: Span, reply: Reply, request: Request) -> Attributes:
    if recorder.has_content:
        span.capture("gen_ai.output.messages", content.output_messages, reply)
    offered = {getattr(one, "name", None) for one in request.tools or ()}
    names = [one.name if one.name in offered else call.UNKNOWN_TOOL for one in reply.tool_calls]
    return {
        "gen_ai.response.finish_reasons": [content.finish_reason(reply)],
        "agentgpu.response.tool_names": names[:_TOOL_NAMES_MAX],
    }
