"""tool_loop.toml on DBOS, LangGraph and Temporal. Each `on_*` module is a worker process."""
