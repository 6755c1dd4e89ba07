"""Counts the requests that a durable run's code makes on a `Model` itself, without a `Runner`."""

from collections.abc import AsyncIterator
from functools import cache, partial, wraps
from typing import Any

from agents import Model

from agentgpu.integrations._raw import RawCall, counted_async, wrap_methods
from agentgpu.integrations._steps import ModelCalls, is_requesting, outer_request, step_reports_usage
from agentgpu.integrations.openai_agents import _responses
from agentgpu.integrations.openai_agents._estimates import Estimates
from agentgpu.integrations.openai_agents._models import name_and_url
from agentgpu.integrations.openai_agents._scope import find_scope


@cache
def install() -> None:
    wrap_methods(
        Model, {"get_response": partial(counted_async, _call_of, _report), "stream_response": _stream}
    )


def _call_of(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RawCall | None:
    if is_requesting.get() or (scope := find_scope()) is None or step_reports_usage():
        return None
    given = dict(zip(("system_instructions", "input", "settings", "tools"), args, strict=False)) | kwargs
    guess = Estimates().of(given.get("system_instructions"), given.get("input", ""), given.get("tools") or ())
    calls = ModelCalls(*name_and_url(model), scope.run.price)
    return RawCall(model, calls, scope.run.limits_cost, guess, outer_request)


def _report(call: RawCall, response: Any) -> None:
    reply, tokens = _responses.describe(response)
    call.report(tokens, reply.text)


def _stream(usual: Any) -> Any:
    @wraps(usual)
    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (call := _call_of(model, args, kwargs)) is None:
            return usual(model, *args, **kwargs)
        with call.sending():
            return _counted(call, usual(model, *args, **kwargs))

    return method


async def _counted(call: RawCall, stream: Any) -> AsyncIterator[Any]:
    """The call ends before its last event is passed on, since a reader may leave the stream open there."""
    events, final = aiter(stream), None
    try:
        async with call:
            while final is None:
                with call.sending():
                    if (event := await anext(events, None)) is None:
                        return
                if _responses.is_final(event):
                    _report(call, (final := event).response)
                else:
                    yield event
        yield final
        async for event in events:
            yield event
    finally:
        if hasattr(events, "aclose"):
            await events.aclose()
