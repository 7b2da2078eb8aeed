"""Two OpenAI Agents SDK agents bounce one task. The model is scripted, so it needs no key."""

import sys

from agents import Agent, Runner, set_tracing_disabled
from agents.testing import ScriptedModel, function_call
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import hopguard

set_tracing_disabled(True)  # the SDK's own upload to OpenAI


def always_hands_to(name):
    calls = ([function_call(f"transfer_to_{name}", "{}", call_id=f"{name}-{n}")] for n in range(10))
    return ScriptedModel(calls)


triage = Agent("triage", model=always_hands_to("billing"))
billing = Agent("billing", model=always_hands_to("triage"), handoffs=[triage])
triage.handoffs.append(billing)

# The guard.
Runner = hopguard.instrument(Runner, hopguard.Guard(name="support", max_hops=3))

# Draws each chain in the terminal.
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(hopguard.telemetry.ChainExporter(sys.stdout)))
trace.set_tracer_provider(provider)

try:
    Runner.run_sync(triage, "Why was I charged a late fee?")
except hopguard.HopLimitExceeded as error:
    print(error)
