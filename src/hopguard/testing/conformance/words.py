"""The receiver's model gets the user's words and the constraints, once."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Any

import pytest

from hopguard import Guard, filters
from hopguard.testing.conformance.cases import Cases, Spans
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import (
    CARD,
    REQUEST,
    RULE,
    Agent,
    Call,
    Delegate,
    Pass,
    Say,
    Seen,
    World,
    redacted,
)

NEXT = "Now please check my invoices."
PAYMENT = f"Refund my order to card {CARD} today."


def delegating() -> World:
    return World(Agent("boss", [Delegate("w1")], delegates_to=("w1",)), Agent("w1"))


def roles(seen: Seen) -> list[str]:
    return [role for role, _ in seen.messages if role != "system"]


def attributes_of(spans: Spans, agent: str) -> dict[str, Any]:
    (span,) = (s for s in spans.get_finished_spans() if s.name == f"invoke_agent {agent}")
    return dict(span.attributes)


def assert_briefed(world: World, agent: str, *words: str) -> None:
    assert world.seen_by(agent)
    for seen in world.seen_by(agent):
        for text in words:
            assert seen.said_by("user").count(text) == 1, seen
        assert seen.text.count(RULE) == 1, seen


class WordCases(Cases):
    def second_turn(self, style: str, guard: Guard, text: str) -> World:
        world = handoff(forgetful=True)
        world.entry.script = [Say("Shall I?"), Pass("billing")]
        app = self.driver.instrument(self.driver.team(world, stored=True), guard)
        self.driver.run(app, REQUEST, style, conversation="c1")
        self.driver.run(app, text, style, conversation="c1")
        return world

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
        world = delegating()
        serve(self.driver, world, make_guard(), style)
        assert_briefed(world, "w1", REQUEST)
        assert "Refund the last order." in world.seen_by("w1")[0].text

    def test_a_later_turn_of_a_stored_conversation_keeps_the_earlier_one(self, style: str) -> None:
        world = self.second_turn(style, make_guard(), "Yes, go ahead.")
        assert_briefed(world, "billing", REQUEST, "Yes, go ahead.")

    def test_nothing_piles_up_in_a_stored_conversation(self, style: str) -> None:
        world = handoff(Call("read_records"))
        app = self.driver.instrument(self.driver.team(world, stored=True), make_guard())
        for text in (REQUEST, "And the other one?", "Thanks, bye."):
            self.driver.run(app, text, style, conversation="c1")
        last = world.seen[-1]
        assert last.said_by("user").count(REQUEST) == 1
        assert last.text.count(RULE) == 1

    def test_a_request_that_stands_alone_brings_no_earlier_turn_unless_asked(
        self, style: str
    ) -> None:
        world = self.second_turn(style, make_guard(), NEXT)
        assert_briefed(world, "billing", NEXT)
        assert REQUEST not in world.seen_by("billing")[0].text
        assert_briefed(
            self.second_turn(style, make_guard(earlier_turns=1), NEXT), "billing", REQUEST, NEXT
        )

    def test_a_workers_prompt_does_not_grow_with_the_chat(self, style: str) -> None:
        world = delegating()
        world.entry.script = [step for _ in range(6) for step in (Delegate("w1"), Say("ok"))]
        app = self.driver.instrument(self.driver.team(world, stored=True), make_guard())
        for n in range(6):
            self.driver.run(app, f"Question {n}: where is my parcel?", style, conversation="c1")
        for n, seen in enumerate(world.seen_by("w1")):
            assert re.findall(r"Question (\d)", seen.text) == [str(n)]
        assert len(world.seen_by("w1")) == 6

    def test_the_words_are_labelled_and_joined_to_the_task(self, style: str) -> None:
        plain, world = delegating(), delegating()
        self.driver.run(self.driver.team(plain), REQUEST, style)
        serve(self.driver, world, make_guard(), style)
        (before,), (after,) = plain.seen_by("w1"), world.seen_by("w1")
        assert roles(after) == roles(before)
        said = after.said_by("user")
        assert said.index(f"The user's request:\n{REQUEST}") < said.rindex("Refund the last order.")

    def test_every_call_has_the_guards_constraints_in_its_system_prompt(self, style: str) -> None:
        world, guard = handoff(Call("read_records")), make_guard()
        with guard.request(REQUEST, constraints=[{"id": "R1", "description": "No jokes."}]):
            serve(self.driver, world, guard, style)
        assert {seen.agent for seen in world.seen} == {"triage", "billing"}
        for seen in world.seen:
            assert (seen.said_by("system").count(RULE), seen.text.count(RULE)) == (1, 1)
            assert (seen.said_by("user").count("No jokes."), seen.text.count("No jokes.")) == (1, 1)

    def test_a_prompt_starts_the_same_way_while_its_history_only_grows(self, style: str) -> None:
        def calls(guard: Guard | None) -> list[bool]:
            world = handoff(Call("read_records"))
            app = self.driver.team(world, stored=True)
            app = self.driver.instrument(app, guard) if guard else app
            for text in (REQUEST, NEXT, "Thanks, and goodbye for now."):
                self.driver.run(app, text, style, conversation="c1")
            pairs = (pair for name in world.agents for pair in pairwise(world.seen_by(name)))
            return [later.messages[: len(one.messages)] == one.messages for one, later in pairs]

        plain = calls(None)
        assert any(plain) and calls(make_guard()) == plain

    def test_withholding_delivers_only_the_constraints(self, style: str, spans: Spans) -> None:
        world, guard = delegating(), make_guard()
        guard.declare("w*", verbatim="withhold")
        serve(self.driver, world, guard, style)
        (seen,) = world.seen_by("w1")
        assert REQUEST not in seen.text and seen.text.count(RULE) == 1
        assert attributes_of(spans, "w1")["hopguard.verbatim"] == "withheld"

    def test_only_the_redacted_words_are_restored(self, style: str) -> None:
        world = delegating()
        app = self.driver.instrument(self.driver.team(world), make_guard(redact=redacted))
        self.driver.run(app, PAYMENT, style)
        assert PAYMENT in world.seen[0].text
        assert_briefed(world, "w1", redacted(PAYMENT))
        assert CARD not in world.seen_by("w1")[0].text

    @pytest.mark.parametrize("who", ["boss", "w1"])
    def test_the_apps_redaction_holds_in_a_delegation(self, style: str, who: str) -> None:
        world = delegating()
        world.agents[who].redacts = True
        self.driver.run(
            self.driver.instrument(self.driver.team(world), make_guard()), PAYMENT, style
        )
        assert_briefed(world, "w1", "Refund my order to card")
        assert CARD not in world.seen_by("w1")[0].text

    @pytest.mark.parametrize("who", ["triage", "billing"])
    def test_the_apps_redaction_holds_in_a_handoff(self, style: str, who: str) -> None:
        world = handoff(Call("read_records"), forgetful=who == "triage")
        world.agents[who].redacts = True
        self.driver.run(
            self.driver.instrument(self.driver.team(world), make_guard()), PAYMENT, style
        )
        assert_briefed(world, "billing", "Refund my order to card")
        assert all(CARD not in seen.text for seen in world.seen_by("billing"))

    def test_the_apps_redaction_holds_for_an_earlier_turn(self, style: str) -> None:
        world = delegating()
        world.entry.redacts, world.entry.script = True, [Say("Shall I?"), Delegate("w1")]
        app = self.driver.instrument(self.driver.team(world, stored=True), make_guard())
        for text in (PAYMENT, "Yes, do it."):
            self.driver.run(app, text, style, conversation="c1")
        assert_briefed(world, "w1", "Refund my order to card", "Yes, do it.")
        assert CARD not in world.seen_by("w1")[0].text

    @pytest.mark.parametrize("wanted", [False, True])
    def test_a_picture_is_restored_only_where_it_is_wanted(self, style: str, wanted: bool) -> None:
        world, guard = delegating(), make_guard()
        guard.declare("w1", attachments=wanted)
        self.driver.run_with_picture(
            self.driver.instrument(self.driver.team(world), guard), REQUEST, style
        )
        assert_briefed(world, "w1", REQUEST)
        pictures = [[role for role, _ in seen.messages].count("picture") for seen in world.seen]
        assert pictures == [1, wanted, 1]

    def test_a_history_filter_leaves_the_system_prompt(self, style: str) -> None:
        plain, world, guard = delegating(), delegating(), make_guard(constraints=[])
        self.driver.run(self.driver.team(plain), REQUEST, style)
        guard.declare("w1", history=filters.keep_last(0))
        serve(self.driver, world, guard, style)
        assert world.seen_by("w1")[0].said_by("system") == plain.seen_by("w1")[0].said_by("system")

    def test_observing_records_what_enforcing_adds(self, style: str, spans: Spans) -> None:
        enforced, observed = delegating(), delegating()
        serve(self.driver, enforced, make_guard(), style)
        spans.clear()
        serve(self.driver, observed, make_guard(mode="observe"), style)
        for name, has_words in (("boss", False), ("w1", True)):
            sent = [sum(len(s.text) for s in w.seen_by(name)) for w in (enforced, observed)]
            recorded = attributes_of(spans, name)
            assert recorded["hopguard.would_add.words"] is has_words
            # A driver may join a message's parts otherwise than we count them.
            assert recorded["hopguard.would_add.characters"] == pytest.approx(
                sent[0] - sent[1], abs=6
            )
            assert REQUEST not in str(recorded)
