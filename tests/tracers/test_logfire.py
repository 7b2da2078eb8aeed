"""logfire's providers are proxies, whose insides change each time that it is configured."""

import gc
import threading
from contextlib import suppress

import logfire
from opentelemetry import trace
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor

from hopguard import Guard, Violation
from tests.watching import relay

OFFLINE = {"send_to_logfire": False, "console": False}


def break_a_rule():
    with suppress(Violation):
        relay(Guard(max_hops=1), "stray")()


def test_metrics_follow_a_second_configure():
    for reader in (InMemoryMetricReader(), InMemoryMetricReader()):
        gc.collect()
        logfire.configure(**OFFLINE, metrics=logfire.MetricsOptions(additional_readers=[reader]))
        break_a_rule()
        found = reader.get_metrics_data().to_json()
        assert "hopguard.violations" in found and "hopguard.violation.last_time" in found


def test_a_flush_that_hangs_keeps_nobody_from_getting_a_tracer():
    flushing, answer, answered = threading.Event(), threading.Event(), []

    class Hanging(SpanProcessor):
        def force_flush(self, timeout_millis=None):
            flushing.set()
            answered.append(answer.wait(30))
            return True

    logfire.configure(**OFFLINE, additional_span_processors=[Hanging()])
    break_a_rule()
    assert flushing.wait(30)
    trace.get_tracer("app")
    assert answered == []
    answer.set()
