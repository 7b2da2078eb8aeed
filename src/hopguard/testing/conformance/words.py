"""The receiver's model gets the user's words and the constraints, once."""

from __future__ import annotations

from hopguard import filters
from hopguard.testing.conformance.cases import Cases
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import (
    REQUEST,
    RULE,
    Agent,
    Call,
    Delegate,
    Pass,
    Say,
    World,
)


def assert_briefed(world: World, agent: str, *words: str) -> None:
    assert world.seen_by(agent)
    for seen in world.seen_by(agent):
        for text in words:
            assert seen.said_by("user").count(text) == 1, seen
        assert seen.text.count(RULE) == 1, seen


class WordCases(Cases):
    def test_the_receiver_gets_them_at_each_model_call(self, style: str) -> None:
        world = handoff(Call("read_records"), Call("read_records", {"table": "users"}))
        serve(self.driver, world, make_guard(), style)
        assert len(world.seen_by("billing")) == 3
        assert_briefed(world, "billing", REQUEST)

    def test_they_are_restored_where_the_framework_dropped_them(self, style: str) -> None:
        plain, world = (handoff(Call("read_records"), forgetful=True) for _ in range(2))
        self.driver.run(self.driver.team(plain), REQUEST, style)
        assert all(REQUEST not in seen.text for seen in plain.seen_by("billing"))
        serve(self.driver, world, make_guard(), style)
        assert_briefed(world, "billing", REQUEST)

    def test_they_are_restored_after_the_guards_own_history_filter(self, style: str) -> None:
        world, guard = handoff(Call("read_records")), make_guard()
        guard.declare("billing", history=filters.keep_last(0))
        serve(self.driver, world, guard, style)
        assert_briefed(world, "billing", REQUEST)
        first, second = world.seen_by("billing")
        assert "Refund the last order." not in first.text
        assert "3 rows" in second.text

    def test_an_agent_used_as_a_tool_gets_them(self, style: str) -> None:
        world = World(Agent("boss", [Delegate("w1")], delegates_to=("w1",)), Agent("w1"))
        serve(self.driver, world, make_guard(), style)
        assert_briefed(world, "w1", REQUEST)
        assert "Refund the last order." in world.seen_by("w1")[0].text

    def test_a_later_turn_of_a_stored_conversation_keeps_the_earlier_one(self, style: str) -> None:
        world = handoff(forgetful=True)
        world.entry.script = [Say("Shall I?"), Pass("billing")]
        app = self.driver.instrument(self.driver.team(world, stored=True), make_guard())
        self.driver.run(app, REQUEST, style, conversation="c1")
        self.driver.run(app, "Yes, go ahead.", style, conversation="c1")
        assert_briefed(world, "billing", REQUEST, "Yes, go ahead.")

    def test_nothing_piles_up_in_a_stored_conversation(self, style: str) -> None:
        world = handoff(Call("read_records"))
        app = self.driver.instrument(self.driver.team(world, stored=True), make_guard())
        for text in (REQUEST, "And the other one?", "Thanks, bye."):
            self.driver.run(app, text, style, conversation="c1")
        last = world.seen[-1]
        assert last.said_by("user").count(REQUEST) == 1
        assert last.text.count(RULE) <= 1
