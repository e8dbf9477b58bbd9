"""The store as tools for agents, over the Model Context Protocol. It needs the `mcp` extra."""
