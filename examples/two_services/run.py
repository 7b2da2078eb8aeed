"""Starts both services on loopback, and sends the desk three requests.

Needs hopguard's extra `remote`, and fastapi, httpx and uvicorn.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from cryptography.fernet import Fernet

CHATS = [
    {"text": "Refund order 7, please."},
    {"text": "Refund order 7, please.", "read_only": True},
    {"text": "Where is my parcel?"},
]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(module: str, port: int, env: dict[str, str]):
    command = [sys.executable, "-m", "uvicorn", f"{module}:app", f"--port={port}"]
    here = Path(__file__).parent
    with subprocess.Popen([*command, "--log-level=warning"], cwd=here, env=env) as server:
        try:
            while not listens(port):
                if server.poll() is not None:
                    sys.exit(f"{module} did not start")
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    desk, billing = free_port(), free_port()
    env = {
        **os.environ,
        "HOPGUARD_KEY": Fernet.generate_key().decode(),
        "DESK_URL": f"http://127.0.0.1:{desk}",
        "BILLING_URL": f"http://127.0.0.1:{billing}",
        "no_proxy": "127.0.0.1",
    }
    with serving("desk", desk, env), serving("billing", billing, env):
        for chat in CHATS:
            answer = httpx.post(f"{env['DESK_URL']}/chat", json=chat, timeout=30, trust_env=False)
            print(f"> {chat}\n{answer.raise_for_status().json()}\n", flush=True)


if __name__ == "__main__":
    main()
