"""Handoffs of every kind."""

import asyncio

import pytest
from praisonaiagents.agent.handoff import TypedHandoff, parallel_handoffs
from pydantic import BaseModel

import hopguard
from hopguard import HandoffRefused, HopLimitExceeded, PingPongDetected
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, serve
from hopguard.testing.conformance.world import (
    REQUEST,
    Agent,
    Call,
    Pass,
    World,
)
from tests.frameworks.praisonai.driver import driver

both = pytest.mark.parametrize("style", ["sync", "async"])
every = pytest.mark.parametrize("style", driver.styles)
DELETER = {"script": [Call("delete_records")], "tools": ("delete_records",)}


@both
def test_a_handoff_made_in_code_is_a_delegation(style):
    world, handed = World(Agent("triage"), Agent("billing", **DELETER)), []
    triage, billing = driver.build(world)
    guard = make_guard(on_handoff=handed.append)
    hopguard.instrument(triage, guard)

    def hand_off():
        if style == "sync":
            return triage.handoff_to(billing, "Refund one.")
        return asyncio.run(triage.handoff_to_async(billing, "Refund one."))

    with guard.request(REQUEST):
        if style == "sync":
            assert hand_off().response == "billing is done"
        else:
            assert guard.agent(hand_off, name="triage")().response == "billing is done"
    assert ([(p.sender, p.receiver) for p in handed], world.ran) == ([("triage", "billing")], [])
    assert REQUEST in world.seen[0].said_by("user")
    guard.declare("billing", accepts="none")
    with pytest.raises(HandoffRefused):
        hand_off()


@both
@pytest.mark.parametrize("how", ["chat", "handoff_to"])
def test_an_agent_called_in_a_tool_is_one_delegation_and_no_progress(style, how):
    boss = Agent("boss", lambda seen: Call("read_records"), tools=("read_records",))
    world, handed = World(boss, Agent("w1")), []

    def read_records() -> str:
        """Ask a worker."""
        return worker.chat("Read.") if how == "chat" else str(app.handoff_to(worker, "Read."))

    world.tools["read_records"] = read_records
    app, worker = driver.build(world)
    hopguard.instrument(app, make_guard(max_repeats=2, on_handoff=handed.append))
    with pytest.raises(PingPongDetected):
        driver.run(app, REQUEST, style)
    assert [p.path for p in handed] == [("boss", "w1")] * 2
    assert REQUEST in world.seen_by("w1")[0].text


def test_parallel_handoffs_are_each_one_hop_from_their_sender():
    world = World(
        Agent("boss", [Call("read_records")], tools=("read_records",)),
        *(Agent(f"w{n}", **DELETER) for n in range(3)),
    )

    async def read_records() -> str:
        """Ask every worker."""
        return str(await parallel_handoffs(boss, [(worker, "Read.") for worker in workers]))

    world.tools["read_records"] = read_records
    boss, *workers = driver.build(world)
    handed = []
    hopguard.instrument(boss, make_guard(max_hops=1, on_handoff=handed.append))
    assert driver.run(boss, REQUEST, "async") == "boss is done"
    assert (sorted(p.path for p in handed), world.ran) == (
        [("boss", f"w{n}") for n in range(3)],
        [],
    )


@every
def test_one_refused_hand_back_counts_once(style):
    world, guard = handoff(Pass("triage"), passes_to=("triage",)), make_guard(max_repeats=1)
    with guard.request(REQUEST) as request:
        assert serve(driver, world, guard, style) == "triage is done"
    assert request.hops == 2
    assert "cycle" in world.seen_by("billing")[-1].said_by("tool")


def test_the_limit_is_checked_before_the_lock_that_a_real_cycle_waits_for():
    world = bouncing(driver)
    agents = driver.build(world)
    for agent in agents:
        agent.handoffs[0].config.detect_cycles = False
    with pytest.raises(HopLimitExceeded) as caught:
        hopguard.instrument(agents[0], make_guard(max_hops=2)).start(REQUEST)
    assert caught.value.path == ("triage", "billing", "triage", "billing")


@every
def test_a_veto_reaches_the_caller_and_the_handoff_is_not_made(style):
    def veto(package):
        raise LookupError("not today")

    world = handoff()
    with pytest.raises(LookupError, match="not today"):
        serve(driver, world, make_guard(before_handoff=veto), style)
    assert [seen.agent for seen in world.seen] == ["triage"]


@both
def test_violations_do_not_open_the_handoffs_circuit_breaker(style):
    world = bouncing(driver)
    app = hopguard.instrument(driver.team(world), make_guard(max_hops=1))
    for n in range(6):
        with pytest.raises(HopLimitExceeded):
            driver.run(app, f"Request {n}.", style)
    assert len(world.seen_by("billing")) == 6


def test_a_typed_handoff_is_a_delegation():
    class Order(BaseModel):
        number: int

    world, guard = World(Agent("triage"), Agent("billing", **DELETER)), make_guard()
    triage, billing = driver.build(world)
    hopguard.instrument(triage, guard)
    with guard.request(REQUEST) as request:
        assert TypedHandoff(billing, Order).execute_programmatic(triage, Order(number=7)).success
    assert (request.path, world.ran) == (("triage", "billing"), [])
    assert REQUEST in world.seen[0].text


@both
def test_an_agent_with_no_receivers_may_guess_a_tool_that_sounds_like_a_transfer(style):
    def outcome(tool):
        world = World(Agent("triage", [Call(tool)], tools=("read_records",)))
        try:
            return serve(driver, world, make_guard(), style)
        except Exception as error:
            return type(error)

    assert outcome("transfer_to_savings") == outcome("move_to_savings")
