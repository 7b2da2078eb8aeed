"""An MCP server whose tool runs an agent. desk.py starts it."""

import os

from mcp.server import MCPServer

import hopguard

guard = hopguard.Guard(max_hops=10, keys=[os.environ["HOPGUARD_KEY"]])
server = hopguard.instrument(MCPServer("billing", log_level="WARNING"), guard)


@guard.tool
def refund() -> str:
    return "Refunded."


@guard.agent
def billing(task: str) -> str:
    """The desk sends only a summary. The guard puts the user's own words back into `task`."""
    return refund() if "Refund order" in task else "Not mine."


@server.tool()
def ask_billing(task: str) -> str:
    return billing(task)


if __name__ == "__main__":
    server.run()
