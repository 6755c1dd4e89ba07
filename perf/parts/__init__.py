"""The parts of the benchmark, in the order in which they run."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from harness.outcome import Outcome, Raw
from harness.servers import Plan, Setup

from parts import agents, agreement, durable, mechanisms, memory, restart, shards, sweeps
from parts.workflows import part as workflows

SESSIONS = 1_000_000


@dataclass(frozen=True)
class Part:
    """Measurements that can be taken by themselves. Its tables are made from its raw figures alone."""

    measure: Callable[[ExitStack, Setup], Raw]
    present: Callable[[Raw], Outcome]
    plan: Plan
    uses_redis: bool = False
    uses_disk: bool = False
    uses_first_release: bool = False

    def outcome(self, raw: Raw) -> Outcome:
        """Present it, with what was noted about the run itself."""
        outcome = self.present(raw)
        return replace(outcome, warnings=list(dict.fromkeys(outcome.warnings + raw["warnings"])))


PARTS = {
    "agreement": Part(agreement.measure, agreement.present, Plan(SESSIONS, 10, 0), uses_redis=True),
    "memory": Part(
        memory.measure, memory.present, Plan(SESSIONS, 15, 0.3), uses_redis=True, uses_first_release=True
    ),
    "sessions": Part(sweeps.measure_sessions, sweeps.present_sessions, Plan(SESSIONS, 7, 0.2)),
    "timers": Part(sweeps.measure_timers, sweeps.present_timers, Plan(SESSIONS, 15, 0.25)),
    "clients": Part(sweeps.measure_clients, sweeps.present_clients, Plan(SESSIONS, 11, 0.2)),
    "routes": Part(sweeps.measure_routes, sweeps.present_routes, Plan(SESSIONS, 7, 0.2)),
    "shards": Part(shards.measure, shards.present, Plan(SESSIONS, 9, 0.4)),
    "durable": Part(
        durable.measure,
        durable.present,
        Plan(SESSIONS, 7, 2),
        uses_redis=True,
        uses_disk=True,
        uses_first_release=True,
    ),
    "restart": Part(
        restart.measure, restart.present, Plan(SESSIONS, 7, 0), uses_disk=True, uses_first_release=True
    ),
    "agents": Part(agents.measure, agents.present, Plan(SESSIONS, 5, 1), uses_disk=True),
    "workflows": Part(workflows.measure, workflows.present, Plan(SESSIONS, 3, 2), uses_disk=True),
    "mechanisms": Part(mechanisms.measure, mechanisms.present, Plan(SESSIONS, 5, 0)),
}
