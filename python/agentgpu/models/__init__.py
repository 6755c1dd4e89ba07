"""Models that use the providers' official libraries. A library is imported when its model is made."""

from agentgpu.models._anthropic import Anthropic
from agentgpu.models._fallback import Fallback
from agentgpu.models._openai import OpenAI
from agentgpu.models._price import Price

__all__ = ["Anthropic", "Fallback", "OpenAI", "Price"]
