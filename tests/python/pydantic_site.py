"""What the tests of the adapter for Pydantic AI share: a scripted provider, and agents that use it."""

import itertools
import ssl

import pydantic
import pytest
from agentgpu import Limits
from agentgpu.integrations.pydantic_ai import Durable
from frameworks import provider
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from provider_wires import ChatCompletions
from pydantic_ai import (
    Agent,
)
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from scripted import until

QUICK = Limits(backoff=0.001)
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # They are slow to load.
_keys = itertools.count()


class Wire(ChatCompletions):
    @classmethod
    def check(cls, body):
        pass


def prompt_of(body):
    content = [one["content"] for one in body["messages"] if one["role"] == "user"][0]  # noqa: RUF015
    return content if isinstance(content, str) else content[0]["text"]


def turn_of(body):
    return sum(one["role"] == "assistant" for one in body["messages"])


def answer(body, reply):
    """A reply is a text, in which `{}` stands for all tool results, or a list of (tool, arguments)."""
    if isinstance(reply, str):
        return Wire.reply(reply.replace("{}", " | ".join(Wire.results(body))))
    if isinstance(reply, list):  # The ids repeat from turn to turn, as some servers' do.
        return Wire.reply(calls=[(f"call_{index}", *call) for index, call in enumerate(reply)])
    return reply(body) if callable(reply) else reply


def scripts(**by_prompt):
    return lambda body: answer(body, by_prompt[prompt_of(body)][turn_of(body)])


def model_at(url, name="m"):
    http = DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES, trust_env=False)
    client = AsyncOpenAI(base_url=url, api_key="none", http_client=http)
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client))


class Site:
    """A provider, and agents that use it."""

    def __init__(self, server, runtime):
        self.server, self.runtime, self.key, self.deeds = server, runtime, f"pydantic-{next(_keys)}", []
        self.model = model_at(server.url)

    def says(self, *replies, **by_prompt):
        self.server.respond = scripts(go=replies, **by_prompt)

    def durable(self, agent=None, **options):
        defaults = {"name": "pydantic", "runtime": self.runtime, "limits": QUICK}
        return Durable(agent or self.agent(), **defaults | options)

    def agent(self, **options):
        def pay(euros: int, to: str = "Ann") -> str:
            self.deeds.append(euros)
            return f"paid {euros} to {to}"

        return Agent(self.model, **{"tools": [pay]} | options)

    @property
    def requests(self):
        return len(self.server.received)


@pytest.fixture
def site(runtime):
    with provider(Wire, None) as server:
        yield Site(server, runtime)


def pay(euros):
    return [("pay", {"euros": euros})]


def waiting(runtime, key, count=1):
    return until(lambda: len(found := runtime.approvals(key)) == count and found)


class Order(pydantic.BaseModel):
    item: str
    count: int


def edited(text, edit):
    reply = Wire.reply(text)
    reply.edit = edit
    return reply


async def drain(agent, method, **arguments):
    async with getattr(agent, method)("go", **arguments) as driven:
        if method == "run_stream":
            return await driven.get_output()
        async for _ in driven:
            pass
    return driven.result.output


HELD = ["run_stream", "run_stream_events", "iter"]
