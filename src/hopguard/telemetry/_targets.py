"""Builds the exporters and other parts that the OTEL_* variables name, from their entry points."""

import importlib
import logging
import os
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any, Literal

from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Sampler

from hopguard.core.errors import ConfigurationError

logger = logging.getLogger("hopguard")

Signal = Literal["traces", "metrics"]

_USUAL = {
    "traces": ("otlp", "zipkin", "console", "none"),
    "metrics": ("otlp", "prometheus", "console", "none"),
}
_PROTOCOLS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_OTLP = dict.fromkeys(_PROTOCOLS.values(), "otlp")
# The extra that installs each entry point.
_EXTRAS = {"traces": {**_OTLP, "zipkin_json": "zipkin"}, "metrics": _OTLP}
_PUSH_INTERVAL_MS = 5_000  # the SDK's default would delay an alert by a minute


def setting(variable: str) -> str:
    """An environment variable. Empty means unset, as the OpenTelemetry specification says."""
    return os.environ.get(variable, "").strip()


def check_name(signal: Signal, name: object, source: str) -> None:
    """Refuse an exporter that neither an installed package nor an extra of ours provides."""
    installed = sorted(entry_points(group=f"opentelemetry_{signal}_exporter").names)
    known = list(dict.fromkeys([*_USUAL[signal], *installed]))
    if not isinstance(name, str) or name.lower() not in {*map(str.lower, known), *_EXTRAS[signal]}:
        raise ConfigurationError(
            f"{source} is {name!r}; use one of {', '.join(known)}, or install the package that "
            "provides it."
        )


def span_exporter(name: str) -> SpanExporter:
    exporter: SpanExporter = _exporter("traces", name)
    return exporter


def metric_reader(name: str, service: str) -> MetricReader:
    if name == "prometheus":  # its entry point would serve our series without the service's name
        return _prometheus_endpoint(service)
    exporter = _exporter("metrics", name)
    if isinstance(exporter, MetricReader):
        return exporter
    interval = None if setting("OTEL_METRIC_EXPORT_INTERVAL") else _PUSH_INTERVAL_MS
    return PeriodicExportingMetricReader(exporter, export_interval_millis=interval)


def sampler() -> Sampler | None:
    """Return the sampler if another package provides it. The SDK picks its own by itself."""
    point = _find("opentelemetry_traces_sampler", setting("OTEL_TRACES_SAMPLER"))
    if point is None or point.module.startswith("opentelemetry.sdk.trace."):
        return None
    made: Sampler = point.load()(setting("OTEL_TRACES_SAMPLER_ARG") or None)
    return made


def id_generator() -> IdGenerator:
    name = setting("OTEL_PYTHON_ID_GENERATOR") or "random"
    if (point := _find("opentelemetry_id_generator", name)) is None:
        raise ConfigurationError(
            f"OTEL_PYTHON_ID_GENERATOR is {name!r}; install the package that provides it."
        )
    made: IdGenerator = point.load()()
    return made


def _exporter(signal: Signal, name: str) -> Any:
    name = _otlp(signal) if name == "otlp" else "zipkin_json" if name == "zipkin" else name
    if (point := _find(f"opentelemetry_{signal}_exporter", name)) is None:
        extra = _EXTRAS[signal][name]
        raise ImportError(f"The exporter {name} is not installed: pip install 'hopguard[{extra}]'")
    return point.load()()


def _find(group: str, name: str) -> EntryPoint | None:
    return next((p for p in entry_points(group=group) if p.name.lower() == name.lower()), None)


def _otlp(signal: Signal) -> str:
    """Pick the OTLP entry point by protocol, since the one called "otlp" is always gRPC."""
    variable = f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL"
    if not setting(variable):
        variable = "OTEL_EXPORTER_OTLP_PROTOCOL"
    protocol = setting(variable).lower() or "http/protobuf"
    if protocol not in _PROTOCOLS:
        raise ConfigurationError(f"{variable} is {protocol!r}; use {' or '.join(_PROTOCOLS)}.")
    return _PROTOCOLS[protocol]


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
