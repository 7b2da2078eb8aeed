"""`hopguard report` on servers that fail, or that only a proxy or Jaeger 2 would be."""

import base64
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from hopguard.cli import _jaeger

TRACES = Path(__file__).with_name("jaeger.json").read_text()


@contextmanager
def server(pages):
    """Yields its address and the requests that it got. `pages` maps a path to a status and body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self)
            status, body = pages.get(urlsplit(self.path).path, (200, "<html></html>"))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{running.server_port}", requests
        running.shutdown()


def test_nobody_listens(refusal):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        line = refusal("report", f"http://me:secret@{address}")
    assert f"cannot reach http://{address}" in line
    assert "refused" in line
    assert "secret" not in line


def test_a_silent_server(refusal, monkeypatch):
    monkeypatch.setattr(_jaeger, "TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "timed out" in refusal("report", f"http://127.0.0.1:{silent.getsockname()[1]}")


def test_a_malformed_url(refusal):
    assert "not a valid URL" in refusal("report", "http://[")
    assert "nonnumeric port" in refusal("report", "http://127.0.0.1:port")


def test_some_other_server(refusal):
    with server({}) as (address, _):
        assert "did not answer as Jaeger does" in refusal("report", f"http://{address}")


def test_a_server_error(refusal):
    error = json.dumps({"error": {"httpCode": 500, "message": "storage is down"}})
    with server({"/api/v3/services": (500, error)}) as (address, _):
        assert refusal("report", f"http://{address}").endswith("answered 500: storage is down.")


def test_an_empty_search_is_a_404_in_jaeger_2(refusal):
    pages = {
        "/api/v3/services": (200, '{"services": ["app"]}'),
        "/api/v3/operations": (200, '{"operations": [{"name": "invoke_workflow desk"}]}'),
        "/api/v3/traces": (404, '{"error": {"httpCode": 404, "message": "No traces found"}}'),
    }
    with server(pages) as (address, _):
        assert "is --since too short?" in refusal("report", f"http://{address}")


def test_behind_a_proxy_with_a_login_and_a_base_path(report):
    with server({"/jaeger/api/v3/traces/ab12": (200, TRACES)}) as (address, requests):
        assert report(f"http://me:p%40ss@{address}/jaeger/trace/ab12?uiFind=x")["requests"] == 2
    assert requests[0].headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
