"""Where a recorded hop's time goes, by who owns the code. Run it after `speed.py`."""

import cProfile
import pstats
from collections import Counter

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from speed import guarded_hops, make_guard
from timing import recording_provider

HOPS = 20_000
OWNERS = {
    "opentelemetry": "OpenTelemetry",
    "hopguard/core": "hopguard: ledger, checks and restoring",
    "hopguard/telemetry": "hopguard: building attributes",
    "hopguard/": "hopguard: decorator and context",
}


def main():
    meters = MeterProvider([InMemoryMetricReader()])
    hops = guarded_hops(make_guard(tracer_provider=recording_provider(), meter_provider=meters))
    profile = cProfile.Profile(builtins=False)
    profile.runcall(lambda: [hops() for _ in range(HOPS // 100)])
    seconds, calls, largest = Counter(), Counter(), 0
    for (path, _, _), (_, count, own, _, _) in pstats.Stats(profile).stats.items():
        inside = path.rpartition("site-packages/")[2]
        owner = next((name for key, name in OWNERS.items() if key in inside), "standard library")
        seconds[owner] += own
        calls[owner] += count
        if owner.startswith("hopguard"):
            largest = max(largest, own)
    for owner, spent in seconds.most_common():
        print(f"{owner:<44}{spent / seconds.total():>6.0%}{calls[owner] / HOPS:>6.0f} calls")
    print(f"hopguard's costliest function: {largest / seconds.total():.0%}")


if __name__ == "__main__":
    main()
