"""A Chat Completions endpoint on loopback that gives scripted replies, in order."""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


def call(name: str, /, **arguments: object) -> dict:
    """A reply that calls a tool. A string is a reply that answers."""
    return {"name": name, "arguments": json.dumps(arguments)}


class Server(HTTPServer):
    def __init__(self, script: Iterable[dict | str]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = iter(script)
        self.requests: list[dict] = []


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        number, reply = len(self.server.requests), next(self.server.script, None)
        if reply is None:
            return self.send_error(400, "The script has no more replies")
        if isinstance(reply, str):
            message, finish = {"content": reply}, "stop"
        else:
            calls = [{"id": f"call_{number}", "type": "function", "function": reply}]
            message, finish = {"content": None, "tool_calls": calls}, "tool_calls"
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        completion = {
            "id": f"chatcmpl-{number}",
            "object": "chat.completion",
            "created": 0,
            "model": request["model"],
            "choices": [choice],
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(completion).encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serve(script: Iterable[dict | str]) -> Iterator[Server]:
    with Server(script) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
