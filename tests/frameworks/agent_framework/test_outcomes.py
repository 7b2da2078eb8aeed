"""Pauses that the conformance suite doesn't reach: from inside a tool, and a plain checkpoint."""

import asyncio

import agent_framework as af
import pytest
from agent_framework import observability
from agent_framework_orchestrations import SequentialBuilder

from hopguard.testing.conformance.outcomes import asking_first, errors, outcomes
from hopguard.testing.conformance.processes import LOST
from hopguard.testing.conformance.teams import handoff, make_guard, warnings_of
from hopguard.testing.conformance.world import REQUEST, Agent, Call, World
from tests.frameworks.agent_framework.apps import guarded, run
from tests.frameworks.agent_framework.driver import agents, driver, said_in


@pytest.mark.parametrize("decorated", [False, True], ids=["plain", "decorated"])
def test_a_tool_that_asks_for_input_is_no_error_in_our_spans(how, decorated, spans, monkeypatch):
    monkeypatch.setattr(observability.OBSERVABILITY_SETTINGS, "enable_instrumentation", False)
    world, guard = handoff(Call("refund", {"amount": 5})), make_guard()
    refund = asking_first(world, driver.ask_a_person)
    world.tools["refund"] = guard.tool(refund) if decorated else refund
    assert driver.start(driver.instrument(driver.team(world), guard), REQUEST, how, "c1")
    assert "execute_tool refund" in [span.name for span in spans.get_finished_spans()]
    assert (outcomes(spans), errors(spans)) == (["paused"], [])


def test_a_checkpoint_that_waits_for_nobody_is_no_lost_pause(how, caplog):
    def build():
        steps = list(agents(World(Agent("a"), Agent("b"))).values())
        return guarded(SequentialBuilder(participants=steps, checkpoint_storage=storage))[0]

    storage = af.InMemoryCheckpointStorage()
    run(workflow := build(), how, REQUEST)
    saved = asyncio.run(storage.list_checkpoints(workflow_name=workflow.name))
    midway = next(one for one in saved if one.iteration_count == 1)
    assert said_in(run(build(), how, checkpoint_id=midway.checkpoint_id))[-1] == "b is done"
    assert warnings_of(caplog, LOST) == []
