"""Batches and embeddings inside a graph count toward its run."""

import pytest
from agentgpu import InvalidError, Limits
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


class Cached(Lengths):
    def __init__(self):
        self.inner, self.known = Lengths(), {}

    def embed_documents(self, texts):
        return [
            self.known.get(one) or self.known.setdefault(one, self.inner.embed_query(one)) for one in texts
        ]


@pytest.mark.parametrize(("kind", "tokens"), [(Lengths, 22), (Cached, 11)])
def test_embeddings_are_counted_once(runtime, request, kind, tokens):
    async def node(state):
        model = kind()
        assert model.embed_query(TEXT) == await model.aembed_query(TEXT) == [40]

    awaited(Durable(in_a_row(node), runtime=runtime, price=Price(1e6, 0)), script(), key=request.node.name)
    assert kind().embed_query(TEXT) == [40]
    usage = runtime.get(request.node.name).usage
    assert (usage.tokens, usage.cost) == (tokens, tokens)


def test_embeddings_need_a_price_under_a_limit_on_cost(runtime):
    def node(state):
        Lengths().embed_documents([TEXT])

    with pytest.raises(InvalidError, match="'Lengths'"):
        Durable(in_a_row(node), runtime=runtime).invoke(script(), limits=Limits(cost=1))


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
