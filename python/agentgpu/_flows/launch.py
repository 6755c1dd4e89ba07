"""Starts a run and waits for it: as a step if the caller is a flow, and else as a run of its own."""

import asyncio
from functools import partial
from typing import Protocol

from agentgpu._flows import nested
from agentgpu._flows.calls import here
from agentgpu._runs.start import Start
from agentgpu.result import Result
from agentgpu.run import Run
from agentgpu.runtime import Runtime, default_runtime


class Runnable(Protocol):
    """An agent or a flow."""

    _runtime: Runtime | None


def runtime_of(runner: Runnable) -> Runtime:
    """Inside a flow, one without a runtime of its own has the flow's, and so is as durable."""
    return runner._runtime or ((place := here()) and place.steps.runtime) or default_runtime()


def begin(runner: Runnable, start: Start, key: str | None, blocking: bool, is_watched: bool = False) -> Run:
    return runtime_of(runner)._run(start.plan, key, start, blocking, is_watched)


def run(runner: Runnable, start: Start, key: str | None) -> Result:
    place = here()
    # An async step may block, if it must. The flow's own code may not.
    if place is not None and (place.inside is None or asyncio._get_running_loop() is None):
        result: Result = place.wait_for(nested.spec_of(start, key, partial(_await, runner, start, key)))
        return result
    started = begin(runner, start, key, blocking=True)
    try:
        return started.result()
    finally:
        started._leave()


async def arun(runner: Runnable, start: Start, key: str | None) -> Result:
    if (place := here()) is None:
        return await _await(runner, start, key)
    result: Result = await place.await_for(nested.spec_of(start, key, partial(_await, runner, start, key)))
    return result


async def astart(runner: Runnable, start: Start, key: str | None) -> Run:
    started = begin(runner, start, key, blocking=False)
    try:
        await started._until_stored()
    except BaseException:
        started._leave()
        raise
    return started


async def _await(runner: Runnable, start: Start, key: str | None) -> Result:
    started = begin(runner, start, key, blocking=False)
    try:
        return await started
    finally:
        started._leave()
