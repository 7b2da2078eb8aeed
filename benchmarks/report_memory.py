"""The peak memory of `hopguard report` on a large file of JSON lines, which is deleted afterwards.

python benchmarks/report_memory.py [--megabytes 1000] [--spans handoffs] [--json]
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from hopguard import Guard, Handoff

IDS = re.compile(r'(?<=Id":")[0-9a-f]{8}')  # the start of each trace ID and span ID
REQUESTS = 100  # in the sample


def sample(path, spans):
    """Real spans, batched as a collector writes them."""
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(FileSpanExporter(path)))
    guard = Guard(max_hops=3, mode="observe", spans=spans, tracer_provider=provider)
    refund, chance = guard.tool(lambda: None, name="refund"), random.Random(0)

    @guard.agent
    def triage(task):
        return Handoff("billing")

    @guard.agent
    def billing(task):
        guard.count_model_call(tokens=chance.randrange(100_000))
        refund()

    for _ in range(REQUESTS):
        guard.run("triage", "Refund my order.")
    provider.shutdown()
    return path.read_text()


def grow(path, text, size):
    """Repeats the sample with new IDs, and returns how many requests the file then has."""
    pieces, copies = IDS.split(text), -(-size // len(text))
    with path.open("w") as file:
        for copy in range(copies):
            file.write(f"{copy * 2654435761 % 2**32:08x}".join(pieces))  # distinct, and unsorted
    return copies * REQUESTS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--spans", default="all")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        traces, output = Path(folder, "traces.jsonl"), Path(folder, "output")
        requests = grow(traces, sample(traces, args.spans), args.megabytes * 10**6)
        command = [sys.executable, "-m", "hopguard", "report", traces, *["--json"] * args.json]
        with output.open("w") as out, subprocess.Popen(command, stdout=out) as report:
            _, status, usage = os.wait4(report.pid, 0)
        assert status == 0
        if args.json:
            assert json.loads(output.read_text())["guards"][0]["healthy"] == requests
        else:
            assert f"({requests:,} finished)" in output.read_text()
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{traces.stat().st_size / 1e6:,.0f} MB, {requests:,} requests: peak memory "
            f"{peak / 1e6:.0f} MB, {usage.ru_utime + usage.ru_stime:.0f} s of CPU"
        )


if __name__ == "__main__":
    main()
