"""What is flushed for a violation. tests/observability has the real servers' exits."""

import threading
from contextlib import suppress

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.trace import SpanProcessor

from hopguard import Violation
from hopguard.telemetry import _flushing
from tests.watching import TEXT, relay


class Flushed(SpanProcessor):
    def __init__(self, telemetry, then=lambda: None):
        self.threads, self._then = [], then
        telemetry.tracers.add_span_processor(self)

    def force_flush(self, timeout_millis=None):
        self.threads.append(threading.current_thread())
        self._then()
        return True


def break_a_rule(guard):
    with suppress(Violation):
        relay(guard, "stray")()


def test_a_healthy_request_flushes_nothing(telemetry):
    flushed, guard = Flushed(telemetry), telemetry.guard()
    with guard.request(TEXT):
        relay(guard, "a")()
    _flushing.finish()
    assert flushed.threads == []


def test_many_violations_share_a_flush_in_another_thread(telemetry):
    answer = threading.Event()
    flushed, guard = Flushed(telemetry, answer.wait), telemetry.guard()
    for _ in range(50):
        break_a_rule(guard)
    answer.set()
    _flushing.finish()
    assert 1 <= len(flushed.threads) <= 3
    assert not any(thread.is_alive() for thread in flushed.threads)


def test_a_reader_that_is_scraped_is_left_alone(telemetry):
    collected = []

    class Scraped(MetricReader):
        def _receive_metrics(self, metrics_data, **_):
            collected.append(metrics_data)

        def shutdown(self, **_):
            pass

    break_a_rule(telemetry.guard(meter_provider=MeterProvider([Scraped()])))
    _flushing.finish()
    assert collected == []


def test_a_flush_that_fails_is_logged(telemetry, caplog):
    Flushed(telemetry, lambda: 1 / 0)
    break_a_rule(telemetry.guard())
    _flushing.finish()
    assert "Exporting a violation failed with ZeroDivisionError" in caplog.text


def test_an_exit_gives_up_on_a_collector_that_hangs(telemetry, caplog, monkeypatch):
    monkeypatch.setattr(_flushing, "EXIT_WAIT", 0.01)
    answer = threading.Event()
    Flushed(telemetry, answer.wait)
    break_a_rule(telemetry.guard())
    _flushing.finish()
    answer.set()
    assert "alert or trace may be lost" in caplog.text
