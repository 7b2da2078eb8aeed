"""Failures that PraisonAI swallows, and arguments that it converts."""

import pytest

import hopguard
from hopguard.testing.conformance.outcomes import ProviderDown, errors, outcomes
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, Say, World
from tests.frameworks.praisonai.driver import driver


def test_a_receivers_failure_changes_no_result_and_is_not_its_senders(spans):
    def down(seen):
        raise ProviderDown

    world = handoff()
    world.agents["billing"].script = down
    assert hopguard.instrument(driver.team(world), make_guard()).start(REQUEST) == "triage is done"
    assert errors(spans) == ["invoke_workflow support"]


def test_a_receiver_that_succeeds_when_asked_again_is_no_failure(spans):
    def flaky(seen):
        if "Again." not in seen.text:
            raise ProviderDown
        return Say("Done.")

    boss = Agent("boss", [Delegate("w1"), Delegate("w1", "Again.")], delegates_to=("w1",))
    world = World(boss, Agent("w1", flaky))
    hopguard.instrument(driver.team(world), make_guard()).start(REQUEST)
    assert len(world.seen_by("w1")) > 1
    assert outcomes(spans) == ["finished"]


@pytest.mark.parametrize(
    ("style", "amount", "paid"),
    [
        ("sync", "50", [50]),
        ("sync", 50.0, [50]),
        ("sync", "500", []),
        ("stream", "50", [50]),
        ("async", 50.0, [50]),
        ("async", "50", []),  # the tool would get the string
    ],
)
def test_a_condition_sees_an_argument_as_the_tool_gets_it(style, amount, paid):
    got = []

    def refund(amount: int) -> str:
        """Refund an amount."""
        got.append(amount)
        return "refunded"

    world = World(Agent("billing", [Call("refund", {"amount": amount})], tools=("refund",)))
    world.tools["refund"] = refund
    guard = make_guard(constraints=[{"id": "R", "forbids": "refund", "when": "args.amount > 100"}])
    driver.run(hopguard.instrument(driver.team(world), guard), REQUEST, style)
    assert got == paid
