"""The part `memory`: agentgpud beside the bare rings, `tool_loop` in C++, and Redis without persistence."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from harness import open_loops
from harness.outcome import ON_GPU, STEADY_OFFER, Headline, Outcome, Raw, Target, rounded
from harness.processes import memory_bytes, serving
from harness.servers import REDIS_SETTINGS, Setup, daemon_command
from harness.trials import (
    FIRST,
    FIRST_INTERPRETED,
    FLOOR,
    HANDWRITTEN,
    INTERPRETED,
    OURS,
    PRESET,
    REDIS,
    Subject,
    Testbed,
    Trial,
    disturbance,
    median_of,
    p50_of,
    rate_of,
    ratio,
    tabulate,
    waiting_of,
)

# Who is offered how many events a second. At the light loads, agentgpud has goals beside Redis.
LIGHT_OFFERS = (100, 1000, STEADY_OFFER, 11_000)
HEAVY_OFFERS = (30_000, 300_000, 3_000_000)
OFFERS = {
    FLOOR: (STEADY_OFFER, *HEAVY_OFFERS),
    HANDWRITTEN: (STEADY_OFFER, *HEAVY_OFFERS),
    OURS: LIGHT_OFFERS + HEAVY_OFFERS,
    PRESET: (STEADY_OFFER,),
    INTERPRETED: (STEADY_OFFER,),
    FIRST: (1000, STEADY_OFFER),
    REDIS: LIGHT_OFFERS + HEAVY_OFFERS,
}
REPEATS_AN_OPEN_LOOP = 3
WAITING_MIN = 0.05  # Of the client's time. With less, it may be the limit.

SESSION_BYTES_MAX = 180  # Beside its vars and its key.
KEY_BYTES = 36
VAR_BYTES = 8

HEADLINES = {
    FLOOR: "bare shared-memory rings, with no logic",
    HANDWRITTEN: "the logic hand-written in C++, behind those rings",
    OURS: "**agentgpu**",
    PRESET: "agentgpu, with its current `tool_loop` preset",
    INTERPRETED: "agentgpu, with a program that it interprets",
    REDIS: "Redis with the logic in Lua",
}


def empty_daemon_bytes(setup: Setup) -> int:
    """Give the resident memory of a daemon with the smallest table."""
    socket = setup.sockets / "empty.sock"
    with serving(daemon_command(setup, socket, 1), None, socket) as empty:
        return memory_bytes(empty.process.pid, "Rss")


def measure(stack: ExitStack, setup: Setup) -> Raw:
    """Run this part."""
    testbed = Testbed(stack, setup)
    starters: dict[str, Callable[[int], Subject]] = {
        FLOOR: testbed.floor,
        HANDWRITTEN: testbed.handwritten,
        OURS: testbed.daemon,
        PRESET: testbed.preset_daemon,
        INTERPRETED: testbed.interpreting_daemon,
    }
    if first := setup.of_first_release():
        starters[FIRST] = partial(testbed.daemon, release=first)
        starters[FIRST_INTERPRETED] = partial(testbed.interpreting_daemon, release=first)
    subjects = {name: start(setup.plan.sessions) for name, start in starters.items()}
    if setup.redis:
        subjects[REDIS] = testbed.redis(setup.plan.sessions)
    raw = testbed.run_trials(subjects)
    rates = {name: median_of(raw, name, rate_of) for name in subjects}
    cases = open_loops.choose_cases(rates, OFFERS)
    repeats = max(setup.plan.repeats // REPEATS_AN_OPEN_LOOP, 1)
    open_loops.run_trials(cases, subjects, repeats, setup.plan.seconds)
    testbed.finish()
    return raw | {
        "open_loops": cases,
        "vars": subjects[OURS].driver.setup_facts["vars"],
        "empty_daemon_bytes": empty_daemon_bytes(setup),
        "redis_settings": REDIS_SETTINGS,
    }


def session_bytes(raw: Raw, subject: str) -> float:
    """Give each session's share of what the daemon has beyond an empty one."""
    table_bytes: int = raw["subjects"][subject]["resident_bytes"] - raw["empty_daemon_bytes"]
    return table_bytes / int(raw["plan"]["sessions"])


