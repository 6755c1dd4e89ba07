"""The client side of MCP. These modules import the `mcp` library, so they load when it is first used."""
