"""Prints an answer as it is written. A function stands in for the model, so it needs no key."""

import time

from agentgpu import Agent, Request, Result, Retry, TextDelta

ANSWER = "It is 18 °C and sunny in Lisbon."


def model(request: Request) -> str:  # Or agentgpu.models.OpenAI(...), or Anthropic(...).
    if request.emit:
        for letter in ANSWER:
            time.sleep(0.01)
            request.emit(letter)
    return ANSWER


for step in Agent(model).stream("What is the weather in Lisbon?", deltas=True):
    match step:
        case TextDelta(text):
            print(text, end="", flush=True)
        case Retry(call=None):
            print(" [starting over]")
        case Result(ending):
            print(f" [{ending}]")
