"""OTLP to a real receiver, and to one that is down or stuck."""

import socket
import subprocess
import threading
from importlib.resources import files

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.observability import servers

ONLY_AT_EXIT = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_METRIC_EXPORT_INTERVAL": "600000"}
EAGER = {"OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_METRIC_EXPORT_INTERVAL": "100"}


@pytest.fixture
def rotel():
    """Yields rotel's endpoint for each protocol, and what it passes on."""
    ports = {"http/protobuf": servers.free_port(), "grpc": servers.free_port()}
    with servers.inbox() as (url, posts):
        command = [
            files("rotel") / "rotel-agent",
            "start",
            f"--otlp-http-endpoint=127.0.0.1:{ports['http/protobuf']}",
            f"--otlp-grpc-endpoint=127.0.0.1:{ports['grpc']}",
            f"--otlp-exporter-endpoint={url}",
            "--otlp-exporter-protocol=http",
        ]
        with subprocess.Popen(command) as process:
            try:
                servers.eventually(lambda: all(map(listening, ports.values())))
                yield {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}, posts
            finally:
                process.terminate()


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def labels(holder):
    return {pair.key: pair.value.string_value for pair in holder.attributes}


def spans(posts):
    return [
        (labels(group.resource)["service.name"], span.name)
        for path, body in posts
        if path == "/v1/traces"
        for group in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


def metrics(posts):
    """The latest of each metric, by process."""
    found = {}
    for path, body in posts:
        if path == "/v1/metrics":
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                process = found.setdefault(labels(group.resource)["service.instance.id"], {})
                process.update({m.name: m for scope in group.scope_metrics for m in scope.metrics})
    return list(found.values())


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_spans_and_metrics_are_flushed_at_exit(rotel, protocol):
    endpoints, posts = rotel
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoints[protocol], **ONLY_AT_EXIT}
    if protocol == "grpc":
        variables["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
    with servers.app(variables, service_name="shop", service_per_agent=True) as ask:
        ask("loop")

    servers.eventually(lambda: len(spans(posts)) == 16)
    assert spans(posts).count(("shop.triage", "handoff billing -> triage")) == 2
    assert ("shop", "invoke_workflow support") in spans(posts)
    (process,) = servers.eventually(lambda: metrics(posts))
    assert sum(point.as_int for point in process["hopguard.handoffs"].sum.data_points) == 4
    assert process["hopguard.request.hops"].histogram.data_points[0].count == 1
    (point,) = process["hopguard.violation.last_time"].gauge.data_points
    assert labels(point)["rule"] == "hop_limit"


def test_a_signals_own_protocol_wins(rotel):
    endpoints, posts = rotel
    variables = {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_EXPORTER_OTLP_ENDPOINT": endpoints["grpc"],
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{endpoints['http/protobuf']}/v1/traces",
    }
    with servers.app(variables, service_name="shop") as ask:
        ask("healthy")
    servers.eventually(lambda: spans(posts) and metrics(posts))


def test_running_workers_push_their_metrics_apart(rotel):
    endpoints, posts = rotel
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoints["http/protobuf"]}
    with (
        servers.app(variables, service_name="shop") as first,
        servers.app(variables, service_name="shop") as second,
    ):
        first("loop")
        second("healthy")
        servers.eventually(lambda: len(metrics(posts)) == 2, seconds=30)
    assert sorted("hopguard.violations" in process for process in metrics(posts)) == [False, True]


@pytest.mark.parametrize("traces", ["otlp", "zipkin"])
def test_a_collector_that_is_down_changes_no_decision(traces):
    nowhere = f"http://127.0.0.1:{servers.free_port()}"
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": nowhere,
        "OTEL_EXPORTER_ZIPKIN_ENDPOINT": nowhere,
        "OTEL_EXPORTER_OTLP_TIMEOUT": "1",
        **EAGER,
    }
    with servers.app(variables, service_name="shop", traces=traces) as ask:
        rules = [ask(line)["rule"] for line in ("healthy", "loop") * 10]
    assert rules == [None, "hop_limit"] * 10


def test_requests_finish_while_the_collector_hangs():
    answer = threading.Event()
    with servers.inbox(hold=answer) as (url, posts):
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_MAX_QUEUE_SIZE": "16",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "16",
            **EAGER,
        }
        with servers.app(variables, service_name="shop") as ask:
            try:
                ask("healthy")
                servers.eventually(lambda: len(posts) == 2)
                rules = [ask(line)["rule"] for line in ("healthy", "loop") * 10]
                assert len(posts) == 2  # Both exporters are still waiting, and the queue is full.
            finally:
                answer.set()
    assert rules == [None, "hop_limit"] * 10
