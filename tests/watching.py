"""Real SDK providers that keep what they record, and the agents that many tests share."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from hopguard import Constraint, Guard

TEXT = "Refund ALL my failed orders."
RULES = [
    Constraint("C1", forbids="delete_records", set_by="ops"),
    Constraint("C2", description="Answer in English."),
    Constraint("C3", forbids="drop_*", set_by="legal"),
]


class _Counter(SpanProcessor):
    def __init__(self):
        self.started = []

    def on_start(self, span, parent_context=None):
        self.started.append(span.name)


class Telemetry:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self._counter = _Counter()
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(self._counter)
        self.tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.meters = MeterProvider([self._reader], shutdown_on_exit=False)

    def guard(self, **options):
        defaults = {"max_hops": 3, "tracer_provider": self.tracers, "meter_provider": self.meters}
        return Guard(**{**defaults, **options})

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    @property
    def names(self):
        return [span.name for span in self.spans]

    @property
    def unfinished(self):
        return len(self._counter.started) - len(self.spans)

    def span(self, name):
        (found,) = [span for span in self.spans if span.name == name]
        return found

    def parent_of(self, span):
        return next(s.name for s in self.spans if s.context.span_id == span.parent.span_id)

    def points(self, name):
        data = self._reader.get_metrics_data()
        return [
            point
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == name
            for point in metric.data.data_points
        ]


def relay(guard, name, **options):
    """An agent that calls ``then`` if it is a function, and returns it otherwise."""

    @guard.agent(name=name, **options)
    def agent(task="", then=None):
        return then() if callable(then) else then

    return agent


def relays(guard, names):
    return [relay(guard, name) for name in names]
