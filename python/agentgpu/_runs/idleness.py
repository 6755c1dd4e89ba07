"""Tells the daemon when a run only waits, for a person or a timer, so that it needs no process meanwhile.

The marks outlast this process. The session that ends the wait loses its own, and so becomes an orphan. If it
is a tool call's or a sub-agent's, its payload `run` leads to the run.
"""

from agentgpu._runs import sessions
from agentgpu._runs.scope import Calls, Scope
from agentgpu._storage import records


def name_run(scope: Scope, key: str) -> None:
    root = scope.root
    root.put(key, records.RUN, root.key.encode())


def review(scope: Scope) -> None:
    """A part of the run has begun to wait, or has ended."""
    root = scope.root
    if root.idle_calls is None and root.work is not None and root.work.only_waits():
        root.idle_calls = calls = root.work.prepare_to_idle()
        root.send(_mark, root, calls)


def wake(scope: Scope) -> None:
    """A part of the run has moved on. From here on, the run's own session shows if its process dies."""
    root = scope.root
    calls, root.idle_calls = root.idle_calls, None
    for key, _ in calls or ():
        root.link.send_now(root.client.idle, key, 0, 0, sessions.CHECK_TAG)


def _mark(root: Scope, calls: Calls) -> None:
    if root.idle_calls is calls:
        for key, call in calls:
            root.client.idle(key, 0, call, sessions.CHECK_TAG)
        if root.host is not None:
            root.host.note_idle(root)
