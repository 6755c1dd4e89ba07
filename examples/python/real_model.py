"""The quick start with a real model.

OPENAI_API_KEY=... python real_model.py MODEL
ANTHROPIC_API_KEY=... python real_model.py MODEL --anthropic
python real_model.py MODEL --base-url http://localhost:8080/v1
"""

import argparse
import sys

from agentgpu import Agent, InvalidError, Limits
from agentgpu.models import Anthropic, OpenAI


def weather(city: str) -> str:
    """The weather in a city right now."""
    return f"18 °C and sunny in {city}"


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="its name at the provider")
parser.add_argument("--anthropic", action="store_true", help="use Anthropic's protocol, not OpenAI's")
parser.add_argument("--base-url", help="a server such as llama.cpp, vLLM or Ollama")
flags = parser.parse_args()

try:
    model = (Anthropic if flags.anthropic else OpenAI)(flags.model, base_url=flags.base_url)
except (InvalidError, ModuleNotFoundError) as error:
    sys.exit(str(error))

agent = Agent(model, tools=[weather], limits=Limits(steps=10, time=60))
result = agent.run("What is the weather in Lisbon?")
print(f"{result.ending}: {result.reason or result.text}")
print(result.usage)
sys.exit(0 if result.ok else 1)
