"""A CrewAI agent delegates one task again and again. The model is scripted, so it needs no key."""

import logging
import os
import sys

# Switches off CrewAI's own uploads. It reads these as it loads.
os.environ.update(CREWAI_DISABLE_TELEMETRY="true", CREWAI_TESTING="true")

from crewai import Agent, BaseLLM, Crew, Task
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import hopguard

logging.getLogger("crewai").setLevel(logging.CRITICAL)  # it warns of a model it doesn't know


class Scripted(BaseLLM):
    says: str

    def call(self, messages, **_):
        return self.says


def agent(role, says, **options):
    llm = Scripted(model="scripted", says=says)
    return Agent(role=role, goal="Help.", backstory="You help.", llm=llm, **options)


DELEGATE = """Action: delegate_work_to_coworker
Action Input: {"coworker": "billing", "task": "Explain the fee.", "context": ""}"""

triage = agent("triage", DELEGATE, allow_delegation=True)
billing = agent("billing", "Final Answer: Not mine. Ask triage.")
task = Task(description="{question}", expected_output="An answer.", agent=triage)
crew = Crew(agents=[triage, billing], tasks=[task])

# The guard.
crew = hopguard.instrument(crew, hopguard.Guard(name="support", max_hops=3, max_repeats=2))

# Draws each chain in the terminal.
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(hopguard.telemetry.ChainExporter(file=sys.stdout)))
trace.set_tracer_provider(provider)

try:
    crew.kickoff({"question": "Why was I charged a late fee?"})
except hopguard.PingPongDetected as error:
    print(error)
