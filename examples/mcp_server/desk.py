"""Starts billing.py over stdio, and serves three users with one client.

Needs hopguard's extra `mcp`.
"""

import asyncio
import sys
from pathlib import Path

from cryptography.fernet import Fernet
from mcp import Client, StdioServerParameters

import hopguard

KEY = Fernet.generate_key().decode()
BILLING = StdioServerParameters(
    command=sys.executable,
    args=[str(Path(__file__).with_name("billing.py"))],
    env={"HOPGUARD_KEY": KEY},
)
CHATS = [
    ("Refund order 7, please.", []),
    ("Refund order 7, please.", [{"id": "C1", "forbids": "refund", "set_by": "ops"}]),
    ("Where is my parcel?", []),
]

guard = hopguard.Guard(max_hops=3, max_repeats=2, keys=[KEY])
client = hopguard.instrument(Client(BILLING), guard)


@guard.agent
async def triage(task: str) -> str:
    """Like a stubborn model, it asks until it gets another answer."""
    while True:
        result = await client.call_tool("ask_billing", {"task": "Help this customer."})
        if (answer := result.content[0].text) != "Not mine.":
            return answer


async def main() -> None:
    async with client:
        for text, constraints in CHATS:
            print(f"> {text}", "(refunds are forbidden)" if constraints else "")
            try:
                print(await guard.arun("triage", text, constraints=constraints), end="\n\n")
            except hopguard.Violation as error:
                print(f"{type(error).__name__}: {error}", end="\n\n")


if __name__ == "__main__":
    asyncio.run(main())
