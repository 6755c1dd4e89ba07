"""The part `agents`: the Python package's own `Agent`s, with their payloads in the store."""

import statistics
from contextlib import ExitStack

from harness.outcome import Headline, Outcome, Raw, rounded, spread
from harness.processes import output_of, serving
from harness.servers import Setup, daemon_command
from harness.trials import alternating

from parts.workflows.peer import LAUNCH, version_of
from parts.workflows.servers import NotInstalledError

AGENTS = 100
SESSIONS_MAX = 1 << 16
IS_DURABLE = {"in memory": False, "durable": True}


def measure(_: ExitStack, setup: Setup) -> Raw:
    """Run this part. Each trial has a process and a daemon of its own."""
    try:
        version_of("agentgpu")
    except NotInstalledError as missing:
        return {"rates": {}, "warnings": [f"`Agent`s were not measured: {missing} is not installed."]}
    rates: dict[str, list[float]] = {name: [] for name in IS_DURABLE}
    for repeat, name in alternating(list(IS_DURABLE), setup.plan.repeats):
        socket = setup.sockets / f"{name} {repeat}.sock"
        state = ["--state-dir", setup.state / str(repeat)] if IS_DURABLE[name] else []
        with serving(daemon_command(setup, socket, SESSIONS_MAX) + state, None, socket):
            rate = output_of(*LAUNCH, "-m", "python_package.payload_load", socket, AGENTS, setup.plan.seconds)
        rates[name].append(float(rate))
    return {"rates": rates}


def present(raw: Raw) -> Outcome:
    """Make this part's table."""
    medians = {name: statistics.median(rates) for name, rates in raw["rates"].items()}
    rows = [[name, rounded(rate), spread(raw["rates"][name])] for name, rate in medians.items()]
    return Outcome(
        "Agents: nothing pinned",
        [[[f"{AGENTS} agents", "replies and results a second", "range"], *rows]],
        [],
        headlines=[
            Headline("**agentgpu's Python `Agent`s, with their payloads**", IS_DURABLE[name], rate)
            for name, rate in medians.items()
        ],
    )
