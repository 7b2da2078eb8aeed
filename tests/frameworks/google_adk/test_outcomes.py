"""How a run's end is traced, where ADK raises nothing or its caller doesn't read to the end."""

import asyncio
import gc
from contextlib import aclosing

import pytest
from google.adk.agents import LoopAgent, SequentialAgent
from google.adk.events import RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.workflow import START, Workflow
from google.genai import types

import hopguard
from hopguard.testing.conformance.outcomes import errors, outcomes
from hopguard.testing.conformance.processes import LOST, RULES, shared
from hopguard.testing.conformance.teams import handoff, make_guard, warnings_of
from hopguard.testing.conformance.world import REQUEST, Agent, Call, World
from tests.frameworks.google_adk.driver import agent_of, driver, message, runner_of

WHERE = {"user_id": "user", "session_id": "c1"}


def read(runner, given=REQUEST, until=lambda event: False, closes=True):
    async def main():
        events, stream = [], runner.run_async(new_message=message(given), **WHERE)
        async for event in stream:
            events.append(event)
            if until(event):
                break
        if closes:
            async with aclosing(stream):
                pass
        return events

    events = asyncio.run(main())
    gc.collect()
    return events


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_to_leave_at_the_final_response_is_to_finish(closes, spans):
    runner = driver.instrument(driver.team(handoff()), make_guard()).runner
    read(runner, until=lambda event: event.is_final_response(), closes=closes)
    assert outcomes(spans) == ["finished"]


@pytest.mark.parametrize(
    ("kind", "author", "outcome"),
    [
        (SequentialAgent, "a", "cancelled"),
        (SequentialAgent, "b", "finished"),
        (LoopAgent, "b", "cancelled"),
    ],
)
def test_a_steps_response_is_final_only_if_nothing_follows(kind, author, outcome, spans):
    world = World(Agent("a"), Agent("b"))
    root = kind(name="steps", sub_agents=[agent_of(world, name) for name in "ab"])
    read(hopguard.instrument(runner_of(root), make_guard()), until=lambda e: e.author == author)
    assert outcomes(spans) == [outcome]


def test_a_models_error_that_comes_as_an_event_fails_the_run(spans):
    class Refusing(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            yield LlmResponse(error_code="MALFORMED_FUNCTION_CALL")

    agent = agent_of(World(Agent("a")), "a", model=Refusing(model="a"))
    events = read(hopguard.instrument(runner_of(agent), make_guard()))
    assert (events[-1].error_code, outcomes(spans)) == ("MALFORMED_FUNCTION_CALL", ["failed"])


def test_a_workflows_request_for_input_resumes_under_another_guard(spans, caplog):
    def confirm():
        yield RequestInput(message="Go on?")

    def build(guard):
        flow = Workflow(name="flow", edges=[(START, confirm, agent_of(world, "a"))])
        return hopguard.instrument(runner_of(flow), guard)

    world, options = World(Agent("a", [Call("read_records")], ("read_records",))), shared()
    first, second = build(guard := make_guard(**options)), build(make_guard(**options))
    second.session_service = first.session_service
    with guard.request(REQUEST, constraints=RULES):
        (asked,) = [call for event in read(first) for call in event.get_function_calls()]
    reply = {"id": asked.id, "name": asked.name, "response": {"result": "yes"}}
    read(second, [types.Part(function_response=reply)])
    assert (len(world.seen), world.ran, warnings_of(caplog, LOST)) == (2, [], [])
    assert (outcomes(spans), errors(spans)) == (
        ["paused", "finished"],
        ["execute_tool read_records"],
    )
