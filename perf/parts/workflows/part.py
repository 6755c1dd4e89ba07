"""The part `workflows`: starts durable agentgpud and the workflow engines, and interleaves their trials."""

import json
from contextlib import ExitStack
from functools import partial

from harness.outcome import Raw, progress
from harness.servers import Setup
from harness.trials import OURS, alternating
from peers.workflows.scripts import check, edge_case_scripts, timed_scripts

from parts.workflows.daemon import Daemon
from parts.workflows.figures import present
from parts.workflows.peer import Peer, Variant
from parts.workflows.servers import (
    POSTGRES_SETTINGS,
    SQLITE_PRAGMAS,
    TEMPORAL_SETTINGS,
    NotInstalledError,
    start_agentgpud,
    start_postgres,
    start_temporal,
)
from parts.workflows.syncs import NoTracerError

__all__ = ["measure", "present"]

# Of a trial's time.
TUNING_SHARE = 0.5
LONE_SHARE = 0.4

on_temporal = partial(Variant, "Temporal", package="temporalio", start_server=start_temporal)
VARIANTS = [
    Variant("agentgpu", "agentgpu from Python, event by event", "agentgpu", start_agentgpud),
    Variant("DBOS", "DBOS on PostgreSQL", "dbos", start_postgres),
    Variant("LangGraph", "LangGraph on PostgreSQL", "langgraph", start_postgres),
    on_temporal("Temporal's dev server, updates", arguments=("updates",)),
    on_temporal("Temporal's dev server, activities", arguments=("activities",)),
    on_temporal(
        "Temporal's dev server, local activities",
        arguments=("local-activities",),
        loses="the steps of a workflow task",
    ),
]


def start_peers(stack: ExitStack, setup: Setup, warnings: list[str]) -> dict[str, Peer]:
    """Start those that are installed, and find each one's best load."""
    timed = timed_scripts()
    check(setup.program("agentgpuctl"), timed + edge_case_scripts())
    scripts = setup.sockets / "scripts.json"
    scripts.write_text(json.dumps([vars(script) for script in timed]))
    peers = {}
    for variant in VARIANTS:
        progress(f"  starting {variant.name}")
        try:
            peers[variant.name] = Peer(stack, setup, variant, scripts)
        except NotInstalledError as missing:
            warnings.append(f"{variant.name} was not measured: {missing} is not installed.")
        else:
            peers[variant.name].choose_load(setup.plan.seconds * TUNING_SHARE)
    return peers


def measure(stack: ExitStack, setup: Setup) -> Raw:
    """Run this part."""
    plan = setup.plan
    warnings: list[str] = []
    peers = start_peers(stack, setup, warnings)
    progress(f"  perf_agentgpud opens {plan.sessions:,} sessions")
    subjects: dict[str, Daemon | Peer] = {OURS: Daemon(stack, setup), **peers}

    for _, subject in alternating(list(subjects.values()), plan.repeats):
        subject.run_trial(plan.seconds)
    for _, subject in alternating(list(subjects.values()), plan.repeats):
        subject.time_lone_steps(plan.seconds * LONE_SHARE)
    progress("  slowed syncs")
    try:
        for peer in peers.values():
            peer.verify_durability()
    except NoTracerError as error:
        warnings.append(f"The peers' durability was not verified: {error}.")

    return {
        "settings": {"postgres": POSTGRES_SETTINGS, "temporal": TEMPORAL_SETTINGS, "sqlite": SQLITE_PRAGMAS},
        "subjects": {name: subject.raw() for name, subject in subjects.items()},
        "warnings": warnings,
    }
