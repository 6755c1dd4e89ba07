"""The peers' own agents on agentgpud, through the Python client and without its batch calls.

python -m peers.workflows.on_agentgpu SCRIPTS SOCKET
"""

import sys
from concurrent.futures import Future
from threading import Thread

import agentgpu

from peers import TOOL_LOOP
from peers.workflows.tool_loop import Decision, Settings
from peers.workflows.worker import act, serve


def as_json(answer: agentgpu.Decision) -> Decision:
    """Write it as `agentgpuctl` does."""
    decision: Decision = {"status": answer.status, "state": answer.state}
    if answer.final:
        decision.update(final=True, result=answer.values)
    elif answer.call:
        call = {"id": answer.call, "effect": answer.effect, "count": answer.count, "args": answer.values}
        decision.update(call=call)
    return decision


def main(socket: str) -> None:
    """Answer all sessions' decisions on this thread."""
    client = agentgpu.Client(socket)
    client.load(TOOL_LOOP)
    endings: dict[str, Future[Decision]] = {}

    def run_session(key: str, settings: Settings) -> Decision:
        ending: Future[Decision] = Future()
        endings[key] = ending
        client.open(key, "tool_loop", settings)
        return ending.result()

    Thread(target=serve, args=[run_session], daemon=True).start()
    while True:
        for answer in client.wait():
            if answer.final:
                endings.pop(answer.key).set_result(as_json(answer))
            else:
                client.event(answer.key, **act(answer.key, as_json(answer)))


if __name__ == "__main__":
    main(sys.argv[2])
