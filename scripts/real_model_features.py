"""The checks of streaming, typed output and trimming that real_model_check.py runs against a real model."""

from collections.abc import Callable
from typing import Any, Literal

from agentgpu import Agent, Ending, Limits, ModelError, Reply, Request, Result, Runtime, TextDelta, trim
from agentgpu.messages import Message, ToolCall, ToolResult, UserMessage
from agentgpu.models import OpenAI
from pydantic import BaseModel

STEPS = 200
CONTEXT_TOKENS = 2048
TRIM_TOKENS = 400
TASK = "Turn the pages until the book ends."


class Capital(BaseModel):
    city: str
    continent: Literal["Africa", "Asia", "Europe"]


def streaming(url: str, runtime: Runtime) -> dict[str, bool]:
    agent = Agent(_llama(url, stop=["."]), runtime=runtime)
    run = agent.start("What is the capital of France?", deltas=True)
    pieces = [step.text for step in run if isinstance(step, TextDelta)]
    result = run.result()
    return {
        f"the text came in {len(pieces)} pieces: {pieces}": result.ok and len(pieces) > 1,
        "the pieces add up to the answer": "".join(pieces) == result.text,
        f"the stream reported its usage: {result.usage}": not result.usage.estimated,
    }


def typed_output(url: str, runtime: Runtime) -> dict[str, bool]:
    result = Agent(_llama(url), output=Capital, runtime=runtime).run(
        "What is the capital of France, and where is it?"
    )
    return {f"a typed answer validated: {result.output!r}": isinstance(result.output, Capital)}


def trimming(url: str, runtime: Runtime) -> dict[str, bool]:
    result = _read_book(url, runtime, trim(TRIM_TOKENS))
    return {f"with trim: {_summary(result)}": result.ok and result.usage.steps == STEPS}


def overflow(url: str, runtime: Runtime) -> dict[str, bool]:
    result = _read_book(url, runtime, None)
    is_full = result.ending is Ending.FAILED and _largest(result) > 0.9 * CONTEXT_TOKENS
    return {f"without trim the context fills up: {_summary(result)}": is_full}


def _summary(result: Result) -> str:
    return f"{result.ending} after {result.usage.steps} steps, of up to {_largest(result)} input tokens"


def _largest(result: Result) -> int:
    return max(message.input_tokens for message in result.messages if isinstance(message, Reply))


def _read_book(url: str, runtime: Runtime, before_model: Callable[[Request], Request] | None) -> Result:
    # Forced, since the model would soon stop. In `extra_body`, a tool choice holds for every call.
    reading = _llama(url, temperature=0.3, parallel_tool_calls=False, extra_body={"tool_choice": "required"})
    answering = _llama(url, temperature=0.3, tool_choice="none", stop=["."])
    pages = 0

    def turn_page(direction: Literal["forward"]) -> str:
        """Turns a page of the book."""
        nonlocal pages
        pages += 1
        return f"This is page {pages}." if pages < STEPS - 1 else "The book has ended."

    async def model(request: Request) -> Reply:
        reply = await (reading if pages < STEPS - 1 else answering)(request)
        if reply.stop == "cut_off":  # Now and then it rambles, and never gets to its call.
            raise ModelError("the reply was cut off")
        return reply

    limits = Limits(steps=STEPS, attempts=10, backoff=0.001)
    agent = Agent(model, [turn_page], before_model=before_model, limits=limits, runtime=runtime)
    return agent.run(TASK, history=_example())


def _example() -> list[Message]:
    """A model this small learns to call a tool only from examples."""
    example: list[Message] = []
    for number in range(3):
        call = ToolCall("turn_page", {"direction": "forward"}, f"example{number}")
        example += [UserMessage(TASK), Reply(tool_calls=[call]), ToolResult(call, "The book has ended.")]
        example.append(Reply("I have read the book."))
    return example


def _llama(url: str, temperature: float = 0, **options: Any) -> OpenAI:
    return OpenAI("smollm2", base_url=url, temperature=temperature, max_tokens=100, **options)
