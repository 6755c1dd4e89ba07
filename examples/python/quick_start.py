"""An agent with one tool. It needs no key and no download, since a function stands in for the model."""

from agentgpu import Agent, Limits, Reply, Request, ToolCall, ToolResult


def weather(city: str) -> str:
    """The weather in a city right now."""
    return f"18 °C and sunny in {city}"


def model(request: Request) -> Reply:  # Or agentgpu.models.OpenAI(...), or Anthropic(...).
    last = request.messages[-1]
    if isinstance(last, ToolResult):
        return Reply(f"It is {last.text}.")
    return Reply(tool_calls=[ToolCall("weather", {"city": "Lisbon"})])


agent = Agent(model, tools=[weather], limits=Limits(steps=10, time=60))
result = agent.run("What is the weather in Lisbon?")
print(f"{result.ending}: {result.text}")
