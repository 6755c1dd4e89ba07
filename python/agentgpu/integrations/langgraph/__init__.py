"""Runs LangChain agents and LangGraph graphs as flows, and keeps their checkpoints in the payload store."""

from agentgpu.integrations.langgraph._checkpointer import Checkpointer
from agentgpu.integrations.langgraph._durable import Durable, LimitError, StoppedError
from agentgpu.integrations.langgraph._middleware import DurableMiddleware
from agentgpu.integrations.langgraph._tools import DurableToolNode

__all__ = ["Checkpointer", "Durable", "DurableMiddleware", "DurableToolNode", "LimitError", "StoppedError"]
