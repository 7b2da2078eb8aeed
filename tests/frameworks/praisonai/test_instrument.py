"""What `instrument` takes and refuses, and the example and the page."""

import inspect
import sys

import praisonaiagents
import pytest

import hopguard
from hopguard import ConfigurationError
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, World
from tests import pages
from tests.frameworks.praisonai.driver import LiteLLMDriver, driver

PAGE = "docs/frameworks/praisonai.md"


def test_other_objects_are_refused_and_leave_a_list_unguarded():
    world = handoff(Call("delete_records"))
    triage, billing = driver.build(world)
    for wrong in (praisonaiagents.Agent, billing.as_tool(), [triage, "billing"]):
        with pytest.raises(ConfigurationError, match="an AgentTeam or an AgentFlow"):
            hopguard.instrument(wrong, make_guard())
    triage.start(REQUEST)
    assert world.ran_names == ["delete_records"]


def test_a_second_guard_is_refused():
    triage, billing = driver.build(handoff())
    hopguard.instrument(billing, make_guard(name="first"))
    for app in (billing, triage):
        with pytest.raises(ConfigurationError, match=r"'billing' is already under .* 'first'"):
            hopguard.instrument(app, make_guard())


def test_a_second_guard_that_is_met_only_in_the_run_is_refused_there():
    world = handoff()
    triage, billing = driver.build(world)
    hopguard.instrument(triage, make_guard())
    hopguard.instrument(billing, make_guard(name="other"))
    with pytest.raises(ConfigurationError, match="'other'"):
        triage.start(REQUEST)
    assert not world.seen_by("billing")


def test_a_managed_backend_is_only_warned_of_when_observing(caplog):
    triage, billing = driver.build(handoff())
    billing.backend = object()
    assert hopguard.instrument(triage, make_guard(mode="observe")) is triage
    assert "'billing' runs on a managed" in caplog.text


def test_a_receiver_on_a_managed_backend_is_refused():
    triage, billing = driver.build(handoff())
    billing.backend = object()
    with pytest.raises(ConfigurationError, match="'billing' runs on a managed"):
        hopguard.instrument(triage, make_guard())


def test_methods_keep_their_kinds_and_signatures():
    app = hopguard.instrument(driver.team(World(Agent("triage"))), make_guard())
    assert inspect.iscoroutinefunction(app.achat)
    assert "stream" in inspect.signature(app.chat).parameters
    assert app.chat(prompt=REQUEST) == "triage is done"


def test_a_version_without_a_hook_is_refused(tmp_path):
    program = """
import hopguard, pytest
from praisonaiagents import Agent
from praisonaiagents.agent.tool_execution import ToolExecutionMixin
del ToolExecutionMixin._execute_tool_impl
with pytest.raises(hopguard.ConfigurationError) as caught:
    hopguard.instrument(Agent(instructions="Help."), hopguard.Guard(max_hops=3))
print(caught.value)
"""
    assert "has no Agent._execute_tool_impl" in pages.run([sys.executable, "-c", program], tmp_path)


def test_the_example(tmp_path):
    example = pages.ROOT / "examples/frameworks/praisonai_ping_pong.py"
    printed = pages.run([sys.executable, str(example)], tmp_path)
    assert "PingPongDetected" in printed and "after 4 model calls" in printed


def test_the_page(tmp_path):
    pages.run_page(PAGE, tmp_path)
    page = pages.read(PAGE)
    for gaps, style in ((driver.gaps, "stream"), (LiteLLMDriver.gaps, "async")):
        assert [gap for gap in gaps if gap not in page.replace("STYLE", style)] == []
