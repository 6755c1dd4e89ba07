"""Measure listings of a large table, and what they and a tail that isn't read cost a client beside them."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import machine
from harness.processes import Driver, MeasurementError, output_of, serving

from studies.overhead import EngineThread, Trial, compare, run_trial

TRIALS = 5
LISTINGS = {
    "first_page": ["--limit=50"],
    "count": ["--count"],
    "no_match_by_age": ["--older-than=1000h"],
    "no_match_by_prefix": ["--prefix=no key starts so"],
}


def seconds_of(command: list[str]) -> float:
    """Run a program to its end."""
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


@contextmanager
def listing(command: list[str]) -> Iterator[None]:
    """Keep a listing going at all times, by overlapping two."""
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            output_of(*command)

    with ThreadPoolExecutor(2) as pool:
        loops = [pool.submit(repeat) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
    for loop in loops:
        loop.result()


@contextmanager
def unread_tail(ctl: list[str], driver: Driver) -> Iterator[None]:
    """Start a tail, and let its pipe and its ring fill up."""
    with subprocess.Popen([*ctl, "tail"], stdout=subprocess.PIPE, text=True) as tail:
        try:
            driver.ask("rate", 0.3)
            if tail.stdout is None or not tail.stdout.readline():
                raise MeasurementError("the tail printed nothing")
            yield
        finally:
            tail.kill()


def measure(ctl: list[str], driver: Driver, engine: EngineThread, sessions: int) -> dict[str, object]:
    """Give the figures."""
    count = [*ctl, "sessions", "--count"]
    if int(output_of(*count)) != sessions:
        raise MeasurementError("the listing has another number of sessions")
    seconds = {
        name: statistics.median(seconds_of([*ctl, "sessions", *flags]) for _ in range(TRIALS))
        for name, flags in LISTINGS.items()
    }
    seconds["all_as_text"] = seconds_of([*ctl, "sessions"])
    trips = {"alone": driver.ask("round_trip", 2)}
    with listing(count):
        trips["beside_listings"] = driver.ask("round_trip", 2)

    trials: dict[str, list[Trial]] = {"alone": [], "beside_listings": [], "beside_unread_tail": []}
    for _ in range(TRIALS):
        trials["alone"].append(run_trial(driver, engine, 1))
        with listing(count):
            trials["beside_listings"].append(run_trial(driver, engine, 1))
        with unread_tail(ctl, driver):
            trials["beside_unread_tail"].append(run_trial(driver, engine, 1))
    alone = trials.pop("alone")
    rates = {name: compare(alone, beside, "events_per_second") for name, beside in trials.items()}
    return {"listing_seconds": seconds, "round_trip_ns": trips, "events_per_second": rates}


def main() -> None:
    """Print the report as JSON."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--bin", type=Path, default=Path(__file__).parents[2] / "build/release/bin", help="the programs"
    )
    parser.add_argument("--sessions", type=int, default=10_000_000, help="live at once")
    parser.add_argument("--durable", action="store_true", help="with a journal, in $TMPDIR")
    options = parser.parse_args()
    hardware = machine.describe_hardware("cpu")
    engine_cpu, client_cpu = machine.choose_cpus()
    os.sched_setaffinity(0, os.sched_getaffinity(0) - {engine_cpu})
    with ExitStack() as stack:
        socket = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "socket"
        flags = {
            "socket": socket,
            "engine": "cpu",
            "engine-cpu": engine_cpu,
            "max-sessions": options.sessions,
        }
        if options.durable:
            flags["state-dir"] = socket.with_name("state")
        command = [options.bin / "agentgpud", *(f"--{name}={value}" for name, value in flags.items())]
        daemon = stack.enter_context(serving(command, None, socket))
        pace = "disk" if options.durable else "memory"
        driver = Driver(stack, client_cpu, options.bin / "perf_agentgpud", options.sessions, socket, pace)
        ctl = [str(options.bin / "agentgpuctl"), f"--socket={socket}"]
        figures = measure(ctl, driver, EngineThread(daemon.process.pid), options.sessions)
    print(json.dumps({"hardware": hardware, "sessions": options.sessions, **figures}, indent=2))


if __name__ == "__main__":
    try:
        main()
    except (MeasurementError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"listings.py: {error}")
