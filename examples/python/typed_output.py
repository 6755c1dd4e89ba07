"""An answer of a given type. A function stands in for the model, and gets it wrong at first."""

from agentgpu import Agent, Request
from pydantic import BaseModel


class Forecast(BaseModel):
    city: str
    celsius: int


def model(request: Request) -> str:  # Or agentgpu.models.OpenAI(...), or Anthropic(...).
    return (
        '{"city": "Lisbon", "celsius": "mild"}'
        if request.attempt == 1
        else '{"city": "Lisbon", "celsius": 18}'
    )


result = Agent(model, output=Forecast).run("What is the weather in Lisbon?")
print(repr(result.output))
