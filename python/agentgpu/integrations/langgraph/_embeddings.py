"""Counts the embeddings that a run's code asks for. LangChain has no callback or usage for them."""

from functools import cache, partial, wraps
from typing import Any

from langchain_core.embeddings import Embeddings

from agentgpu.integrations._raw import RawCall, counted_async, other_calls, outer_embedding, wrap_methods
from agentgpu.integrations._steps import step_reports_usage
from agentgpu.integrations.langgraph import _models
from agentgpu.integrations.langgraph._context import current_run


@cache
def install() -> None:
    plain = dict.fromkeys(("embed_documents", "embed_query"), _plain)
    awaited = dict.fromkeys(("aembed_documents", "aembed_query"), partial(counted_async, _call_of, None))
    # By name, since the package that has this class is optional.
    wrap_methods(Embeddings, plain | awaited, lambda kind: kind.__name__ == "CacheBackedEmbeddings")


def _call_of(model: Any, given: tuple[Any, ...], named: dict[str, Any]) -> RawCall | None:
    if (run := current_run.get()) is None or step_reports_usage():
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
    calls = other_calls(name, url, run.price)
    return RawCall(model, calls, run.flow.scope.plan.limits_cost, guess, outer_embedding)


def _plain(usual: Any) -> Any:
    @wraps(usual)
    def method(model: Any, /, *given: Any, **named: Any) -> Any:
        if (call := _call_of(model, given, named)) is None:
            return usual(model, *given, **named)
        with call, call.sending():
            return usual(model, *given, **named)

    return method
