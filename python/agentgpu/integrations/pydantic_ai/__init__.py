"""Runs a Pydantic AI agent as a flow: `agent = Durable(agent, name="support")`."""

from agentgpu.integrations.pydantic_ai._durable import Durable
from agentgpu.integrations.pydantic_ai._errors import CancelledRunError, FailedRunError, LimitError

__all__ = ["CancelledRunError", "Durable", "FailedRunError", "LimitError"]