def judge_light_loads(cases: list[Raw]) -> list[Target]:
    """Set what the light loads cost beside what they cost Redis."""
    targets = []
    for offer in LIGHT_OFFERS:
        ours, redis = (open_loops.find(cases, name, offer) for name in (OURS, REDIS))
        cpu, p50 = (
            (ours.core_share / redis.core_share, ours.p50_ns / redis.p50_ns)
            if ours and redis
            else (None, None)
        )
        targets.append(Target(f"CPU at {offer:,} a second, to Redis's", cpu, at_most=1))
        targets.append(Target(f"median latency at {offer:,} a second, to Redis's", p50, at_most=1))
    return targets


def judge_cpu(raw: Raw) -> list[Target]:
    """Set the CPU engine's figures beside its goals."""

    def if_measured(figure: Callable[[Trial], float], name: str, other: str) -> float | None:
        return ratio(raw, figure, name, other) if other in raw["subjects"] else None

    return [
        Target("rate, to the first release's", if_measured(rate_of, OURS, FIRST), at_least=1.6),
        Target(
            "rate, of the hand-written C++'s",
            100 * ratio(raw, rate_of, OURS, HANDWRITTEN),
            at_least=85,
            unit="%",
        ),
        Target(
            "interpreted rate, to the first release's",
            if_measured(rate_of, INTERPRETED, FIRST_INTERPRETED),
            at_least=1,
        ),
        Target("median round trip, to the first release's", if_measured(p50_of, OURS, FIRST), at_most=1.1),
        *judge_light_loads(raw["open_loops"]),
        Target("rate, of the floor's", 100 * ratio(raw, rate_of, OURS, FLOOR), at_least=30, unit="%"),
        Target("rate, to Redis's", if_measured(rate_of, OURS, REDIS), at_least=75),
        Target("median round trip, to the floor's", ratio(raw, p50_of, OURS, FLOOR), at_most=2),
        Target(
            f"a session with {raw['vars']} vars and a {KEY_BYTES}-byte key",
            session_bytes(raw, OURS),
            at_most=SESSION_BYTES_MAX + KEY_BYTES + VAR_BYTES * raw["vars"],
            unit="bytes",
        ),
    ]


def judge_gpu(raw: Raw) -> list[Target]:
    """Set the CUDA engine's figures, if these are its, beside its goals."""

    def median(figure: Callable[[Trial], float], scale: float) -> float | None:
        return median_of(raw, OURS, figure) / scale if raw["engine"] == "cuda" else None

    return [
        Target(f"{ON_GPU}median round trip", median(p50_of, 1e3), at_most=8, unit="µs"),
        Target(f"{ON_GPU}round trip, p99", median(lambda trial: trial["p99"], 1e3), at_most=15, unit="µs"),
        Target(f"{ON_GPU}events a second, with one shard", median(rate_of, 1e6), at_least=50, unit="million"),
    ]


def present(raw: Raw) -> Outcome:
    """Make this part's tables and goals."""
    warnings = disturbance(raw) + [
        f"The client set the pace for {'the bare rings' if name == FLOOR else name}, so that rate may be low."
        for name in raw["subjects"]
        if median_of(raw, name, waiting_of) < WAITING_MIN
    ]
    shipped = PRESET if PRESET in raw["subjects"] else OURS
    return Outcome(
        f"In memory: servers on CPU {raw['server_cpu']}, clients on CPU {raw['client_cpu']}",
        [tabulate(raw, "closed loop"), open_loops.tabulate(raw["open_loops"])],
        (judge_cpu(raw) if raw["engine"] == "cpu" else []) + judge_gpu(raw),
        warnings=warnings,
        plots=open_loops.plots(raw["open_loops"]),
        headlines=[
            Headline(
                label,
                False,
                median_of(raw, name, rate_of),
                median_of(raw, name, p50_of),
                open_loops.find(raw["open_loops"], name, STEADY_OFFER),
            )
            for name, label in HEADLINES.items()
            if name in raw["subjects"]
        ],
        remark=f"A session takes {rounded(session_bytes(raw, shipped))} bytes.",
    )
