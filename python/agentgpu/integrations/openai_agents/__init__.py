"""Runs the agents of the OpenAI Agents SDK as flows."""

from agentgpu.integrations.openai_agents._durable import Durable, RunnerOptions
from agentgpu.integrations.openai_agents._errors import LimitExceededError, RunEndedError

__all__ = ["Durable", "LimitExceededError", "RunEndedError", "RunnerOptions"]
