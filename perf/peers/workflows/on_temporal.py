"""A session as a Temporal workflow, in one of three variants.

python -m peers.workflows.on_temporal SCRIPTS ADDRESS updates|activities|local-activities
"""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine
from datetime import timedelta
from functools import partial
from threading import Thread
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import PollerBehaviorAutoscaling, UnsandboxedWorkflowRunner, Worker

from peers.workflows.tool_loop import Decision, Settings, ToolLoop
from peers.workflows.worker import act, serve

QUEUE = f"agents-{os.getpid()}"  # Its own, since a session's agent is in this process.
ONCE = {"start_to_close_timeout": timedelta(hours=1), "retry_policy": RetryPolicy(maximum_attempts=1)}


# The payloads are `Any` so that the SDK does not walk them to rebuild their types.


@activity.defn
async def carry_out(key: Any, decision: Any) -> Any:
    return act(key, decision)


@workflow.defn
class Driving:
    """Carries out each decision by itself, as an activity."""

    @workflow.run
    async def run(self, key: str, settings: Any, is_local: bool) -> Any:
        execute = workflow.execute_local_activity if is_local else workflow.execute_activity
        loop = ToolLoop.of(settings)
        decision = loop.open()
        while "final" not in decision:
            decision = loop.apply(await execute(carry_out, args=[key, decision], **ONCE))
        return decision


@workflow.defn
class Answering:
    """Answers each outcome with a decision, as agentgpud does."""

    @workflow.init
    def __init__(self, settings: Any) -> None:
        self._loop = ToolLoop.of(settings)
        self._decision = self._loop.open()

    @workflow.run
    async def run(self, settings: Any) -> None:
        await workflow.wait_condition(lambda: "final" in self._decision)

    @workflow.update
    def step(self, event: Any) -> Any:
        if event:
            self._decision = self._loop.apply(event)
        return self._decision


async def by_updates(client: Client, key: str, settings: Settings) -> Decision:
    """Send each outcome as an update, and wait for its result."""
    session = await client.start_workflow(Answering.run, settings, id=key, task_queue=QUEUE)
    decision: Decision = await session.execute_update(Answering.step, None)
    while "final" not in decision:
        decision = await session.execute_update(Answering.step, act(key, decision))
    return decision


async def by_activities(client: Client, key: str, settings: Settings, *, is_local: bool) -> Decision:
    """Start the workflow on this process's worker, and wait for its end."""
    ending: Decision = await client.execute_workflow(
        Driving.run, args=[key, settings, is_local], id=key, task_queue=QUEUE, request_eager_start=True
    )
    return ending


VARIANTS: dict[str, Callable[[Client, str, Settings], Coroutine[None, None, Decision]]] = {
    "updates": by_updates,
    "activities": partial(by_activities, is_local=False),
    "local-activities": partial(by_activities, is_local=True),
}


async def main(address: str, variant: str) -> None:
    """Run the worker and the sessions on one event loop."""
    client = await Client.connect(address)
    events = asyncio.get_running_loop()

    def run_session(key: str, settings: Settings) -> Decision:
        return asyncio.run_coroutine_threadsafe(VARIANTS[variant](client, key, settings), events).result()

    worker = Worker(
        client,
        task_queue=QUEUE,
        workflows=[Answering, Driving],
        activities=[carry_out],
        workflow_runner=UnsandboxedWorkflowRunner(),
        workflow_task_poller_behavior=PollerBehaviorAutoscaling(),
    )
    Thread(target=serve, args=[run_session], daemon=True).start()
    await worker.run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[2:]))
