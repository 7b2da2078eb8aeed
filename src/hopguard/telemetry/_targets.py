"""Builds exporters from the names that OTEL_TRACES_EXPORTER and OTEL_METRICS_EXPORTER use."""

import importlib
import logging
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from opentelemetry.sdk.metrics.export import (
    ConsoleMetricExporter,
    MetricExporter,
    MetricReader,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter

from hopguard.core.errors import ConfigurationError

logger = logging.getLogger("hopguard")

TRACES = ("otlp", "zipkin", "console", "none")
METRICS = ("otlp", "prometheus", "console", "none")

_PROTOCOLS = {"http/protobuf": "http", "grpc": "grpc"}
_PUSH_INTERVAL_MS = 5_000  # The SDK's own minute would hold a page back for as long.


def setting(variable: str) -> str:
    """An environment variable. Empty means unset, as the OpenTelemetry specification says."""
    return os.environ.get(variable, "").strip()


def span_exporter(name: str) -> SpanExporter:
    exporter: SpanExporter
    if name == "otlp":
        exporter = _otlp("TRACES", "trace_exporter").OTLPSpanExporter()
    elif name == "zipkin":
        exporter = _load("opentelemetry.exporter.zipkin.json", extra="zipkin").ZipkinExporter()
    else:
        exporter = ConsoleSpanExporter()
    return exporter


def metric_reader(name: str, service: str) -> MetricReader:
    if name == "prometheus":
        return _prometheus_endpoint(service)
    exporter: MetricExporter
    if name == "otlp":
        exporter = _otlp("METRICS", "metric_exporter").OTLPMetricExporter()
    else:
        exporter = ConsoleMetricExporter()
    interval = None if setting("OTEL_METRIC_EXPORT_INTERVAL") else _PUSH_INTERVAL_MS
    return PeriodicExportingMetricReader(exporter, export_interval_millis=interval)


def _otlp(signal: str, module: str) -> ModuleType:
    variable = f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL"
    if not setting(variable):
        variable = "OTEL_EXPORTER_OTLP_PROTOCOL"
    protocol = setting(variable).lower() or "http/protobuf"
    if protocol not in _PROTOCOLS:
        raise ConfigurationError(f"{variable} is {protocol!r}; use {' or '.join(_PROTOCOLS)}.")
    return _load(f"opentelemetry.exporter.otlp.proto.{_PROTOCOLS[protocol]}.{module}", extra="otlp")


def _prometheus_endpoint(service: str) -> MetricReader:
    exporter = _load("opentelemetry.exporter.prometheus", extra="prometheus")
    client = _load("prometheus_client", extra="prometheus")
    host = setting("OTEL_EXPORTER_PROMETHEUS_HOST") or "127.0.0.1"
    port = setting("OTEL_EXPORTER_PROMETHEUS_PORT") or "9464"
    if not (port.isdecimal() and int(port) < 2**16):
        raise ConfigurationError(f"OTEL_EXPORTER_PROMETHEUS_PORT is {port!r}, which is not a port.")
    served = client.CollectorRegistry()
    served.register(_WithServiceName(client.REGISTRY, service))
    try:
        client.start_http_server(int(port), addr=host, registry=served)
    except OSError as error:
        raise ConfigurationError(
            f"Can't serve metrics on {host}:{port} ({error.strerror}). Change "
            "OTEL_EXPORTER_PROMETHEUS_HOST or OTEL_EXPORTER_PROMETHEUS_PORT; "
            "with several worker processes, use metrics='otlp'."
        ) from error
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_warn_of_fork)
    reader: MetricReader = exporter.PrometheusMetricReader()
    return reader


class _WithServiceName:
    """Labels our series with the service, which an alert's link to Jaeger needs.

    The exporter can do this itself only from 0.66, which needs a recent SDK.
    """

    def __init__(self, registry: Any, service: str) -> None:
        self._registry = registry
        self._service = service

    def collect(self) -> Iterator[Any]:
        for family in self._registry.collect():
            if family.name.startswith("hopguard_"):
                for sample in family.samples:
                    sample.labels["service_name"] = self._service
            yield family


def _warn_of_fork() -> None:
    logger.warning(
        "The Prometheus endpoint serves only the parent process, so a violation in this forked one "
        "raises no alert. With several worker processes, use metrics='otlp'."
    )


def _load(module: str, *, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Exporting to {extra} needs the package {error.name}: pip install 'hopguard[{extra}]'"
        ) from error
