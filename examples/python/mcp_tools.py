"""An agent that uses the tools of an MCP server. It needs `pip install 'agentgpu[mcp]'`, and no key."""

import sys

from agentgpu import Agent, Reply, Request, ToolCall, ToolResult
from agentgpu.mcp import MCP

SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("weather", log_level="WARNING")

@server.tool(description="The weather in a city right now.")
def weather(city: str) -> str:
    return f"18 °C and sunny in {city}"

server.run()
"""


def model(request: Request) -> Reply:  # Or agentgpu.models.OpenAI(...), or Anthropic(...).
    last = request.messages[-1]
    if isinstance(last, ToolResult):
        return Reply(f"It is {last.text}.")
    return Reply(tool_calls=[ToolCall("weather", {"city": "Lisbon"})])


with MCP(command=[sys.executable, "-c", SERVER], timeout=30) as server:  # Or MCP("https://...").
    result = Agent(model, tools=[server]).run("What is the weather in Lisbon?")
print(f"{result.ending}: {result.text}")
