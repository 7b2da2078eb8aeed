"""Pydantic AI names an unnamed agent after its caller's variable. Our patches don't change that."""

import asyncio

import pytest
from pydantic_ai import Agent
from pydantic_ai.agent import WrapperAgent

from hopguard import instrument
from hopguard.adapters.pydantic_ai import ADAPTER
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Call
from tests.frameworks.pydantic_ai.driver import model, run_once
from tests.frameworks.pydantic_ai.helpers import agent, scripted, watching


class Subclass(Agent):
    def run_sync(self, *args, **kwargs):
        return super().run_sync(*args, **kwargs)


def unnamed(kind=Agent):
    return kind(model(scripted(any=[]), "any"))


def names_given():
    """Run unnamed agents in every way, and return the names that they end up with."""
    names = {}
    for style in ("sync", "async", "stream", "stream_sync", "events", "iter"):
        for kind in (Agent, Subclass, lambda model: WrapperAgent(Agent(model))):
            for infer in (True, False):
                made = unnamed(kind)
                run_once(made, "Go.", style, infer_name=infer)
                names[style, kind.__name__, infer] = made.name
    listed = [unnamed() for _ in range(3)]  # no variable holds these
    listed[0].run_sync("Go.")
    asyncio.run(listed[1].run("Go."))
    listed[2].realtime("openai:gpt-realtime")
    speaker = unnamed()
    speaker.realtime("openai:gpt-realtime")
    return names, [each.name for each in listed], speaker.name


@pytest.mark.parametrize("guard", [None, make_guard(mode="observe")], ids=["unguarded", "guarded"])
def test_agents_get_the_names_that_they_get_without_hopguard(guard):
    ADAPTER.uninstall()
    expected = names_given()
    assert expected[0]["sync", "Agent", True] == "agent"  # the variable in `run_once`
    ADAPTER.install(guard)
    try:
        assert names_given() == expected
    finally:
        ADAPTER.uninstall()


def test_a_rule_on_an_unnamed_delegate_holds():
    world, (guard, hops) = scripted(boss=[Call("ask")], any=[Call("read_records")]), watching()
    clerk = Agent(model(world, "any"), tools=[world.tools["read_records"]])
    guard.declare("clerk", tools=[])

    async def ask() -> None:
        async with clerk.run_stream_events("Go.") as events:
            async for _ in events:
                pass

    instrument(agent(world, "boss", tools=[ask]), guard).run_sync(REQUEST)
    assert ([hop.receiver for hop in hops], world.ran) == (["clerk"], [])
