"""Interleaved timing, and the hand-written OpenTelemetry that everything is compared with."""

import statistics
import time

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

ROUNDS = 41
TOOL_ATTRIBUTES = {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.workflow.name": "support",
    "gen_ai.tool.name": "read_records",
    "gen_ai.agent.name": "billing",
    "hopguard.hop": 0,
}


class Discard(SpanExporter):
    def __init__(self):
        self.count = 0

    def export(self, spans):
        self.count += len(spans)
        return SpanExportResult.SUCCESS


def recording_provider(exporter=None):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter or Discard()))
    return provider


def read_records(table):
    return table


def hand_written_tool(tracer):
    def traced(table):
        with tracer.start_as_current_span("execute_tool read_records", attributes=TOOL_ATTRIBUTES):
            return read_records(table)

    return traced


def calls_of(tool, count=500):
    """Return the CPU seconds of one call."""
    start = time.process_time()
    for _ in range(count):
        tool("orders")
    return (time.process_time() - start) / count


def compare(ours, theirs, rounds=ROUNDS):
    """Run two timers turn about. Returns each one's median, and the median of their ratios."""
    ours(), theirs()
    pairs = [(ours(), theirs()) if n % 2 else (theirs(), ours())[::-1] for n in range(rounds)]
    medians = [statistics.median(column) for column in zip(*pairs, strict=True)]
    return *medians, statistics.median(a / b for a, b in pairs)


def show(work, result, target=None):
    ours, theirs, ratio = result
    verdict = (
        "" if target is None else f"  at most {target}: {'met' if ratio <= target else 'MISSED'}"
    )
    print(
        f"{work:<44}{ours * 1e6:>10.1f} us{theirs * 1e6:>10.1f} us{ratio:>7.2f}x{verdict}",
        flush=True,
    )
