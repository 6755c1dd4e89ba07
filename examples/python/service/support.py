"""The agent's model and tools. The model follows a script, so the example needs no key."""

import asyncio
import json
import re

from agentgpu import Context, Reply, Request, ToolCall, ToolResult, tool
from pydantic import BaseModel

LEDGER = "refunds.jsonl"


class Customer(BaseModel):
    tenant: str


@tool(safe_to_repeat=True)
async def look_up(order: int) -> dict[str, int]:
    """Finds an order."""
    await asyncio.sleep(0.1)
    return {"order": order, "euros": 10 + order % 90}


@tool(needs_approval=True)
async def refund(order: int, euros: int, customer: Context[Customer]) -> str:
    """Pays an order back."""
    await asyncio.sleep(0.3)  # As a payment provider would.
    with open(LEDGER, "a") as ledger:
        print(json.dumps({"tenant": customer.tenant, "order": order, "euros": euros}), file=ledger)
    return f"refunded {euros} euros"


async def model(request: Request) -> Reply:
    """Replace this with a real one, such as `agentgpu.models.OpenAI(...)`."""
    last, calls = request.messages[-1], []
    if not isinstance(last, ToolResult):
        numbers = re.findall(r"\d{1,9}", last.text)
        text = "Let me look that order up." if numbers else "Which order is this about?"
        calls = [ToolCall("look_up", {"order": int(number)}) for number in numbers[:1]]
    elif last.outcome != "succeeded":
        text = f"I am sorry, a colleague has to look into this. {last.text}"
    elif last.call.name == "look_up":
        text = "I found it. A colleague has to approve the refund."
        calls = [ToolCall("refund", json.loads(last.text))]
    else:
        text = f"We have {last.text}. It can take three days to arrive."
    words = re.findall(r"\S+\s*", text)
    for word in words:
        await asyncio.sleep(0.04)
        if request.emit:
            request.emit(word)
    return Reply(text, calls, input_tokens=100 * len(request.messages), output_tokens=len(words))
