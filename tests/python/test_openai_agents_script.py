"""A provider that plays a script for each agent and keeps no state. The adapter's other tests use it."""

import asyncio
import json
import ssl
from contextlib import contextmanager

import agents
from agentgpu import Limits
from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from frameworks import provider
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from provider_wires import ChatCompletions, Responses

agents.set_tracing_disabled(True)
agents.set_trace_processors([])
NO_ROOTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # To load them would take longer than most tests.


class Chat(ChatCompletions):
    sdk_model = OpenAIChatCompletionsModel

    @classmethod
    def check(cls, body):
        """The SDK's requests are its own affair."""

    @staticmethod
    def instructions(body):
        return body["messages"][0]["content"]


class Items(Responses):
    sdk_model = OpenAIResponsesModel

    @classmethod
    def check(cls, body):
        """The SDK's requests are its own affair."""

    @staticmethod
    def instructions(body):
        return body["instructions"]

    @staticmethod
    def results(body):
        return [item["output"] for item in body["input"] if item.get("type", "").endswith("call_output")]


def client_at(url, **options):
    http = DefaultAsyncHttpxClient(verify=NO_ROOTS, trust_env=False)
    return AsyncOpenAI(base_url=url, api_key="none", http_client=http, **options)


def model_at(url, wire=Items, name="m"):
    return wire.sdk_model(name, client_at(url))


def playing(wire, scripts):
    """The first word of an agent's instructions names its script: rounds of calls, and then the answer.

    A call is a tool's name and its arguments. In the answer, RESULTS stands for the tools' results.
    """

    def respond(body):
        name, history = wire.instructions(body).split()[0], body[wire.history]
        *rounds, answer = scripts[name]
        turn, seen = sum(one.get("role") == "user" for one in history), json.dumps(history)
        for number, calls in enumerate(rounds):
            if (prefix := f"{name}-{turn}-{number}-") not in seen:
                return wire.reply(calls=[(f"{prefix}{n}", *call) for n, call in enumerate(calls)])
        if callable(answer):
            return answer(body)
        return wire.reply(answer.replace("RESULTS", " | ".join(map(str, wire.results(body)))))

    return respond


@contextmanager
def scripted(wire=Items, **scripts):
    """The server's `agent(name, ...)` makes an agent that follows that script."""
    with provider(wire, playing(wire, scripts)) as server:
        model = model_at(server.url, wire)
        server.agent = lambda name, **fields: Agent(name, **{"instructions": name, "model": model} | fields)
        yield server


@function_tool
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


ADDING = [[("add", {"a": 1, "b": 2})], "sum RESULTS"]
FAST = Limits(backoff=0.001)


def in_turn(*answers):
    remaining = list(answers)
    return lambda _: remaining.pop(0)


async def text_of(result):
    deltas = [one.data async for one in result.stream_events() if one.type == "raw_response_event"]
    return [one.delta for one in deltas if one.type == "response.output_text.delta"]


def test_the_script_is_played_without_the_adapter():
    with scripted(Chat, one=ADDING) as server:
        result = asyncio.run(Runner.run(server.agent("one", tools=[add]), "go"))
        assert result.final_output == "sum 3"
        assert len(server.received) == 2
