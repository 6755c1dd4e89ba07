"""What agentgpu is compared with. All of it implements tool_loop.toml in this folder."""
