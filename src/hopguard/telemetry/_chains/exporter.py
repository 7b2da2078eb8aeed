"""The span exporter that draws chains in the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from hopguard.telemetry._chains.chain import Chain
from hopguard.telemetry._chains.collector import Collector
from hopguard.telemetry._chains.drawing import console, counted, draw


class ChainExporter(SpanExporter):
    """Draws each request's chain when the request ends.

    Args:
        file: Where to draw. The default is standard error.
        only_violations: Leave out the requests that broke no rule.
        max_spans: How many spans to hold for requests that are still running. Past it, those of
            the request that has been quiet longest are dropped, and the next drawing says so.
    """

    def __init__(
        self, file: IO[str] | None = None, *, only_violations: bool = False, max_spans: int = 10_000
    ) -> None:
        if max_spans < 1:
            raise ValueError(f"max_spans must be at least 1, not {max_spans}")
        self._console = console(file, stderr=True)
        self._only_violations = only_violations
        self._collector = Collector(max_spans)
        self._drops_reported = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._draw(self._collector.add(spans))

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def shutdown(self) -> None:
        """Draws the requests that never ended."""
        self._draw([chain for chain in self._collector.drain() if chain.violations or chain.path])

    def _draw(self, chains: list[Chain]) -> SpanExportResult:
        try:
            for chain in chains:
                if chain.violations or not self._only_violations:
                    self._print(chain)
        except (OSError, ValueError):  # the file or the pipe is closed
            return SpanExportResult.FAILURE
        return SpanExportResult.SUCCESS

    def _print(self, chain: Chain) -> None:
        # Captured, because on a broken pipe rich's own write exits the program.
        with self._console.capture() as drawing:
            if dropped := self._collector.dropped - self._drops_reported:
                self._drops_reported += dropped
                self._console.print(
                    f"Dropped {counted(dropped, 'span')} past max_spans: steps may be missing."
                )
            self._console.print(draw(chain))
        encoding = self._console.encoding
        self._console.file.write(
            drawing.get().encode(encoding, "backslashreplace").decode(encoding)
        )
        self._console.file.flush()
