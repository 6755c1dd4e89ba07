"""Latency under a load that keeps coming, whether or not the server keeps up."""

from collections.abc import Mapping, Sequence

from harness.outcome import Raw, Table, microseconds
from harness.plots import Line, Plot
from harness.trials import Subject, alternating, cpu_cell, percentile_cells

OFFER_SHARE_MAX = 0.7  # Of a subject's own rate. Near all of it, an open loop measures only its length.


def choose_cases(rates: Mapping[str, float], offers: Sequence[int]) -> list[Raw]:
    """Pair each subject with the events a second that it can take."""
    return [
        {"offered": offer, "subject": name, "turns": []}
        for offer in offers
        for name, rate in rates.items()
        if offer <= OFFER_SHARE_MAX * rate
    ]


def run_trials(cases: Sequence[Raw], subjects: Mapping[str, Subject], repeats: int, seconds: float) -> None:
    """Fill in the cases' trials. In one trial all get the same arrivals."""
    for repeat, case in alternating(cases, repeats):
        subject = subjects[case["subject"]]
        subject.prepare()
        subject.driver.ask("offer", case["offered"])
        subject.driver.ask("seed", repeat)
        trial = subject.load("open_loop", seconds)
        case["turns"].append({"samples": trial.pop("events"), **trial})


def tabulate(cases: Sequence[Raw]) -> Table:
    """Lay out the latencies by the load that was offered."""
    table = [["open loop", "events a second", "p50", "p99", "p99.9", "worst trial's p99", "CPU an event"]]
    for case in cases:
        trials = case["turns"]
        p50, p99, p999 = percentile_cells(trials)
        worst = p99 and microseconds(max(trial["p99"] for trial in trials))
        cpu = cpu_cell(trials, "samples")
        table.append([case["subject"], f"{case['offered']:,}", p50, p99, p999, worst, cpu])
    return table


def plots(cases: Sequence[Raw]) -> list[Plot]:
    """Draw the medians, unless no subject could take even the least load."""
    lines: dict[str, Line] = {}
    for case in cases:
        lines.setdefault(case["subject"], {})[case["offered"]] = [
            trial["p50"] / 1e3 for trial in case["turns"]
        ]
    plot = Plot("open-loop", "events a second offered", "median latency, µs", lines, is_y_logarithmic=True)
    return [plot] if lines else []
