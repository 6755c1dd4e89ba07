"""One subject's steps a second, in a process of its own: python -m python_package.flow_load JSON

A step takes no time. In a flow or a workflow it is given a short text, and gives a result of about 1 KB.
In Pydantic AI it is a call of the model or of the tool, as in `agent_load`.
"""

import asyncio
import json
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agentgpu
from harness.processes import MeasurementError

from python_package.agent_load import ANSWER, STEPS, async_add_one, next_move, rate_of_tasks, rate_of_threads

RUNS = 100
TEXT = "Tides follow the moon. " * 44
DBOS_THREADS = RUNS + 4  # It has some of its own.


def fetch(topic: str, page: int) -> dict[str, Any]:
    return {"topic": topic, "page": page + 1, "text": TEXT}


async def async_fetch(topic: str, page: int) -> dict[str, Any]:
    return fetch(topic, page)


def check(answer: object, expected: object = STEPS) -> None:
    if answer != expected:
        raise MeasurementError(f"a run gave {answer!r}")


def flows(is_async: bool, place: str, seconds: float) -> float:
    """`place` is a folder, or the socket of a daemon."""

    def plain(topic: str) -> int:
        page = 0
        for _ in range(STEPS):
            page = agentgpu.step(fetch, topic, page)["page"]
        return page

    async def awaiting(topic: str) -> int:
        page = 0
        for _ in range(STEPS):
            page = (await agentgpu.step(async_fetch, topic, page))["page"]
        return page

    async def run() -> None:
        check((await flow.arun("tides", key=uuid.uuid4().hex)).output)

    with agentgpu.Runtime(socket=place) if Path(place).is_socket() else agentgpu.Runtime(place) as runtime:
        flow = agentgpu.Flow(awaiting if is_async else plain, runtime=runtime)
        return asyncio.run(rate_of_tasks(run, RUNS, seconds))


def configure_dbos(database: str) -> Any:
    from dbos import DBOS

    config: Any = {"name": "flows", "system_database_url": database, "sys_db_pool_size": DBOS_THREADS}
    config |= {"db_engine_kwargs": {"pool_pre_ping": False}, "enable_otlp": False, "log_level": "ERROR"}
    return DBOS(config=config)


def workflows(is_async: bool, database: str, seconds: float) -> float:
    from dbos import DBOS

    configure_dbos(database)
    step, async_step = DBOS.step()(fetch), DBOS.step()(async_fetch)

    def plain(topic: str) -> int:
        page = 0
        for _ in range(STEPS):
            page = step(topic, page)["page"]
        return page

    async def awaiting(topic: str) -> int:
        page = 0
        for _ in range(STEPS):
            page = (await async_step(topic, page))["page"]
        return page

    async def run() -> None:
        check(await workflow("tides"))

    workflow: Any = DBOS.workflow()(awaiting if is_async else plain)
    DBOS.launch()
    if is_async:
        return asyncio.run(rate_of_tasks(run, RUNS, seconds))
    return rate_of_threads(lambda: check(workflow("tides")), RUNS, seconds)


def pydantic_ai(layer: str, place: str, seconds: float) -> float:
    """Each layer stores every call of the model and of the tool."""
    from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, Tool, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def answer(messages: list[Any], _: object) -> Any:
        last = str(messages[-1].parts[-1].content)
        n = next_move(len(messages), last)
        part = TextPart(last) if n is None else ToolCallPart("add_one", {"n": n}, f"call_{n}")
        return ModelResponse([part], usage=RequestUsage(input_tokens=100, output_tokens=10))

    def make(tool: Callable[..., Any], *capabilities: Any) -> Any:
        tools = [Tool(tool, name="add_one")]
        return Agent(FunctionModel(answer), name="counter", tools=tools, capabilities=list(capabilities))

    async def ask() -> Any:
        return (await agent.run("count", **({"key": uuid.uuid4().hex} if layer == "agentgpu" else {}))).output

    async def run() -> None:
        check(await asking(), ANSWER)

    asking: Any = ask
    if layer == "DBOS":
        from dbos import DBOS
        from pydantic_ai.durable_exec.dbos import DBOSDurability

        configure_dbos(place)
        agent, asking = make(DBOS.step()(async_add_one), DBOSDurability()), DBOS.workflow()(ask)
        DBOS.launch()
    elif layer == "agentgpu":
        from agentgpu.integrations.pydantic_ai import Durable

        agent = Durable(make(async_add_one), runtime=agentgpu.Runtime(place))
    else:
        agent = make(async_add_one)
    return asyncio.run(rate_of_tasks(run, RUNS, seconds))


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    subjects: dict[str, Callable[..., float]] = {one.__name__: one for one in (flows, workflows, pydantic_ai)}
    print(subjects[name](*arguments), flush=True)
