"""One step's span while it is open. A failure in here is logged and never raised."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, StatusCode

from hopguard.core.errors import Violation
from hopguard.telemetry import _names as names
from hopguard.telemetry._control_flow import is_failure
from hopguard.telemetry._failures import captures_content, log_failure
from hopguard.telemetry._flushing import flush_soon


class SpanHandle:
    """An open span. If a framework lent it to us, we write on it, and the framework ends it."""

    span: Span
    context: Context  # for its children; a handoff has none
    lent = False
    _flushes: object = None  # the provider that is to export it without delay

    def broke_a_rule(self, provider: object) -> None:
        """The step has a violation, so ``provider`` is flushed when the span ends."""
        self._flushes = provider

    def is_recording(self) -> bool:
        try:
            return self.span.is_recording()
        except Exception as error:
            log_failure("Recording a span", error)
            return False

    def set(self, key: str, value: Any) -> None:
        try:
            self.span.set_attribute(key, value)
        except Exception as error:
            log_failure("Recording a span", error)

    def update(self, attributes: Mapping[str, Any]) -> None:
        try:
            self.span.set_attributes(attributes)
        except Exception as error:
            log_failure("Recording a span", error)

    def end(self, error: BaseException | None = None) -> None:
        try:
            if error is not None and is_failure(error):
                self._fail(error)
            if not self.lent:
                self.span.end()
        except Exception as failure:
            log_failure("Ending a span", failure)
        if self._flushes is not None:
            flush_soon(self._flushes)

    def _fail(self, error: BaseException) -> None:
        kind = type(error).__name__
        self.span.set_attribute(names.ERROR_TYPE, kind)
        if captures_content():
            self.span.record_exception(error)
            message = str(error)
        else:
            message = error.summary if isinstance(error, Violation) else kind
        self.span.set_status(trace.Status(StatusCode.ERROR, message))


class DeferredSpan(SpanHandle):
    """A step that gets a span only if it breaks a rule. Until then its attributes wait here.

    Its ``context`` never holds that span, so nothing can hang from a span that isn't exported.
    """

    def __init__(self, context: Context, start: Callable[[int], SpanHandle | None]) -> None:
        self.span = trace.INVALID_SPAN
        self.context = context
        self._start: Callable[[int], SpanHandle | None] | None = start
        self._began = time.time_ns()
        self._attributes: dict[str, Any] = {}

    def set(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, attributes: Mapping[str, Any]) -> None:
        self._attributes.update(attributes)

    def broke_a_rule(self, provider: object) -> None:
        super().broke_a_rule(provider)
        start, self._start = self._start, None
        if start is not None and (real := start(self._began)):
            self.span, self.lent = real.span, real.lent

    def end(self, error: BaseException | None = None) -> None:
        self._start = None
        if self.span is not trace.INVALID_SPAN:
            super().update(self._attributes)
            super().end(error)
