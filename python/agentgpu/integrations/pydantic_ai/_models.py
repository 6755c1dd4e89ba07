"""A model whose requests are steps."""

import copy
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any, Self

from pydantic import ConfigDict, TypeAdapter
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelTimeoutError
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from agentgpu._flows.calls import Attempt, Spec
from agentgpu._runs.plan import no_price
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError, StepTimeoutError
from agentgpu.integrations._steps import ModelCalls
from agentgpu.integrations.pydantic_ai._effects import is_in_step, note_request
from agentgpu.integrations.pydantic_ai._estimates import Estimates
from agentgpu.integrations.pydantic_ai._steps import CONVERSATION, RunSteps
from agentgpu.integrations.pydantic_ai._streams import Relay
from agentgpu.messages import Reply, ToolCall
from agentgpu.models._price import Tokens


def as_steps(model: Model, wrap: Callable[[Model], Model]) -> Model:
    """Each candidate of a fallback has its own price and its own rate limits, so each is wrapped."""
    if isinstance(model, FallbackModel):
        fallback = copy.copy(model)
        fallback.models = [as_steps(one, wrap) for one in model.models]
        return fallback
    if isinstance(model, WrapperModel) and isinstance(_innermost(model), FallbackModel):
        wrapper = copy.copy(model)
        wrapper.wrapped = as_steps(model.wrapped, wrap)
        return wrapper
    return model if _is_step(model) else wrap(model)


def check_priced(model: Model, price: Any) -> None:
    if isinstance(inner := _innermost(model), FallbackModel):
        for one in inner.models:
            check_priced(one, price)
    elif not _calls_of(model, price).is_priced:
        raise InvalidError(no_price(repr(model.model_name)))


class StepModel(WrapperModel):
    def __init__(self, wrapped: Model, steps: RunSteps, estimates: Estimates, is_retried: bool) -> None:
        super().__init__(wrapped)
        self._steps = steps
        self._estimates = estimates
        self._is_retried = is_retried
        self._calls = _calls_of(wrapped, steps.price)

    async def __aenter__(self) -> Self:
        """The framework enters this for each request. Only another wrapper inside it could need that."""
        return await super().__aenter__() if isinstance(self.wrapped, WrapperModel) else self

    async def __aexit__(self, *error: Any) -> bool | None:
        return await super().__aexit__(*error) if isinstance(self.wrapped, WrapperModel) else None

    def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> Coroutine[Any, Any, ModelResponse]:
        """The framework would put an `async def` in three layers that the wrapped model has already."""
        settings = self._without_retries(model_settings)
        send = partial(self.wrapped.request, messages, settings, model_request_parameters)
        return self._take(self._spec(lambda _: send(), messages, model_request_parameters))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        settings, parameters = self._without_retries(model_settings), model_request_parameters
        relay = Relay(partial(self.wrapped.request_stream, messages, settings, parameters, run_context))
        spec = self._spec(relay.attempt, messages, parameters)
        spec.translate = relay.translate
        answer = None
        try:
            answer = await relay.open(self._take(spec, needs_caller=True))
            if isinstance(answer, ModelResponse):
                prepared = self.prepare_request(model_settings, parameters)[1]
                yield CompletedStreamedResponse(answer, model_request_parameters=prepared, replay_events=True)
            else:
                yield answer
        finally:
            await relay.close()
            if answer is not None and is_in_step():  # Even a part of a stream has usage.
                note_request(answer if isinstance(answer, ModelResponse) else answer.get())

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        own = copy.copy(request_context)
        own.model_settings = self._without_retries(own.model_settings)
        send = partial(self.wrapped.compact_messages, own, instructions=instructions)
        spec = self._spec(lambda _: send(), own.messages, own.model_request_parameters, "compaction")
        return await self._take(spec)

    def _without_retries(self, settings: ModelSettings | None) -> ModelSettings | None:
        if "max_retries" in _innermost(self.wrapped).unsupported_settings:
            return settings
        return {**(settings or {}), "max_retries": 0}

    def _spec(
        self,
        request: Callable[[Attempt], Awaitable[ModelResponse]],
        messages: Sequence[ModelMessage],
        parameters: ModelRequestParameters,
        position: str = "",
    ) -> Spec:
        if self._steps.limits_cost and not self._calls.is_priced:
            raise InvalidError(no_price(repr(self.model_name)))
        live: list[ModelResponse] = []

        def dump(response: ModelResponse) -> Record:
            live.append(response)
            return {"text": response.text or "", "response": _responses().dump_json(response).decode()}

        def load(record: Record) -> Any:
            return live[-1] if live else _responses().validate_json(record["response"])

        estimate = partial(self._estimates.of, messages, parameters)
        spec = self._calls.spec(
            CONVERSATION,
            request,
            estimate=estimate,
            describe=_describe,
            dump=dump,
            load=load,
            position=position,
        )
        if not self._is_retried:
            spec.settings = {"max_attempts": 1}
        return spec

    async def _take(self, spec: Spec, needs_caller: bool = False) -> ModelResponse:
        try:
            response: ModelResponse = await self._steps.take(spec, needs_caller)
        except StepTimeoutError as error:
            raise ModelTimeoutError(self.model_name, str(error)) from error
        if not needs_caller:
            note_request(response)
        return response


@cache
def _responses() -> TypeAdapter[Any]:
    # A union takes a config, which a dataclass by itself does not.
    return TypeAdapter(
        ModelResponse | None, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    )


def _innermost(model: Model) -> Model:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model


def _is_step(model: Model) -> bool:
    return isinstance(model, StepModel) or (isinstance(model, WrapperModel) and _is_step(model.wrapped))


def _calls_of(model: Model, price: Any) -> ModelCalls:
    return ModelCalls(model.model_name, model.base_url or "", price)


def _describe(response: ModelResponse) -> tuple[Reply, Tokens]:
    calls = [_tool_call(one) for one in response.tool_calls]
    return Reply(response.text or "", calls), tokens_of(response.usage)


def tokens_of(used: RequestUsage) -> Tokens:
    return Tokens(
        used.input_tokens,
        used.output_tokens,
        used.cache_read_tokens,
        used.cache_write_tokens,
        used.cache_write_1h_tokens,
    )


def _tool_call(part: ToolCallPart) -> ToolCall:
    return ToolCall(part.tool_name, part.args_as_dict(), part.tool_call_id)
