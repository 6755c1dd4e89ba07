"""Makes the tables and the goals from what was measured."""

from statistics import median

from harness.outcome import Headline, Outcome, Raw, Table, Target, microseconds, rounded, spread
from harness.trials import OURS, percentile_cells

GOAL_PRODUCTS = ("DBOS", "Temporal")
TIMES_PEER_MIN = 100


def per_step(subject: Raw, *figures: str) -> float:
    """Give a mean over all trials, since a median would leave out those with a compaction."""
    trials = subject["turns"]
    return float(
        sum(trial[one] for trial in trials for one in figures) / sum(trial["steps"] for trial in trials)
    )


def steps_per_second(subject: Raw) -> float:
    """Give the rate over all trials."""
    return 1 / per_step(subject, "seconds")


def lead_over(subject: Raw, ours: Raw) -> float:
    """Give agentgpud's rate, to another's."""
    return steps_per_second(ours) / steps_per_second(subject)


def tabulate_rates(subjects: dict[str, Raw]) -> Table:
    """Set each rate beside its durability."""
    table = [["", "a power cut loses", "steps a second", "range", "agentgpud is faster by"]]
    for name, subject in subjects.items():
        rate = rounded(steps_per_second(subject))
        trials = spread([trial["steps"] / trial["seconds"] for trial in subject["turns"]])
        lead = rounded(lead_over(subject, subjects[OURS]))
        table.append([name, subject["loses"] or "nothing", rate, trials, lead])
    return table


def tabulate_costs(subjects: dict[str, Raw]) -> Table:
    """Lay out what the rates took."""
    table = [["", "CPU a step", "in the server", "live sessions", "memory", "versions"]]
    for name, subject in subjects.items():
        server = per_step(subject, "server_cpu_seconds")
        cpu = [
            microseconds(1e9 * time) for time in (server + per_step(subject, "client_cpu_seconds"), server)
        ]
        memory = f"{rounded(max(trial['memory_bytes'] for trial in subject['turns']) / 1e6)} MB"
        table.append([name, *cpu, f"{subject['sessions']:,}", memory, subject.get("versions", "")])
    return table


def tabulate_lone_steps(subjects: dict[str, Raw]) -> Table:
    """Lay out the time of a step with nothing else in flight."""
    table = [["a lone step", "p50", "p99", "p99.9", "samples", "syncs that it waits for"]]
    for name, subject in subjects.items():
        trials = subject["lone_spells"]
        samples = f"{sum(trial['samples'] for trial in trials):,}"
        table.append([name, *percentile_cells(trials), samples, str(subject.get("syncs_awaited", ""))])
    return table


def best_durable_variants(subjects: dict[str, Raw]) -> dict[str, str]:
    """Name each product's fastest variant that loses nothing, in the order of the products."""
    best: dict[str, str] = {}
    for name, subject in subjects.items():
        if name != OURS and not subject["loses"]:
            variants = best.get(subject["product"], name), name
            best[subject["product"]] = max(variants, key=lambda variant: steps_per_second(subjects[variant]))
    return best


def headline(name: str, subject: Raw) -> Headline:
    """Give a variant's row in the README."""
    trip_ns = median(trial["p50"] for trial in subject["lone_spells"])
    label = f"**{name}**" if subject["product"] == "agentgpu" else name
    return Headline(label, True, steps_per_second(subject), trip_ns)


def present(raw: Raw) -> Outcome:
    """Give this part's tables and goals."""
    subjects = raw["subjects"]
    best = best_durable_variants(subjects)
    leads = {product: lead_over(subjects[name], subjects[OURS]) for product, name in best.items()}
    return Outcome(
        "Workflow engines: nothing pinned",
        [tabulate(subjects) for tabulate in (tabulate_rates, tabulate_costs, tabulate_lone_steps)],
        [
            Target(f"durable rate, to {one}'s", leads.get(one), at_least=TIMES_PEER_MIN)
            for one in GOAL_PRODUCTS
        ],
        headlines=[headline(name, subjects[name]) for name in best.values()],
    )
