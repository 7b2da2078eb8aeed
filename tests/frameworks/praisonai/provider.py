"""A scripted model behind the OpenAI protocol, on loopback. A model's name picks its script."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from hopguard.testing.conformance.outcomes import ProviderDown
from hopguard.testing.conformance.world import TOKENS
from tests.frameworks.chunks import chunks_of

_scripts = {}
_numbers = itertools.count()
USAGE = {"prompt_tokens": TOKENS - 1, "completion_tokens": 1, "total_tokens": TOKENS}


def model(script, prefix="scripted"):
    """Name a model. ``script`` gets (role, text) pairs, and gives text and (tool, args) calls."""
    name = f"{prefix}-{next(_numbers)}"
    _scripts[name] = script
    return name


def flatten(body):
    if body.get("instructions"):
        yield "system", body["instructions"]
    for item in body.get("messages") or body["input"]:
        content = item.get("content") or item.get("output") or ""
        parts = content if isinstance(content, list) else []
        if parts:
            content = "\n".join(part["text"] for part in parts if "text" in part)
        yield item.get("role", "tool" if "output" in item else "assistant"), content
        yield from (("picture", part["type"]) for part in parts if "image_url" in part)


def completion(body, text, calls):
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"index": n, "id": f"call_{next(_numbers)}", "type": "function", "function": call}
            for n, call in enumerate(calls)
        ]
    head = {"id": "c", "created": 0, "model": body["model"]}
    end = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    if not body.get("stream"):
        whole = {**head, "object": "chat.completion", "choices": [{**end, "message": message}]}
        return "application/json", json.dumps({**whole, "usage": USAGE})
    first, *rest = chunks_of(text) if text else [text]
    deltas = [{**message, "content": first}, *({"content": chunk} for chunk in rest)]
    choices = [*({"index": 0, "delta": delta} for delta in deltas), {**end, "delta": {}}]
    chunks = [{**head, "object": "chat.completion.chunk", "choices": [c]} for c in choices]
    if body.get("stream_options", {}).get("include_usage"):
        chunks.append({**chunks[0], "choices": [], "usage": USAGE})
    events = [*map(json.dumps, chunks), "[DONE]"]
    return "text/event-stream", "".join(f"data: {event}\n\n" for event in events)


def response(body, text, calls):
    part = {"type": "output_text", "text": text, "annotations": []}
    said = {"type": "message", "role": "assistant", "content": [part]}
    items = [{"type": "function_call", "call_id": f"call_{next(_numbers)}", **c} for c in calls]
    whole = {
        "id": "r",
        "object": "response",
        "created_at": 0,
        "model": body["model"],
        "status": "completed",
        "output": [{"id": "i", "status": "completed", **item} for item in items or [said]],
        "usage": {"input_tokens": TOKENS - 1, "output_tokens": 1, "total_tokens": TOKENS},
    }
    return "application/json", json.dumps(whole)


def as_sent(arguments):
    """A script gives text for arguments that are not to be JSON."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.paths.append(self.path)
        self.server.last_body = body
        try:
            text, calls = _scripts[body["model"].removeprefix("openai/")](list(flatten(body)))
        except ProviderDown:
            self.send_error(400)  # a status that no client retries
            return
        calls = [{"name": name, "arguments": as_sent(arguments)} for name, arguments in calls]
        kind, answer = (completion if "messages" in body else response)(body, text, calls)
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.paths = []
        self.last_body = None
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()


server = Server()
