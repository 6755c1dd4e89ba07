"""Measure what `agentgpuctl top` and scrapes of the metrics cost the engine, by trials with and without."""

import argparse
import ctypes
import json
import os
import platform
import pty
import re
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from harness import machine
from harness.processes import Driver, MeasurementError, serving

COST_MAX = 0.05
PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
# The start of a `perf_event_attr`: type, size and config. Its flags leave out the kernel and the hypervisor.
INSTRUCTIONS = struct.pack("IIQ24xQ16x", 0, 64, 1, 0b110_0000)


@dataclass(frozen=True)
class Trial:
    """The figures of one trial."""

    events_per_second: float
    engine_ns_per_event: float
    engine_instructions_per_event: float | None


class EngineThread:
    """Reads what the daemon's engine thread has used."""

    def __init__(self, pid: int) -> None:
        """Find the thread, and count its instructions if this machine can."""
        names = Path(f"/proc/{pid}/task").glob("*/comm")
        self._task = next(name.parent for name in names if name.read_text() == "engine\n")
        call = PERF_EVENT_OPEN.get(platform.machine(), -1)
        self._counter: int = ctypes.CDLL(None).syscall(call, INSTRUCTIONS, int(self._task.name), -1, -1, 0)

    def cpu_ns(self) -> int:
        """Give its time on a processor."""
        return int((self._task / "schedstat").read_text().split()[0])

    def instructions(self) -> int | None:
        """Give those in user space."""
        return int.from_bytes(os.read(self._counter, 8), sys.byteorder) if self._counter >= 0 else None


