"""One-line set-up for an app that has no OpenTelemetry of its own."""

import logging
import threading
import uuid
import weakref

from opentelemetry import metrics as metrics_api
from opentelemetry import trace as trace_api

# Metrics have no public counterpart of ProxyTracerProvider, the sign that no provider is set.
from opentelemetry.metrics._internal import _ProxyMeterProvider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import (
    SERVICE_INSTANCE_ID,
    SERVICE_NAME,
    OTELResourceDetector,
    Resource,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from hopguard.core.errors import ConfigurationError
from hopguard.telemetry import _targets
from hopguard.telemetry._processor import AgentSpanProcessor
from hopguard.telemetry._proxies import behind
from hopguard.telemetry._services import ServicePerAgentExporter

logger = logging.getLogger("hopguard")

_lock = threading.Lock()
_prepared: "weakref.WeakSet[object]" = weakref.WeakSet()


def setup(
    service_name: str,
    *,
    traces: str = "otlp",
    metrics: str = "otlp",
    service_per_agent: bool = False,
) -> None:
    """Exports this process's traces and metrics in the background, and flushes them at exit.

    The standard `OTEL_*` variables apply, and win over the arguments. A global provider that the
    app has already set is kept, with its exporters. A second call changes nothing.

    Args:
        service_name: The name to look for in Jaeger.
        traces: Where spans go: "otlp", "zipkin", "console", "none" or any installed exporter.
        metrics: Where metrics go: "otlp", "prometheus", "console", "none" or any installed
            exporter. "prometheus" serves them on port 9464, for one process only.
        service_per_agent: Show each agent as a service, `{service_name}.{agent}`.
    """
    if not isinstance(service_name, str) or not service_name.strip():
        raise ConfigurationError(f"service_name must be a name, not {service_name!r}.")
    _targets.check_name("traces", traces, "traces")
    _targets.check_name("metrics", metrics, "metrics")
    if _targets.setting("OTEL_SDK_DISABLED").lower() == "true":
        return

    with _lock:
        tracing = behind(trace_api.get_tracer_provider())
        needs_tracing = isinstance(tracing, trace_api.ProxyTracerProvider)
        needs_metrics = isinstance(metrics_api.get_meter_provider(), _ProxyMeterProvider)
        # An alert's link finds the trace only if metrics and spans name the same service.
        own = tracing.resource if isinstance(tracing, TracerProvider) else None
        resource = one_process(own or service_resource(service_name))
        service = str(resource.attributes.get(SERVICE_NAME, service_name))

        # A global provider can be set only once, so whatever can fail comes first.
        span_targets = chosen_exporters("traces", traces) if needs_tracing else []
        metric_targets = chosen_exporters("metrics", metrics) if needs_metrics else []
        ids = _targets.id_generator() if needs_tracing else None
        sampler = _targets.sampler() if needs_tracing else None
        exporters = [_targets.span_exporter(name) for name in span_targets]
        readers = [_targets.metric_reader(name, service) for name in metric_targets]

        if needs_tracing:
            tracing = TracerProvider(sampler, resource, id_generator=ids)
            for exporter in exporters:
                view = ServicePerAgentExporter(exporter) if service_per_agent else exporter
                tracing.add_span_processor(BatchSpanProcessor(view))
            trace_api.set_tracer_provider(tracing)
        elif service_per_agent and tracing not in _prepared:
            logger.warning(
                "service_per_agent has no effect on the app's own tracer provider. "
                "Wrap its exporter in hopguard.telemetry.ServicePerAgentExporter."
            )

        if isinstance(tracing, TracerProvider) and tracing not in _prepared:
            tracing.add_span_processor(AgentSpanProcessor())
            _prepared.add(tracing)
        if needs_metrics:
            metrics_api.set_meter_provider(MeterProvider(readers, resource))


def chosen_exporters(signal: _targets.Signal, argument: str) -> list[str]:
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    listed = [name.strip() for name in _targets.setting(variable).lower().split(",")]
    from_variable = list(dict.fromkeys(filter(None, listed)))
    for name in from_variable:
        _targets.check_name(signal, name, variable)
    return [name for name in from_variable or [argument.lower()] if name != "none"]


def service_resource(service_name: str) -> Resource:
    named = Resource.create({SERVICE_NAME: service_name})
    return named.merge(OTELResourceDetector().detect())


def one_process(resource: Resource) -> Resource:
    """Add an instance ID, which older SDKs lack, or workers overwrite each other's metrics."""
    return Resource({SERVICE_INSTANCE_ID: str(uuid.uuid4())}).merge(resource)
