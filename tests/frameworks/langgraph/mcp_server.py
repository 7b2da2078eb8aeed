import sys
from pathlib import Path

from mcp.server.fastmcp import FastMCP

server = FastMCP("refunds", log_level="ERROR")


@server.tool()
def pay_back(amount: float) -> str:
    """Refund an amount."""
    with Path(sys.argv[1]).open("a") as log:
        log.write(f"{amount}\n")
    return "refunded"


if __name__ == "__main__":
    server.run()
