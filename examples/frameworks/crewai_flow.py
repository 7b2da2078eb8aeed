"""A CrewAI Flow sends a draft between two crews, and its critic never approves. Needs no key.

In a clone: pip install ".[crewai]"
"""

import logging
import os

# Switches off CrewAI's own uploads. It reads these as it loads.
os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true", CREWAI_DISABLE_VERSION_CHECK="true", CREWAI_TESTING="true"
)

from crewai import Agent, BaseLLM, Crew, Task
from crewai.flow import Flow, listen, router, start

import hopguard

logging.getLogger("crewai").setLevel(logging.CRITICAL)  # it warns of a model it doesn't know
model_calls = []


class Scripted(BaseLLM):
    says: str

    def call(self, messages, **_):
        model_calls.append(self.says)
        return f"Final Answer: {self.says}"


def crew(role, description, says):
    llm = Scripted(model="scripted", says=says)
    agent = Agent(role=role, goal="Help.", backstory="You help.", llm=llm)
    task = Task(description=description, expected_output="A text.", agent=agent)
    return Crew(agents=[agent], tasks=[task])


class Article(Flow):
    @start("rejected")
    def write(self):
        writers = crew("writer", "Write about {topic}.", says="The moon pulls the sea.")
        return writers.kickoff({"topic": self.state["topic"]}).raw

    @listen(write)
    def review(self, draft):
        return (
            crew("critic", "Review this: {draft}", says="Too dull.").kickoff({"draft": draft}).raw
        )

    @router(review)
    def decide(self, verdict):
        return "approved" if verdict == "Good." else "rejected"


# The guard. It covers every crew that the Flow kicks off.
flow = hopguard.instrument(Article(suppress_flow_events=True), hopguard.Guard(max_hops=4))

try:
    flow.kickoff({"topic": "tides"})
except hopguard.HopLimitExceeded as error:
    print(f"Stopped after {len(model_calls)} model calls: {' > '.join(error.path)}")
