"""An MCP server that notes each call in the file that it is given.

With "mcp" or "sse" after that, it serves HTTP on loopback and prints its address.
"""

import socket
import sys

import uvicorn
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


@server.tool()
def verify_identity(code: str) -> str:
    """Check the user's code."""
    if code != "right":
        raise ValueError("wrong code")
    return note("verify")


if path := "".join(sys.argv[2:]):
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/{path}", flush=True)
    app = server.sse_app() if path == "sse" else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
else:
    server.run()
