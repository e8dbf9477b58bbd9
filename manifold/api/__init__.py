"""The HTTP servers, the MCP server, the explorer and the client."""
