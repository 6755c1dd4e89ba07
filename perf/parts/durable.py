"""The part `durable`: agentgpud with a journal, beside Redis that syncs before it replies and a bare sync."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial

from harness import open_loops, trials
from harness.outcome import Headline, Outcome, Raw, Table, Target, microseconds, progress, rounded, spread
from harness.processes import Driver, MeasurementError, Server, cpu_seconds, serving, written_bytes
from harness.servers import REDIS_SETTINGS, TOOL_LOOP_LUA, DurableDaemon, Plan, Redis, Setup

REDIS_DURABLE_SETTINGS = {
    **REDIS_SETTINGS,
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",  # With yes it would stop syncing during a rewrite.
}
# Between two syncs Redis reads each connection once, so one connection would cap its groups.
REDIS_CONNECTIONS = 64

TURNS_FACTOR_MAX = 3  # How far the turns go on for the sake of a compaction.
SPELLS_A_REPEAT = 5
SPELL_SHARE = 1 / 25  # Of a turn's time.

OFFERS = (10_000, 100_000)  # Events a second.
OPEN_LOOP_SHARE = 1 / 4

APPEND = "bare append"
OVERWRITE = "bare overwrite"
HEADLINES = {"agentgpud": "**agentgpu with a journal**", "Redis": "that Redis with `appendfsync always`"}

Spell = dict[str, int]  # A driver's answer about round trips.


@dataclass(frozen=True)
class Subject:
    """A server with its sessions open, and the driver that loads it."""

    place: DurableDaemon | Redis
    server: Server
    driver: Driver


@dataclass
class Load:
    """What a subject has done over all of its turns."""

    events: int = 0
    elapsed_ns: int = 0
    compactions: int = 0
    cpu_seconds: float = 0
    written_bytes: int = 0
    turns_events_per_second: list[float] = field(default_factory=list)

    @property
    def events_per_second(self) -> float:
        """Give the mean, since a median would leave out the turns with a compaction."""
        return self.events * 1e9 / self.elapsed_ns

    def add_turn(self, rate: dict[str, int]) -> None:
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

    def open_sessions(place: DurableDaemon | Redis, driver: str, *arguments: object) -> Subject:
        server = stack.enter_context(serving(place.command, None, place.socket))
        common = (setup.plan.sessions, place.socket, "disk")
        return Subject(place, server, Driver(stack, None, setup.program(driver), *common, *arguments))

    started = {"agentgpud": open_sessions(daemon, "perf_agentgpud")}
    if setup.redis:
        redis = Redis(setup, "durable-redis", redis_settings(setup.plan))
        started["Redis"] = open_sessions(redis, "perf_redis", TOOL_LOOP_LUA, REDIS_CONNECTIONS)
    return started


def usage_once_settled(subject: Subject) -> tuple[float, int]:
    """Give the CPU seconds and written bytes so far. A child's count only once it has ended."""
    subject.place.settle()
    return cpu_seconds(subject.server.process.pid), written_bytes(subject.server.process.pid)


def measure_loads(started: dict[str, Subject], plan: Plan) -> dict[str, Load]:
    """Let the servers take turns. Each is frozen outside its own, so it compacts on its own time."""
    loads = {name: Load() for name in started}
    usage_before = {name: usage_once_settled(subject) for name, subject in started.items()}
    compactions_before = {name: subject.place.compactions() for name, subject in started.items()}
    for subject in started.values():
        subject.server.freeze()

    for turn in range(plan.repeats * TURNS_FACTOR_MAX):
        if turn >= plan.repeats and all(load.compactions > 0 for load in loads.values()):
            break
        progress(f"  turn {turn + 1} of at least {plan.repeats}")
        for name, subject in started.items():
            subject.server.thaw()
            loads[name].add_turn(subject.driver.ask("rate", plan.seconds))
            loads[name].compactions = subject.place.compactions() - compactions_before[name]
            subject.server.freeze()

    for name, subject in started.items():
        subject.server.thaw()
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


def measure_round_trips(takers: dict[str, Callable[[], Spell]], count: int) -> dict[str, list[Spell]]:
    """Alternate in short spells, since a disk's speed wanders. The order turns round each time."""
    spells: dict[str, list[Spell]] = {name: [] for name in takers}
    for spell in range(count):
        for name in reversed(takers) if spell % 2 else takers:
            spells[name].append(takers[name]())
    return spells


