#!/usr/bin/env python3
"""Starts and stops Jaeger, Prometheus and Alertmanager on loopback, without Docker.

`start` prints the variables that send an app's telemetry to them, ready for `eval`.
"""

import argparse
import contextlib
import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
LOOPBACK = "127.0.0.1"

# Each server's executable, under the names it goes by, and where to get it.
PROGRAMS = {
    "jaeger": (["jaeger-all-in-one"], "conda-forge's jaeger-all-in-one 1.31"),
    "prometheus": (["prometheus"], "Debian's prometheus"),
    "alertmanager": (
        ["alertmanager", "prometheus-alertmanager"],
        "Debian's prometheus-alertmanager",
    ),
}
READY = {"jaeger": "/api/v3/services", "prometheus": "/-/ready", "alertmanager": "/-/ready"}
PORTS = {"jaeger": 16686, "prometheus": 9090, "alertmanager": 9093, "zipkin": 9411, "app": 9464}


class StackError(Exception):
    """A problem that the user can put right."""


def start(state: Path, free_ports: bool, webhooks: dict[str, str | None]) -> None:
    executables = {name: find(name) for name in PROGRAMS}
    if any(running(state, name) for name in PROGRAMS):
        raise StackError(f"already running from {state}; stop it first")
    ports = choose_ports(free_ports)
    at = {name: f"{LOOPBACK}:{port}" for name, port in ports.items()}
    state.mkdir(parents=True, exist_ok=True)
    write_configs(state, at, webhooks)
    try:
        for name, flags in arguments(at).items():
            launch(state, name, [executables[name], *flags])
        for name, path in READY.items():
            wait_ready(state, name, f"http://{at[name]}{path}")
    except BaseException:
        stop(state)
        raise

    for name in PROGRAMS:
        print(f"{name}: http://{at[name]}", file=sys.stderr)
    for variable, value in {
        "OTEL_TRACES_EXPORTER": "zipkin",
        "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://{at['zipkin']}/api/v2/spans",
        "OTEL_METRICS_EXPORTER": "prometheus",
        "OTEL_EXPORTER_PROMETHEUS_PORT": str(ports["app"]),
    }.items():
        print(f"export {variable}={shlex.quote(value)}")


def stop(state: Path) -> None:
    for how in (signal.SIGTERM, signal.SIGKILL):
        for name in PROGRAMS:
            if running(state, name):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int((state / f"{name}.pid").read_text()), how)
        wait(lambda: not any(running(state, name) for name in PROGRAMS), seconds=20)


def find(name: str) -> str:
    candidates, package = PROGRAMS[name]
    for candidate in candidates:
        if path := shutil.which(candidate):
            return os.path.abspath(path)
    raise StackError(f"{candidates[0]} is not on PATH; install {package}")


def choose_ports(free: bool) -> dict[str, int]:
    wanted = {name: 0 if free else port for name, port in PORTS.items()}
    ports = {}
    with contextlib.ExitStack() as held:
        for name, port in {**wanted, "jaeger-grpc": 0, "query-grpc": 0}.items():
            if name == "app" and port:  # The app listens there, and may be running already.
                ports[name] = port
                continue
            try:
                listener = held.enter_context(socket.create_server((LOOPBACK, port)))
            except OSError:
                raise StackError(f"port {port} ({name}) is in use; try --free-ports") from None
            ports[name] = listener.getsockname()[1]
    return ports


def write_configs(state: Path, at: dict[str, str], webhooks: dict[str, str | None]) -> None:
    """Copies the files that Compose uses, with its addresses changed to ours."""
    changes = {
        '"alertmanager:9093"': json.dumps(at["alertmanager"]),
        '"collector:8889"': json.dumps(at["app"]),
        "localhost:16686": at["jaeger"],
    }
    receivers = (HERE / "alertmanager/alertmanager.yml").read_text("utf-8")
    for receiver, url in webhooks.items():
        placeholder = f'[{{url: "http://{receiver}.invalid/"}}]'
        if url and placeholder not in receivers:
            raise StackError(f"alertmanager.yml sets its own receiver; drop --{receiver}-url")
        changes[placeholder] = json.dumps([{"url": url}] if url else [])
    pattern = re.compile("|".join(map(re.escape, changes)))
    for file in (
        "prometheus/prometheus.yml",
        "prometheus/alerts.yml",
        "alertmanager/alertmanager.yml",
    ):
        text = pattern.sub(lambda found: changes[found[0]], (HERE / file).read_text("utf-8"))
        (state / Path(file).name).write_text(text, "utf-8")


def arguments(at: dict[str, str]) -> dict[str, list[str]]:
    unused = f"{LOOPBACK}:0"  # Jaeger can't turn these off, and would open them to the network.
    return {
        "jaeger": [
            "--memory.max-traces=50000",
            f"--query.http-server.host-port={at['jaeger']}",
            f"--query.grpc-server.host-port={at['query-grpc']}",
            f"--collector.zipkin.host-port={at['zipkin']}",
            f"--collector.grpc-server.host-port={at['jaeger-grpc']}",
            f"--reporter.grpc.host-port={at['jaeger-grpc']}",
            f"--collector.http-server.host-port={unused}",
            f"--admin.http.host-port={unused}",
            f"--http-server.host-port={unused}",
            f"--processor.jaeger-binary.server-host-port={unused}",
            f"--processor.jaeger-compact.server-host-port={unused}",
            f"--processor.zipkin-compact.server-host-port={unused}",
        ],
        "prometheus": [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=prometheus-data",
            f"--web.listen-address={at['prometheus']}",
            f"--web.external-url=http://{at['prometheus']}",
        ],
        "alertmanager": [
            "--config.file=alertmanager.yml",
            "--storage.path=alertmanager-data",
            f"--web.listen-address={at['alertmanager']}",
            f"--web.external-url=http://{at['alertmanager']}",
            "--cluster.listen-address=",
        ],
    }


def launch(state: Path, name: str, command: list[str]) -> None:
    with (state / f"{name}.pid").open("w") as pid, (state / f"{name}.log").open("w") as log:
        fcntl.flock(pid, fcntl.LOCK_EX)
        process = subprocess.Popen(
            command,
            cwd=state,
            env={**os.environ, "JAEGER_DISABLED": "true"},  # Or Jaeger traces itself.
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[pid.fileno()],
            start_new_session=True,
        )
        pid.write(str(process.pid))


def running(state: Path, name: str) -> bool:
    """A server holds a lock on its pid file for life, so a stale pid is never signalled."""
    try:
        with (state / f"{name}.pid").open() as pid:
            fcntl.flock(pid, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def wait_ready(state: Path, name: str, url: str) -> None:
    log = state / f"{name}.log"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answers() -> bool:
        if not running(state, name):
            last_line = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
            raise StackError(f"{name} exited; {log} ends: {last_line}")
        try:
            direct.open(url, timeout=2).close()
        except OSError:
            return False
        return True

    if not wait(answers, seconds=60):
        raise StackError(f"{name} did not answer at {url}; see {log}")


def wait(done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument(
        "--state", type=Path, default=HERE / ".state", help="folder for data and logs"
    )
    parser.add_argument("--free-ports", action="store_true", help="use any ports that are free")
    parser.add_argument("--page-url", help="webhook for critical alerts")
    parser.add_argument("--ticket-url", help="webhook for warnings")
    options = parser.parse_args()
    try:
        if options.action == "start":
            webhooks = {"page": options.page_url, "ticket": options.ticket_url}
            start(options.state, options.free_ports, webhooks)
        else:
            stop(options.state)
    except (StackError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
