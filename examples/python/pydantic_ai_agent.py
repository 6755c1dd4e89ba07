"""A Pydantic AI agent with limits and an approval. Its second call with the key pays nothing again.

It needs `pip install 'agentgpu[pydantic-ai]'`, and no API key.
"""

from dataclasses import dataclass

import pydantic_ai
from agentgpu import Approval, Limits, Runtime
from agentgpu.integrations.pydantic_ai import Durable
from pydantic_ai import Agent, ModelMessage, ModelResponse, RunContext, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

pydantic_ai.BANNER_ENABLED = False  # With it goes a look for updates on the web.


@dataclass
class Customer:
    name: str


@dataclass
class Receipt:
    order: int
    euros: float


def model(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    """Stands for a provider's model. It asks for the refund, and then gives the receipt."""
    tool = "refund" if len(messages) == 1 else info.output_tools[0].name
    return ModelResponse([ToolCallPart(tool, {"order": 17, "euros": 49.9})])


support = Agent(FunctionModel(model), deps_type=Customer, output_type=Receipt)


@support.tool(requires_approval=True)
def refund(ctx: RunContext[Customer], order: int, euros: float) -> str:
    """Pays an order back."""
    print(f"paying {euros:.2f} euros to {ctx.deps.name}")
    return f"order {order} is paid back"


def approver(approval: Approval) -> bool:
    print(f"approving {approval.tool} {approval.arguments}")
    return True


with Runtime("support") as runtime:
    agent = Durable(support, name="support", limits=Limits(steps=5), approver=approver, runtime=runtime)
    for _ in range(2):
        print(agent.run_sync("Refund order 17.", deps=Customer("Ann"), key="order-17").output)
    runtime.forget("order-17")  # Or the next start would only repeat the result.
