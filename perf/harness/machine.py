"""Describes the machine, and chooses its processors for a benchmark."""

import os
import platform
import re
from pathlib import Path

from harness.outcome import Raw
from harness.processes import MeasurementError, output_of

MEMORY_FILE_SYSTEMS = {"tmpfs", "ramfs"}


def choose_cpus() -> tuple[int, int]:
    """Pick the server's and the client's processor: neighbours, but not two threads of one core."""
    allowed = sorted(os.sched_getaffinity(0), reverse=True)  # The first ones take most interrupts.

    def core(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else str(cpu)

    if len(allowed) == 1:
        raise MeasurementError("the server and the client need a processor each, and only one is allowed")
    server, *others = allowed
    return server, next((cpu for cpu in others if core(cpu) != core(server)), others[0])


def need_memory(needed_bytes: int) -> None:
    """Fail now, rather than have the kernel kill something later."""
    words = Path("/proc/meminfo").read_text().split()
    available_bytes = 1024 * int(words[words.index("MemAvailable:") + 1])
    if needed_bytes > available_bytes:
        amounts = (
            f"about {needed_bytes / 1e9:.1f} GB of memory, and {available_bytes / 1e9:.1f} are available"
        )
        raise MeasurementError(f"this part needs {amounts}; lower --sessions")


def file_system(folder: Path) -> str:
    """Give the kind of file system that holds a folder."""
    return output_of("df", "--output=fstype", folder).split()[-1]


def compiler_of(programs: Path) -> str | None:
    """Name the compiler that CMake has built them with, if its records lie beside their folder."""
    for record in programs.parent.glob("CMakeFiles/*/CMakeCXXCompiler.cmake"):
        facts = re.findall(r'set\(CMAKE_CXX_COMPILER_(?:ID|VERSION) "(.*)"\)', record.read_text())
        return " ".join(facts).replace("GNU", "GCC")
    return None


def describe_hardware(engine: str) -> dict[str, object]:
    """Describe the machine for the report."""
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name")]
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    caches = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    gpu_query = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    return {
        "cpu": models[0] if models else platform.machine(),
        "is_virtual": any(line.startswith("flags") and "hypervisor" in line.split() for line in cpuinfo),
        "cache": caches[-1].read_text().strip() if caches else "unknown",
        "cpus": os.cpu_count(),
        "cpus_allowed": sorted(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "kernel": platform.release(),
        "transparent_huge_pages": huge_pages.read_text().strip() if huge_pages.exists() else None,
        "gpu": output_of(*gpu_query).partition("\n")[0] if engine == "cuda" else None,
    }


def is_same(one: Raw, other: Raw) -> bool:
    """Compare two descriptions. The memory that Linux reports can differ by a few pages between boots."""

    def in_gibibytes(hardware: Raw) -> Raw:
        return hardware | {"memory_bytes": round(hardware["memory_bytes"] / 2**30)}

    return in_gibibytes(one) == in_gibibytes(other)
