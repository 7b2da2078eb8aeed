"""Teams, flows and the app's own loops."""

import asyncio

import pytest
from praisonaiagents import AgentFlow, AgentTeam, Task, parallel, repeat

import hopguard
from hopguard import HopLimitExceeded
from hopguard.testing.conformance.teams import bouncing, make_guard
from hopguard.testing.conformance.world import (
    REQUEST,
    RULE,
    Agent,
    Call,
    Say,
    World,
)
from tests.frameworks.praisonai.driver import driver

both = pytest.mark.parametrize("style", ["sync", "async"])
DELETER = {"script": [Call("delete_records")], "tools": ("delete_records",)}


@both
@pytest.mark.parametrize("given", ["team", "agents"])
def test_a_teams_tasks_are_fixed_steps_of_one_request(style, given):
    world, handed = World(Agent("a"), Agent("b"), Agent("c", **DELETER)), []
    agents = driver.build(world)
    tasks = [Task(description=f"Do part {agent.name}.", agent=agent) for agent in agents]
    team = AgentTeam(agents=agents, tasks=tasks)
    guard = make_guard(max_hops=1, on_handoff=handed.append)
    hopguard.instrument(team if given == "team" else agents, guard)
    answer = team.start(REQUEST) if style == "sync" else asyncio.run(team.astart(REQUEST))
    assert "c is done" in str(answer)
    assert [(p.path, p.request) for p in handed] == [
        (("a", "b"), REQUEST),
        (("a", "b", "c"), REQUEST),
    ]
    assert REQUEST in world.seen[-1].text and RULE in world.seen[-1].text and not world.ran


@both
@pytest.mark.parametrize("kind", [AgentTeam, AgentFlow])
def test_a_violation_stops_a_team_which_then_works_again(style, kind):
    world = bouncing(driver)
    agents = driver.build(world)
    app = AgentTeam(agents=agents) if kind is AgentTeam else AgentFlow(steps=agents)
    hopguard.instrument(app, make_guard(max_hops=1))

    def start():
        return app.start(REQUEST) if style == "sync" else asyncio.run(app.astart(REQUEST))

    with pytest.raises(HopLimitExceeded):
        start()
    assert len(world.seen) == 2
    for agent in world.agents.values():
        agent.script = lambda seen: Say("all is done")
    assert "all is done" in str(start())
    assert [seen.agent for seen in world.seen[2:]] == ["triage", "billing"]


def test_parallel_and_repeated_steps_of_a_flow_are_gated_and_within_one_hop():
    world = World(Agent("a"), Agent("b", **DELETER), Agent("c", **DELETER), Agent("d"))
    a, b, c, d = driver.build(world)
    flow = AgentFlow(steps=[a, parallel([b, c]), repeat(d, max_iterations=3)])
    guard = make_guard(max_hops=1, max_repeats=1)
    with guard.request(REQUEST) as request:
        hopguard.instrument(flow, guard).run(REQUEST)
    assert (request.hops, len(world.seen_by("d")), world.ran) == (3, 3, [])
    assert sorted(violation.sender for violation in request.violations) == ["b", "c"]


def test_the_apps_own_loop_over_agents_makes_transfers():
    guard = make_guard(max_hops=2)
    a, b = hopguard.instrument(driver.build(World(Agent("a"), Agent("b"))), guard)
    with pytest.raises(HopLimitExceeded) as caught, guard.request(REQUEST):
        for agent in (a, b, a, b):
            agent.chat("Your turn.")
    assert caught.value.path == ("a", "b", "a", "b")


def test_a_request_that_a_flows_step_opens_has_its_own_constraints():
    world, guard = World(Agent("a", [Call("read_records")], tools=("read_records",))), make_guard()
    (agent,) = driver.build(world)

    def step(context):
        with guard.request("Only look.", constraints=[{"id": "R", "forbids": "read_*"}]):
            return agent.chat("Only look.")

    hopguard.instrument(AgentFlow(steps=[step]), guard).run(REQUEST)
    assert world.ran == [] and "did not run" in world.seen[-1].said_by("tool")
