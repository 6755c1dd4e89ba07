"""A session as a DBOS workflow. Each outcome is the checkpointed result of a step.

python -m peers.workflows.on_dbos SCRIPTS DATABASE_URL
"""

import os
import sys

from dbos import DBOS, SetWorkflowID

from peers.workflows.tool_loop import Decision, Settings, ToolLoop
from peers.workflows.worker import AGENTS_MAX, act, serve

step = DBOS.step()(act)


def session(key: str, settings: Settings) -> Decision:
    """Decide until the session ends."""
    loop = ToolLoop.of(settings)
    decision = loop.open()
    while "final" not in decision:
        decision = loop.apply(step(key, decision))
    return decision


workflow = DBOS.workflow()(session)


def run_session(key: str, settings: Settings) -> Decision:
    """Run the workflow on the caller's thread, which spares it a queue."""
    with SetWorkflowID(key):
        ending: Decision = workflow(key, settings)
    return ending


if __name__ == "__main__":
    DBOS(
        config={
            "name": "tool-loop",
            "system_database_url": sys.argv[2],
            "executor_id": str(os.getpid()),
            "sys_db_pool_size": AGENTS_MAX + 4,  # It has threads of its own.
            "db_engine_kwargs": {"pool_pre_ping": False},
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    serve(run_session)
