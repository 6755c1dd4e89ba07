"""Batches and embeddings inside a graph count toward its run."""

from functools import lru_cache, partial

import pytest
from agentgpu import InvalidError, Limits, Usage, step
from agentgpu.integrations.langgraph import Durable
from agentgpu.models import Price
from graphs import awaited, in_a_row, llm, no_langsmith, script, shared_llm  # noqa: F401
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from langchain_core.language_models import BaseLLM
from langchain_core.outputs import Generation, LLMResult

TEXT = "x" * 40
"""It is taken for 11 tokens."""


class Lengths(Embeddings):
    def embed_documents(self, texts):
        return [[len(one)] for one in texts]

    def embed_query(self, text):
        return self.embed_documents([text])[0]


class Spare(Lengths):
    def __init__(self):
        self.inner = Lengths()


class Passing(Spare):
    def embed_documents(self, texts):
        return self.inner.embed_documents(texts)


class CacheBackedEmbeddings(Embeddings):
    def __init__(self):
        self.inner, self.known = Lengths(), {}

    def embed_documents(self, texts):
        return [*map(self.embed_query, texts)]

    def embed_query(self, text):
        return self.known.get(text) or self.known.setdefault(text, self.inner.embed_query(text))


class Remembering(Lengths):
    @lru_cache  # noqa: B019
    def embed_query(self, text):
        return super().embed_query(text)


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [(Lengths, 22), (Spare, 22), (Passing, 22), (CacheBackedEmbeddings, 11), (Remembering, 11)],
)
def test_embeddings_are_counted_once(runtime, request, kind, tokens):
    async def node(state):
        model = kind()
        assert model.embed_query(TEXT) == await model.aembed_query(TEXT) == [40]

    awaited(Durable(in_a_row(node), runtime=runtime, price=Price(1e6, 0)), script(), key=request.node.name)
    assert kind().embed_query(TEXT) == [40]
    usage = runtime.get(request.node.name).usage
    assert (usage.tokens, usage.cost) == (tokens, tokens)


@pytest.mark.parametrize(("kind", "name"), [(Lengths, "Lengths"), (Spare, "Spare"), (Passing, "Lengths")])
def test_embeddings_need_a_price_under_a_limit_on_cost(runtime, kind, name):
    def node(state):
        kind().embed_documents([TEXT])

    graph, limits = in_a_row(node), Limits(cost=1)
    with pytest.raises(InvalidError, match=rf"Durable\(price=\{{'{name}': Price"):
        Durable(graph, runtime=runtime).invoke(script(), limits=limits)
    Durable(graph, runtime=runtime, price={name: Price(0, 0)}).invoke(script(), limits=limits)


def test_what_is_no_function_is_left_as_it_is(runtime):
    class Sizer:
        def __call__(self, text):
            return [len(text)]

    Durable(in_a_row(lambda state: None), runtime=runtime).invoke(script())
    methods = Sizer(), partial(Sizer()), Lengths().embed_query, staticmethod(Sizer())
    for method in *methods, classmethod(lambda _, text: [len(text)]):
        assert type("Odd", (Lengths,), {"embed_query": method})().embed_query(TEXT) == [40]
    Remembering.embed_query.cache_clear()


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_step_that_reports_its_usage_is_counted_once(runtime, request, is_chat):
    def ask():
        return Completing().invoke(TEXT) if is_chat else Lengths().embed_query(TEXT)

    def node(state):
        step(ask, usage=lambda _: Usage(input_tokens=1000))

    Durable(in_a_row(node), runtime=runtime).invoke(script(), key=request.node.name)
    assert runtime.get(request.node.name).usage.tokens == 1000


def test_a_model_that_is_a_pydantic_class_is_counted_by_its_name(runtime, request):
    def node(state):
        class Named(DeterministicFakeEmbedding):
            model: str = "e"

            def embed_query(self, text):
                return super().embed_query(text)

        assert len(Named(size=2).embed_query(TEXT)) == 2

    Durable(in_a_row(node), runtime=runtime, price={"e": Price(2e6, 0)}).invoke(
        script(), key=request.node.name
    )
    assert runtime.get(request.node.name).usage.cost == 22


class Completing(BaseLLM):
    """Reports one usage for all its prompts, as OpenAI's does."""

    def _generate(self, prompts, *_, **__):
        usage = {"prompt_tokens": 10 * len(prompts), "completion_tokens": 3 * len(prompts)}
        return LLMResult(
            generations=[[Generation(text="a")] for _ in prompts], llm_output={"token_usage": usage}
        )

    @property
    def _llm_type(self):
        return "completing"


@pytest.mark.parametrize("is_chat", [True, False])
@pytest.mark.parametrize("way", ["batch", "abatch", "batch_as_completed"])
def test_each_prompt_of_a_batch_is_counted_once(runtime, llm, request, is_chat, way):  # noqa: F811
    call = getattr(llm.chat if is_chat else Completing(), way)

    def plain(state):
        assert len(list(call([TEXT] * 3))) == 3

    async def awaiting(state):
        assert len(await call([TEXT] * 3)) == 3

    graph = in_a_row(awaiting if way == "abatch" else plain)
    awaited(Durable(graph, runtime=runtime), script(), key=request.node.name)
    usage = runtime.get(request.node.name).usage
    assert (usage.steps, usage.tokens) == (3, 39)
