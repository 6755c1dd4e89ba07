"""The package beside its first release: the same load, in alternating processes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import agentgpu
from harness.outcome import Outcome, Target, progress, rounded

from python_package.agent_load import Case

# With the least ratio that is wanted.
CASES = {
    Case("100 durable", 100, True): 1.3,
    Case("1 durable", 1, True): 0.9,
    Case("100 in memory", 100, False): 1.0,
    Case("1 in memory", 1, False): 1.0,
}


def rate(package: Path, case: Case, is_async: bool, state_dir: Path, seconds: float) -> float:
    settings = json.dumps([case.agents, case.is_durable, is_async, seconds, str(state_dir)])
    command = [sys.executable, "-P", "-m", "python_package.agent_load", settings]
    path = f"{package}:{Path(__file__).parents[1]}"
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def outcome(first_release: Path, state_dir: Path, repeats: int, seconds: float) -> Outcome:
    """A ratio is the median of those of pairs, whose order alternates."""
    packages = [Path(agentgpu.__file__).parents[1], first_release]
    table = [["steps a second", "now", "first release"]]
    targets: list[Target] = []
    details: dict[str, object] = {"seconds": seconds}
    for case, least in CASES.items():
        for is_async in True, False:
            name = f"{case.name}, {'async' if is_async else 'plain'} functions"
            progress(f"release: {name}")
            pairs = []
            for trial in range(repeats):
                order = packages[:: -1 if trial % 2 else 1]
                rates = {package: rate(package, case, is_async, state_dir, seconds) for package in order}
                pairs.append([rates[package] for package in packages])
            details[name] = pairs
            table.append([name, *(rounded(median(column)) for column in zip(*pairs, strict=True))])
            targets.append(Target(name, median(now / then for now, then in pairs), at_least=least))
    return Outcome("Agents, beside the first release", [table], targets, details)
