"""Puts clusters under load through faults, and checks their promises. Each part prints a line of JSON."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from mixed import KINDS
from networks import Loopback, Namespaces
from parts import PARTS, Trial

from cluster import StuckError


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev cluster-check",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:21}{part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--faults", type=positive, default=200, help="of `mixed` (default: 200)")
    parser.add_argument("--kind", action="append", choices=KINDS, help="of fault; repeat it (default: all)")
    parser.add_argument("--seed", type=int, default=1, help="picks the faults (default: 1)")
    parser.add_argument("--rounds", type=positive, default=3, help="of the parts that repeat (default: 3)")
    parser.add_argument("--outage-s", type=positive, default=120, help="of `outage` (default: 120)")
    parser.add_argument("--relays", type=positive, default=100, help="of `crowd` (default: 100)")
    parser.add_argument("--lease-ms", type=positive, help="default: 5000 where times are reported, or 1000")
    parser.add_argument("--loopback", action="store_true", help="use proxies, and no network namespaces")
    parser.add_argument("--logs", type=Path, help="the folder for each part's logs (default: a new one)")
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def start_again_in_a_namespace() -> None:
    """The bridge and its rules then touch nothing else, and end with this process."""
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"])]
    if subprocess.run([*unshare, "nft", "list", "ruleset"], check=False).returncode != 0:
        sys.exit("this system refuses network namespaces or nftables; try --loopback")
    os.execvp(unshare[0], [*unshare, sys.executable, *sys.argv, "--unshared"])


def run(name: str, options: argparse.Namespace, folder: Path) -> bool:
    folder.mkdir(parents=True)
    began = time.monotonic()
    with ExitStack() as stack:
        network = Loopback() if options.loopback else Namespaces()
        stack.callback(network.close)
        trial = Trial(options, folder, network, stack)
        try:
            PARTS[name](trial)
        except StuckError as error:
            trial.cluster.judge.require(False, str(error))
        shutil.copy(trial.cluster.postgres.folder / "log", folder / "postgres.log")
    judge = trial.cluster.judge
    for promise, evidence in judge.broken.items():
        print(f"{name}: broken {len(evidence)} times: {promise}\n  {evidence[0]!s:.2000}", file=sys.stderr)
    report = {"part": name, "broken": list(judge.broken), "took_s": round(time.monotonic() - began)}
    report |= {**trial.figures, "work": judge.work, "errors": judge.errors, "logs": str(folder)}
    print(json.dumps(report), flush=True)
    return not judge.broken


def main() -> None:
    options = parse()
    if not options.loopback and not options.unshared:
        start_again_in_a_namespace()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    logs = options.logs or Path(tempfile.mkdtemp(prefix="cluster-check-"))
    names = dict.fromkeys(options.parts or PARTS)
    if used := [name for name in names if (logs / name).exists()]:
        sys.exit(f"{logs / used[0]} exists already")
    if failed := [name for name in names if not run(name, options, logs / name)]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
