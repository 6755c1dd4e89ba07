"""The part `durable`: agentgpud with a journal, beside Redis that syncs before it replies and a bare sync."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial

from harness import open_loops, trials
from harness.outcome import (
    STEADY_OFFER,
    Headline,
    Outcome,
    Raw,
    Table,
    Target,
    microseconds,
    progress,
    rounded,
    spread,
)
from harness.processes import Driver, MeasurementError, Server, cpu_seconds, serving, written_bytes
from harness.servers import REDIS_SETTINGS, TOOL_LOOP_LUA, DurableDaemon, Plan, Redis, Setup
from harness.trials import FIRST, OURS, REDIS
from peers import TOOL_LOOP

REDIS_DURABLE_SETTINGS = {
    **REDIS_SETTINGS,
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",  # With yes it would stop syncing during a rewrite.
}
# Between two syncs Redis reads each connection once, so one connection would cap its groups.
REDIS_CONNECTIONS = 64

TRIALS_FACTOR_MAX = 3  # Up to this many times the planned trials are run, to include a compaction.
ROUND_TRIP_TRIALS_A_REPEAT = 5
ROUND_TRIP_SHARE = 1 / 25  # Of a trial's time.

OFFERS = dict.fromkeys([OURS, REDIS], (STEADY_OFFER, 100_000))  # Events a second.
OPEN_LOOP_SHARE = 1 / 4

EVENT_BYTES_MAX = 160

APPEND = "bare append"
OVERWRITE = "bare overwrite"
HEADLINES = {OURS: "**agentgpu with a journal**", REDIS: "that Redis with `appendfsync always`"}

RoundTrips = dict[str, int]  # A driver's answer about round trips.


@dataclass(frozen=True)
class Subject:
    """A server with its sessions open, and the driver that loads it."""

    service: DurableDaemon | Redis
    server: Server
    driver: Driver


@dataclass
class Load:
    """What a subject has done over all of its trials."""

    events: int = 0
    elapsed_ns: int = 0
    compactions: int = 0
    cpu_seconds: float = 0
    written_bytes: int = 0
    turns_events_per_second: list[float] = field(default_factory=list)

    @property
    def events_per_second(self) -> float:
        """Give the mean, since a median would leave out the trials with a compaction."""
        return self.events * 1e9 / self.elapsed_ns

    def add_trial(self, rate: dict[str, int]) -> None:
        """Count a driver's answer."""
        self.events += rate["events"]
        self.elapsed_ns += rate["elapsed_ns"]
        self.turns_events_per_second.append(rate["events"] * 1e9 / rate["elapsed_ns"])


def redis_settings(plan: Plan) -> dict[str, str]:
    """Keep its own thresholds for a rewrite, unless the plan has a smaller one for both."""
    threshold = {} if plan.slack_kb is None else {"auto-aof-rewrite-min-size": f"{plan.slack_kb}kb"}
    return REDIS_DURABLE_SETTINGS | threshold


def start(stack: ExitStack, setup: Setup, daemon: DurableDaemon) -> dict[str, Subject]:
    """Start the servers and their drivers, none of them pinned, and open the sessions."""

    def open_sessions(of: Setup, service: DurableDaemon | Redis, driver: str, *own: object) -> Subject:
        server = stack.enter_context(serving(service.command, None, service.socket))
        arguments = (of.plan.sessions, service.socket, "disk", *own)
        return Subject(
            service, server, Driver(stack, None, of.program(driver), *arguments, libraries=of.libraries)
        )

    started = {OURS: open_sessions(setup, daemon, "perf_agentgpud", TOOL_LOOP)}
    if first := setup.of_first_release():
        earlier = DurableDaemon(first, "durable-first", setup.plan.sessions)
        started[FIRST] = open_sessions(first, earlier, "perf_agentgpud", TOOL_LOOP)
    if setup.redis:
        redis = Redis(setup, "durable-redis", redis_settings(setup.plan))
        started[REDIS] = open_sessions(setup, redis, "perf_redis", TOOL_LOOP_LUA, REDIS_CONNECTIONS)
    return started


