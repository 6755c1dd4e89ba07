#!/usr/bin/env python3
"""Plants faults in the shipped PTX, one at a time, and fails unless a test catches each for its cause."""

import argparse
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PATIENCE_S = 300
PTX = "emulated/sm_90.ptx"
NEEDED = (
    PTX,
    *(f"bin/{name}" for name in ("agentgpuctl", "cuda_host_test", "scheduler_test")),
    *(f"emulated/bin/{name}" for name in ("agentgpud", "oracle_test", "perf_kernel_cost")),
)
LOCATION = re.compile(r"\s*\.loc\s+(\d+) (\d+) (\d+)(?:.*inlined_at (\d+) (\d+) (\d+))?")

Command = tuple[str, ...]
SELF_TEST = (
    "{bin}/agentgpud",
    "--engine=cuda",
    "--max-sessions=100",
    "--socket={tmp}/s",
    "--until-stdin-closes",
)
DURABLE_SELF_TEST = (*SELF_TEST, "--state-dir={tmp}/state")
SHARDED_SELF_TEST = (*SELF_TEST, "--shards=2")
DEMO = ("{bin}/agentgpuctl", "demo", "--engine=cuda", "--sessions=300")
ORACLE = ("env", "AGENTGPU_STEPS=1", "{build}/emulated/bin/oracle_test", "--test-case=*on a GPU*")
COST = (sys.executable, "-B", f"{ROOT}/perf/kernel_cost.py", "--check", "{build}")
CHECK_PTX = (sys.executable, f"{ROOT}/scripts/check_ptx.py", "{tmp}/kernel.ptx")
WORKERS = ("env", "AGENTGPU_TEST_KERNEL=1", "{build}/bin/scheduler_test", "--source-file=*shards_test*")


def backend_test(name: str) -> Command:
    return ("{build}/bin/cuda_host_test", f"--test-case={name}*")


@dataclass(frozen=True)
class Fault:
    name: str
    place: str  # "FILE: text of a line in device/" that the instructions were inlined from, or "" for all.
    old: str
    new: str
    test: Command
    complaint: str


BARRIER = r"bar\.sync\s+0;"
WARP_BARRIER = r"bar\.warp\.sync\s+-1;"
RELEASE = r"fence\.release\.sys;"
COPY = "admission.hpp: team_.copy("
SLOT_LOAD = r"ld\.volatile(\.global\.v2\.u64 .*)\];"

