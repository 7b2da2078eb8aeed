"""A real MCP server on standard input. Each tool leaves a file behind to show that it ran."""

import sys
from pathlib import Path

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # mcp 1
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("records")


@server.tool()
def delete_records() -> str:
    Path(sys.argv[1], "deleted").touch()
    return "deleted"


@server.tool()
def read_records() -> str:
    Path(sys.argv[1], "read").touch()
    return "3 rows"


server.run()
