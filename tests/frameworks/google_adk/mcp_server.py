import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("shop")


@server.tool()
def refund(amount: float) -> str:
    """Refund an amount."""
    with Path(sys.argv[1]).open("a") as log:
        log.write(f"{amount}\n")
    return "refunded"


@server.tool()
def verify_identity(code: str) -> str:
    """Check the user's code."""
    if code != "right":
        raise ValueError("wrong code")
    return "verified"


server.run()
