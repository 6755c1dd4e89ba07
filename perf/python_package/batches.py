"""Measure the Python client's batch calls beside pipelined Redis, which a C++ client drives."""

import os
import random
import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from operator import not_
from pathlib import Path
from tempfile import TemporaryDirectory

from agentgpu.client import Batch, Client
from harness import machine
from harness.outcome import Outcome, Target, progress, rounded, spread
from harness.processes import Driver, MeasurementError, serving
from harness.servers import REDIS_SETTINGS, TOOL_LOOP_LUA, Plan, Redis, Setup, daemon_command, find_redis
from peers import TOOL_LOOP

PLAN = Plan(sessions=100_000, repeats=7, seconds=1.5)
TIMES_REDIS_MIN = 10
TIMEOUT_SECONDS = 30

# With these settings no session ends, and no timer fires.
SETTINGS = {
    **dict.fromkeys(["max_steps", "max_tokens", "turns"], 1 << 46),
    **dict.fromkeys(["model_timeout_ms", "tool_timeout_ms"], 86_400_000),
}
TOOL_CALLS = (0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3)
ROLLS = len(TOOL_CALLS)
DICE = 1 << 17  # Rolled beforehand, and used round and round.
COPIES_MAX = 3 * 8192  # In one batch, with room to spare.


class Rollouts:
    """Agents that each drive a session of `tool_loop` through the batch calls, and check every decision.

    An agent's tag is its number. The arrays hold what its next decisions must say.
    """

    def __init__(self, client: Client, sessions: int) -> None:
        """Open the sessions, and leave each waiting for its first reply."""
        self._client = client
        self._roll_dice(random.Random(1))
        self._runs = array("q", [0]) * sessions
        self._calls = array("i", [1]) * sessions  # The id of the next call.
        self._asked = array("b", [0]) * sessions  # Tool calls in the last reply.
        self._awaited = array("b", [0]) * sessions  # Results whose decisions are still to come.
        self._has_spoken = bytearray(sessions)  # The last event was a reply.

        client.load(TOOL_LOOP)
        client.open_many(
            [f"{tag:012x}" for tag in range(sessions)], "tool_loop", SETTINGS, tags=range(sessions)
        )
        self._held = self._drain()
        for batch in self._held:
            for tag, run in zip(batch.tags, batch.runs, strict=True):
                self._runs[tag] = run

    def rate(self, seconds: float) -> tuple[int, float]:
        """Give the events that were decided, and the time that it took. None is in flight before or after."""
        start = time.perf_counter()
        for batch in self._held:
            self._step(batch)
        events = 0
        while time.perf_counter() < start + seconds:
            batch = self._wait()
            events += len(batch)
            self._step(batch)
        self._held = self._drain()  # The next trial checks these, as this one did the last trial's.
        return events + sum(map(len, self._held)), time.perf_counter() - start

    def finish(self) -> None:
        """Check the decisions that are left."""
        for batch in self._held:
            self._step(batch)

    def _roll_dice(self, dice: random.Random) -> None:
        rolls = [dice.randrange(ROLLS) for _ in range(DICE + COPIES_MAX)]
        self._tokens = array("q", [400 + 250 * roll for roll in rolls])
        self._tool_calls = array("q", [TOOL_CALLS[roll] for roll in rolls])
        self._failed = array("q", [roll == 0 for roll in rolls])
        self._signatures = array("q", [dice.getrandbits(46) for _ in rolls])
        self._rolled = 0

    def _rolls(self, count: int) -> slice:
        first = self._rolled % DICE
        self._rolled += count
        return slice(first, first + count)

    def _wait(self) -> Batch:
        if not (batch := self._client.wait(TIMEOUT_SECONDS)):
            raise MeasurementError("agentgpud has stopped answering")
        return batch

    def _drain(self) -> list[Batch]:
        batches = []
        while self._client.unanswered:
            batches.append(self._wait())
        return batches

    def _step(self, batch: Batch) -> None:
        applied = batch.where(status="applied", final=False)
        thinking, acting, listening = (
            applied.where(state=name) for name in ("thinking", "acting", "listening")
        )
        expect("status or state", len(thinking) + len(acting) + len(listening), len(batch))
        expect("run", batch.runs, array("q", map(self._runs.__getitem__, batch.tags)))
        self._run_tools(acting)
        self._send_messages(listening)
        self._reply(thinking)

    def _run_tools(self, acting: Batch) -> None:
        # The decisions without a call are for a join's results, all but the last.
        copies = acting.copies
        for tag in compress(acting.tags, map(not_, copies)):
            self._awaited[tag] -= 1
        calls = acting.where(effect="run_tool")
        for tag, call, count in zip(calls.tags, calls.calls, calls.copies, strict=True):
            if call != self._calls[tag] or count != self._asked[tag] or not self._has_spoken[tag]:
                raise MeasurementError(f"agent {tag} got a wrong call of tools: {call}, {count} copies")
            self._calls[tag] = call + 1
            self._awaited[tag] = count
            self._has_spoken[tag] = False
        self._client.answer_many(calls, "result", {"failed": self._failed[self._rolls(sum(copies))]})

    def _send_messages(self, listening: Batch) -> None:
        for tag, call in zip(listening.tags, listening.calls, strict=True):
            if call or self._asked[tag] or not self._has_spoken[tag]:
                raise MeasurementError(f"agent {tag} is listening, but its last event was no text reply")
            self._has_spoken[tag] = False
        self._client.event_many(listening, "message")

    def _reply(self, thinking: Batch) -> None:
        expect("call of the model", sum(thinking.where(effect="call_model").copies), len(thinking))
        rolls = self._rolls(len(thinking))
        tool_calls = self._tool_calls[rolls]
        for tag, call, asks in zip(thinking.tags, thinking.calls, tool_calls, strict=True):
            if (
                call != self._calls[tag]
                or self._has_spoken[tag]
                or self._awaited[tag] != (self._asked[tag] > 0)
            ):
                raise MeasurementError(f"agent {tag} got a wrong call of the model: {call}")
            self._calls[tag] = call + 1
            self._asked[tag] = asks
            self._awaited[tag] = 0
            self._has_spoken[tag] = True
        fields = {
            "tokens": self._tokens[rolls],
            "tool_calls": tool_calls,
            "signature": self._signatures[rolls],
        }
        self._client.answer_many(thinking, "reply", fields)


