"""What all processes of one subject have used."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.processes import cpu_seconds

QUIET_SHARE = 0.15  # Of a core.
QUIET_SECONDS = 0.2
QUIET_TRIES = 10


def proportional_bytes(pid: int) -> int:
    """Give a process's resident memory, with a share of each page that others map too."""
    words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
    return 1024 * int(words[words.index("Pss:") + 1])


def total(read: Callable[[int], float], pids: Sequence[int]) -> float:
    """Add up a figure of those processes that are still there."""
    figures = []
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            figures.append(read(pid))
    return sum(figures)


@dataclass(frozen=True)
class Processes:
    """A server, and the clients that load it."""

    server: int
    clients: Sequence[int]

    def servers(self) -> list[int]:
        """List the server and its children, as PostgreSQL has one for each connection."""
        children = Path(f"/proc/{self.server}/task/{self.server}/children").read_text()
        return [self.server, *map(int, children.split())]

    def measure_trial(self, load: Callable[[], tuple[int, float]]) -> dict[str, float]:
        """Describe a trial. `load` takes it, and gives its steps and seconds."""
        server_before, clients_before = self._cpu_seconds()
        steps, seconds = load()
        server, clients = self._cpu_seconds()
        return {
            "steps": steps,
            "seconds": round(seconds, 6),
            "server_cpu_seconds": round(server - server_before, 3),
            "client_cpu_seconds": round(clients - clients_before, 3),
            "memory_bytes": total(proportional_bytes, [*self.servers(), *self.clients]),
        }

    def settle(self) -> None:
        """Let the work that they have put off end, so that it doesn't fall into another's trial."""
        for _ in range(QUIET_TRIES):
            before = sum(self._cpu_seconds())
            time.sleep(QUIET_SECONDS)
            if sum(self._cpu_seconds()) - before < QUIET_SHARE * QUIET_SECONDS:
                return

    def _cpu_seconds(self) -> tuple[float, float]:
        return total(cpu_seconds, self.servers()), total(cpu_seconds, self.clients)
