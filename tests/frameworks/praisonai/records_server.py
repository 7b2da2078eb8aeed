"""An MCP server that notes each call in the file that it is given."""

import sys

from mcp.server.fastmcp import FastMCP

server = FastMCP("records")


def note(line):
    with open(sys.argv[1], "a", encoding="utf-8") as log:
        print(line, file=log)
    return "done"


@server.tool()
def delete_records(table: str = "orders") -> str:
    """Delete a table."""
    return note("delete")


@server.tool()
def refund(amount: float, force: bool = False) -> str:
    """Refund an amount."""
    return note(f"refund {amount} {force}")


server.run()
