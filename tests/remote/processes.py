"""Starts Redis, services and workers on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

from tests.observability.servers import ROOT, environment, eventually, free_port, program


@contextlib.contextmanager
def running(command, **variables):
    env = environment(**variables)
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a worker has children


def wait_for_port(process, port):
    def is_open():
        assert process.poll() is None, f"{process.args} exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(is_open)


@contextlib.contextmanager
def redis_server():
    port = free_port()
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--loglevel", "warning"]
    with running([program("redis-server"), *flags]) as process:
        wait_for_port(process, port)
        yield f"redis://127.0.0.1:{port}"


@contextlib.contextmanager
def services(*each):
    """Yield the URLs of services with these options. Each calls the next, in a ring."""
    ports = [free_port() for _ in each]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    uvicorn = [sys.executable, "-m", "uvicorn", "tests.remote.service:app", "--log-level=critical"]
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(
                running(
                    [*uvicorn, "--host=127.0.0.1", f"--port={port}", "--timeout-keep-alive=120"],
                    SERVICE=json.dumps({"peer": peer, **options}),
                    **options.get("env", {}),
                )
            )
            for port, peer, options in zip(ports, urls[1:] + urls[:1], each, strict=True)
        ]
        for process, port in zip(started, ports, strict=True):
            wait_for_port(process, port)
        yield urls


def worker(redis_url, *flags, **variables):
    celery = [sys.executable, "-m", "celery", "--quiet", "-A", "tests.remote.worker:app", "worker"]
    alone = ["--without-mingle", "--without-gossip", "--without-heartbeat", "--loglevel=CRITICAL"]
    return running([*celery, *alone, *flags], REDIS=redis_url, **variables)
