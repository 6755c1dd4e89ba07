"""Counts the embeddings that a run's code asks for. LangChain has no callback or usage for them."""

from functools import cache, wraps
from typing import Any

from langchain_core.embeddings import Embeddings

from agentgpu.integrations._raw import RawCall, is_embedding, other_calls, passes_on, wrap_methods
from agentgpu.integrations.langgraph import _models
from agentgpu.integrations.langgraph._context import current_run


@cache
def install() -> None:
    plain = dict.fromkeys(("embed_documents", "embed_query"), _plain)
    wrap_methods(Embeddings, plain | dict.fromkeys(("aembed_documents", "aembed_query"), _awaited))


def _call_of(model: Any, given: tuple[Any, ...], named: dict[str, Any]) -> RawCall | None:
    if (run := current_run.get()) is None or is_embedding.get() or passes_on(model, Embeddings):
        return None
    texts = next(iter((*given, *named.values())), ())
    if not isinstance(texts, list | tuple):
        texts = [texts]
    if not texts:
        return None
    settings, kind = getattr(model, "__dict__", {}), type(model)
    name = next(iter(_models.names_in(settings)), kind.__name__)
    url = _models.url_in(settings, kind.__module__.partition(".")[0].removeprefix("langchain_"))
    guess = _models.estimate(map(str, texts))
    return RawCall(other_calls(name, url, run.price), run.flow.scope.plan.limits_cost, guess)


def _plain(usual: Any) -> Any:
    @wraps(usual)
    def method(model: Any, /, *given: Any, **named: Any) -> Any:
        if (call := _call_of(model, given, named)) is None:
            return usual(model, *given, **named)
        with call, call.sending(is_embedding):
            return usual(model, *given, **named)

    return method


def _awaited(usual: Any) -> Any:
    @wraps(usual)
    async def method(model: Any, /, *given: Any, **named: Any) -> Any:
        if (call := _call_of(model, given, named)) is None:
            return await usual(model, *given, **named)
        async with call:
            with call.sending(is_embedding):
                return await usual(model, *given, **named)

    return method