class Watchers:
    """A `top` on a terminal of 80 by 24, and a scraper. Both rest outside `watching`."""

    def __init__(self, stack: ExitStack, ctl: Path, socket: Path, period_s: float) -> None:
        """Start `top`, and stop it once it has drawn."""
        log = socket.with_suffix(".log").read_text()
        self._url = re.findall(r"serving metrics at (\S+)", log)[0]
        self._period_s = period_s
        self.scrapes = 0
        self._screen, terminal = pty.openpty()  # It has no size, so its type's 80 by 24 holds.
        command = [str(ctl), "top", f"--socket={socket}", f"--interval={period_s:f}s"]
        env = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
        self._top = stack.enter_context(subprocess.Popen(command, stdin=terminal, stdout=terminal, env=env))
        stack.callback(self._top.kill)
        os.close(terminal)
        drawn = b""
        while b"ROUTES" not in drawn:
            drawn += os.read(self._screen, 1 << 16)
        os.set_blocking(self._screen, False)
        self._top.send_signal(signal.SIGSTOP)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Let both run, and fail if either did nothing."""
        done = threading.Event()
        self._top.send_signal(signal.SIGCONT)
        with ThreadPoolExecutor(1) as pool:
            drawn_bytes = pool.submit(self._watch, done)
            try:
                yield
            finally:
                done.set()
        self._top.send_signal(signal.SIGSTOP)
        if drawn_bytes.result() == 0:
            raise MeasurementError("top drew nothing in its trial; lengthen --seconds")

    def _watch(self, done: threading.Event) -> int:
        drawn_bytes = 0
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while not done.is_set():
            with opener.open(self._url) as answer:
                if b"agentgpu_steps_total" not in answer.read():
                    raise MeasurementError("a scrape had no metrics")
            self.scrapes += 1
            done.wait(self._period_s)
            with suppress(BlockingIOError):
                drawn_bytes += len(os.read(self._screen, 1 << 16))
        return drawn_bytes


def run_trial(driver: Driver, engine: EngineThread, seconds: float) -> Trial:
    """Run the benchmark for a while."""
    cpu_ns, before = engine.cpu_ns(), engine.instructions()
    rate = driver.ask("rate", seconds)
    cpu_ns, after = engine.cpu_ns() - cpu_ns, engine.instructions()
    events = rate["events"]
    instructions = None if before is None or after is None else (after - before) / events
    return Trial(events * 1e9 / rate["elapsed_ns"], cpu_ns / events, instructions)


def choose_watchers_cpu(engine_cpu: int, client_cpu: int) -> int:
    """Take a spare processor, or else the engine's.

    On the client's, they would leave the engine polling an empty ring, and that would count as its work.
    """
    return min(os.sched_getaffinity(0) - {engine_cpu, client_cpu}, default=engine_cpu)


def measure(options: argparse.Namespace, cpus: dict[str, int]) -> tuple[list[Trial], list[Trial], int]:
    """Give the trials without and with, which pair up, and the number of scrapes."""
    os.sched_setaffinity(0, {cpus["watchers"]})  # Also for `top`, and the daemon's other threads.
    with ExitStack() as stack:
        socket = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "socket"
        flags = {"socket": socket, "engine": "cpu", "engine-cpu": cpus["engine"], "metrics": 0}
        flags["max-sessions"] = options.sessions
        command = [options.bin / "agentgpud", *(f"--{name}={value}" for name, value in flags.items())]
        daemon = stack.enter_context(serving(command, None, socket))
        program = options.bin / "perf_agentgpud"
        driver = Driver(stack, cpus["client"], program, options.sessions, socket, "memory")
        engine = EngineThread(daemon.process.pid)
        watchers = Watchers(stack, options.bin / "agentgpuctl", socket, 1 / options.per_second)
        driver.ask("rate", options.seconds)  # Warms up.
        trials: dict[bool, list[Trial]] = {False: [], True: []}
        for pair in range(options.pairs):
            for is_watched in (False, True) if pair % 2 == 0 else (True, False):  # A drift then cancels.
                with watchers.watching() if is_watched else ExitStack():
                    trials[is_watched].append(run_trial(driver, engine, options.seconds))
        driver.finish()
        return trials[False], trials[True], watchers.scrapes


def compare(without: list[Trial], watched: list[Trial], figure: str) -> dict[str, float] | None:
    """Give a figure's medians, and the median and quartiles of its change within a pair."""
    before, after = ([asdict(trial)[figure] for trial in trials] for trials in (without, watched))
    if None in before:
        return None
    changes = [new / old - 1 for old, new in zip(before, after, strict=True)]
    low, change, high = statistics.quantiles(changes, method="inclusive")
    medians = {"without": statistics.median(before), "with": statistics.median(after)}
    return {**medians, "change": change, "change_p25": low, "change_p75": high}


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--bin", type=Path, default=Path(__file__).parents[2] / "build/release/bin", help="the programs"
    )
    parser.add_argument("--sessions", type=int, default=1_000_000, help="live at once")
    parser.add_argument("--pairs", type=int, default=40, help="of trials; at least 2")
    parser.add_argument("--seconds", type=float, default=1, help="of each trial")
    parser.add_argument("--per-second", type=float, default=1, help="scrapes, and samples of top; up to 20")
    options = parser.parse_args()
    if options.pairs < 2 or options.seconds <= 0 or not 0 < options.per_second <= 20:
        parser.error("--pairs, --seconds or --per-second is out of range")
    return options


def main() -> int:
    """Print the report as JSON. Exit with 1 if the cost is above the target."""
    options = parse_options()
    hardware = machine.describe_hardware("cpu")
    engine_cpu, client_cpu = machine.choose_cpus()
    cpus = {"engine": engine_cpu, "client": client_cpu}
    cpus["watchers"] = choose_watchers_cpu(engine_cpu, client_cpu)
    without, watched, scrapes = measure(options, cpus)
    figures = {name: shown for name in asdict(without[0]) if (shown := compare(without, watched, name))}
    has_spare_cpu = cpus["watchers"] != engine_cpu
    judged = "events_per_second" if has_spare_cpu else "engine_ns_per_event"
    cost = -figures[judged]["change"] if has_spare_cpu else figures[judged]["change"]
    plan = {name: value for name, value in vars(options).items() if name != "bin"}
    report = {"hardware": hardware, "plan": plan, "cpus": cpus, "scrapes": scrapes, **figures}
    print(json.dumps({**report, "judged_by": judged, "cost": cost, "cost_max": COST_MAX}, indent=2))
    return int(cost > COST_MAX)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (MeasurementError, OSError) as error:
        sys.exit(f"overhead.py: {error}")
