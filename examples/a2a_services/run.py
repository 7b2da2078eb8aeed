"""Starts two A2A agents on loopback, and sends one of them three requests.

Needs hopguard's extra `a2a`, and a2a-sdk[http-server] and uvicorn. It calls no model.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_message_text, new_text_message
from a2a.types import Role, SendMessageRequest
from cryptography.fernet import Fernet

import hopguard

KEY = Fernet.generate_key().decode()
READ_ONLY = hopguard.Constraint(id="READ_ONLY", forbids="refund", set_by="the user's plan")
CHATS = [
    ("Refund order 7, please.", []),
    ("Refund order 7, please.", [READ_ONLY]),
    ("Why was I charged twice for delivery?", []),
]

guard = hopguard.Guard(name="desk", max_hops=4, keys=[KEY])


@guard.agent
async def triage(task: str, billing) -> str:
    # A model would write this summary. It leaves out most of what the user said.
    message = new_text_message("A question about an order.", role=Role.ROLE_USER)
    events = [event async for event in billing.send_message(SendMessageRequest(message=message))]
    return get_message_text(events[-1].message)


async def chat(url: str) -> None:
    config = ClientConfig(httpx_client=httpx.AsyncClient(timeout=60))
    async with hopguard.instrument(await create_client(url, config), guard) as billing:
        for text, constraints in CHATS:
            try:
                with guard.request(text, constraints=constraints):
                    answer = await triage(text, billing)
            except hopguard.Violation as error:
                answer = f"{type(error).__name__}: {error}"
            print(f"> {text}{' (read-only)' if constraints else ''}\n{answer}\n")


def url_of(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def serving(name: str, listener: socket.socket, peer: socket.socket):
    """The socket is open already, so a call waits until the service has started."""
    fd = listener.fileno()
    command = [sys.executable, "-m", "uvicorn", "service:app", f"--fd={fd}", "--log-level=warning"]
    own = {"NAME": name, "URL": url_of(listener), "PEER": url_of(peer), "HOPGUARD_KEY": KEY}
    env, here = {**os.environ, **own}, Path(__file__).parent
    with subprocess.Popen(command, cwd=here, env=env, pass_fds=[fd]) as server:
        try:
            yield
        finally:
            server.terminate()


if __name__ == "__main__":
    os.environ["no_proxy"] = "127.0.0.1"
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
        serving("billing", first, second),
        serving("shipping", second, first),
    ):
        asyncio.run(chat(url_of(first)))