def usage_once_settled(subject: Subject) -> tuple[float, int]:
    """Give the CPU seconds and written bytes so far. A child's count only once it has ended."""
    subject.service.settle()
    return cpu_seconds(subject.server.process.pid), written_bytes(subject.server.process.pid)


def measure_loads(started: dict[str, Subject], plan: Plan) -> dict[str, Load]:
    """Interleave the trials. A server is suspended outside its own, so its compactions count against it."""
    loads = {name: Load() for name in started}
    usage_before = {name: usage_once_settled(subject) for name, subject in started.items()}
    compactions_before = {name: subject.service.compactions() for name, subject in started.items()}
    for subject in started.values():
        subject.server.suspend()

    for trial in range(plan.repeats * TRIALS_FACTOR_MAX):
        if trial >= plan.repeats and all(load.compactions > 0 for load in loads.values()):
            break
        progress(f"  trial {trial + 1} of at least {plan.repeats}")
        for name, subject in reversed(started.items()) if trial % 2 else started.items():
            subject.server.resume()
            loads[name].add_trial(subject.driver.ask("rate", plan.seconds))
            loads[name].compactions = subject.service.compactions() - compactions_before[name]
            subject.server.suspend()

    for name, subject in started.items():
        subject.server.resume()
        cpu, written = usage_once_settled(subject)
        loads[name].cpu_seconds = cpu - usage_before[name][0]
        loads[name].written_bytes = written - usage_before[name][1]
    return loads


def lone_event_bytes(daemon: DurableDaemon, driver: Driver, seconds: float) -> int:
    """Find how much the journal grows by for an event that is alone in its commit."""

    def sample() -> float:
        daemon.settle()
        bytes_before, commits_before = daemon.journal("bytes"), daemon.journal("commits")
        events = driver.ask("round_trip", seconds)["events"]
        daemon.settle()
        if (commits := daemon.journal("commits") - commits_before) < events:
            raise MeasurementError(f"agentgpud answered {events} events in turn with {commits} syncs")
        return (daemon.journal("bytes") - bytes_before) / events

    return round(statistics.median(sample() for _ in range(3)))  # A compaction may spoil one.


def measure_round_trips(
    timers: dict[str, Callable[[], RoundTrips]], count: int
) -> dict[str, list[RoundTrips]]:
    """Alternate in short trials, since a disk's speed wanders. The order reverses each time."""
    trials: dict[str, list[RoundTrips]] = {name: [] for name in timers}
    for trial in range(count):
        for name in reversed(timers) if trial % 2 else timers:
            trials[name].append(timers[name]())
    return trials


def measure_open_loops(started: dict[str, Subject], loads: dict[str, Load], plan: Plan) -> list[Raw]:
    """Offer each server what it can take. No trial begins during a compaction."""

    def settle_all() -> None:
        for subject in started.values():
            subject.service.settle()

    subjects = {
        name: trials.Subject(one.driver, one.server.process.pid, settle_all) for name, one in started.items()
    }
    cases = open_loops.choose_cases({name: load.events_per_second for name, load in loads.items()}, OFFERS)
    open_loops.run_trials(cases, subjects, plan.repeats, plan.seconds * OPEN_LOOP_SHARE)
    return cases


def percentile(trials: list[RoundTrips], name: str) -> float:
    """Give the median of the trials' percentiles."""
    return statistics.median(trial[name] for trial in trials)


def median_ratio(trials: dict[str, list[RoundTrips]], peer: str) -> float:
    """Compare the daemon's round trip with another's, trial by trial."""
    pairs = zip(trials[OURS], trials[peer], strict=True)
    return statistics.median(ours["p50"] / theirs["p50"] for ours, theirs in pairs)


