"""Where a launched app's spans and metrics go.

The launcher never sets a global provider, since the app could then not set its own. It adds its
file and its drawing to the app's provider, and has providers of its own only for an app with none.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakSet

from opentelemetry import metrics, trace
from opentelemetry.metrics._internal import _ProxyMeterProvider  # as in `telemetry.setup`
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, DEFAULT_ON

from hopguard._launch.watcher import say
from hopguard.core.errors import ConfigurationError
from hopguard.telemetry import _targets
from hopguard.telemetry._proxies import behind
from hopguard.telemetry._recording import FileRecorder
from hopguard.telemetry._setup import chosen_exporters, one_process, service_resource

T = TypeVar("T")


class LaunchOutlets:
    def __init__(self, record: str | None, *, draw: bool) -> None:
        self._processors: list[SpanProcessor] = [FileRecorder(record)] if record else []
        if draw:
            from hopguard.telemetry._chains.exporter import ChainExporter

            self._processors.append(SimpleSpanProcessor(ChainExporter(sys.__stderr__)))
        self._joined: WeakSet[object] = WeakSet()
        self._lock = threading.Lock()

    def tracers(self, provider: trace.TracerProvider) -> trace.TracerProvider:
        sdk = behind(provider)
        with self._lock:
            if isinstance(sdk, TracerProvider):
                self._join(sdk)
            elif self._processors or isinstance(sdk, trace.ProxyTracerProvider):
                return self._own_tracers or provider
        return provider

    def meters(self, provider: metrics.MeterProvider) -> metrics.MeterProvider:
        with self._lock:
            return (isinstance(provider, _ProxyMeterProvider) and self._own_meters) or provider

    def _join(self, provider: TracerProvider) -> None:
        if self._processors and provider not in self._joined:
            self._joined.add(provider)
            for processor in self._processors:
                provider.add_span_processor(processor)
            if _is_disabled():
                say("OTEL_SDK_DISABLED is true, so nothing is recorded or drawn.")
            elif provider.sampler not in (ALWAYS_ON, DEFAULT_ON):
                say("traces are sampled, so only the sampled requests are recorded or drawn.")

    @functools.cached_property
    def _own_tracers(self) -> TracerProvider | None:
        exporters = _asked_for("traces", _targets.span_exporter)
        if not (exporters or self._processors):
            return None
        provider = TracerProvider(_targets.sampler(), self._resource)
        self._join(provider)
        for exporter in exporters:
            provider.add_span_processor(BatchSpanProcessor(exporter))
        return provider

    @functools.cached_property
    def _own_meters(self) -> MeterProvider | None:
        service = str(self._resource.attributes[SERVICE_NAME])
        readers = _asked_for("metrics", lambda name: _targets.metric_reader(name, service))
        return MeterProvider(readers, self._resource) if readers else None

    @functools.cached_property
    def _resource(self) -> Resource:
        return one_process(service_resource(os.path.basename(os.getcwd()) or "app"))


def _asked_for(signal: _targets.Signal, make: Callable[[str], T]) -> list[T]:
    """Build the exporters that the OTEL_* variables name. One that fails stops no request."""
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT")
    default = "otlp" if any(map(_targets.setting, endpoints)) else "none"
    try:
        return [] if _is_disabled() else [make(n) for n in chosen_exporters(signal, default)]
    except (ConfigurationError, ImportError) as error:
        say(f"no {signal} are exported. {error}")
        return []


def _is_disabled() -> bool:
    return _targets.setting("OTEL_SDK_DISABLED").lower() == "true"
