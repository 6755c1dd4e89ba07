"""A support service on two workers. Any worker can answer any request, and either may go at any time.

    pip install fastapi sse-starlette uvicorn
    uvicorn app:app --workers 2      # then open http://127.0.0.1:8000
    kill -HUP PID_OF_UVICORN         # replaces the workers, one after the other

It has no login. A real service takes the tenant from its own, and lets only staff answer approvals.
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import agentgpu
from agentgpu import Agent, Budget, Limits, Runtime
from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi import Path as InPath
from fastapi.responses import FileResponse
from sse_starlette import EventSourceResponse
from support import Customer, look_up, model, refund

runtime = Runtime(os.environ.get("AGENTGPU_CLUSTER", "state"))
agent = Agent(model, [look_up, refund], context=Customer, name="support", runtime=runtime)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with runtime, runtime.serve([agent], drain=30):
        yield


app = FastAPI(lifespan=lifespan)
Name = Annotated[str, InPath(pattern=r"^[A-Za-z0-9-]{1,64}$")]


async def key_of(tenant: Name, ticket: Name) -> str:
    return f"{tenant}/{ticket}"


Key = Annotated[str, Depends(key_of)]


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("page.html"))


@app.put("/tickets/{tenant}/{ticket}", status_code=202)
async def open_ticket(
    tenant: Name, key: Key, text: Annotated[str, Body(embed=True, max_length=4000)]
) -> None:
    """A run with a key happens once, so a client that got no answer can ask again."""
    daily = Budget(f"daily/{tenant}", tokens=1_000_000, reserve=1000, per="day")
    try:
        await agent.astart(
            text,
            key=key,
            context=Customer(tenant=tenant),
            labels={"tenant": tenant},
            limits=Limits(shared=daily),
            deltas=True,
        )
    except agentgpu.RunError as error:
        raise HTTPException(409, str(error)) from None


@app.get("/tickets/{tenant}/{ticket}/steps")
async def steps(key: Key, last_event_id: Annotated[int, Header(ge=0)] = 0) -> EventSourceResponse:
    """A browser that reconnects, to any worker, says which step it saw last."""
    if await runtime.aget(key) is None:
        raise HTTPException(404, "there is no such ticket")
    return EventSourceResponse(
        {"id": str(number), "data": json.dumps(describe(step)), "retry": 300}
        async for number, step in runtime.awatch(key, after=last_event_id, deltas=True)
    )


@app.put("/tickets/{tenant}/{ticket}/approvals/{approval_id}")
def answer(key: Key, approval_id: str, approve: Annotated[bool, Body(embed=True)]) -> bool:
    """Returns whether this was the answer that counts. It blocks, so FastAPI gives it a thread."""
    for approval in runtime.approvals(key):
        if approval.id == approval_id:
            return approval.approve(by="staff") if approve else approval.deny(by="staff")
    return False


def describe(step: agentgpu.Step | agentgpu.Result) -> dict[str, Any]:
    shown: dict[str, Any] = {"kind": type(step).__name__}
    match step:
        case agentgpu.Approval():
            return shown | {"id": step.id, "text": f"{step.tool} {json.dumps(step.arguments)}"}
        case agentgpu.ToolResult():
            return shown | {"text": f"{step.call.name} {step.outcome}: {step.text}"}
        case agentgpu.Retry():
            return shown
        case agentgpu.Result():
            return shown | {"text": f"{step.ending} {step.reason}".strip()}
        case _:
            return shown | {"text": step.text}
