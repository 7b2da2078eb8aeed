"""An OpenAI Agents app beside one tracer: ``app.py TRACER FIRST``. Prints its spans as JSON.

Each tracer changes the whole process, and exports here to memory.
"""

import asyncio
import json
import sys
from contextlib import suppress

import agents
from opentelemetry import trace
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import hopguard
from tests.frameworks.openai_agents.scripted import ScriptedModel, assistant_message, function_call

NOWHERE = "http://127.0.0.1:9"
exporter, reader = InMemorySpanExporter(), InMemoryMetricReader()


def instrument_with_openinference():
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    OpenAIAgentsInstrumentor().instrument()


def openinference():
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    instrument_with_openinference()


def openllmetry():
    from traceloop.sdk import Traceloop
    from traceloop.sdk.instruments import Instruments

    Traceloop.init(
        "shop",
        NOWHERE,
        exporter=exporter,
        telemetry_enabled=False,
        instruments={Instruments.OPENAI_AGENTS},
    )


def langfuse():
    """Langfuse has no instrumentation of its own for this SDK. Its filter is left as it comes."""
    from langfuse import Langfuse

    Langfuse(public_key="pk", secret_key="sk", base_url=NOWHERE, span_exporter=exporter)
    instrument_with_openinference()


def logfire():
    import logfire

    logfire.configure(
        send_to_logfire=False,
        console=False,
        additional_span_processors=[SimpleSpanProcessor(exporter)],
        metrics=logfire.MetricsOptions(additional_readers=[reader]),
    )
    logfire.instrument_openai_agents()


@agents.function_tool
def refund() -> str:
    trace.get_tracer("app").start_span("query", attributes={"gen_ai.system": "kept"}).end()
    return "Refunded."


@agents.function_tool
def wipe() -> str:
    return "Wiped."


def team(tool, loops=False):
    def calls(name):
        return [function_call(name, "{}")]

    triage = agents.Agent("triage", model=ScriptedModel(lambda *_: calls("transfer_to_billing")))
    last = calls("transfer_to_triage") if loops else [assistant_message("Done.")]
    model = ScriptedModel.of(calls(tool), last)
    triage.handoffs = [
        agents.Agent("billing", model=model, tools=[refund, wipe], handoffs=[triage])
    ]
    return triage


async def streamed(runner, agent):
    async for _ in runner.run_streamed(agent, "Refund me.").stream_events():
        pass


def scenes(runner):
    runs = {
        "healthy": runner.run(team("refund"), "Refund me."),
        "streamed": streamed(runner, team("refund")),
        "blocked": runner.run(team("wipe"), "Refund me."),
        "stopped": runner.run(team("refund", loops=True), "Refund me.", max_turns=3),
    }
    return {name: spans_of(run) for name, run in runs.items()}


def spans_of(run):
    exporter.clear()
    with suppress(hopguard.HopLimitExceeded, agents.MaxTurnsExceeded):
        asyncio.run(run)
    trace.get_tracer_provider().force_flush()
    return [
        {
            "name": span.name,
            "ours": span.instrumentation_scope.name == "hopguard",
            "id": span.context.span_id,
            "parent": span.parent and span.parent.span_id,
            "trace": span.context.trace_id,
            "attributes": dict(span.attributes),
        }
        for span in exporter.get_finished_spans()
    ]


def guarded():
    rules = [{"id": "C1", "forbids": "wipe"}]
    guard = hopguard.Guard(max_hops=1, constraints=rules, spans="handoffs")
    return hopguard.instrument(agents.Runner, guard)


def main(tracer, first):
    agents.set_trace_processors([])  # the SDK's own would post to OpenAI
    found = {}
    if first == "hopguard":
        runner = guarded()
        asyncio.run(runner.run(team("refund"), "Refund me."))
        globals()[tracer]()
    else:
        globals()[tracer]()
        found["unguarded"] = scenes(agents.Runner)
        runner = guarded()
    hopguard.telemetry.setup("shop", metrics="none")
    found["guarded"] = scenes(runner)
    if tracer == "logfire":
        found["metrics"] = reader.get_metrics_data().to_json()
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
