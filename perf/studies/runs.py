"""Measure a page of `Runtime.runs` in a small and a large store, and what a long query costs a writer."""

import argparse
import json
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from agentgpu import Runtime, Usage
from agentgpu._runs.listing import RunFilter
from agentgpu._storage import requests, run_rows
from agentgpu._storage.requests import Request
from harness import machine
from harness.processes import MeasurementError

PAGE = 50
TRIALS = 41
FIRST_MS = 1_700_000_000_000
STEP_MS = 100


def requests_of(number: int, runs: int) -> Iterator[Request]:
    """One run. A rare label or ending is on one page of runs, which are spread over the whole store."""
    key, at_ms = secrets.token_hex(8), FIRST_MS + number * STEP_MS
    is_rare = number % (runs // PAGE) == 0
    labels = {"tenant": str(number % 10), "user": "rare" if is_rare else str(number // 3)}
    labels["side"] = "odd" if number % 2 else "even"
    ending = "refused" if is_rare else "failed" if number % 11 == 0 and number % 3 else "done"
    yield requests.PUT, key, "start", b"x" * 200, 0
    yield run_rows.begin(key, 0, f"agent {number % 3}", labels, at_ms)
    yield run_rows.end(key, 0, ending, "", Usage(2, 1, 1000, 100, 0.01), at_ms=at_ms + STEP_MS)


def filled(folder: Path, runs: int) -> Runtime:
    """Open a folder, and store the runs unless an earlier measurement has."""
    runtime = Runtime(folder)
    if not (folder / "filled").exists():
        for first in range(0, runs, 1000):
            numbers = range(first, min(first + 1000, runs))
            runtime._executor.client.carry_out([one for n in numbers for one in requests_of(n, runs)])
        (folder / "filled").touch()
    return runtime


def filters_of(runs: int) -> dict[str, tuple[RunFilter, int]]:
    """Give each with the number of runs on its page."""
    middle = (FIRST_MS + runs // 2 * STEP_MS) / 1000
    return {
        "newest": ({}, PAGE),
        "time": ({"since": middle - 100, "until": middle}, PAGE),
        "ending": ({"ending": "failed"}, PAGE),
        "label": ({"labels": {"tenant": "3"}}, PAGE),
        "rare ending": ({"ending": "refused"}, PAGE),
        "rare label": ({"labels": {"user": "rare"}}, PAGE),
        "label and ending": ({"labels": {"tenant": "3"}, "ending": "failed"}, PAGE),
        "label, agent and time": ({"labels": {"tenant": "3"}, "agent": "agent 1", "until": middle}, PAGE),
        "a rare and a common label": ({"labels": {"user": "rare", "tenant": "0"}}, PAGE),
        "an agent and an ending that it never has": ({"agent": "agent 0", "ending": "failed"}, 0),
    }


def milliseconds_of(action: Callable[[], object]) -> float:
    """Call it once."""
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1000


def read_page(runtime: Runtime, wanted: RunFilter, expected: int) -> None:
    """Fail unless the page has that many runs."""
    limited = wanted | RunFilter(limit=PAGE)
    if (found := len(list(runtime.runs(**limited)))) != expected:
        raise MeasurementError(f"{wanted} lists {found} runs, not {expected}")


def pages_ms(stores: dict[int, Runtime]) -> dict[str, dict[str, float]]:
    """The stores take turns, and the figures are medians. The first reading has no warm cache."""
    figures = {}
    for name in filters_of(0):
        readers = [partial(read_page, runtime, *filters_of(runs)[name]) for runs, runtime in stores.items()]
        trials = [[milliseconds_of(read) for read in readers] for _ in range(TRIALS)]
        small, large = map(statistics.median, zip(*trials, strict=True))
        figures[name] = {"small": small, "large": large, "ratio": large / small, "first_large": trials[0][1]}
    return figures


def beside(action: Callable[[], object], writer: Runtime) -> dict[str, float]:
    """How long it takes, and how long another client's writes take meanwhile."""
    writes: list[float] = []
    with ThreadPoolExecutor(1) as thread:
        took = thread.submit(milliseconds_of, action)
        while not writes or not took.done():
            writes.append(milliseconds_of(partial(writer.store.write, [("writer", "n", b"x")])))
            time.sleep(0.002)
    writes.sort()
    return {"ms": took.result(), "write_median_ms": writes[len(writes) // 2], "write_max_ms": writes[-1]}


def long_queries(runtime: Runtime, writer: Runtime) -> dict[str, dict[str, float]]:
    """These two take time in proportion to the store."""
    by_label = 2
    sum_all = requests.SUM_RUNS, "", "tenant", b"", by_label
    never_both: RunFilter = {"labels": {"tenant": "3", "side": "even"}}
    return {
        "idle": beside(partial(time.sleep, 1), writer),
        "sum of all by label": beside(partial(runtime._executor.client.carry_out, [sum_all]), writer),
        "two common labels that no run has both of": beside(
            partial(read_page, runtime, never_both, 0), writer
        ),
    }


def main() -> None:
    """Print the report as JSON."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--runs", type=int, default=1_000_000, help="in the large store; the small has 10,000"
    )
    parser.add_argument(
        "--folder", type=Path, help="keeps the stores for next time; else they are in $TMPDIR"
    )
    options = parser.parse_args()
    with ExitStack() as stack:
        root = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stores = {
            runs: stack.enter_context(filled(root / str(runs), runs)) for runs in (10_000, options.runs)
        }
        report = {
            "hardware": machine.describe_hardware("cpu"),
            "runs": list(stores),
            "page_ms": pages_ms(stores),
            "long_queries": long_queries(
                stores[options.runs], stack.enter_context(Runtime(root / str(options.runs)))
            ),
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    try:
        main()
    except (MeasurementError, OSError) as error:
        sys.exit(f"runs.py: {error}")
