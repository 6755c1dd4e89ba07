"""What a run's code asks of a model object itself counts toward the run's limits and budgets."""

import asyncio
import copy

import pydantic_site
import pytest
from agentgpu import Budget, Ending, InvalidError, Limits, Usage, step
from agentgpu.integrations.pydantic_ai import LimitError
from agentgpu.models import Price
from pydantic_ai import Agent, BinaryContent, Embedder, ModelResponse, RequestUsage, RunContext, TextPart
from pydantic_ai.embeddings import TestEmbeddingModel as Embeddings
from pydantic_ai.images.test import TestImageGenerationModel as Painter
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel as StandIn
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.transcription.test import TestTranscriptionModel as Listener
from pydantic_site import drain
from test_pydantic_ai_delegation import HELP, asking

site = pydantic_site.site
ASKED = HELP, None, ModelRequestParameters()


async def whole(model):
    return (await model.request(*ASKED)).text


async def streamed(model):
    async with model.request_stream(*ASKED) as stream:
        async for _ in stream:
            pass
    return stream.get().text


async def by_fallback(model):
    return await whole(FallbackModel(model))


async def by_later_class(model):
    class Later(type(model)):
        async def request(self, *given):
            return await super().request(*given)

    return await whole(Later("m", provider=model._provider))


async def with_spare(model):
    model = copy.copy(model)
    model.spare = StandIn()
    return await whole(model)


async def by_own_wrapper(model):
    class Passing(WrapperModel):
        async def request(self, *given):
            return await self.wrapped.request(*given)

    return await whole(Passing(model))


@pytest.mark.parametrize(
    ("ask", "where"),
    [(whole, "hook"), (whole, "thread")]
    + [(one, "tool") for one in (streamed, by_fallback, by_later_class, with_spare, by_own_wrapper)],
)
def test_a_models_own_request_is_counted_once(site, ask, where):
    agent = site.durable(asking(site, ask, where), price=Price(1e6, 1e6))
    assert asyncio.run(drain(agent, "iter", key=site.key)) == "helped"
    assert asyncio.run(ask(pydantic_site.model_at(site.server.url))) == "helped"
    usage = site.runtime.get(site.key).usage
    assert (usage.tokens, usage.cost, site.requests) == (39, 39, 4)


def test_a_step_that_reports_its_usage_is_counted_once(site):
    async def ask(model):
        async def send():
            return await whole(model)

        return await step(send, usage=lambda _: Usage(input_tokens=1000))

    assert site.durable(asking(site, ask, "tool")).run_sync("go", key=site.key).output == "helped"
    assert site.runtime.get(site.key).usage.tokens == 1026


@pytest.mark.parametrize("where", ["tool", "hook"])
def test_a_raw_request_uses_up_a_budget(site, where):
    limits = Limits(shared=Budget(site.key, tokens=30, reserve=13))
    with pytest.raises(LimitError) as raised:
        site.durable(asking(site, whole, where)).run_sync("go", limits=limits)
    assert (raised.value.result.ending, site.requests) == (Ending.OUT_OF_BUDGET, 2)


@pytest.mark.parametrize("is_added", [False, True])
def test_embeddings_are_counted_once_and_need_a_price_under_a_limit_on_cost(site, is_added):
    site.says([("search", {})], "done")

    async def search(ctx: RunContext):
        result = await Embedder(Embeddings("e")).embed_query("one two three")
        assert result.usage.input_tokens == 3
        if is_added:
            ctx.usage.incr(result.usage)

    agent, free = Agent(site.model, tools=[search]), {"m": Price(0, 0)}
    site.durable(agent, price=free | {"e": Price(2e6, 0)}).run_sync("go", key=site.key)
    usage = site.runtime.get(site.key).usage
    assert (usage.tokens, usage.cost) == (26 + 3, 6)
    with pytest.raises(InvalidError, match="'e'"):
        site.durable(agent, price=free).run_sync("go", limits=Limits(cost=1))


@pytest.mark.parametrize("is_image", [False, True])
def test_images_and_transcriptions_are_counted(site, is_image):
    used = []

    async def ask(_):
        if is_image:
            result = await Painter().generate("one two three")
        else:
            result = await Listener().transcribe(BinaryContent(b"RIFF", media_type="audio/wav"))
        used.append(result.usage.total_tokens)
        return "helped"

    assert site.durable(asking(site, ask, "tool")).run_sync("go", key=site.key).output == "helped"
    assert used[0] and site.runtime.get(site.key).usage.tokens == 26 + used[0]


def test_the_replies_of_a_batch_are_counted(site):
    class Batching(StandIn):
        def batch_decode(self, result, request):
            return ModelResponse([TextPart(result)], usage=RequestUsage(input_tokens=100))

    async def ask(_):
        return Batching().batch_decode("helped", None).text

    assert site.durable(asking(site, ask, "tool")).run_sync("go", key=site.key).output == "helped"
    assert site.runtime.get(site.key).usage.tokens == 126
