"""Makes each call of a `Model` a step, streamed or not."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any

from agents import HostedMCPTool, Model, ModelBehaviorError, ModelProvider, ModelResponse

from agentgpu._flows.calls import Attempt, Spec
from agentgpu.errors import InvalidError, ModelError, TryAgainError
from agentgpu.integrations._steps import _is_unbilled
from agentgpu.integrations.openai_agents import _responses
from agentgpu.integrations.openai_agents._scope import current_scope, take

CONVERSATION = "conversation_id"
"""In the `tools` option, it stands for what a model call adds to a conversation that the provider keeps."""
_OPENING = "response.created", "response.in_progress", "response.queued"
_FAILING = "response.failed", "response.error", "error"


def name_and_url(model: Any) -> tuple[str, str]:
    """A `Model` need have neither. Without them it has no listed price."""
    name = getattr(model, "model", None)
    url = getattr(model, "base_url", None) or getattr(getattr(model, "_client", None), "base_url", None)
    return name if isinstance(name, str) else type(model).__name__, str(url or "")


def durable_model(model: Any) -> Any:
    """Leaves a model's name as it is."""
    return model if isinstance(model, _Model) or not isinstance(model, Model) else _Model(model)


class DurableProvider(ModelProvider):
    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Model:
        model: Model = durable_model(self._provider.get_model(model_name))
        return model

    async def aclose(self) -> None:
        await self._provider.aclose()


class _Model:
    """The SDK asks a model's class and its other methods how to build a request, so those show through."""

    def __init__(self, model: Model) -> None:
        self.__model = model

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__model)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("__model"):  # A copy has none yet.
            raise AttributeError(name)
        return getattr(self.__model, name)

    def _reports_dispatch(self, *, stream: bool) -> bool:
        """A stored response is never sent for."""
        return False

    def get_retry_advice(self, request: object) -> None:
        return None

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        fresh: list[ModelResponse] = []

        async def request(attempt: Attempt) -> ModelResponse:
            return await self.__model.get_response(*args, **kwargs)

        def dump(response: ModelResponse) -> Any:
            fresh.append(response)
            return _responses.dump(response)

        def load(record: Any) -> ModelResponse:
            return fresh[-1] if fresh else _responses.load(record)

        spec = _spec(self.__model, args, kwargs, request, describe=_responses.describe, dump=dump, load=load)
        response: ModelResponse = await take(spec)
        return response

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        relay = _Relay(partial(self.__model.stream_response, *args, **kwargs))
        spec = _spec(
            self.__model,
            args,
            kwargs,
            relay.request,
            describe=lambda final: _responses.describe(final.response),
            dump=_responses.dump_final,
            load=lambda record: relay.held or _responses.load_events(record),
        )
        spec.translate = partial(relay.translate, spec.translate)
        step = asyncio.ensure_future(take(spec))
        step.add_done_callback(lambda _: relay.events.put_nowait(None))
        try:
            while (event := await relay.events.get()) is not None:
                yield event
            if step.exception() is not None:  # The SDK's users are shown the event that tells of a failure.
                for event in relay.held:
                    if event.type != "response.completed":
                        yield event
            for event in step.result():
                yield event
        finally:
            if not step.cancel() and not step.cancelled():
                step.exception()


class _Relay:
    """Passes a stream on as it comes, but for its last event, which waits until the response is stored."""

    def __init__(self, begin: Callable[[], Any]) -> None:
        self.events: asyncio.Queue[Any] = asyncio.Queue()
        self.held: list[Any] = []
        self._begin = begin
        self._loop = asyncio.get_running_loop()
        self._has_output = False

    async def request(self, attempt: Attempt) -> Any:
        if self._has_output:
            raise TimeoutError("the model's stream has not ended within Limits.model_timeout")
        self.held, items, stream = [], [], self._begin()
        is_here = asyncio.get_running_loop() is self._loop
        put = self.events.put_nowait
        async with aclosing(stream) if hasattr(stream, "aclose") else nullcontext():
            async for event in stream:
                if self.held or event.type in _FAILING or _responses.is_final(event):
                    self.held.append(event)
                    continue
                self._has_output |= event.type not in _OPENING
                put(event) if is_here else self._loop.call_soon_threadsafe(put, event)
                if event.type == "response.output_text.delta":
                    attempt.emit(event.delta)
                elif event.type == "response.output_item.done":
                    items.append(event.item)
        if not self.held or not _responses.is_final(final := self.held[0]):
            raise ModelBehaviorError("the model's stream has ended without a final response")
        final.response.output = final.response.output or items
        return final

    def translate(self, usual: Any, error: BaseException) -> BaseException:
        """What the caller has been shown can't be taken back, so as in the SDK, no attempt follows it."""
        return ModelError(str(error), retry=False) if self._has_output else usual(error)


def _spec(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], request: Any, **forms: Any) -> Spec:
    scope = current_scope()
    given = (
        dict(zip(("system_instructions", "input", "model_settings", "tools"), args, strict=False)) | kwargs
    )
    estimate = partial(scope.estimates.of, given["system_instructions"], given["input"], given["tools"])
    if scope.run.refusal is not None:
        raise scope.run.refusal
    try:
        calls = scope.run.calls_of(model)
    except InvalidError as error:
        scope.run.refusal = error
        raise
    scope.run.turn += not scope.shares_context and scope.is_main
    spec = calls.spec(scope.name, request, estimate=estimate, **forms)
    # The provider calls a hosted server's tools, and adds to a conversation, in the course of the request.
    acting = [one.name for one in given["tools"] if isinstance(one, HostedMCPTool)]
    acting += [CONVERSATION] if _conversation_of(given) else []
    if not all(scope.run.tools.get(name, {}).get("safe_to_repeat") for name in acting):
        spec.settings = {"safe_to_repeat": 0}
        spec.translate = partial(_retried_if_refused, spec.translate)
    return spec


class _RefusedError(ModelError, TryAgainError):
    """The provider has not acted on the request."""


def _retried_if_refused(translate: Any, error: BaseException) -> BaseException:
    usual: BaseException = translate(error)
    if not isinstance(usual, ModelError) or not usual.retry:
        return usual
    if usual.status != 429 and (usual.status is not None or not _is_unbilled(error)):
        return usual
    return _RefusedError(str(usual), retry_after=usual.retry_after, status=usual.status)


def _conversation_of(given: dict[str, Any]) -> object:
    settings = given["model_settings"]
    extras = (one for one in (settings.extra_args, settings.extra_body) if isinstance(one, Mapping))
    return given.get("conversation_id") or any(one.get("conversation") for one in extras)
