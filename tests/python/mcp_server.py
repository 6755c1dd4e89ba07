"""An MCP server for tests, over stdio or on the listening socket whose descriptor it is given.

It notes its process id and the calls that matter in files of its working folder.
"""

import asyncio
import base64
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, Image, MCPServer

PNG = b"\x89PNG\r\n\x1a\n" + bytes(2 << 20)  # More than the library takes in one event by default.
server = MCPServer("tests", log_level="CRITICAL")
arrived = []


def note(name, line):
    with open(name, "a") as file:
        print(line, file=file)


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def add(numbers: list[int], start: int = 100) -> int:
    """Adds numbers."""
    return start + sum(numbers)


@server.tool(name="process.id")
def process_id() -> int:
    return os.getpid()


@server.tool()
async def picture(context: Context):
    await context.report_progress(0)  # So that the answer is a stream of events.
    return ["A picture:", Image(data=PNG, format="png")]


@server.tool()
def report() -> types.CallToolResult:
    pdf = types.BlobResourceContents(uri="file:///a.pdf", blob=base64.b64encode(b"%PDF-1").decode())
    content = [types.TextContent(text="One row."), types.EmbeddedResource(resource=pdf)]
    return types.CallToolResult(content=content, structured_content={"rows": [1]})


@server.tool()
def refuse() -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text="no such order")], is_error=True)


@server.tool()
def setting(name: str, context: Context) -> str:
    return (context.headers or os.environ).get(name, "unset")


@server.tool()
async def meet(count: int) -> str:
    """Returns once that many calls have arrived. With a count of 0, it only looks."""
    if count:
        arrived.append(1)
    while len(arrived) < count:
        await asyncio.sleep(0.01)
    return f"{os.getpid()} {len(arrived)}"


@server.tool()
async def hang():
    note("calls", "hang")
    note("pids", subprocess.Popen(["sleep", "100"]).pid if len(sys.argv) == 1 else os.getpid())
    time.sleep(100)


@server.tool()
def die():
    note("calls", "die")
    os._exit(1)


@server.tool()
def change():
    server.remove_tool("refuse")
    server.add_tool(lambda: "new", name="novelty")


def guarded(app):
    async def serve(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        status = int(headers.get(b"x-status", 0))
        if b"x-sessions" in headers and headers.get(b"mcp-method") == b"server/discover":
            status = 400  # As a server does that knows only the protocol with sessions.
        if not status:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        return await send({"type": "http.response.body"})

    return serve


if __name__ == "__main__":
    note("pids", os.getpid())
    if Path("changed").exists():
        change()
    if len(sys.argv) == 1:
        server.run()
    else:
        config = uvicorn.Config(guarded(server.streamable_http_app()), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
