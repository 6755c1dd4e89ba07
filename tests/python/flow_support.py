"""Steps and helpers that the tests of flows share."""

import asyncio
import datetime
import json

import pydantic
from agentgpu import (
    Limits,
    Usage,
    flow,
    receive,
)
from scripted import PATIENCE_S, until

QUICK = Limits(backoff=0.001)


async def never():
    await asyncio.Event().wait()


def output(result):
    assert result.ok, result.error or result.reason
    return result.output


def run(runtime, function, *args, limits=QUICK, approver=None, **named):
    return flow(function, runtime=runtime, limits=limits, approver=approver).run(*args, **named)


class Order(pydantic.BaseModel):
    number: int = pydantic.Field(alias="no")
    day: datetime.date | None = None


async def ask(prompt="?"):
    return prompt


def priced(_):
    return Usage(input_tokens=7, output_tokens=3, cost=0.5)


def make(function, runtime, **options):
    return flow(function, name="job", runtime=runtime, **options)


def logged(runtime, key="k"):
    return sum(name.startswith("step ") for name in runtime.store.read_all(key))


def break_off(workers, function, records, *args):
    """Leaves the run "k" without a process, once its log has so many records."""
    with workers() as runtime:
        make(function, runtime).start(*args, key="k")
        until(lambda: logged(runtime) >= records)
        runtime.close(0)


def ended(runtime, key="k"):
    until(lambda: runtime.store.read(key, "end"))
    return [*runtime.watch(key)][-1][1]


async def listening():
    return await receive("go", timeout=1000)


def states(operator, key):
    """Of the steps that are under way."""
    process = operator.start("run", key, "--json")
    shown = json.loads(process.communicate(timeout=PATIENCE_S)[0])
    return [one["state"] for one in shown.get("steps", ()) if "state" in one]
