"""Two Google ADK agents pass a refund back and forth. Needs no key: the model is scripted."""

import logging

from google.adk.agents import Agent, RunConfig
from google.adk.agents.invocation_context import LlmCallsLimitExceededError
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types

import hopguard

logging.disable()  # ADK logs a traceback for every run that ends in an exception
calls = []


class AlwaysPasses(BaseLlm):
    model: str = "scripted"
    to: str

    async def generate_content_async(self, llm_request, stream=False):
        calls.append(self.to)
        call = types.Part.from_function_call(name="transfer_to_agent", args={"agent_name": self.to})
        yield LlmResponse(content=types.ModelContent([call]))


def serve(label, runner):
    calls.clear()
    events = runner.run(
        user_id="user",
        session_id=label,
        new_message=types.UserContent("Refund ALL my failed orders."),
        run_config=RunConfig(max_llm_calls=20),  # ADK's default is 500
    )
    try:
        list(events)
    except (LlmCallsLimitExceededError, hopguard.Violation) as error:
        print(f"{label}: {len(calls)} model calls\n  {type(error).__name__}: {error}")


billing = Agent(name="billing", model=AlwaysPasses(to="triage"))
triage = Agent(name="triage", model=AlwaysPasses(to="billing"), sub_agents=[billing])
sessions = InMemorySessionService()
runner = Runner(app_name="shop", agent=triage, session_service=sessions, auto_create_session=True)

serve("Without the guard", runner)
hopguard.instrument(runner, hopguard.Guard(max_hops=10, max_repeats=2))
serve("With the guard", runner)
