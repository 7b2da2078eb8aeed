"""Single agents with a scripted model, for app shapes that the driver doesn't build."""

import pydantic_ai

from hopguard.testing.conformance import world as script
from hopguard.testing.conformance.teams import make_guard
from tests.frameworks.pydantic_ai.driver import model


def scripted(**scripts):
    return script.World(*(script.Agent(name, steps) for name, steps in scripts.items()))


def agent(world, name, **options):
    return pydantic_ai.Agent(model(world, name), name=name, **options)


def watching(**options):
    """Return a guard, and the list of the hops that it lets through."""
    hops = []
    return make_guard(on_handoff=hops.append, **options), hops


def told(world, name):
    return world.seen_by(name)[-1].said_by("tool")