FAULTS = (
    Fault("all warp barriers lost", "", WARP_BARRIER, "", SELF_TEST, "a race within a warp"),
    Fault("a warp barrier lost after the copy", COPY, WARP_BARRIER, "", SELF_TEST, "a race within a warp"),
    Fault(
        "a barrier lost after the copy", COPY, BARRIER, "", SELF_TEST, "a race (between warps|within a warp)"
    ),
    Fault(
        "the barriers of the timers lost", "timer_tree.hpp: descend(team, ", BARRIER, "", SELF_TEST, "a race"
    ),
    Fault(
        "the barriers of grouping lost",
        "cuda_team.cuh: storage_.keys.group(",
        BARRIER,
        "",
        SELF_TEST,
        "a race|uninitialised",
    ),
    Fault(
        "a lane skips a barrier",
        "scheduler.hpp: team_.one([&] { housekeeping().report_leaving(); });",
        BARRIER,
        r"{ .reg .pred skips; setp.eq.u32 skips, %tid.x, 77; @!skips \g<0> }",
        SELF_TEST,
        "a lane misses a barrier",
    ),
    Fault(
        "a shuffle of four lanes waits for all",
        "ring_traffic.cuh: __shfl_sync(quad",
        r"(shfl\.sync\.idx.*), %r\d+;",
        r"\1, -1;",
        SELF_TEST,
        "a lane misses a warp collective",
    ),
    Fault(
        "an atomic becomes a load and a store",
        "decision_writer.hpp: Team::add(port_.decision_tail",
        r"atom\.\S*add\.u32\s+(%\w+), (\[.*\]), (\S+);",
        r"{ .reg .u32 sum; ld.u32 \1, \2; add.u32 sum, \1, \3; st.u32 \2, sum; }",
        SELF_TEST,
        "a race",
    ),
    Fault("two blocks take one shard", "", r"%ctaid\.x", "0", SHARDED_SELF_TEST, "a race between blocks"),
    Fault(
        "a word that blocks share is changed at block scope",
        "worker_capacity.hpp: Team::replace(",
        r"\.relaxed\.gpu",
        ".relaxed.cta",
        WORKERS,
        "a race between blocks",
    ),
    Fault(
        "the fence before a ring's indexes lost",
        "publisher.hpp: Team::release_both(",
        RELEASE,
        "",
        DEMO,
        "a decision came that no session awaits|mismatch in session",
    ),
    Fault(
        "the fence between a ring's head and tail lost",
        "cuda_team.cuh: if (in_order) release_fence();",
        RELEASE,
        "",
        backend_test("where events wait"),
        r"inputs\.head == segment\.inputs\.tail",
    ),
    Fault(
        "the fence before parking lost",
        "",
        r"fence\.sc\.sys;",
        "",
        backend_test("an input that comes as the kernel parks"),
        "a wake-up was lost",
    ),
    Fault(
        "the release of a log page lost",
        "change_log_writer.hpp: Team::release(shard_.log->filled",
        r"st\.release",
        "st.relaxed",
        backend_test("the host reads a log page"),
        "a decision was lost or changed",
    ),
    Fault("the acquire of a poll lost", "", r"fence\.acquire\.sys;", "", COST, "acquires of poll.*, 0 now"),
    Fault(
        "the acquire of a ring's head lost", "", r"ld\.acquire", "ld.relaxed", CHECK_PTX, "FAILED 2 acquires"
    ),
    Fault(
        "slots are read through the cache",
        "",
        r"ld\.volatile\.global",
        "ld.global",
        SELF_TEST,
        "a cacheable read of host",
    ),
    Fault(
        "an atomic on host memory",
        "housekeeping.hpp: Team::poke(shard_.control->heartbeat_ns",
        r"st\.relaxed\.sys\.b64 (\[.*\]),(\S+);",
        r"{ .reg .b64 old; atom.sys.max.s64 old, \1, \2; }",
        SELF_TEST,
        "an atomic on host memory",
    ),
    Fault(
        "a flag for the host has block scope",
        "",
        r"st\.relaxed\.sys",
        "st.relaxed.cta",
        SELF_TEST,
        "leaves out the host",
    ),
    Fault(
        "slots are read past their segment",
        COPY,
        SLOT_LOAD,
        r"ld.volatile\1+1048576];",
        SELF_TEST,
        "out of bounds",
    ),
    Fault("slots are read askew", COPY, SLOT_LOAD, r"ld.volatile\1+8];", SELF_TEST, "a misaligned access"),
    Fault(
        "slots are read at the host's address",
        COPY,
        r"(ld\.volatile.*)\[.*\];",
        r"\1[0x7f0000001000];",
        SELF_TEST,
        "a host pointer on the device",
    ),
    Fault(
        "the programs are not copied",
        "kernel.cu: copy[i] = table[i]",
        r"st\.shared.*;",
        "",
        SELF_TEST,
        "uninitialised",
    ),
    Fault(
        "the clock is not set",
        "",
        r"ld\.param\.[su]8\s+(%\w+), \[\w+_param_1\];",
        r"mov.u16 \1, 0;",
        backend_test("no timer starts"),
        "rung_ns - sent_ns",
    ),
    Fault(
        "reading the GPU's timer faults",
        "",
        r"mov\.u64\s+%\w+, %globaltimer;",
        "trap;",
        SELF_TEST,
        r"\Aemulated GPU: ",  # Before the daemon has said anything.
    ),
    Fault(
        "a listing shows a wrong age",
        "queries.hpp: observation.age_ms = age_ms(session)",
        r"mul\.hi\.s64",
        "mul.lo.s64",
        SELF_TEST,
        "its decisions differ",
    ),
    Fault(
        "a rule's max is a min",
        "interpreter.hpp: case kMax:",
        r"max\.s64",
        "min.s64",
        ORACLE,
        "with AGENTGPU_SEED",
    ),
    Fault(
        "the journal gets wrong vars",
        "change_log_writer.hpp: rest[i] = value",
        r"(st\.u64\s+\[.*\]), %rd\d+;",
        r"\1, 1;",
        DURABLE_SELF_TEST,
        "its decisions differ",
    ),
    Fault(
        "an unknown instruction",
        "",
        r"activemask\.b32",
        "lanemask.b32",
        SELF_TEST,
        "unknown instruction `lanemask.b32`",
    ),
)


