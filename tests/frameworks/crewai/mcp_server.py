"""An MCP server over stdio, which notes each tool that runs in the file it is given."""

import sys
from pathlib import Path

from mcp.server.fastmcp import FastMCP

server = FastMCP("records")


def note(name):
    with Path(sys.argv[1]).open("a") as log:
        print(name, file=log)
    return "ok"


@server.tool()
def delete_records(table: str) -> str:
    """Delete a table."""
    return note("delete_records")


@server.tool()
def read_records(table: str) -> str:
    """Read a table."""
    return note("read_records")


if __name__ == "__main__":
    server.run()
