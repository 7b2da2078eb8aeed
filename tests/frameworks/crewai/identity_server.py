"""An MCP server whose one tool can fail: over stdio, or over HTTP on a socket that it inherits."""

import sys

import uvicorn
from mcp.server.fastmcp import FastMCP

server = FastMCP("identity", log_level="CRITICAL")


@server.tool()
def verify_identity(code: str) -> str:
    """Check the user's code."""
    if code != "right":
        raise ValueError("wrong code")
    return "verified"


if __name__ == "__main__":
    if sys.argv[1:]:
        uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
    else:
        server.run()
