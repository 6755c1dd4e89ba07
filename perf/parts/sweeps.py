"""The parts that vary one thing: `sessions`, `timers`, `clients` and `routes`.

Each asks the daemon whether it really has as many of that thing as the row will say.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from harness import machine
from harness.outcome import Outcome, Raw, Target
from harness.plots import Plot
from harness.processes import MeasurementError, wait_until
from harness.servers import Setup
from harness.trials import (
    FLOOR,
    HANDWRITTEN,
    OURS,
    Subject,
    Testbed,
    disturbance,
    figures,
    rate_of,
    ratio,
    tabulate,
)

GROWTH = 10  # The largest table, to the plan's.
DIVISORS = (1000, 100, 10, 1)
CLIENTS = (1, 3, 10, 50, 200)
IDLE_CLIENTS = 200
ROUTES = (1, 2, 5, 10, 20, 40, 70)

# For each session of the largest table, over all servers and drivers of the parts that have one.
LARGEST_SESSION_BYTES = 1150

RATE_LABEL = "events a second"
COST_PERCENT_MAX = 10


def expect(what: str, found: int, wanted: int) -> None:
    """Fail unless the two are equal."""
    if found != wanted:
        raise MeasurementError(f"agentgpud has {found:,} {what}, and should have {wanted:,}")


def cost_percent(raw: Raw, with_it: str, without: str) -> float:
    """Give how much longer an event takes in one row than in another."""
    return 100 * (ratio(raw, rate_of, without, with_it) - 1)


def sized(name: str, sessions: int) -> str:
    """Name a row of the part `sessions`."""
    return f"{name}, {sessions:,}"


def measure_sessions(stack: ExitStack, setup: Setup) -> Raw:
    """Keep a server of each kind for each size, all at once."""
    testbed = Testbed(stack, setup)
    usual = setup.plan.sessions
    machine.need_memory(GROWTH * usual * LARGEST_SESSION_BYTES)
    sizes = sorted({GROWTH * usual, *(max(usual // divisor, 1) for divisor in DIVISORS)})
    subjects = {sized(OURS, size): testbed.daemon(size) for size in sizes}
    for size in sizes:
        expect("sessions", testbed.status(subjects[sized(OURS, size)])["sessions"], size)
    subjects |= {sized(HANDWRITTEN, size): testbed.handwritten(size) for size in sizes}
    subjects |= {sized(FLOOR, size): testbed.floor(size) for size in sizes}
    raw = testbed.run_trials(subjects)
    testbed.finish()
    return raw | {"sizes": sizes}


def present_sessions(raw: Raw) -> Outcome:
    """Make that part's table, plot and goal."""
    usual, largest = raw["sizes"][-2:]
    growth = ratio(raw, rate_of, sized(OURS, usual), sized(OURS, largest))
    lines = {
        name: {size: figures(raw, sized(name, size), rate_of) for size in raw["sizes"]}
        for name in (FLOOR, HANDWRITTEN, OURS)
    }
    return Outcome(
        "Sessions",
        [tabulate(raw, "sessions")],
        [Target(f"an event at {largest:,} sessions, to one at {usual:,}", growth, at_most=1.6)],
        warnings=disturbance(raw),
        plots=[Plot("sessions", "live sessions", RATE_LABEL, lines, is_y_logarithmic=True)],
    )


def measure_timers(stack: ExitStack, setup: Setup) -> Raw:
    """Compare two of the largest tables: one without a timer, and one with a timer in every session."""
    testbed = Testbed(stack, setup)
    size = GROWTH * setup.plan.sessions
    machine.need_memory(size * LARGEST_SESSION_BYTES)
    loads = {0: "no_timers", size: "all_timers"}
    subjects = {f"{count:,}": testbed.daemon(size, load) for count, load in loads.items()}
    raw = testbed.run_trials(subjects)
    for count, subject in zip(loads, subjects.values(), strict=True):
        expect("timers", testbed.status(subject)["timers"]["running"], count)
    testbed.finish()
    return raw


def present_timers(raw: Raw) -> Outcome:
    """Make that part's table and goal."""
    none, every = raw["subjects"]
    cost = cost_percent(raw, every, none)
    goal = Target(f"cost of {every} armed timers", cost, at_most=COST_PERCENT_MAX, unit="%")
    return Outcome("Timers", [tabulate(raw, "armed timers")], [goal], warnings=disturbance(raw))


def measure_clients(stack: ExitStack, setup: Setup) -> Raw:
    """Keep a daemon for each number of busy clients. The idle ones come and go at the first."""
    testbed = Testbed(stack, setup)

    def attach(subject: Subject, busy: int, idle: int) -> None:
        subject.driver.ask("idle_clients", idle)
        wait_until(lambda: testbed.status(subject)["clients"] == busy + idle, f"{busy + idle} clients")

    daemons = {busy: testbed.daemon(setup.plan.sessions, clients=busy) for busy in CLIENTS}
    cases = {f"1, and {IDLE_CLIENTS} idle": (1, IDLE_CLIENTS), **{str(busy): (busy, 0) for busy in CLIENTS}}
    subjects = {
        name: replace(daemons[busy], prepare=partial(attach, daemons[busy], busy, idle))
        for name, (busy, idle) in cases.items()
    }
    raw = testbed.run_trials(subjects)
    testbed.finish()
    return raw


def plot_rates(raw: Raw, name: str, x_label: str) -> Plot:
    """Draw the rows whose names are numbers."""
    line = {int(row): figures(raw, row, rate_of) for row in raw["subjects"] if row.isdigit()}
    return Plot(name, x_label, RATE_LABEL, {OURS: line})


def present_clients(raw: Raw) -> Outcome:
    """Make that part's table, plot and goal."""
    with_idle_clients, alone, *_ = raw["subjects"]
    cost = cost_percent(raw, with_idle_clients, alone)
    return Outcome(
        "Clients",
        [tabulate(raw, "clients")],
        [Target(f"cost of {IDLE_CLIENTS} idle clients", cost, at_most=COST_PERCENT_MAX, unit="%")],
        warnings=disturbance(raw),
        plots=[plot_rates(raw, "clients", "busy clients")],
    )


def measure_routes(stack: ExitStack, setup: Setup) -> Raw:
    """Spread one daemon's events over more and more routes."""
    testbed = Testbed(stack, setup)
    daemon = testbed.daemon(setup.plan.sessions, "routes")
    subjects = {str(n): replace(daemon, prepare=partial(daemon.driver.ask, "routes", n)) for n in ROUTES}
    raw = testbed.run_trials(subjects)
    used = [
        route for route in testbed.status(daemon)["routes"] if route["route"].startswith("routes/mixing/e")
    ]
    expect("routes in use", sum(route["steps"] > 0 for route in used), max(ROUTES))
    testbed.finish()
    return raw


def present_routes(raw: Raw) -> Outcome:
    """Make that part's table and plot."""
    plot = plot_rates(raw, "routes", "routes")
    return Outcome("Routes", [tabulate(raw, "routes")], [], warnings=disturbance(raw), plots=[plot])
