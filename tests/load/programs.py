"""Surroundings that change a whole process, so that each is run as a program of its own."""

import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.asyncio import AsyncioInstrumentor
from opentelemetry.instrumentation.threading import ThreadingInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from hopguard import Constraint, Guard
from tests.load.scenes import decide
from tests.watching import TEXT, Telemetry, relays


def hung_collector():
    """Decide while both exporters wait on a server that has accepted them and never answers."""
    server = socket.create_server(("127.0.0.1", 0))
    server.settimeout(30)
    url = f"http://127.0.0.1:{server.getsockname()[1]}"
    exporter = OTLPSpanExporter(f"{url}/v1/traces", timeout=600)
    tracers = TracerProvider()
    tracers.add_span_processor(
        BatchSpanProcessor(
            exporter, max_queue_size=16, max_export_batch_size=4, schedule_delay_millis=10
        )
    )
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{url}/v1/metrics", timeout=600), 10)
    providers = {"tracer_provider": tracers, "meter_provider": MeterProvider([reader])}
    runs = [decide(**providers)]
    held = [server.accept()[0] for _ in range(2)]
    assert all(connection.recv(4) == b"POST" for connection in held)
    return runs + [decide(**providers) for _ in range(5)]


def beside_instrumentation(order):
    os.environ["OTEL_PYTHON_ASYNCIO_COROUTINE_NAMES_TO_TRACE"] = "_coroutine,locate"
    os.environ["OTEL_PYTHON_ASYNCIO_TO_THREAD_FUNCTION_NAMES_TO_TRACE"] = "agent"
    os.environ["OTEL_PYTHON_ASYNCIO_FUTURE_TRACE_ENABLED"] = "true"
    telemetry = Telemetry()
    trace.set_tracer_provider(telemetry.tracers)
    metrics.set_meter_provider(telemetry.meters)
    instrumentors = ThreadingInstrumentor(), AsyncioInstrumentor()
    runs = [decide()] if order == "hopguard first" else []
    for instrumentor in instrumentors:
        instrumentor.instrument()
    runs.append(decide())
    assert any(name.startswith("asyncio") for name in telemetry.names)
    with telemetry.tracers.get_tracer("app").start_as_current_span("outer") as outer:
        assert ThreadPoolExecutor().submit(trace.get_current_span).result() is outer
    for instrumentor in instrumentors:
        instrumentor.uninstrument()
    return [*runs, decide()]


def in_a_child(work):
    """Fork, and return what ``work`` gives in the child."""
    read, write = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.alarm(10)
            os.write(write, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(write)
    with open(read) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(answer) if answer else "The child hung or failed."


def after_a_fork():
    telemetry = Telemetry()
    trace.set_tracer_provider(telemetry.tracers)
    metrics.set_meter_provider(telemetry.meters)
    return [in_a_child(decide), decide(), in_a_child(decide), decide()]


def fork_among_threads():
    guard = Guard(max_hops=3)
    a, b = relays(guard, "ab")
    rules = [Constraint(f"C{n}", description="Be brief. " * 1000) for n in range(20)]

    def serve():
        while True:
            with guard.request(TEXT, constraints=rules):
                a(then=b)

    for _ in range(3):
        threading.Thread(target=serve, daemon=True).start()
    runs = []
    while len(runs) < 20 and all(isinstance(run, dict) for run in runs):
        time.sleep(0.01)
        runs.append(in_a_child(decide))
    return runs


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
    os._exit(0)  # An orderly exit would wait for the collector.
