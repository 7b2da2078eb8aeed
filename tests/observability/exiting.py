"""One guarded job behind ASGI, WSGI and Celery, none of which is instrumented.

PROVIDERS is "setup" or "own". QUEUE is a folder, for Celery's messages.
"""

import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path

from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import hopguard

guard = hopguard.Guard(max_hops=3, constraints=[{"id": "C1", "forbids": "wipe"}])
wipe = guard.tool(lambda: None, name="wipe")


def start_telemetry(**_):
    if os.environ["PROVIDERS"] == "setup":
        return hopguard.telemetry.setup("shop")
    tracers = TracerProvider()
    tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(tracers)
    metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())]))


def job():
    with suppress(hopguard.ToolBlocked), guard.request("Tidy up."):
        wipe()


def asgi():
    async def app(scope, receive, send):
        if scope["type"] == "http":
            job()
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

    start_telemetry()
    return app


def wsgi():
    def app(environ, start_response):
        job()
        start_response("204 No Content", [])
        return []

    start_telemetry()
    return app


def celery_app(folder):
    import celery

    folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], str(folder))
    options = {**folders, "polling_interval": 0.05}
    app = celery.Celery(broker="filesystem://", broker_transport_options=options)

    @app.task(name="job", shared=False)
    def task(receipt):
        job()
        Path(receipt).touch()

    return app


if __name__ == "__main__" and sys.argv[1] == "multiprocessing":
    start_telemetry()
    multiprocessing.get_context("fork").Process(target=job).start()
elif __name__ == "__main__":
    from celery.signals import worker_process_init

    worker_process_init.connect(start_telemetry)
    celery_app(os.environ["QUEUE"]).worker_main(sys.argv[1:])
