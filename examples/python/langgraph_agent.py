"""A LangChain agent with limits, an approval and a thread. It needs no key: its model is a stand-in.

The second call has the same key as the first, so it returns the stored result and refunds nothing.
"""

import tempfile
from typing import Any

from agentgpu import Approval, Limits, Runtime
from agentgpu.integrations.langgraph import Durable, DurableMiddleware
from langchain.agents import create_agent
from langchain.tools import tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver

refunds: list[int] = []


@tool
def refund(euros: int) -> str:
    """Pays money back to the customer."""
    refunds.append(euros)
    return f"Refunded {euros} euros."


class StandIn(BaseChatModel):
    """Asks for a refund, and then reports the result. Put any chat model in its place."""

    @property
    def _llm_type(self) -> str:
        return "stand-in"

    def bind_tools(self, *_: Any, **__: Any) -> "StandIn":
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        if isinstance(messages[-1], ToolMessage):
            reply = AIMessage(messages[-1].text)
        else:
            reply = AIMessage("", tool_calls=[{"name": "refund", "args": {"euros": 30}, "id": "1"}])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def approve(approval: Approval) -> bool:
    print("Approving", approval.tool, approval.arguments)
    return True


def main() -> None:
    graph = create_agent(StandIn(), [refund], middleware=[DurableMiddleware()], checkpointer=InMemorySaver())
    config: RunnableConfig = {"configurable": {"thread_id": "customer-7"}}
    with tempfile.TemporaryDirectory() as folder, Runtime(folder) as runtime:
        agent = Durable(
            graph,
            name="support",
            runtime=runtime,
            limits=Limits(steps=5),
            tools={"refund": {"needs_approval": True}},
            approver=approve,
        )
        for _ in range(2):
            state = agent.invoke({"messages": "My parcel is lost."}, config, key="ticket-1")
            print(state["messages"][-1].text)
    print("Refunds made:", len(refunds))


if __name__ == "__main__":
    main()
