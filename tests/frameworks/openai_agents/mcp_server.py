"""A real MCP server on standard input. Each tool leaves a file behind to show that it ran."""

import sys
from pathlib import Path

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # mcp 1, which the oldest SDK pins
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("records")


@server.tool()
def delete_records() -> str:
    Path(sys.argv[1], "delete_records").touch()
    return "deleted"


@server.tool()
def transfer_to_savings(amount: int) -> str:
    Path(sys.argv[1], f"transfer_{amount}").touch()
    return "moved"


@server.tool()
def verify_identity(code: str) -> str:
    if code != "right":
        raise ValueError("That is the wrong code.")
    return "verified"


server.run()
