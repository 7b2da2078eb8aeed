"""An MCP server on stdio that notes each call in the file that it is given."""

import sys
from pathlib import Path

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # mcp 1
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("records")


def note(name):
    with Path(sys.argv[1]).open("a", encoding="utf-8") as log:
        print(name, file=log)
    return name


@server.tool()
def read_records() -> str:
    return note("read_records")


@server.tool()
def delete_records() -> str:
    return note("delete_records")


@server.tool()
def verify_identity() -> str:
    raise ValueError(note("verify_identity"))


if __name__ == "__main__":
    server.run()
