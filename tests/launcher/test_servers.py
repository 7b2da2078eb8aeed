"""Real servers and workers under `hopguard run`, with real Redis, Jaeger and Prometheus."""

import contextlib
import json
import os
import signal
import subprocess

import httpx
import pytest
from celery import Celery
from cryptography.fernet import Fernet

from tests.launching import (
    HOPGUARD,
    NO_AGENT,
    POLICY,
    PYTHON,
    command,
    launch,
    policy_in,
    refusal,
    variables,
)
from tests.observability import servers
from tests.remote.processes import redis_server, wait_for_port

RUN = ["--policy", "policy.toml", "--record", "traces.jsonl"]
UVICORN = "uvicorn web:app --host 127.0.0.1 --port {port} --timeout-worker-healthcheck 60"
GUNICORN = "gunicorn --bind 127.0.0.1:{port} --workers 2 --timeout 120 --no-control-socket"
CELERY = "celery -A jobs worker --concurrency 2 --without-mingle --without-gossip"
KEYS = {"HOPGUARD_KEYS": f"{Fernet.generate_key().decode()}, {Fernet.generate_key().decode()}"}


@contextlib.contextmanager
def launched(home, line, run=RUN, **more):
    """Yield the process. Afterwards it must stop at a SIGTERM to the launcher alone."""
    with (home / "log").open("a") as log:
        options = {"cwd": home, "env": variables(**more), "stderr": log, "start_new_session": True}
        process = subprocess.Popen([*HOPGUARD, "run", *run, *line.split()], **options)
    try:
        yield process
        process.terminate()
        assert process.wait(60) in (0, -signal.SIGTERM)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def serving(home, line, run=RUN, port=None, **more):
    port = port or servers.free_port()
    with launched(home, line.format(port=port), run, **more) as process:
        wait_for_port(process, port)
        url = f"http://127.0.0.1:{port}/"
        yield lambda text: httpx.get(url, params={"text": text}, timeout=90, trust_env=False).json()


def assert_enforced(ask):
    assert ask("hello")["answer"] == "Done."
    assert ask("delete")["deleted"] is False
    looped = ask("loop")
    assert (looped["answer"], looped["calls"]) == ("HopLimitExceeded", 4)


def report(home):
    return command(*HOPGUARD, "report", "traces.jsonl", cwd=home).stdout


@pytest.mark.parametrize(
    "line",
    [
        UVICORN,
        f"{UVICORN} --workers 2",
        f"{GUNICORN} web:wsgi",
        f"{GUNICORN} --preload web:wsgi",
        f"{GUNICORN} --preload -k uvicorn.workers.UvicornWorker web:app",
    ],
    ids=["uvicorn", "workers", "gunicorn", "preload", "gunicorn_with_uvicorn"],
)
def test_a_server_is_guarded_and_recorded(home, line):
    with serving(home, line) as ask:
        assert_enforced(ask)
    assert "3 chains" in report(home)
    assert NO_AGENT not in (home / "log").read_text()


def test_a_reloaded_worker_is_guarded_too(home):
    with serving(home, f"{UVICORN} --reload") as ask:
        first = ask("hello")["pid"]
        (home / "web.py").touch()
        servers.eventually(lambda: (home / "log").read_text().count("startup complete") == 2, 90)
        assert ask("hello")["pid"] != first
        assert_enforced(ask)


def test_a_server_whose_workers_are_refused_stops(home):
    (info := home / "langgraph-0.2.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: langgraph\nVersion: 0.2.0\n")
    done = launch(*RUN, *f"{UVICORN} --workers 2".format(port=0).split(), cwd=home)
    assert (done.returncode, "which is too old" in done.stderr) == (2, True)


def test_a_celery_worker_is_guarded_and_recorded(home):
    with redis_server() as url, launched(home, CELERY, REDIS=url):
        client = Celery(broker=url, backend=url)
        assert_enforced(lambda text: client.send_task("serve", [text]).get(90))
    assert "3 chains" in report(home)


def test_with_keys_a_request_goes_on_in_a_celery_task(home):
    (home / "lax.toml").write_text("max_hops = 9\n[run]\nrequire_envelope = true")
    with redis_server() as url:
        shared = {"REDIS": url, "HOPGUARD_STORE": url, **KEYS}
        with launched(home, CELERY, ["--policy", "lax.toml"], **shared):
            done = launch(*RUN, PYTHON, "jobs.py", "delete", cwd=home, **shared)
    far = json.loads(done.stdout)["elsewhere"]
    assert (far["answer"], far["deleted"]) == ("Done.", False)  # by the sender's constraint


def test_with_keys_and_hosts_a_request_goes_on_in_another_service(home):
    port = servers.free_port()
    peer = f"http://127.0.0.1:{port}"
    policy_in(home, f'{POLICY}[run]\nhosts = ["{peer}"]')
    (home / "lax.toml").write_text("max_hops = 9\n[run]\nrequire_envelope = true")
    with (
        serving(home, UVICORN, ["--policy", "lax.toml"], port, **KEYS) as ask_far,
        serving(home, UVICORN, PEER=peer, **KEYS) as ask,
    ):
        far = ask("delete")["elsewhere"]
        assert (far["answer"], far["deleted"]) == ("Done.", False)  # by the caller's constraint
        assert ask("loop")["answer"] == "HopLimitExceeded"
        assert "error" in ask_far("hello")


@pytest.mark.parametrize(
    ("more", "run", "cause"),
    [
        ({"HOPGUARD_KEYS": "hunter2"}, "", "HOPGUARD_KEYS: "),
        ({"HOPGUARD_STORE": "redis://127.0.0.1"}, "", "HOPGUARD_STORE needs keys"),
        ({**KEYS, "HOPGUARD_STORE": "hunter2"}, "", "must be a URL"),
        (KEYS, 'hosts = ["*.example.com"]', "policy.toml: `hosts` has"),
    ],
)
def test_bad_settings_for_services_are_refused_without_showing_a_secret(home, more, run, cause):
    policy_in(home, f"{POLICY}[run]\n{run}")
    line = refusal(launch(*RUN, PYTHON, "desk.py", "hello", cwd=home, **more))
    assert cause in line and "hunter2" not in line


def test_the_otel_variables_send_traces_and_metrics_as_well(home):
    with (
        servers.stack(home / "stack") as stack,
        serving(home, UVICORN, OTEL_SERVICE_NAME="desk", **stack.variables) as ask,
    ):
        ask("loop")
        assert servers.eventually(lambda: stack.search("desk", {"hopguard.violation": "hop_limit"}))
        assert servers.eventually(
            lambda: stack.promql('hopguard_violations_total{rule="hop_limit"}')
        )
    assert "1 chain" in report(home)


def test_an_otlp_endpoint_alone_gets_traces_and_metrics(home):
    with servers.inbox() as (url, received):
        launch(*RUN, PYTHON, "desk.py", "hello", cwd=home, OTEL_EXPORTER_OTLP_ENDPOINT=url)
    assert {path for path, _ in received} == {"/v1/traces", "/v1/metrics"}
