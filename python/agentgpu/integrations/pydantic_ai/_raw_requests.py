"""Counts what a durable run's code asks of a model object itself: requests, batches, embeddings and media."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, partial, wraps
from typing import Any

from pydantic_ai.embeddings import EmbeddingModel
from pydantic_ai.images import ImageGenerationModel
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.transcription import TranscriptionModel

from agentgpu._spend import current_account
from agentgpu.integrations._raw import RawCall, counted_async, other_calls, outer_embedding, wrap_methods
from agentgpu.integrations._steps import ModelCalls, is_requesting, outer_request, step_reports_usage
from agentgpu.integrations.pydantic_ai._delegation import find_caller
from agentgpu.integrations.pydantic_ai._effects import note_request
from agentgpu.integrations.pydantic_ai._estimates import in_request
from agentgpu.integrations.pydantic_ai._models import tokens_of


@cache
def install() -> None:
    whole = _counted(Model)
    methods = {"request": whole, "compact_messages": whole, "request_stream": _stream, "batch_decode": _batch}
    wrap_methods(Model, methods, _passes_on)
    wrap_methods(EmbeddingModel, {"embed": _counted(EmbeddingModel)})
    wrap_methods(ImageGenerationModel, {"generate": _counted(ImageGenerationModel)})
    wrap_methods(TranscriptionModel, {"transcribe": _counted(TranscriptionModel)})


def _passes_on(kind: type) -> bool:
    return issubclass(kind, WrapperModel | FallbackModel) and kind.__module__.startswith("pydantic_ai.")


def _call_of(model: Any, base: type, given: tuple[Any, ...], named: dict[str, Any]) -> RawCall | None:
    if (base is Model and is_requesting.get()) or (caller := find_caller()) is None or step_reports_usage():
        return None
    steps = caller.steps
    calls = (ModelCalls if base is Model else other_calls)(
        model.model_name, model.base_url or "", steps.price
    )
    # A run that is held in a block runs its hooks in its caller's task, outside the flow.
    is_outside = not caller.is_tool and steps.why_stopped is not None
    token = current_account.set(steps.account if is_outside else current_account.get())
    try:
        guess = in_request(next(iter((*given, *named.values())), ""))
        outer = outer_request if base is Model else outer_embedding
        return RawCall(model, calls, steps.limits_cost, guess, outer)
    finally:
        current_account.reset(token)


def _report(call: RawCall, result: Any) -> None:
    if call.is_waived:
        return
    call.report(tokens_of(result.usage), getattr(result, "text", None) or "")
    note_request(result)


def _counted(base: type) -> Callable[[Any], Any]:
    return partial(counted_async, lambda model, given, named: _call_of(model, base, given, named), _report)


def _stream(usual: Any) -> Any:
    @wraps(usual)
    def method(model: Any, /, *given: Any, **named: Any) -> Any:
        call = _call_of(model, Model, given, named)
        return usual(model, *given, **named) if call is None else counted(call, model, given, named)

    @asynccontextmanager
    async def counted(call: RawCall, model: Any, given: Any, named: Any) -> AsyncIterator[Any]:
        async with call, AsyncExitStack() as stack:
            with call.sending():
                stream = await stack.enter_async_context(usual(model, *given, **named))
            try:
                yield stream
            finally:
                _report(call, stream.get())

    return method


def _batch(usual: Any) -> Any:
    @wraps(usual)
    def method(model: Any, /, *given: Any, **named: Any) -> Any:
        if (call := _call_of(model, Model, (), {})) is None:
            return usual(model, *given, **named)
        with call, call.sending():
            _report(call, response := usual(model, *given, **named))
        return response

    return method
