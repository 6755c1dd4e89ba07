"""agentgpud beside DBOS, Temporal and LangGraph. docs/internals/peers.md has the method."""
