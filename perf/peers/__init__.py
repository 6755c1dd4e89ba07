"""What agentgpu is compared with. All of it implements tool_loop.toml in this folder."""

from pathlib import Path

TOOL_LOOP = Path(__file__).resolve().with_name("tool_loop.toml")
