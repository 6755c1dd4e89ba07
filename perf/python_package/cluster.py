"""A client on a machine that only relays beside one on a folder, and its flows beside DBOS.

Alone: `./dev bench-python --only cluster`
"""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, gettempdir

from harness.outcome import Outcome, Table, Target, microseconds, progress, rounded
from harness.processes import Driver, serving
from parts.workflows.servers import start_postgres_in
from peers import TOOL_LOOP

from python_package.flows import rate

SESSIONS = 100_000
FOLDER, RELAYED = "a folder", "relayed, on PostgreSQL"
Trial = dict[str, float]


def start_daemons(stack: ExitStack, programs: Path, folder: Path, url: str) -> dict[str, Path]:
    """Give the sockets that clients use. The cluster's leader is a third daemon."""
    cluster = "--cluster", url, "--advertise", "127.0.0.1:0"
    sockets: dict[str, Path] = {}
    for name, flags in {
        FOLDER: ("--state-dir", folder / "state"),
        "leader": cluster,
        RELAYED: (*cluster, "--never-lead"),
    }.items():
        sockets[name] = socket = folder / f"{len(sockets)}.sock"
        command = [programs / "agentgpud", "--engine", "cpu", "--socket", socket, *flags]
        stack.enter_context(serving(command, None, socket))
    del sockets["leader"]
    return sockets


def time_events(drivers: Mapping[str, Driver], seconds: float) -> Trial:
    trial = {}
    for name, driver in drivers.items():
        load = driver.ask("rate", seconds)
        trial[f"rate, {name}"] = load["events"] * 1e9 / load["elapsed_ns"]
        trial[f"round trip, {name}"] = driver.ask("round_trip", seconds / 4)["p50"]
    return trial


def time_flows(socket: Path, url: str, seconds: float) -> Trial:
    return {
        "async flows, relayed": rate("flows", True, str(socket), seconds),
        "plain flows, relayed": rate("flows", False, str(socket), seconds),
        "DBOS, async": rate("workflows", True, url, seconds),
        "DBOS, plain": rate("workflows", False, url, seconds),
    }


def outcome(programs: Path, state_dir: Path, repeats: int, seconds: float) -> Outcome:
    """Medians over the trials, and of each trial's ratios."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="agentgpu-perf-", dir=state_dir)))
        postgres = start_postgres_in(stack, Path(gettempdir()), state_dir)
        sockets = start_daemons(stack, programs, folder, postgres.address)
        progress("cluster: flows")
        flows = [time_flows(sockets[RELAYED], postgres.address, seconds) for _ in range(repeats)]
        progress("cluster: events")
        drivers = {
            name: Driver(stack, None, programs / "perf_agentgpud", SESSIONS, socket, "disk", TOOL_LOOP)
            for name, socket in sockets.items()
        }
        events = [time_events(drivers, seconds) for _ in range(repeats)]
        for driver in drivers.values():
            driver.finish()

    def typical(trials: list[Trial], name: str) -> float:
        return median(trial[name] for trial in trials)

    def to_folder(figure: str) -> float:
        return median(trial[f"{figure}, {RELAYED}"] / trial[f"{figure}, {FOLDER}"] for trial in events)

    to_dbos = median(
        one["async flows, relayed"] / max(one["DBOS, async"], one["DBOS, plain"]) for one in flows
    )
    of_events: Table = [
        [
            name,
            rounded(typical(events, f"rate, {name}")),
            microseconds(typical(events, f"round trip, {name}")),
        ]
        for name in sockets
    ]
    of_flows: Table = [[name, rounded(typical(flows, name))] for name in flows[0]]
    tables = [
        [["", "events a second", "round trip"], *of_events],
        [["100 runs", "steps a second"], *of_flows],
    ]
    targets = [
        Target("a relayed client's rate, to a folder's", to_folder("rate"), at_least=0.4),
        Target("its round trip, to a folder's", to_folder("round trip"), at_most=3),
        Target("async flows, to DBOS on the same server", to_dbos, at_least=5),
    ]
    return Outcome(
        "Cluster", tables, targets, {"postgres": postgres.version, "events": events, "flows": flows}
    )