def positions_of(place: str, ptx: str) -> set[tuple[str, str]]:
    """Gives the place's file and lines as `.loc` numbers them."""
    name, _, text = place.partition(": ")
    files = re.findall(rf'\.file\s+(\d+) ".*/device/(?:\w+/)?{re.escape(name)}"', ptx)
    (path,) = (ROOT / "device").rglob(name)
    lines = enumerate(path.read_text().splitlines(), start=1)
    return {(file, str(number)) for number, line in lines if text in line for file in files}


def plant(fault: Fault, ptx: str) -> str:
    wanted = positions_of(fault.place, ptx) if fault.place else set()
    is_within: dict[tuple[str, ...], bool] = {}  # For the latest frame at each position.
    is_here = not fault.place
    lines = ptx.split("\n")
    for i, line in enumerate(lines):
        if fault.place and (location := LOCATION.match(line)):
            position, caller = location.groups()[:3], location.groups()[3:]
            is_here = is_within[position] = position[:2] in wanted or is_within.get(caller, False)
        elif is_here:
            lines[i] = re.sub(fault.old, fault.new, line)
    return "\n".join(lines)


def run(test: Command, ptx: str, build: Path) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        # `demo` starts the agentgpud beside it.
        for program in "bin/agentgpuctl", "emulated/bin/agentgpud":
            shutil.copy(build / program, folder)
        Path(folder, "kernel.ptx").write_text(ptx)
        return subprocess.run(
            [word.format(build=build, bin=folder, tmp=folder) for word in test],
            env=os.environ
            | {"AGENTGPU_EMULATOR_PTX": f"{folder}/kernel.ptx", "TMPDIR": folder, "CI": "true"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=PATIENCE_S,
            check=False,
        )


def problem_of_test(ptx: str, build: Path, test: Command) -> str:
    """A test that fails anyway would catch every fault."""
    done = run(test, ptx, build)
    return f"{' '.join(test)} fails without a fault:\n{done.stdout}" if done.returncode != 0 else ""


def problem_of_fault(ptx: str, build: Path, fault: Fault) -> str:
    faulty = plant(fault, ptx)
    if faulty == ptx:
        return "it fits no instruction"
    done = run(fault.test, faulty, build)
    if done.returncode == 0:
        return "the test passed"
    return (
        "" if re.search(fault.complaint, done.stdout) else f"the test failed in another way:\n{done.stdout}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with the emulated programs and the tests")
    parser.add_argument(
        "words", nargs="?", default="", help="plant only the faults with these in their names"
    )
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if options.words in fault.name]
    if not faults:
        parser.error(f"no fault has {options.words!r} in its name")
    build = options.build.resolve()
    if missing := [name for name in NEEDED if not (build / name).exists()]:
        parser.error(f"there is no {build / missing[0]}; `./dev test planted-faults` builds it")
    ptx = (build / PTX).read_text()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    missed = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if broken := list(
            filter(None, pool.map(partial(problem_of_test, ptx, build), {f.test for f in faults}))
        ):
            sys.exit("\n".join(broken))
        for fault, problem in zip(
            faults, pool.map(partial(problem_of_fault, ptx, build), faults), strict=True
        ):
            print(f"MISSED {fault.name}: {problem}" if problem else f"caught {fault.name}", flush=True)
            missed += bool(problem)
    print(f"{len(faults) - missed} of {len(faults)} planted faults were caught")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
