"""What the tests of flows and adapters share: a provider that keeps no state, and processes to kill."""

import gc
import itertools
import os
import signal
import traceback
from contextlib import contextmanager
from pathlib import Path

import provider_server
from agentgpu._flows.flow_steps import FlowSteps
from agentgpu._flows.step_run import StepRun
from scripted import sessions, until


@contextmanager
def provider(wire, respond):
    """A server that gives `respond(body)`, an `Answer`, so a request that is repeated gets the same."""
    with provider_server.Server(wire) as server:
        server.respond = respond
        yield server


class Deeds:
    """Side effects, in a file that outlasts the processes."""

    def __init__(self, folder):
        self._path = Path(folder, "deeds")

    def add(self, deed):
        with self._path.open("a") as file:
            file.write(f"{deed}\n")

    def __iter__(self):
        return iter(self._path.read_text().splitlines() if self._path.exists() else ())


@contextmanager
def victims(processes, function):
    """Gives `run(point, *arguments)`, which calls the function in a new process and says if that was killed.

    The points count from 1. Each step has one as it asks for approval, as it starts, as its function returns,
    and once its result is stored. The processes fork from one that has imported the function's module.
    """
    ours, theirs = processes.Pipe()
    parent = processes.Process(target=_fork_victims, args=[function, theirs])
    parent.start()
    theirs.close()

    def run(point, *arguments):
        ours.send((point, arguments))
        status = ours.recv()
        assert status in (0, -signal.SIGKILL), "the function has failed"
        return status != 0

    try:
        yield run
    finally:
        parent.kill()
        parent.join()


def until_ownerless(runtime):
    until(
        lambda: not any(one.owned for one in sessions(runtime) if one.program.startswith(("flow", "tool_")))
    )


def _fork_victims(function, pipe):
    gc.freeze()  # As in frozen.py, for what the function's module has imported.
    while True:
        point, arguments = pipe.recv()
        if child := os.fork():
            pipe.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            continue
        try:
            _die_at(point)
            function(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


def _die_at(last_point):
    points = itertools.count(1)

    def count():
        if next(points) == last_point:
            os.kill(os.getpid(), signal.SIGKILL)

    def before(method):
        return lambda *arguments: count() or method(*arguments)

    def deliver(steps, *arguments, usual=FlowSteps._deliver):
        usual(steps, *arguments)
        steps.scope.after_store(count)

    StepRun._ask, StepRun._run, StepRun._report = map(before, (StepRun._ask, StepRun._run, StepRun._report))
    FlowSteps._deliver = deliver
