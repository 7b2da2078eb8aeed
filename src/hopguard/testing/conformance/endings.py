"""A slip is corrected, a stop ends in an answer, and the conversation goes on afterwards."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pytest

from hopguard import Budget, HopLimitExceeded, PingPongDetected, UnknownReceiver, Violation
from hopguard.testing.conformance.cases import Cases, Spans
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, serve, varied
from hopguard.testing.conformance.world import (
    REQUEST,
    Action,
    Agent,
    Call,
    Delegate,
    Pass,
    Say,
    Seen,
    World,
)

SORRY = "Let me get a colleague."
NEXT_TURN = "And what are your opening hours?"


def _obedient(script: Any) -> Callable[[Seen], Action]:
    """A delegate that is told to answer makes its caller answer too."""

    def act(seen: Seen) -> Action:
        told = any(words in seen.text for words in ("Answer the user now", "All I have."))
        return Say("All I have.") if told else script(seen)

    return act


def _outcomes(caught: list[Violation]) -> list[tuple[str, str]]:
    return [(violation.rule, violation.outcome) for violation in caught]


class EndingCases(Cases):
    def test_a_wrong_name_is_corrected(self, style: str, spans: Spans) -> None:
        caught: list[Violation] = []
        world = handoff()
        world.entry.script = [Pass("biling"), Pass("billing")]
        guard = make_guard(corrections=2, on_violation=caught.append)
        with guard.request(REQUEST) as request:
            assert "is done" in serve(self.driver, world, guard, style)
        assert "You may hand to billing" in world.seen[1].text
        assert [seen.agent for seen in world.seen[:3]] == ["triage", "triage", "billing"]
        assert (_outcomes(caught), request.hops) == ([("unknown_receiver", "corrected")], 1)
        marks = {span.attributes.get("hopguard.outcome") for span in spans.get_finished_spans()}
        assert marks == {None, "corrected"}

    def test_an_agent_that_hands_to_itself_is_told_so(self, style: str) -> None:
        world = handoff()
        world.entry.script = [Pass("triage"), Pass("billing")]
        assert "is done" in serve(self.driver, world, make_guard(corrections=1), style)
        assert "can't hand off to yourself. You may hand to billing" in world.seen[1].text

    def test_a_refused_route_is_corrected_and_its_receiver_never_runs(self, style: str) -> None:
        world = World(
            Agent("triage", [Pass("billing"), Pass("orders")], passes_to=("billing", "orders")),
            Agent("billing"),
            Agent("orders"),
        )
        guard = make_guard(corrections=1)
        guard.declare("triage", hands_to=["orders"])
        assert "is done" in serve(self.driver, world, guard, style)
        assert "You may hand to orders," in world.seen[1].text
        assert world.seen_by("orders") and not world.seen_by("billing")

    def test_a_ping_pong_is_told_to_answer(self, style: str) -> None:
        caught: list[Violation] = []
        world = bouncing(self.driver)
        for agent in world.agents.values():
            agent.script = _obedient(agent.script)
        guard = make_guard(max_hops=20, max_repeats=2, corrections=2, on_violation=caught.append)
        assert serve(self.driver, world, guard, style) == "All I have."
        assert _outcomes(caught) == [("ping_pong", "corrected")]

    def test_a_loop_of_delegations_is_told_to_answer(self, style: str) -> None:
        boss = Agent("boss", _obedient(lambda seen: Delegate("w1")), delegates_to=("w1",))
        world = World(boss, Agent("w1"))
        guard = make_guard(max_repeats=2, corrections=1)
        assert serve(self.driver, world, guard, style) == "All I have."
        assert len(world.seen_by("w1")) == 2

    def test_a_model_that_ignores_its_corrections_is_stopped(self, style: str) -> None:
        caught: list[Violation] = []
        world = handoff()
        world.entry.script = lambda seen: Pass("biling")
        guard = make_guard(corrections=2, fallback_message=SORRY, on_violation=caught.append)
        with pytest.raises(UnknownReceiver):  # no last answer covers this rule
            serve(self.driver, world, guard, style)
        assert [v.outcome for v in caught] == ["corrected", "corrected", "stopped"]
        assert len(world.seen) == 3

    def test_refusals_in_one_turn_spend_one_correction(self, style: str) -> None:
        world = handoff()
        world.entry.script = [[Pass("biling"), Pass("bills")], Pass("billing")]
        assert "is done" in serve(self.driver, world, make_guard(corrections=1), style)
        assert world.seen_by("billing")

    def test_a_stopped_run_ends_in_the_last_answer(self, style: str) -> None:
        caught: list[Violation] = []
        world = bouncing(self.driver, varied())
        guard = make_guard(
            max_total_hops=2, corrections=1, fallback_message=SORRY, on_violation=caught.append
        )
        with guard.request(REQUEST):
            assert serve(self.driver, world, guard, style) == SORRY
        assert [v.outcome for v in caught] == ["corrected", "fallback"]
        assert len(world.seen) <= 6
        if style in self.driver.streams:
            shown = "".join(world.shown)
            assert shown.count(SORRY) == 1 and shown.endswith(SORRY)

    def test_only_the_outermost_run_gives_the_last_answer(self, style: str) -> None:
        world = World(
            Agent("boss", [Delegate("w1"), Call("send_email")], ("send_email",), (), ("w1",)),
            Agent("w1", lambda seen: Call("read_records"), ("read_records",)),
        )
        asked: list[str] = []

        def message(violation: Violation) -> str:
            asked.append(violation.rule)
            return SORRY

        guard = make_guard(max_tool_repeats=2, fallback_message=message)
        assert serve(self.driver, world, guard, style) == SORRY
        assert (asked, world.ran_names) == (["tool_loop"], ["read_records"] * 2)
        assert len(world.seen_by("boss")) == 1
        if style in self.driver.streams:
            assert "".join(world.shown).count(SORRY) == 1

    def test_no_later_step_of_a_pipeline_runs_after_the_last_answer(self, style: str) -> None:
        world = World(
            Agent("step0", lambda seen: Call("read_records"), ("read_records",)),
            Agent("step1", [Call("send_email")], ("send_email",)),
        )
        guard = make_guard(max_tool_repeats=2, fallback_message=SORRY)
        app = self.driver.instrument(self.driver.pipeline(world), guard)
        assert self.driver.run(app, REQUEST, style) == SORRY
        assert not world.seen_by("step1")

    def test_a_spent_model_budget_ends_in_the_last_answer(self, style: str) -> None:
        world = handoff(Call("read_records"))
        guard = make_guard(budget=Budget(model_calls=2), corrections=2, fallback_message=SORRY)
        assert serve(self.driver, world, guard, style) == SORRY
        assert len(world.seen) == 2

    def test_a_healthy_run_never_gets_the_last_answer(self, style: str) -> None:
        world = handoff(Call("read_records"))
        guard = make_guard(corrections=2, fallback_message=SORRY, max_tool_repeats=1)
        assert "is done" in serve(self.driver, world, guard, style)
        assert SORRY not in "".join(world.shown)

    def test_a_stop_keeps_the_last_text(self, style: str) -> None:
        boss = Agent("boss", lambda seen: Delegate("w1"), delegates_to=("w1",))
        world = World(boss, Agent("w1", lambda seen: Say("I found order 17.")))
        with pytest.raises(PingPongDetected) as caught:
            serve(self.driver, world, make_guard(max_repeats=2), style)
        assert caught.value.partial == "I found order 17."

    def test_observing_corrects_nothing_and_gives_no_last_answer(self, style: str) -> None:
        caught: list[Violation] = []
        world = handoff(*[Call("read_records")] * 3)
        guard = make_guard(
            mode="observe",
            max_tool_repeats=1,
            budget=Budget(model_calls=1),
            corrections=2,
            fallback_message=SORRY,
            on_violation=caught.append,
        )
        assert "is done" in serve(self.driver, world, guard, style)
        assert sorted(_outcomes(caught)) == [("budget", "observed"), ("tool_loop", "observed")]
        assert len(world.ran) == 3

    @pytest.mark.parametrize("ending", ["stop", "correction", "last_answer"])
    @pytest.mark.parametrize("loop", ["handoff", "tool"])
    def test_the_next_turn_works_after(self, style: str, ending: str, loop: str) -> None:
        """Triage refunds, and then keeps making a step that is refused."""
        refused = Pass("billing") if loop == "handoff" else Call("read_records")
        steps = itertools.chain([Call("refund", {"amount": 5})], itertools.repeat(refused))

        def triage(seen: Seen) -> Action:
            if NEXT_TURN in seen.said_by("user"):
                return Say("Nine to five.")
            return Say("All I have.") if "answer the user" in seen.text.lower() else next(steps)

        world = World(
            Agent("triage", triage, ("refund", "read_records"), ("billing",)),
            Agent("billing", lambda seen: Call("send_email"), ("send_email",)),
        )
        guard = make_guard(
            max_hops=0,
            max_tool_repeats=2,
            corrections=int(ending == "correction"),
            fallback_message=SORRY if ending == "last_answer" else None,
        )
        app = self.driver.instrument(self.driver.team(world, stored=True), guard)
        with pytest.raises(Violation) if ending == "stop" else nullcontext():
            answer = self.driver.run(app, REQUEST, style, "c1")
            assert answer == (SORRY if ending == "last_answer" else "All I have.")
        calls, results = self.driver.stored_calls(app, "c1")
        assert sorted(calls) == sorted(results)
        assert self.driver.run(app, NEXT_TURN, style, "c1") == "Nine to five."
        assert not world.seen_by("billing") and world.ran_names.count("refund") == 1
        if self.driver.stores_tool_calls:
            assert calls and "refunded" in world.seen[-1].said_by("tool")
        if ending == "last_answer":
            last = world.seen[-1]  # a framework that stores no calls may paste its history in
            said = last.said_by("assistant") if self.driver.stores_tool_calls else last.text
            assert said.count(SORRY) == 1

    def test_corrections_are_counted_across_a_pause(self, style: str) -> None:
        world = handoff()
        world.entry.tools = ("refund",)
        world.entry.script = [Pass("billing"), Call("refund", {"amount": 5}), Pass("billing")]
        with pytest.raises(HopLimitExceeded):
            guard = make_guard(max_hops=0, corrections=1)
            app = self.driver.team(world, stored=True, confirm=("refund",))
            self.driver.run(self.driver.instrument(app, guard), REQUEST, style, "c1")
        assert "paused" in world.hooked and world.ran_names == ["refund"]
