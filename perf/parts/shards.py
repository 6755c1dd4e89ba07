"""The part `shards`: the rate with up to one shard for each core, under several client processes."""

import os
from contextlib import ExitStack

from harness.outcome import ON_GPU, Outcome, Raw, Target
from harness.servers import Setup
from harness.trials import Testbed, median_of, rate_of, tabulate

from parts.sweeps import expect, plot_rates

SHARDS_MAX = 16
SHARDS_A_CLIENT = 2  # One client's thread keeps about so many busy.


def clients_for(shards: int) -> int:
    """Give the number of client processes."""
    return -(-shards // SHARDS_A_CLIENT)


def measure(stack: ExitStack, setup: Setup) -> Raw:
    """Keep a daemon for each number of shards, all at once."""
    cores = len(os.sched_getaffinity(0))
    most = min(cores, SHARDS_MAX)
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    testbed = Testbed(stack, setup)
    subjects = {
        str(count): testbed.sharded_daemon(setup.plan.sessions, count, clients_for(count)) for count in counts
    }
    raw = testbed.run_trials(subjects)
    for subject in subjects.values():
        expect("sessions", testbed.status(subject)["sessions"], setup.plan.sessions)
    testbed.finish()
    return {"subjects": raw["subjects"], "cores": cores}


def present(raw: Raw) -> Outcome:
    """Make this part's table, plot and goal."""
    oversubscribed = [
        count for count in map(int, raw["subjects"]) if count + clients_for(count) > raw["cores"]
    ]
    best = max(median_of(raw, name, rate_of) for name in raw["subjects"]) / 1e6
    goal = f"{ON_GPU}events a second, with all shards"
    is_cpu = raw["engine"] == "cpu"
    warning = f"From {min(oversubscribed, default=0)} shards on, they and their clients have too few cores."
    return Outcome(
        "Shards: nothing pinned",
        [tabulate(raw, "shards")],
        [Target(goal, None if is_cpu else best, at_least=200, unit="million")],
        warnings=[warning] if oversubscribed and is_cpu else [],
        plots=[plot_rates(raw, "shards", "shards")] if len(raw["subjects"]) > 2 else [],
    )
