"""A violation is exported at once, delays no request, and outlives its process.

No exporter's own schedule comes round in these tests. The collector doesn't answer the first
violation until the process has been told to go, so only the exit can export the others.
"""

import contextlib
import signal
import subprocess
import sys
import threading
import time
import urllib.request

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)

from tests.observability import exiting, servers
from tests.observability.test_otlp import ONLY_AT_EXIT, listening, spans

JOBS = 4
APP = exiting.__name__
pytestmark = pytest.mark.parametrize("providers", ["setup", "own"])


class Collector:
    def __init__(self, url, posts, answer, providers):
        self.posts, self.answer = posts, answer
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "PROVIDERS": providers,
            **ONLY_AT_EXIT,
        }

    @contextlib.contextmanager
    def running(self, *arguments, **variables):
        env = servers.environment(**self.variables, **variables)
        command = [sys.executable, "-m", *arguments]
        with subprocess.Popen(command, cwd=servers.ROOT, env=env) as process:
            try:
                yield process
            finally:
                self.answer.set()
                process.terminate()

    def violations(self):
        """The count of the one process that has had any."""
        counts = (
            point.as_int
            for path, body in self.posts
            if path == "/v1/metrics"
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics
            for scope in group.scope_metrics
            for metric in scope.metrics
            if metric.name == "hopguard.violations"
            for point in metric.sum.data_points
        )
        return max(counts, default=0)

    def exported(self):
        names = [name for _, name in spans(self.posts)]
        steps = "execute_tool wipe", "invoke_workflow agents"
        return [self.violations(), *map(names.count, steps)]

    def outlasts(self, job, leave):
        job()
        servers.eventually(lambda: len(self.posts) == 2)
        for _ in range(JOBS - 1):
            job()
        assert self.exported()[:2] == [1, 1]
        leave()
        time.sleep(2)  # a slow collector: a process that didn't wait for it is gone by now
        self.answer.set()
        servers.eventually(lambda: self.exported() == [JOBS] * 3, seconds=20)


@pytest.fixture
def collector(providers):
    answer = threading.Event()
    with servers.inbox(hold=answer) as (url, posts):
        yield Collector(url, posts, answer, providers)


def asks(port):
    servers.eventually(lambda: listening(port), seconds=90)
    return lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=90).close()


def test_a_graceful_uvicorn_stop(collector):
    port = servers.free_port()
    options = f"--port={port}", "--factory", "--lifespan=off"
    with collector.running("uvicorn", f"{APP}:asgi", *options) as server:
        collector.outlasts(asks(port), server.terminate)
    assert server.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("app", "options", "sent"),
    [
        pytest.param("wsgi", [f"--max-requests={JOBS}"], None, id="recycled"),
        pytest.param("wsgi", ["--preload", "--threads=2"], signal.SIGTERM, id="stop"),
        pytest.param("asgi", ["-k", "uvicorn.workers.UvicornWorker"], signal.SIGHUP, id="reload"),
    ],
)
def test_a_gunicorn_worker(collector, app, options, sent):
    port = servers.free_port()
    command = "gunicorn", f"{APP}:{app}()", f"--bind=127.0.0.1:{port}", "--no-control-socket"
    with collector.running(*command, *options) as server:
        collector.outlasts(asks(port), lambda: sent and server.send_signal(sent))


@pytest.mark.parametrize("recycled", [True, False], ids=["recycled", "stop"])
def test_a_celery_child(collector, tmp_path, recycled):
    (queue := tmp_path / "queue").mkdir()
    sender, receipt = exiting.celery_app(queue), tmp_path / "done"

    def job():
        sender.send_task("job", [str(receipt)])
        servers.eventually(receipt.exists, seconds=90)
        receipt.unlink()

    options = ["-c1", "--without-gossip", "--without-mingle"]
    options += [f"--max-tasks-per-child={JOBS}"] * recycled
    with collector.running(APP, "-q", "worker", *options, QUEUE=str(queue)) as worker:
        collector.outlasts(job, lambda: recycled or worker.terminate())


def test_a_child_of_multiprocessing(collector):
    collector.answer.set()
    with collector.running(APP, "multiprocessing") as process:
        assert process.wait() == 0
    assert collector.exported() == [1, 1, 1]