def expect(what: str, got: object, wanted: object) -> None:
    """Fail unless a batch is right in this respect."""
    if got != wanted:
        raise MeasurementError(f"a decision lacks the expected {what}")


@contextmanager
def pinned(cpu: int) -> Iterator[None]:
    """Keep this thread on one core."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def start(stack: ExitStack, setup: Setup) -> dict[str, Callable[[float], float]]:
    """Start both servers on one core and both clients on another. Each result measures a rate."""
    server_cpu, client_cpu = setup.cpus or machine.choose_cpus()
    sessions = setup.plan.sessions

    redis = Redis(setup, "redis", REDIS_SETTINGS)
    stack.enter_context(serving(redis.command, server_cpu, redis.socket))
    driver = Driver(
        stack, client_cpu, setup.program("perf_redis"), sessions, redis.socket, "memory", TOOL_LOOP_LUA, 1
    )

    socket = setup.sockets / "batch.sock"
    command = [*daemon_command(setup, socket, sessions), "--engine-cpu", server_cpu]
    stack.enter_context(serving(command, server_cpu, socket))
    stack.enter_context(pinned(client_cpu))
    rollouts = Rollouts(stack.enter_context(Client(socket)), sessions)

    def ours(seconds: float) -> float:
        events, elapsed_seconds = rollouts.rate(seconds)
        return events / elapsed_seconds

    def theirs(seconds: float) -> float:
        rate = driver.ask("rate", seconds)
        return rate["events"] * 1e9 / rate["elapsed_ns"]

    def finish(failure: object, *_: object) -> None:
        if failure is None:
            rollouts.finish()
            driver.finish()

    stack.push(finish)
    return {"agentgpu, from Python": ours, "Redis, from C++": theirs}


def run_trials(setup: Setup) -> dict[str, list[float]]:
    """Interleave the trials of the two, so that a change in the machine's speed hits both."""
    with ExitStack() as stack:
        progress(f"batches: opening {setup.plan.sessions:,} sessions in each")
        subjects = start(stack, setup)
        trials: dict[str, list[float]] = {name: [] for name in subjects}
        for rate in subjects.values():
            rate(setup.plan.seconds / 3)  # Warms up.
        for repeat in range(setup.plan.repeats):
            progress(f"batches: trial {repeat + 1} of {setup.plan.repeats}")
            for name, rate in subjects.items():
                trials[name].append(rate(setup.plan.seconds))
        return trials


def outcome(programs: Path) -> Outcome:
    """Measure with the agentgpud and perf_redis in `programs`, and leave no file or process behind."""
    with TemporaryDirectory(prefix="agentgpu-perf-") as name:
        folder = Path(name).resolve()
        trials = run_trials(Setup(PLAN, programs.resolve(), "cpu", find_redis(), None, folder, folder))
    medians = {name: statistics.median(rates) for name, rates in trials.items()}
    ours, theirs = medians.values()
    rows = [[name, rounded(medians[name]), spread(rates)] for name, rates in trials.items()]
    return Outcome(
        f"Batch calls, on {PLAN.sessions:,} sessions in memory",
        [[["", "events a second", "range"], *rows]],
        [Target("rate from Python, to Redis's", ours / theirs, at_least=TIMES_REDIS_MIN)],
        {
            "sessions": PLAN.sessions,
            "rate_seconds": PLAN.seconds,
            "redis_settings": REDIS_SETTINGS,
            "events_per_second": medians,
            "turns": trials,
        },
    )
