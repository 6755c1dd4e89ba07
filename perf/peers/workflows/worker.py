"""What the worker processes share: scripted agents, and the protocol of perf/drivers/driver.hpp.

    python -m peers.workflows.on_PEER SCRIPTS [ARGUMENT...]

`open N` starts N agents, each of which runs one session after another. `count` gives the steps so far.
`close` cancels the sessions, and gives the time that each step took.
"""

import gc
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NoReturn
from uuid import uuid4

from peers.workflows.scripts import Script
from peers.workflows.tool_loop import Decision, Event, Settings

AGENTS_MAX = 64
CANCEL: Event = {"event": "cancel", "fields": {}}

# Runs the session with this key to its end, and gives its last decision. It calls `act` for every outcome.
RunSession = Callable[[str, Settings], Decision]


class Agent:
    """An agent whose model and tools take no time: it checks each decision, and replies from its script."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.is_open = False
        self.is_closing = False
        self.steps_ns: list[int] = []
        self._step = 0
        self._replied_ns = 0

    def run(self, run_session: RunSession) -> None:
        """Keep one session going until the agent is closed."""
        while not self.is_closing:
            key = uuid4().hex[:12]
            _agents[key], self._step = self, 0
            ending = run_session(key, self.script.settings)
            del _agents[key]
            if ending["state"] != "cancelled":
                raise AssertionError(f"a session ended with {ending}")

    def reply(self, decision: Decision) -> Event:
        """End one step, and begin the next."""
        if self._step > 0:
            self.steps_ns.append(time.monotonic_ns() - self._replied_ns)
        if decision != (expected := self.script.decisions[self._step]):
            raise AssertionError(f"step {self._step} gave {decision}, but agentgpu gives {expected}")
        if self.is_closing or self._step == len(self.script.events):
            return CANCEL
        self.is_open = True
        self._step += 1
        self._replied_ns = time.monotonic_ns()
        return self.script.events[self._step - 1]


_agents: dict[str, Agent] = {}


def act(key: str, decision: Decision) -> Event:
    """Carry out a session's decision, and give the outcome."""
    return _agents[key].reply(decision)


class Load:
    """Lanes that run side by side, each on a thread."""

    def __init__(self, run_session: RunSession, scripts: list[Script], agents: int) -> None:
        """Return once every agent has had a decision."""
        self._agents = [Agent(scripts[number % len(scripts)]) for number in range(agents)]
        self._threads = ThreadPoolExecutor(agents)
        self._runs = [self._threads.submit(agent.run, run_session) for agent in self._agents]
        while not all(agent.is_open for agent in self._agents):
            self._raise_failures(timeout_seconds=0.01)

    def count(self) -> dict[str, int]:
        """Give the steps so far."""
        self._raise_failures()
        return {"steps": sum(len(agent.steps_ns) for agent in self._agents), "now_ns": time.monotonic_ns()}

    def close(self) -> dict[str, list[int]]:
        """End the sessions, and give the time of each step."""
        for agent in self._agents:
            agent.is_closing = True
        self._threads.shutdown()
        self._raise_failures()
        return {"steps_ns": [ns for agent in self._agents for ns in agent.steps_ns]}

    def _raise_failures(self, timeout_seconds: float = 0) -> None:
        for run in wait(self._runs, timeout_seconds).done:
            run.result()


def _answer_commands(run_session: RunSession) -> None:
    scripts = [Script(**script) for script in json.loads(Path(sys.argv[1]).read_text())]
    gc.freeze()  # Or every full collection would walk the scripts.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Temporal's native library logs there.
    print("{}", file=answers, flush=True)
    for line in sys.stdin:
        command, number = line.split()
        if command == "open":
            load = Load(run_session, scripts, int(number))
        print(json.dumps(load.close() if command == "close" else load.count()), file=answers, flush=True)


def serve(run_session: RunSession) -> NoReturn:
    """Answer commands until the input ends. Then exit at once, since a peer's threads would never end."""
    try:
        _answer_commands(run_session)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