def measure_open_loops(started: dict[str, Subject], loads: dict[str, Load], plan: Plan) -> list[Raw]:
    """Offer each server what it can take. No turn begins during a compaction."""

    def settle_all() -> None:
        for subject in started.values():
            subject.place.settle()

    subjects = {
        name: trials.Subject(one.driver, one.server.process.pid, settle_all) for name, one in started.items()
    }
    cases = open_loops.choose_cases({name: load.events_per_second for name, load in loads.items()}, OFFERS)
    open_loops.take_turns(cases, subjects, plan.repeats, plan.seconds * OPEN_LOOP_SHARE)
    return cases


def percentile(spells: list[Spell], name: str) -> float:
    """Give the median of the spells' percentiles."""
    return statistics.median(spell[name] for spell in spells)


def median_ratio(spells: dict[str, list[Spell]], peer: str) -> float:
    """Compare the daemon's round trip with another's, spell by spell."""
    pairs = zip(spells["agentgpud"], spells[peer], strict=True)
    return statistics.median(ours["p50"] / theirs["p50"] for ours, theirs in pairs)


def tabulate_loads(loads: dict[str, Load]) -> Table:
    """Lay out the rates and what they cost."""
    table = [["", "events a second", "its turns", "CPU an event", "written an event", "compactions"]]
    for name, load in loads.items():
        rates = [rounded(load.events_per_second), spread(load.turns_events_per_second)]
        cpu = f"{rounded(load.cpu_seconds * 1e9 / load.events)} ns"
        written = f"{rounded(load.written_bytes / load.events)} B"
        table.append([name, *rates, cpu, written, str(load.compactions)])
    return table


def tabulate_round_trips(spells: dict[str, list[Spell]], event_bytes: int) -> Table:
    """Lay out the medians of the spells."""
    table = [[f"one event, of {event_bytes} B", "round trip, p50", "its spells", "p99", "agentgpud's, to it"]]
    for name, taken in spells.items():
        p50, p99 = (microseconds(percentile(taken, key)) for key in ("p50", "p99"))
        medians = f"{spread([spell['p50'] / 1000 for spell in taken])} µs"
        table.append([name, p50, medians, p99, f"{median_ratio(spells, name):.2f}"])
    return table


def judge(loads: dict[str, Load], spells: dict[str, list[Spell]]) -> list[Target]:
    """Set the daemon's figures beside the goals."""
    redis = loads.get("Redis")
    over_redis = loads["agentgpud"].events_per_second / redis.events_per_second if redis else None
    return [
        Target("durable rate, to Redis's", over_redis, at_least=10),
        Target("durable median round trip, to a bare append's", median_ratio(spells, APPEND), at_most=1.5),
    ]


def measure(stack: ExitStack, setup: Setup) -> Raw:
    """Run this part."""
    plan = setup.plan
    progress(f"  opening {plan.sessions:,} sessions in each")
    daemon = DurableDaemon(setup, "durable", plan.sessions)
    started = start(stack, setup, daemon)
    loads = measure_loads(started, plan)

    progress("  round trips")
    seconds = plan.seconds * SPELL_SHARE
    event_bytes = lone_event_bytes(daemon, started["agentgpud"].driver, seconds)
    bare = Driver(stack, None, setup.program("perf_append"), setup.state / "bare", event_bytes)
    takers: dict[str, Callable[[], Spell]] = {
        APPEND: partial(bare.ask, "append", seconds),
        **{name: partial(subject.driver.ask, "round_trip", seconds) for name, subject in started.items()},
        OVERWRITE: partial(bare.ask, "overwrite", seconds),
    }
    spells = measure_round_trips(takers, plan.repeats * SPELLS_A_REPEAT)
    offered = measure_open_loops(started, loads, plan)
    for subject in started.values():
        subject.driver.finish()

    return {
        "spell_seconds": round(seconds, 6),
        "redis_settings": redis_settings(plan),
        "redis_connections": REDIS_CONNECTIONS,
        "loads": {name: asdict(load) for name, load in loads.items()},
        "lone_event_bytes": event_bytes,
        "spells": spells,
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
        warnings=[f"No compaction of {name} ended in its turns." for name in uncompacted],
        headlines=[
            Headline(HEADLINES[name], True, load.events_per_second, percentile(raw["spells"][name], "p50"))
            for name, load in loads.items()
        ],
    )
