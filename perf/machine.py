"""What the figures are taken on."""

import os
import platform
from pathlib import Path

from processes import MeasurementError, output_of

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


def file_system(folder: Path) -> str:
    """Give the kind of file system that holds a folder."""
    return output_of("df", "--output=fstype", folder).split()[-1]


def describe_hardware(engine: str) -> dict[str, object]:
    """Describe the machine for the report."""
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name")]
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    gpu_query = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    return {
        "cpu": models[0] if models else platform.machine(),
        "cpus": os.cpu_count(),
        "cpus_allowed": sorted(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "kernel": platform.release(),
        "transparent_huge_pages": huge_pages.read_text().strip() if huge_pages.exists() else None,
        "gpu": output_of(*gpu_query).partition("\n")[0] if engine == "cuda" else None,
        "load_average_at_start": os.getloadavg()[0],
    }
