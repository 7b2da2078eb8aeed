"""`hopguard replay` and `report --policy` beside `report`, on one file of real spans.

python benchmarks/replay.py [--spans 100000] [--rounds 3]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from hopguard import Guard, Handoff


def record(path, spans):
    """Requests of one to three hops with a few tool calls each. Returns the number of spans."""
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(FileSpanExporter(path), max_queue_size=10**6))
    guard, chance = Guard(max_hops=99, mode="observe", tracer_provider=provider), random.Random(0)
    tools = [guard.tool(lambda order: None, name=name) for name in ("look", "refund", "mail")]
    left, made = 0, 0

    def work(task):
        nonlocal left, made
        for _ in range(calls := chance.randrange(4)):
            guard.count_model_call(tokens=chance.randrange(2000))
            chance.choice(tools)(chance.randrange(20))
        left, made = left - 1, made + calls + 2
        return Handoff(names[left], task=f"Step {left}.") if left else None

    names = ["", "billing", "orders", "search", "triage"]
    for name in names[1:]:
        guard.agent(work, name=name)
    while made < spans:
        left = chance.randint(2, 4)
        guard.run(names[left], "Refund my order.")
    provider.shutdown()
    return made


def cpu_seconds(output, *arguments):
    command = [sys.executable, "-m", "hopguard", *arguments]
    with output.open("w") as out, subprocess.Popen(command, stdout=out) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        traces, policy, output = (Path(folder, name) for name in ("traces", "policy", "output"))
        print(f"{record(traces, args.spans):,} spans, {traces.stat().st_size / 1e6:.0f} MB")
        times = {"report": [], "report --policy": [], "replay": []}
        for _ in range(args.rounds):
            times["report"].append(cpu_seconds(output, "report", traces))
            times["report --policy"].append(cpu_seconds(policy, "report", traces, "--policy"))
            # The draft has every kind of limit and stops nothing, so every step is judged.
            times["replay"].append(cpu_seconds(output, "replay", policy, traces, "--strict"))
        for name, seconds in times.items():
            ratio = min(seconds) / min(times["report"])
            print(f"{name:16} {min(seconds):5.1f} s of CPU, {ratio:.2f} times the report's")


if __name__ == "__main__":
    main()
