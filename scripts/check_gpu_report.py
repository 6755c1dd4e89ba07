#!/usr/bin/env python3
"""Checks that a report of the GPU check is complete and consistent, whether or not its parts passed."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KEYS = {"status", "started", "seconds", "commit", "machine", "driver", "gpu", "parts"}
CPU_PARTS = {"oracle_cpu", "demo_cpu", "bench_cpu", "durable_cpu", "calibrate_cpu", "replay_cpu"}
PROBES = ("registration", "records", "costs", "parking", "sigkill", "neighbour")
CUDA_PARTS = {name.replace("_cpu", "_cuda") for name in CPU_PARTS}
GPU_PARTS = {"device"} | CUDA_PARTS | {f"probe_{name}" for name in PROBES}
EVIDENCE = {"passed": "result", "failed": "output", "timed_out": "output", "skipped": "cause"}


def engines_of(kind: str, result: dict[str, Any]) -> set[str]:
    runs = result["rows"] if kind == "replay" else [result["status"] if kind == "bench" else result]
    return {run["engine"] for run in runs}


def part_problems(part: dict[str, Any]) -> Iterator[str]:
    name, status = part["name"], part["status"]
    if not part.get(EVIDENCE[status]):
        yield f"{name} is {status} but has no {EVIDENCE[status]}"
    if not isinstance(part["seconds"], float):
        yield f"{name} has no time"
    if status == "skipped" and name in CPU_PARTS:
        yield f"{name} is skipped, though it needs no GPU"
    kind, _, engine = name.partition("_")
    if status == "passed" and kind != "oracle" and name in CPU_PARTS | CUDA_PARTS:
        for ran_on in sorted(engines_of(kind, part["result"]) - {engine}):
            yield f"{name} ran on the {ran_on} engine"


def problems(report: dict[str, Any]) -> Iterator[str]:
    for key in sorted(KEYS - report.keys()):
        yield f"there is no {key}"
    names = sorted(part["name"] for part in report["parts"])
    if names != sorted(CPU_PARTS | GPU_PARTS):
        yield f"the parts are {names}, not {sorted(CPU_PARTS | GPU_PARTS)}"
    for part in report["parts"]:
        yield from part_problems(part)

    statuses = {part["status"] for part in report["parts"]}
    due = (
        "failed" if statuses & {"failed", "timed_out"} else "cpu_only" if "skipped" in statuses else "passed"
    )
    if report["status"] != due:
        yield f"the status is {report['status']}, but the parts make it {due}"
    if report["gpu"] and "skipped" in statuses:
        yield "a part is skipped, though there is a GPU"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    path = parser.parse_args().report
    try:
        found = list(problems(json.loads(path.read_bytes())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        found = [f"it is no report of the GPU check: {error!r}"]
    for problem in found or ["complete and consistent"]:
        print(f"{path}: {problem}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
