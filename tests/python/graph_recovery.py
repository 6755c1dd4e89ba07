"""Leaves a graph's run as a process that has gone does, and recovers it."""

from concurrent.futures import ThreadPoolExecutor

import agentgpu
from agentgpu.integrations.langgraph import (
    Durable,
)
from frameworks import until_ownerless
from scripted import until

ASKS = {"tools": {"add": {"needs_approval": True}}}


def leave_waiting(durable, graph, given, **options):
    """Its process goes while the run 'k' waits for approval."""
    with ThreadPoolExecutor() as pool, agentgpu.Runtime(socket=durable.socket) as first:
        pool.submit(Durable(graph, runtime=first, **ASKS).invoke, given, key="k", **options)
        until(durable.approvals)
    until_ownerless(durable)


def recovered(durable, graph, **options):
    agent = Durable(graph, runtime=durable, approver=lambda _: True, **ASKS, **options)
    try:
        return [run.result().output["text"] for run in agent.recover()]
    finally:
        until_ownerless(durable)
