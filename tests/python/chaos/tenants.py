"""The tenants' agents. All have one name, but each its own limits, and a model and tools that log."""

import asyncio
import random
import secrets
import time
from contextvars import ContextVar

from agentgpu import Agent, Budget, Limits, Rate, Reply, Request, Runtime, ToolCall, tool
from event_log import EventLog
from script import ALL, TENANTS, Prompt, last_prompt, new_id, summary

TOKEN_BITS = 44
"""So many that a sum tells which replies are in it."""

caller: ContextVar[tuple[str, str | None]] = ContextVar("caller")
"""The tenant, and the turn that it asked for. One that only recovers has asked for none."""


def budget_of(name: str) -> Budget:
    return Budget(name, tokens=2**62, reserve=1)


def rate_of(name: str) -> Rate:
    """Calls often wait for that of all tenants, but no process that is stopped can hold either up."""
    return Rate(name, per_minute=20_000) if name == ALL else Rate(name, concurrent=1000)


def agent_of(tenant: str, runtime: Runtime, log: EventLog) -> Agent:
    def identity() -> dict[str, object]:
        return {"agent": tenant, "caller": caller.get(None)}

    def see(request: Request) -> None:
        log.write("request", messages=[summary(one) for one in request.messages], **identity())

    def answer(request: Request) -> Reply:
        messages = [summary(one) for one in request.messages]
        prompt = last_prompt(messages)
        turn = messages[messages.index(("user", str(prompt))) :]
        step = sum(kind == "reply" for kind, *_ in turn)
        reply = _new_reply(prompt, step, [one.name for one in request.tools])
        log.write("reply", id=reply.text, prompt=prompt, step=step, tokens=reply.output_tokens, after=turn)
        return reply

    def plain_model(request: Request) -> Reply:
        see(request)
        time.sleep(_delay_s())
        return answer(request)

    async def async_model(request: Request) -> Reply:
        see(request)
        await asyncio.sleep(_delay_s())
        return answer(request)

    def take_effect(name: str, call: str, prompt: str, key: str) -> str:
        log.write("effect", tool=name, call=call, prompt=prompt.split(), idempotency_key=key, **identity())
        if "safe" in name.split("_") and random.random() < 0.1:
            raise ConnectionError("try again")
        return new_id()

    def plain_tool(name: str, **options: bool) -> object:
        def function(call: str, prompt: str, idempotency_key: str) -> str:
            result = take_effect(name, call, prompt, idempotency_key)
            time.sleep(_delay_s())
            return result

        return tool(name=name, **options)(function)

    def async_tool(name: str, **options: bool) -> object:
        async def function(call: str, prompt: str, idempotency_key: str) -> str:
            result = take_effect(name, call, prompt, idempotency_key)
            await asyncio.sleep(_delay_s())
            return result

        return tool(name=name, **options)(function)

    tools = [
        plain_tool("plain_unsafe"),
        async_tool("async_unsafe"),
        plain_tool("plain_safe", safe_to_repeat=True),
        async_tool("async_safe", safe_to_repeat=True),
        plain_tool("approved_unsafe", needs_approval=True),
    ]
    outer, inner = (plain_model, async_model) if TENANTS.index(tenant) % 2 else (async_model, plain_model)
    shared = [budget_of(tenant), budget_of(ALL), rate_of(tenant), rate_of(ALL)]
    limits = Limits(shared=shared, tokens=None, backoff=0.01)
    sub_agent = Agent(inner, tools, name="sub_agent", limits=limits, runtime=runtime)
    return Agent(outer, [*tools, sub_agent], name="support", limits=limits, runtime=runtime)


def _new_reply(prompt: Prompt, step: int, tools: list[str]) -> Reply:
    """No two are alike, so an id that is used again goes with another call."""
    reply_id, calls = new_id(), []
    for index in range(random.randint(1, 3) if random.random() < 0.9 - 0.35 * step else 0):
        name, call = random.choice(tools), f"{reply_id}.{index}"
        if name == "sub_agent":
            arguments = {"task": str(prompt._replace(conversation=f"sub-{call}"))}
        else:
            arguments = {"call": call, "prompt": str(prompt)}
        calls.append(ToolCall(name, arguments, call))
    return Reply(reply_id, calls, output_tokens=1 + secrets.randbits(TOKEN_BITS))


def _delay_s() -> float:
    return random.choice((0, 0, 0.002, 0.01, 0.04))
