"""Shorthand for the tests that build their own shape of app."""

import hopguard
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, RULE
from tests.frameworks.google_adk.driver import Served, driver, runner_of


def guarded(world, root, guard=None, **options):
    return Served(world, hopguard.instrument(runner_of(root, **options), guard or make_guard()))


def serve(world, root, guard=None, **options):
    return driver.run(guarded(world, root, guard, **options), REQUEST, "async")


def watched(**options):
    """Return a guard, and the list of its hops as (sender, receiver)."""
    hops = []
    return make_guard(on_handoff=lambda p: hops.append((p.sender, p.receiver)), **options), hops


def briefed(world, agent):
    counts = {(s.said_by("user").count(REQUEST), s.text.count(RULE)) for s in world.seen_by(agent)}
    return counts == {(1, 1)}
