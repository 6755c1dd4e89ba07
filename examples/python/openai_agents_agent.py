"""An agent of the OpenAI Agents SDK with a handoff and an approval, made durable.

It needs `pip install 'agentgpu[openai-agents]'`, and no key.
"""

import uuid
from collections.abc import AsyncIterator
from typing import Any

from agentgpu import Approval, Limits
from agentgpu.integrations.openai_agents import Durable
from agents import Agent, Model, ModelResponse, Usage, function_tool, set_tracing_disabled
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

set_tracing_disabled(True)


class Scripted(Model):
    """Calls one tool, and then repeats its result. With a key, leave out `model=` or give a model's name."""

    def __init__(self, tool: str, arguments: str) -> None:
        self.call = ResponseFunctionToolCall(
            type="function_call", call_id=tool, name=tool, arguments=arguments
        )

    async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> ModelResponse:
        if input[-1].get("call_id") != self.call.call_id:
            return ModelResponse([self.call], Usage(), None)
        text = ResponseOutputText(type="output_text", text=input[-1]["output"], annotations=[])
        said = ResponseOutputMessage(
            type="message", id="1", role="assistant", status="completed", content=[text]
        )
        return ModelResponse([said], Usage(), None)

    def stream_response(self, *_: Any, **__: Any) -> AsyncIterator[Any]:
        raise NotImplementedError("this example doesn't stream")


@function_tool(needs_approval=True)
def refund(order: int, euros: int) -> str:
    """Pays an order back."""
    print(f"refunding order {order}")
    return f"Refunded {euros} euros."


def approver(approval: Approval) -> bool:
    print("approving", approval.tool, approval.arguments)
    return True


billing = Agent("Billing", model=Scripted("refund", '{"order": 17, "euros": 250}'), tools=[refund])
triage = Agent("Triage", model=Scripted("transfer_to_billing", "{}"), handoffs=[billing])

durable = Durable(triage, limits=Limits(steps=10), approver=approver)
ticket = f"ticket-{uuid.uuid4()}"
for _ in range(2):  # The second call, like one after a crash, finds what is stored and refunds nothing.
    result = durable.run_sync("Please refund order 17.", key=ticket)
    print(f"{result.last_agent.name}: {result.final_output}")
