"""Hands a model's stream from the step that reads it to the framework, one event at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any

from pydantic_ai.exceptions import ModelTimeoutError
from pydantic_ai.messages import (
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import StreamedResponse
from pydantic_ai.usage import RequestUsage

from agentgpu._flows.calls import Attempt
from agentgpu.integrations._steps import as_model_error


class Relay:
    """The step never reads ahead, since the framework also looks at the reply so far."""

    _step: asyncio.Task[ModelResponse]
    stream: StreamedResponse | None = None
    """Once it has given an event. From then on the request can't be tried again."""

    def __init__(self, request: Callable[[], AbstractAsyncContextManager[StreamedResponse]]) -> None:
        self._request = request
        self._events: asyncio.Queue[ModelResponseStreamEvent | None] = asyncio.Queue()
        self._first: ModelResponseStreamEvent | None = None

    async def attempt(self, attempt: Attempt) -> ModelResponse:
        if self.stream is not None:
            raise ModelTimeoutError(
                self.stream.model_name, "the reply has not ended within Limits.model_timeout"
            )
        async with self._request() as stream:
            async for event in stream:
                self.stream = stream
                attempt.emit(_text_of(event))
                self._events.put_nowait(event)
                await self._events.join()
        return stream.get()

    def translate(self, error: BaseException) -> BaseException:
        return as_model_error(error) if self.stream is None else Exception(str(error))

    async def open(self, step: Coroutine[Any, Any, ModelResponse]) -> StreamedResponse | ModelResponse:
        """Gives a whole response if the step has ended without an event, as a stored one does."""
        self._step = asyncio.ensure_future(step)
        self._step.add_done_callback(lambda _: self._events.put_nowait(None))
        self._first = await self._events.get()
        return self._step.result() if self.stream is None else _RelayedResponse(self.stream, self)

    async def events(self) -> AsyncIterator[ModelResponseStreamEvent]:
        event = self._first
        while event is not None:
            yield event
            self._events.task_done()
            event = await self._events.get()
        if not (self._step.cancelled() and self.stream is not None and self.stream.cancelled):
            self._step.result()

    async def close(self) -> None:
        if not self._step.done():
            self._step.cancel()
            await asyncio.wait([self._step])
        if not self._step.cancelled():
            self._step.exception()  # The reader has had it, or has left.


class _RelayedResponse(StreamedResponse):
    def __init__(self, stream: StreamedResponse, relay: Relay) -> None:
        super().__init__(stream.model_request_parameters)
        self._stream = stream
        self._relay = relay
        self._relayed = relay.events()

    def __aiter__(self) -> AsyncIterator[ModelResponseStreamEvent]:
        return self._relayed

    def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        return self._relayed

    def get(self) -> ModelResponse:
        return self._stream.get()

    async def close_stream(self) -> None:
        await self._stream.cancel()
        await self._relay.close()

    @property
    def usage(self) -> RequestUsage:
        return self._stream.usage

    @property
    def model_name(self) -> str:
        return self._stream.model_name

    @property
    def provider_name(self) -> str | None:
        return self._stream.provider_name

    @property
    def provider_url(self) -> str | None:
        return self._stream.provider_url

    @property
    def timestamp(self) -> datetime:
        return self._stream.timestamp


def _text_of(event: ModelResponseStreamEvent) -> str:
    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
        return event.part.content
    if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
        return event.delta.content_delta
    return ""
