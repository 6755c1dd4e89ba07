"""A refund that waits for a person, who answers from another terminal.

    python approval.py            # asks for the refund, and waits
    python approval.py approve    # or: deny "the reason"

The first may be killed while it waits. Started again, it goes on from there.
"""

import sys

from agentgpu import Agent, Approval, Reply, Request, Result, Runtime, ToolCall, ToolResult, tool

FOLDER = "refunds"
KEY = "order-17"


@tool(needs_approval=True)
def refund(order: int, euros: float, idempotency_key: str) -> str:
    """Pays an order back."""
    return f"paid {euros:.2f} euros for order {order}, as payment {idempotency_key}"


def model(request: Request) -> Reply:
    last = request.messages[-1]
    if isinstance(last, ToolResult):
        return Reply(last.text)
    return Reply(tool_calls=[ToolCall("refund", {"order": 17, "euros": 49.9})])


def ask(runtime: Runtime) -> None:
    for step in Agent(model, [refund], runtime=runtime).stream("Refund order 17.", key=KEY):
        if isinstance(step, Approval):
            print(f"{step.tool} {step.arguments} waits; run this with `approve` or `deny`", flush=True)
        elif isinstance(step, Result):
            print(f"{step.ending}: {step.text!r}")
    runtime.forget(KEY)  # Or the next start would only repeat this result.


def answer(runtime: Runtime, verdict: str, reason: str) -> None:
    approvals = runtime.approvals()
    if not approvals:
        sys.exit("nothing waits for approval")
    for approval in approvals:
        counted = approval.approve() if verdict == "approve" else approval.deny(reason)
        print(f"{verdict if counted else 'too late for'} {approval.tool} {approval.arguments}")


match sys.argv[1:]:
    case []:
        ask(Runtime(FOLDER))
    case ["approve" | "deny" as verdict, *words]:
        answer(Runtime(FOLDER), verdict, " ".join(words))
    case _:
        sys.exit(__doc__)
