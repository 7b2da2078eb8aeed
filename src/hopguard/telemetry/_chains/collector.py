"""Turns the SDK's spans into chains as requests end, in bounded memory."""

from __future__ import annotations

import threading
from collections import ChainMap, OrderedDict
from collections.abc import Iterable
from dataclasses import replace

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from hopguard.telemetry._chains.chain import Chain, Span, SpanKey, read_step
from hopguard.telemetry._chains.forest import Forest


def read_span(span: ReadableSpan) -> Span:
    assert span.context
    scope = span.instrumentation_scope.name if span.instrumentation_scope else ""
    failed = span.status.status_code is StatusCode.ERROR
    return Span(
        trace_id=f"{span.context.trace_id:032x}",
        span_id=f"{span.context.span_id:016x}",
        parent_id=f"{span.parent.span_id:016x}" if span.parent else "",
        start=span.start_time or 0,
        end=span.end_time or 0,
        step=read_step(scope, span.attributes or {}, failed),
    )


class Collector:
    """Holds up to `max_spans` steps until their request ends, and as many links.

    A link is any other span that may connect two steps. Links have their own limit, so that an
    app's other traffic never pushes out a slow request's steps.
    """

    def __init__(self, max_spans: int) -> None:
        self.dropped = 0
        self._max_spans = max_spans
        self._lock = threading.Lock()
        self._waiting: OrderedDict[str, OrderedDict[SpanKey, Span]] = OrderedDict()
        self._count = 0
        self._links: OrderedDict[SpanKey, Span] = OrderedDict()

    def add(self, spans: Iterable[ReadableSpan]) -> list[Chain]:
        """Returns the chains that these spans complete."""
        with self._lock:
            return [chain for span in spans if (chain := self._add(read_span(span)))]

    def drain(self) -> list[Chain]:
        """Returns the steps whose request has not ended, and forgets them."""
        with self._lock:
            waiting = {key: s for spans in self._waiting.values() for key, s in spans.items()}
            self._waiting.clear()
            self._count = 0
            return Forest(waiting.values(), ChainMap(waiting, self._links)).stray_chains()

    def _add(self, span: Span) -> Chain | None:
        if span.step is None:
            self._link(span)
        elif span.step.kind == "request":
            return self._finish(span)
        elif span.step.violation == "no_request":
            return Chain(span.step.guard, span.trace_id, "", span.start, None, ((0, span.step),))
        else:
            self._hold(span)
        return None

    def _link(self, span: Span) -> None:
        self._links[span.key] = replace(span, step=None)
        if len(self._links) > self._max_spans:
            self._links.popitem(last=False)

    def _hold(self, span: Span) -> None:
        spans = self._waiting.setdefault(span.trace_id, OrderedDict())
        self._waiting.move_to_end(span.trace_id)
        self._count += span.key not in spans
        spans[span.key] = span
        if self._count > self._max_spans:
            trace_id, stalest = next(iter(self._waiting.items()))
            stalest.popitem(last=False)
            if not stalest:
                del self._waiting[trace_id]
            self._count -= 1
            self.dropped += 1

    def _finish(self, request: Span) -> Chain:
        spans = self._waiting.pop(request.trace_id, OrderedDict())
        self._count -= len(spans)
        spans[request.key] = request
        forest = Forest(spans.values(), ChainMap(spans, self._links))
        for _, span in forest.walk([request]):
            del spans[span.key]
            self._link(span)  # another guard's steps may hang below it
        if spans:
            self._waiting[request.trace_id] = spans
            self._count += len(spans)
        return forest.chain(request)
