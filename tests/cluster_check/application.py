"""An agent and a flow that log what they do and see. No two replies or results are alike."""

import asyncio
import random
import secrets

from agentgpu import (
    Agent,
    Budget,
    Limits,
    Message,
    Reply,
    Request,
    Runtime,
    ToolCall,
    ToolResult,
    UnknownOutcomeError,
    Usage,
    flow,
    sleep,
    step,
    tool,
)
from events import EventLog

BUDGET = Budget("everyone", tokens=2**62, reserve=1)
# A leader that went by a clock an hour ahead would end every run.
_LIMITS = Limits(shared=BUDGET, tokens=None, backoff=0.01, time=1800)


def summary(message: Message) -> list[object]:
    if isinstance(message, Reply):
        return ["reply", message.text, message.output_tokens, [call.id for call in message.tool_calls]]
    if isinstance(message, ToolResult):
        return ["result", message.call.id, message.outcome, message.text]
    return ["user", message.text]


class Application:
    def __init__(self, runtime: Runtime, log: EventLog) -> None:
        self._log = log
        tools = [
            tool(name="unsafe")(self._unsafe),
            tool(name="safe", safe_to_repeat=True)(self._safe),
            tool(name="approved", needs_approval=True)(self._unsafe),
        ]
        self.agent = Agent(self._model, tools, name="agent", limits=_LIMITS, runtime=runtime)
        self.flow = flow(name="flow", limits=_LIMITS, runtime=runtime)(self._flow)

    def of(self, key: str) -> Agent:
        return self.flow if key.startswith("flow") else self.agent

    async def _model(self, request: Request) -> Reply:
        key = request.messages[0].text
        self._log.write("saw", key=key, first=0, messages=[summary(one) for one in request.messages])
        text, tokens = await self._complete(key)
        is_last = sum(isinstance(one, Reply) for one in request.messages) == 2
        names = random.choices(("unsafe", "safe", "approved"), (6, 3, 1), k=0 if is_last else 2)
        calls = [
            ToolCall(name, {"key": key, "call": f"{text}.{index}"}, f"{text}.{index}")
            for index, name in enumerate(names)
        ]
        return Reply(text, calls, output_tokens=tokens)

    async def _flow(self, run: str) -> list[str]:
        """The code between steps may run ahead of the store, so only a later step says what it was given."""

        async def act(call: str, values: list[str], is_safe: bool, idempotency_key: str) -> str:
            self._log.write("stepped", key=run, values=values)
            return await self._take_effect(run, call, idempotency_key, is_safe)

        async def unsafe(call: str, values: list[str]) -> str:
            try:
                return await step(act, call, values, False)
            except UnknownOutcomeError:
                return "unknown"

        text, _ = await step(self._complete, run, usage=lambda reply: Usage(output_tokens=reply[1]))
        values = [text, await unsafe(f"{text}.0", [text])]
        await sleep(0.05)
        safe = step(act, f"{text}.2", values, True, safe_to_repeat=True, attempts=10)
        return [*values, *await asyncio.gather(unsafe(f"{text}.1", values), safe)]

    async def _complete(self, key: str) -> tuple[str, int]:
        await _work()
        text, tokens = secrets.token_hex(6), 1 + secrets.randbits(40)
        self._log.write("reply", key=key, text=text, tokens=tokens)
        return text, tokens

    async def _unsafe(self, key: str, call: str, idempotency_key: str) -> str:
        return await self._take_effect(key, call, idempotency_key, is_safe=False)

    async def _safe(self, key: str, call: str, idempotency_key: str) -> str:
        return await self._take_effect(key, call, idempotency_key, is_safe=True)

    async def _take_effect(self, key: str, call: str, idempotency_key: str, is_safe: bool) -> str:
        value = secrets.token_hex(6)
        self._log.write(
            "effect", key=key, call=call, idempotency_key=idempotency_key, is_safe=is_safe, value=value
        )
        await _work()
        return value


async def _work() -> None:
    await asyncio.sleep(random.choice((0, 0.02, 0.1, 0.4)))
