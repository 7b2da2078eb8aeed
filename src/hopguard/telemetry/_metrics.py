"""The metrics, shared by all guards that use one meter provider."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from hopguard.telemetry import _names as names

MAX_EDGES = 1000  # label sets past this many name their agents "other"
MAX_BLOCKS = 200  # the same for pairs of a blocked or looping tool and its constraint
_HOPS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100)
_SHARES = (0.25, 0.5, 0.75, 0.9, 1)


class Metrics:
    def __init__(self, provider: MeterProvider) -> None:
        self._edges: dict[tuple[str, str, str], dict[str, str]] = {}
        self._blocks: set[tuple[str, str]] = set()
        self._last: dict[tuple[tuple[str, str], ...], float] = {}
        # logfire holds the meter and the gauge weakly, and needs them when it is configured again.
        self._meter = meter = provider.get_meter("hopguard")
        self._handoffs = meter.create_counter(names.HANDOFFS, "{handoff}", "Hops that were made.")
        self._violations = meter.create_counter(names.VIOLATIONS, "{violation}", "Broken rules.")
        self._hops = meter.create_histogram(
            names.REQUEST_HOPS,
            "{hop}",
            "Hops in one request.",
            explicit_bucket_boundaries_advisory=_HOPS,
        )
        self._used = meter.create_histogram(
            names.LIMIT_USED,
            description="The share of its nearer hop limit that one request used.",
            explicit_bucket_boundaries_advisory=_SHARES,
        )
        self._gauge = meter.create_observable_gauge(
            names.LAST_VIOLATION, [self._observe], "s", "Unix time of the last violation."
        )

    def handoff(self, guard: str, sender: str, receiver: str) -> None:
        self._handoffs.add(1, self._labels(guard, sender, receiver))

    def violation(self, guard: str, sender: str, receiver: str, facts: dict[str, str]) -> None:
        labels = {**self._labels(guard, sender, receiver), **facts}
        if "tool" in labels:
            named = labels["tool"], labels["constraint"]
            if len(self._blocks) < MAX_BLOCKS:
                self._blocks.add(named)
            elif named not in self._blocks:
                labels["tool"] = labels["constraint"] = names.OVERFLOW
        self._last[tuple(labels.items())] = time.time()
        self._violations.add(1, labels)

    def request(self, guard: str, hops: int, limit_used: float) -> None:
        labels = {"guard": guard}
        self._hops.record(hops, labels)
        self._used.record(limit_used, labels)

    def _labels(self, guard: str, sender: str, receiver: str) -> dict[str, str]:
        labels = self._edges.get((guard, sender, receiver))
        if labels is None:
            if len(self._edges) >= MAX_EDGES:
                return {"guard": guard, "sender": names.OVERFLOW, "receiver": names.OVERFLOW}
            labels = {"guard": guard, "sender": sender, "receiver": receiver}
            self._edges[guard, sender, receiver] = labels
        return labels

    def _observe(self, options: CallbackOptions) -> Iterator[Observation]:
        for labels, when in self._last.copy().items():
            yield Observation(when, dict(labels))


_by_provider: dict[int, Metrics] = {}  # by id, since logfire's provider has no hash
_lock = threading.Lock()


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)  # its holder may not exist in the child


def metrics_for(provider: MeterProvider) -> Metrics | None:
    """Return the one `Metrics` of a provider: the SDK drops a second gauge's callback."""
    # The API's own providers record nothing. Its proxy has no public name, and a gauge made on it
    # would later take the place of the one made on the real provider.
    if type(provider).__module__.startswith("opentelemetry.metrics"):
        return None
    key = id(provider)
    if key not in _by_provider:
        with _lock:
            if key not in _by_provider:
                weakref.finalize(provider, _by_provider.pop, key, None).atexit = False
                _by_provider[key] = Metrics(provider)
    return _by_provider[key]
