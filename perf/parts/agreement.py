"""The part `agreement`: runs drivers/agreement.cpp, which checks that the peers decide as the engine does."""

import json
from contextlib import ExitStack

from harness.outcome import Outcome, Raw
from harness.processes import output_of, serving
from harness.servers import REDIS_SETTINGS, TOOL_LOOP_LUA, Redis, Setup
from peers import TOOL_LOOP

BATCHES_A_REPEAT = 100


def measure(stack: ExitStack, setup: Setup) -> Raw:
    """Run this part, which fails at the first difference."""
    command: list[object] = [
        setup.program("perf_agreement"),
        BATCHES_A_REPEAT * setup.plan.repeats,
        TOOL_LOOP,
    ]
    if setup.redis:
        redis = Redis(setup, "agreement", REDIS_SETTINGS)
        stack.enter_context(serving(redis.command, None, redis.socket))
        command += [redis.socket, TOOL_LOOP_LUA]
    return {"decisions": json.loads(output_of(*command))}


def present(raw: Raw) -> Outcome:
    """Make this part's table."""
    rows = [[name, f"{count:,}"] for name, count in raw["decisions"].items()]
    return Outcome("Agreement", [[["peer", "decisions compared, all equal"], *rows]], [])
