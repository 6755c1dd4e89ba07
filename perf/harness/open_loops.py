"""Latency under a load that keeps coming, whether or not the server keeps up."""

import statistics
from collections.abc import Mapping, Sequence
from operator import itemgetter

from harness.outcome import Raw, Steady, Table, microseconds, percent
from harness.plots import COLOURS_AND_MARKERS, Line, Plot
from harness.trials import Subject, alternating, cpu_cell, percentile_cells

OFFER_SHARE_MAX = 0.7  # Of a subject's own rate. Near all of it, an open loop measures only its length.
# A trial is longer below this many events a second, so that it has samples enough.
SPARSE_OFFER = 2000
STRETCH_MAX = 5


def choose_cases(rates: Mapping[str, float], offers: Mapping[str, Sequence[int]]) -> list[Raw]:
    """Pair each subject with those of its offers, in events a second, that it can take."""
    cases = [
        {"offered": offer, "subject": name, "turns": []}
        for name, rate in rates.items()
        for offer in offers.get(name, ())
        if offer <= OFFER_SHARE_MAX * rate
    ]
    return sorted(cases, key=itemgetter("offered"))


def run_trials(cases: Sequence[Raw], subjects: Mapping[str, Subject], repeats: int, seconds: float) -> None:
    """Fill in the cases' trials. In one trial all get the same arrivals."""
    for repeat, case in alternating(cases, repeats):
        subject = subjects[case["subject"]]
        subject.prepare()
        subject.driver.ask("offer", case["offered"])
        subject.driver.ask("seed", repeat)
        trial = subject.load("open_loop", seconds * min(max(SPARSE_OFFER / case["offered"], 1), STRETCH_MAX))
        case["turns"].append({"samples": trial.pop("events"), **trial})


def steady_of(case: Raw) -> Steady:
    """Give the medians of a case's trials."""
    trials = case["turns"]
    cpu_ns = statistics.median(trial["server_cpu_ns"] / trial["samples"] for trial in trials)
    return Steady(statistics.median(trial["p50"] for trial in trials), cpu_ns * case["offered"] / 1e9)


def find(cases: Sequence[Raw], subject: str, offered: int) -> Steady | None:
    """Give the figures of one case, if it was measured."""
    return next(
        (steady_of(one) for one in cases if (one["subject"], one["offered"]) == (subject, offered)), None
    )


def tabulate(cases: Sequence[Raw]) -> Table:
    """Lay out the latencies by the load that was offered."""
    table = [
        [
            "open loop",
            "events a second",
            "p50",
            "p99",
            "p99.9",
            "worst trial's p99",
            "CPU an event",
            "of a core",
        ]
    ]
    for case in cases:
        trials = case["turns"]
        p50, p99, p999 = percentile_cells(trials)
        worst = p99 and microseconds(max(trial["p99"] for trial in trials))
        cpu = cpu_cell(trials, "samples"), percent(steady_of(case).core_share)
        table.append([case["subject"], f"{case['offered']:,}", p50, p99, p999, worst, *cpu])
    return table


def plots(cases: Sequence[Raw]) -> list[Plot]:
    """Draw the medians, unless no subject could take even the least load."""
    lines: dict[str, Line] = {}
    for case in cases:
        lines.setdefault(case["subject"], {})[case["offered"]] = [
            trial["p50"] / 1e3 for trial in case["turns"]
        ]
    lines = {name: line for name, line in lines.items() if name in COLOURS_AND_MARKERS}
    plot = Plot("open-loop", "events a second offered", "median latency, µs", lines, is_y_logarithmic=True)
    return [plot] if lines else []
