"""Starts two A2A services on loopback, each in a process of its own."""

import contextlib
import json
import sys

from tests.observability.servers import free_port, get
from tests.remote import processes

NO_PROXY = {"no_proxy": "127.0.0.1"}


@contextlib.contextmanager
def pair_of(module, envs=({}, {}), **options):
    ports = [free_port(), free_port()]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    uvicorn = [sys.executable, "-m", "uvicorn", f"tests.protocols.a2a.{module}:app"]
    each = zip(["billing", "shipping"], ports, urls, urls[::-1], envs, strict=True)
    with contextlib.ExitStack() as stack:
        started = {
            port: stack.enter_context(
                processes.running(
                    [*uvicorn, f"--port={port}", "--log-level=critical", "--timeout-keep-alive=99"],
                    SERVICE=json.dumps({"name": name, "url": url, "peer": peer, **options}),
                    **NO_PROXY,
                    **env,
                )
            )
            for name, port, url, peer, env in each
        }
        for port, process in started.items():
            processes.wait_for_port(process, port)
        yield urls


def log(url, tag):
    return get(f"{url}/log/{tag}")


def runs(urls, tag):
    return sum(log(url, tag).count("ran") for url in urls)


def open_gate(url, tag):
    get(f"{url}/open/{tag}")