def tabulate_loads(loads: dict[str, Load]) -> Table:
    """Lay out the rates and what they cost."""
    table = [["", "events a second", "range", "CPU an event", "written an event", "compactions"]]
    for name, load in loads.items():
        rates = [rounded(load.events_per_second), spread(load.turns_events_per_second)]
        cpu = f"{rounded(load.cpu_seconds * 1e9 / load.events)} ns"
        written = f"{rounded(load.written_bytes / load.events)} B"
        table.append([name, *rates, cpu, written, str(load.compactions)])
    return table


def tabulate_round_trips(trials: dict[str, list[RoundTrips]], event_bytes: int) -> Table:
    """Lay out the medians of the trials."""
    table = [[f"one event, of {event_bytes} B", "round trip, p50", "range", "p99", "agentgpud's p50 / this"]]
    for name, taken in trials.items():
        p50, p99 = (microseconds(percentile(taken, key)) for key in ("p50", "p99"))
        medians = f"{spread([trial['p50'] / 1000 for trial in taken])} µs"
        table.append([name, p50, medians, p99, f"{median_ratio(trials, name):.2f}"])
    return table


def judge(loads: dict[str, Load], trials: dict[str, list[RoundTrips]]) -> list[Target]:
    """Set the daemon's figures beside the goals."""
    ours = loads[OURS]
    leads = {name: ours.events_per_second / load.events_per_second for name, load in loads.items()}
    return [
        Target("durable rate, to the first release's", leads.get(FIRST), at_least=1.5),
        Target("written an event", ours.written_bytes / ours.events, at_most=EVENT_BYTES_MAX, unit="bytes"),
        Target("durable rate, to Redis's", leads.get(REDIS), at_least=10),
        Target("durable median round trip, to a bare append's", median_ratio(trials, APPEND), at_most=1.5),
    ]


def measure(stack: ExitStack, setup: Setup) -> Raw:
    """Run this part."""
    plan = setup.plan
    progress(f"  opening {plan.sessions:,} sessions in each")
    daemon = DurableDaemon(setup, "durable", plan.sessions)
    started = start(stack, setup, daemon)
    loads = measure_loads(started, plan)

    progress("  round trips")
    seconds = plan.seconds * ROUND_TRIP_SHARE
    event_bytes = lone_event_bytes(daemon, started[OURS].driver, seconds)
    bare = Driver(stack, None, setup.program("perf_append"), setup.state / "bare", event_bytes)
    timers: dict[str, Callable[[], RoundTrips]] = {
        APPEND: partial(bare.ask, "append", seconds),
        **{name: partial(subject.driver.ask, "round_trip", seconds) for name, subject in started.items()},
        OVERWRITE: partial(bare.ask, "overwrite", seconds),
    }
    trials = measure_round_trips(timers, plan.repeats * ROUND_TRIP_TRIALS_A_REPEAT)
    offered = measure_open_loops(started, loads, plan)
    for subject in started.values():
        subject.driver.finish()

    return {
        "spell_seconds": round(seconds, 6),
        "redis_settings": redis_settings(plan),
        "redis_connections": REDIS_CONNECTIONS,
        "loads": {name: asdict(load) for name, load in loads.items()},
        "lone_event_bytes": event_bytes,
        "spells": trials,
        "open_loops": offered,
    }


def present(raw: Raw) -> Outcome:
    """Make this part's tables and goals."""
    loads = {name: Load(**load) for name, load in raw["loads"].items()}
    uncompacted = [name for name, load in loads.items() if not load.compactions]
    return Outcome(
        "Durable: nothing pinned",
        [
            tabulate_loads(loads),
            tabulate_round_trips(raw["spells"], raw["lone_event_bytes"]),
            open_loops.tabulate(raw["open_loops"]),
        ],
        judge(loads, raw["spells"]),
        warnings=[f"No compaction of {name} ended in its trials." for name in uncompacted],
        headlines=[
            Headline(
                HEADLINES[name],
                True,
                load.events_per_second,
                percentile(raw["spells"][name], "p50"),
                open_loops.find(raw["open_loops"], name, STEADY_OFFER),
            )
            for name, load in loads.items()
            if name in HEADLINES
        ],
    )
