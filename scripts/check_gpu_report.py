#!/usr/bin/env python3
"""Checks that a report of the GPU check is complete and consistent, whether or not its parts passed."""

import argparse
import functools
import itertools
import json
import math
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KEYS = {"status", "started", "seconds", "commit", "small", "machine", "driver", "gpu", "goals", "parts"}
HOST_CPU = "host_cpu_ns_per_event"
KINDS = ("oracle", "demo", "bench", "crowd", "mechanisms", "durable", "calibrate", "replay")
SHARDED = tuple(f"shards{count}_cuda" for count in (4, 8, 16))
CPU_PARTS = {f"{kind}_cpu" for kind in (*KINDS, "shards4")}
PROBES = ("registration", "records", "costs", "parking", "sigkill", "neighbour")
TUNINGS = ("short_rounds", "fetch_records", "shared_programs", "joined_writes")
SWEPT = [f"{load}_without_{tuning}" for load in ("bench", "crowd") for tuning in TUNINGS]
CUDA_PARTS = {f"{kind}_cuda" for kind in (*KINDS, *SWEPT)} | set(SHARDED)
SANITIZERS = {f"sanitizer_{tool}" for tool in ("memcheck", "synccheck", "initcheck", "racecheck")}
GPU_PARTS = {"device"} | SANITIZERS | CUDA_PARTS | {f"probe_{name}" for name in PROBES}
EVIDENCE = {"passed": "result", "failed": "output", "timed_out": "output", "skipped": "cause"}
# Where each goal's figure is: the parts, of which the largest counts, and the keys within a result.
GOALS = {
    "round_trip_p50_ns": (["bench_cuda"], "bench", "round_trip_ns", "p50"),
    "round_trip_p99_ns": (["bench_cuda"], "bench", "round_trip_ns", "p99"),
    "one_shard_events_per_second": (["crowd_cuda"], "bench", "events_per_second"),
    "all_shards_events_per_second": (SHARDED, "bench", "events_per_second"),
    "times_sooner_than_tail_launch": (["mechanisms_cuda"], "times_sooner_cuda"),
}


def may_be_refused(part: dict[str, Any]) -> bool:
    return bool(part["name"].startswith(("shards", "sanitizer")))


def engines_of(kind: str, result: dict[str, Any]) -> set[str]:
    if kind == "replay":
        return {row["engine"] for row in result["rows"]}
    return {(result["status"] if "bench" in result else result)["engine"]}


def part_problems(part: dict[str, Any]) -> Iterator[str]:
    name, status = part["name"], part["status"]
    if not part.get(EVIDENCE[status]):
        yield f"{name} is {status} but has no {EVIDENCE[status]}"
    if not isinstance(part["seconds"], float):
        yield f"{name} has no time"
    if status == "skipped" and name in CPU_PARTS and not may_be_refused(part):
        yield f"{name} is skipped, though it needs no GPU"
    kind, engine = name.partition("_")[0], name.rpartition("_")[2]
    if status != "passed" or kind in ("oracle", "device", "probe", "sanitizer"):
        return
    if kind == "mechanisms":
        for mechanism in part["result"]["mechanisms"]:
            if mechanism["engine"] == engine and mechanism["status"] != "passed":
                yield f"{name} passed, though {mechanism['name']} is {mechanism['status']}"
    else:
        for ran_on in sorted(engines_of(kind, part["result"]) - {engine}):
            yield f"{name} ran on the {ran_on} engine"


def verdict_of(goal: dict[str, Any]) -> str:
    if goal["measured"] is None:
        return "not_measured"
    return "met" if goal.get("at_least", 0) <= goal["measured"] <= goal.get("at_most", math.inf) else "missed"


def is_rehearsal(report: dict[str, Any]) -> bool:
    return bool(report["small"]) or "emulated" in (report["gpu"] or {}).get("name", "")


def goal_problems(report: dict[str, Any]) -> Iterator[str]:
    names = [goal["name"] for goal in report["goals"]]
    if names != list(GOALS):
        yield f"the goals are {names}, not {list(GOALS)}"
        return
    results = {part["name"]: part.get("result") for part in report["parts"]}
    for goal in report["goals"]:
        name, (parts, *keys) = goal["name"], GOALS[goal["name"]]
        figures = [functools.reduce(operator.getitem, keys, results[part]) for part in parts if results[part]]
        figure = max(figures, default=None)
        if figure is not None and is_rehearsal(report):
            if (goal["measured"], goal["verdict"]) != (None, "rehearsed"):
                yield f"{name} is {goal['verdict']} with {goal['measured']}, but this was a rehearsal"
            continue
        if goal["measured"] != figure:
            yield f"{name} is {goal['measured']}, but {' or '.join(parts)} measured {figure}"
        if goal["verdict"] != verdict_of(goal):
            yield f"{name} is {goal['verdict']}, but its figure makes it {verdict_of(goal)}"


def host_cpu_problems(report: dict[str, Any]) -> Iterator[str]:
    results = {part["name"]: part.get("result") for part in report["parts"]}
    for load, engine in itertools.product(("light_load", "full_load"), ("cpu", "cuda")):
        result, shown = results[f"crowd_{engine}"], report[HOST_CPU][load][engine]
        figure = result["bench"][f"{load}_cpu_ns"] if result else None
        if shown != (due := None if is_rehearsal(report) else figure):
            yield f"the host's CPU time at {load} on {engine} is {shown}, not {due}"


def problems(report: dict[str, Any]) -> Iterator[str]:
    for key in sorted(KEYS - report.keys()):
        yield f"there is no {key}"
    names = sorted(part["name"] for part in report["parts"])
    if names != sorted(CPU_PARTS | GPU_PARTS):
        yield f"the parts are {names}, not {sorted(CPU_PARTS | GPU_PARTS)}"
    for part in report["parts"]:
        yield from part_problems(part)
    yield from goal_problems(report)
    yield from host_cpu_problems(report)

    statuses = {p["status"] for p in report["parts"] if p["status"] != "skipped" or not may_be_refused(p)}
    passed = "rehearsed" if is_rehearsal(report) else "passed"
    due = "failed" if statuses & {"failed", "timed_out"} else "cpu_only" if "skipped" in statuses else passed
    if report["status"] != due:
        yield f"the status is {report['status']}, but the parts make it {due}"
    if report["gpu"] and "skipped" in statuses:
        yield "a part is skipped, though there is a GPU"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--status", help="the status that it must have")
    options = parser.parse_args()
    path = options.report
    try:
        report = json.loads(path.read_bytes())
        found = list(problems(report))
        if options.status not in (None, report["status"]):
            found.append(f"the status is {report['status']}, not {options.status}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        found = [f"it is no report of the GPU check: {error!r}"]
    for problem in found or ["complete and consistent"]:
        print(f"{path}: {problem}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
