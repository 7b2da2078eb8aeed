"""What the guard costs, beside hand-written OpenTelemetry. Run it with `nox -s benchmark`."""

import asyncio
import gc
import subprocess
import sys
import time
from functools import partial

import psutil
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from timing import (
    TOOL_ATTRIBUTES,
    calls_of,
    compare,
    hand_written_tool,
    read_records,
    recording_provider,
    show,
)

from hopguard import Guard, Handoff

SENTENCE = "Refund all of my failed orders, and tell me what went wrong with them. "
CONDITION = {"id": "R1", "forbids": "read_records", "when": "args.table == 'salaries'"}


def request_of(size):
    return (SENTENCE * (size // len(SENTENCE) + 1))[:size]


def rules(count):
    return [{"id": f"C{n}", "forbids": f"drop_{n}" + "*" * (n % 2)} for n in range(count)]


def make_guard(constraints=10, more=(), **providers):
    return Guard(
        name="support", max_hops=2000, constraints=[*rules(constraints), *more], **providers
    )


def guarded_tool(guard):
    tool, text = guard.tool(read_records), request_of(1000)
    agent = guard.agent(lambda task: calls_of(tool), name="billing")
    return lambda: guard.run(agent, text)


async def read_records_later(table):
    return table


async def awaits_of(tool, count=500):
    start = time.process_time()
    for _ in range(count):
        await tool("orders")
    return (time.process_time() - start) / count


def guarded_async_tool(guard):
    tool, text = guard.tool(read_records_later), request_of(1000)

    @guard.agent
    async def billing(task):
        return await awaits_of(tool)

    return lambda: asyncio.run(guard.arun(billing, text))


def hand_written_async_tool(tracer):
    async def traced(table):
        with tracer.start_as_current_span("execute_tool read_records", attributes=TOOL_ATTRIBUTES):
            return await read_records_later(table)

    return lambda: asyncio.run(awaits_of(traced))


def guarded_hops(guard, count=100, size=1000):
    """Each hop is checked, has its prompt restored, and gives an agent and a handoff span."""
    text = request_of(size)
    a = guard.agent(lambda task: Handoff("b", "a refund", "Refund the last order."), name="a")
    b = guard.agent(lambda task: Handoff("a", "not mine", "Refund the last order."), name="b")

    def timer():
        with guard.request(text):
            start = time.process_time()
            for _ in range(count // 2):
                a("Refund the last order.")
                b("Refund the last order.")
            return (time.process_time() - start) / count

    return timer


def hand_written_hops(tracer, meter, count=100):
    counter = meter.create_counter("handoffs")
    labels = {"guard": "support", "sender": "a", "receiver": "b"}
    common = {
        "gen_ai.workflow.name": "support",
        "gen_ai.agent.name": "a",
        "hopguard.hop": 1,
        "hopguard.path": " > ".join("ab" * 10),
    }
    agent = {
        **common,
        "gen_ai.operation.name": "invoke_agent",
        "hopguard.verbatim": "restored",
        "hopguard.constraints.digest": "0" * 64,
        "hopguard.model_calls": 0,
        "hopguard.tool_calls": 0,
        "hopguard.tokens": 0,
    }
    handoff = {
        **common,
        "gen_ai.operation.name": "handoff",
        "hopguard.sender": "a",
        "hopguard.receiver": "b",
        "hopguard.kind": "transfer",
        "hopguard.ping_pong": True,
    }

    def timer():
        start = time.process_time()
        for _ in range(count):
            with (
                tracer.start_as_current_span("invoke_agent a", attributes=agent),
                tracer.start_as_current_span("handoff a -> b", attributes=handoff),
            ):
                counter.add(1, labels)
        return (time.process_time() - start) / count

    return timer


def under_a_parent(tracer, timer):
    def nested():
        with tracer.start_as_current_span("parent"):
            return timer()

    return nested


def start_up(program):
    timed = f"import time; t = time.process_time(); {program}; print(time.process_time() - t)"
    return lambda: float(subprocess.check_output([sys.executable, "-c", timed]))


def memory_growth(guard):
    tool, text = guard.tool(read_records), request_of(1000)
    guard.agent(lambda task: Handoff("billing", task="Refund it."), name="triage")
    guard.agent(lambda task: tool("orders"), name="billing")
    sizes = []
    for numbers in (range(10_000), range(10_000, 100_000)):
        for n in numbers:
            guard.run("triage", f"{n} {text}")
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes


def main():
    sdk = {
        "tracer_provider": recording_provider(),
        "meter_provider": MeterProvider([InMemoryMetricReader()]),
    }
    print(f"{'':<44}{'hopguard':>13}{'baseline':>13}{'ratio':>8}")
    for label, providers, tool_target, hop_target in (("SDK", sdk, 1, 1.3), ("no SDK", {}, 0.5, 2)):
        tracer = trace.get_tracer("app", tracer_provider=providers.get("tracer_provider"))
        meter = metrics.get_meter("app", meter_provider=providers.get("meter_provider"))
        by_hand = under_a_parent(tracer, partial(calls_of, hand_written_tool(tracer)))
        show(
            f"tool call, {label}",
            compare(guarded_tool(make_guard(**providers)), by_hand),
            tool_target,
        )
        judged = guarded_tool(make_guard(more=[CONDITION], **providers))
        show(f"tool call that a condition judges, {label}", compare(judged, by_hand))
        awaited = guarded_async_tool(make_guard(**providers))
        by_hand = under_a_parent(tracer, hand_written_async_tool(tracer))
        show(f"async tool call, {label}", compare(awaited, by_hand))
        by_hand = under_a_parent(tracer, hand_written_hops(tracer, meter))
        show(f"hop, {label}", compare(guarded_hops(make_guard(**providers)), by_hand), hop_target)

    ours = start_up(f"import hopguard; hopguard.Guard(max_hops=3, constraints={rules(10)})")
    theirs = start_up(
        "from pydantic import BaseModel; import wrapt; from opentelemetry import metrics, trace"
    )
    show("import, and build a guard", compare(ours, theirs, 21), 1.3)
    long, short = (guarded_hops(make_guard(), count) for count in (1000, 100))
    show("hop in a chain of 1,000, beside 100", compare(long, short), 1.5)
    large, small = (guarded_hops(make_guard(), size=size) for size in (100_000, 10_000))
    show("hop with 100 KB, beside 10 KB", compare(large, small), 10)
    many, one = (guarded_tool(make_guard(count)) for count in (1000, 1))
    show("tool call with 1,000 constraints, beside 1", compare(many, one), 1.1)
    before, after = memory_growth(make_guard(**sdk))
    verdict = "met" if after - before <= 5 else "MISSED"
    print(f"memory: {before:.1f} MB after 10,000 requests, {after:.1f} MB after 100,000", end="")
    print(f"  within 5 MB: {verdict}")


if __name__ == "__main__":
    main()
