"""An agent that is killed while two of its three tools run, unless it is told to survive."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from agentgpu import Agent, Runtime, ToolResult, tool
from scripted import calls, kill_daemon, outcomes

folder, fate = Path(sys.argv[1]), sys.argv[2]
started = threading.Barrier(3)


def do(name, key, hangs=False):
    with open(folder / "deeds", "a") as deeds:
        deeds.write(f"{name} {key}\n")
    if hangs and fate != "survive":
        started.wait()
        threading.Event().wait()


def model(request):
    do("model", len(request.messages))
    return calls("quick", "unsafe", "safe") if len(request.messages) == 1 else "done"


def quick(idempotency_key):
    do("quick", idempotency_key)


def unsafe(idempotency_key):
    do("unsafe", idempotency_key, hangs=True)


@tool(safe_to_repeat=True)
def safe(idempotency_key):
    do("safe", idempotency_key, hangs=True)


runtime = Runtime(folder)
run = Agent(model, [quick, unsafe, safe], runtime=runtime).start("go", key="job")
if fate != "survive":
    next(step for step in run if isinstance(step, ToolResult))
    started.wait()
    if fate == "with the daemon":
        kill_daemon(runtime.socket)
    os.kill(os.getpid(), signal.SIGKILL)
print(json.dumps({"ending": run.result().ending, "outcomes": outcomes(run.result())}))
