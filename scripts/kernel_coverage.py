#!/usr/bin/env python3
"""Says how much of the kernel the emulator ran, and fails if a line that only nvcc compiles never ran."""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what AGENTGPU_EMULATOR_COVERAGE named")
    folder = parser.parse_args().folder

    # A bit for each statement. The size tells the oracle's kernel, with more programs, from the usual one.
    ran: dict[tuple[str, int], int] = defaultdict(int)
    lines: dict[tuple[Path, int], bool] = defaultdict(bool)
    for path in folder.glob("*.json"):
        run = json.loads(path.read_text())
        if "scheduler_kernel" in run["kernel"]:
            build = f"{run['target']} {'with assertions' if run['has_assertions'] else 'as shipped'}"
            ran[build, len(run["statements"])] |= int(run["statements"], 2)
        for name, numbers in run["lines"].items():
            file = Path(name).resolve()
            if file.is_relative_to(ROOT / "device") and file.suffix in (".cu", ".cuh"):
                for number, has_run in numbers:
                    lines[file.relative_to(ROOT), number] |= has_run
    if not ran:
        sys.exit(f"kernel_coverage.py: {folder} has no run of the kernel")

    for (build, total), bits in sorted(ran.items()):
        count = bits.bit_count()
        print(f"{build}: {count:,} of {total:,} instructions ran ({count / total:.1%})")
    missed = sorted(line for line, has_run in lines.items() if not has_run)
    print(f"{len(lines) - len(missed)} of the {len(lines)} lines that only nvcc compiles to instructions ran")
    for file, number in missed:
        print(f"{file}:{number}: never ran")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
