"""Starts the real programs, found on PATH, and the app that talks to them."""

import contextlib
import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
COLLECTORS = ROOT / "collectors"


def program(name):
    path = shutil.which(name)
    assert path, f'{name} is missing: export PATH="$(.ci/install-servers):$PATH"'
    return path


def environment(**variables):
    return {**{k: v for k, v in os.environ.items() if not k.startswith("OTEL_")}, **variables}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(read, seconds=40):
    """The first true result of `read`."""
    deadline = time.monotonic() + seconds
    while not (result := read()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        time.sleep(0.2)
    return result


def get(url, **query):
    with urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(query)}", timeout=10) as response:
        return json.load(response)


def script(*arguments, **options):
    command = [sys.executable, COLLECTORS / "stack.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


@dataclass
class Stack:
    jaeger: str
    prometheus: str
    alertmanager: str
    variables: dict

    def promql(self, query):
        return get(f"{self.prometheus}/api/v1/query", query=query)["data"]["result"]

    def search(self, service, tags):
        found = get(f"{self.jaeger}/api/traces", service=service, tags=json.dumps(tags))
        return found["data"]


@contextlib.contextmanager
def stack(state, *arguments):
    started = script("start", "--free-ports", "--state", state, *arguments)
    assert started.returncode == 0, started.stderr
    try:
        yield Stack(
            **dict(re.findall(r"^(\w+): (\S+)$", started.stderr, re.M)),
            variables=dict(re.findall(r"^export (\w+)=(\S+)$", started.stdout, re.M)),
        )
    finally:
        script("stop", "--state", state, check=True)


@contextlib.contextmanager
def app(variables, **options):
    """Runs app.py, and yields a function that sends it one request."""
    command = [sys.executable, Path(__file__).with_name("app.py"), json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(**variables), **pipes) as process:

        def ask(line):
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
    assert process.returncode == 0


@contextlib.contextmanager
def inbox(hold=None):
    """Yields a URL, and a list of the (path, body) posted to it. Answers wait for `hold`."""
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            zipped = self.headers["Content-Encoding"] == "gzip"
            posts.append((self.path, gzip.decompress(body) if zipped else body))
            if hold:
                hold.wait()
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", posts
        finally:
            server.shutdown()


@contextlib.contextmanager
def browser_page(**options):
    # Jaeger's UI asks an outside host for an icon font.
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=[only_loopback]
        )
        with contextlib.closing(browser):
            yield browser.new_page(**options)
