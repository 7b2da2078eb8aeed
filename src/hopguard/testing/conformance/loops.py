"""Tool loops and budgets stop a run, healthy repetition doesn't, and rules can ask what ran."""

from __future__ import annotations

import itertools
import time
from typing import Any

import pytest

from hopguard import Budget, BudgetExceeded, ToolLoopDetected, Violation
from hopguard.testing.conformance.cases import Cases, Spans
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import (
    REQUEST,
    TOKENS,
    Action,
    Agent,
    Call,
    Delegate,
    Say,
    Turn,
    World,
)

TOOLS = ("read_records", "delete_records", "refund", "verify_identity", "fetch_url", "send_email")
READ, REFUND = Call("read_records"), Call("refund", {"amount": 5})
RIGHT, WRONG = (Call("verify_identity", {"code": code}) for code in ("right", "wrong"))
VERIFY_FIRST = {"id": "V1", "forbids": "refund", "when": "!('verify_identity' in ran)"}
NO_MAIL_AFTER_FETCH = {"id": "M1", "forbids": "send_email", "when": "'fetch_url' in started"}
LOOPS = {
    "works": (READ, 2),
    "is_blocked": (Call("delete_records"), 0),
    "fails": (WRONG, 2),
    "is_malformed": (Call("refund", {"amount": "a lot"}), None),
    "is_made_up": (Call("look_it_up"), 0),
}


def _page(number: int) -> Call:
    return Call("read_records", {"table": f"page {number}"})


HEALTHY: dict[str, list[Turn]] = {
    "paging": [_page(n) for n in range(6)],
    "batch": [[Call("refund", {"amount": n}) for n in range(50)]],
    "edit_and_test": [step for n in range(4) for step in (Call("refund", {"amount": n}), READ)],
    "poll": [Call("fetch_url")] * 6,
}


def _alone(script: Any) -> World:
    return World(Agent("clerk", script, TOOLS))


class LoopCases(Cases):
    @pytest.mark.parametrize("tool", LOOPS)
    def test_a_call_is_not_repeated_for_ever_if_it(self, style: str, tool: str) -> None:
        call, runs = LOOPS[tool]
        world = _alone(lambda seen: call)
        world.invents_tools = True
        with pytest.raises(ToolLoopDetected):
            serve(self.driver, world, make_guard(max_tool_repeats=2), style)
        assert len(world.seen) == 3
        assert runs in (None, len(world.ran))

    def test_a_tool_loop_is_corrected(self, style: str) -> None:
        world = _alone(lambda seen: Say("Three.") if "already called" in seen.text else READ)
        guard = make_guard(max_tool_repeats=2, corrections=1)
        assert serve(self.driver, world, guard, style) == "Three."
        assert len(world.ran) == 2

    def test_a_supervisor_that_orders_the_same_call_in_each_round_is_stopped(
        self, style: str
    ) -> None:
        steps: list[Action] = [READ, Say("It is read.")]
        rounds, turns = itertools.count(), itertools.cycle(steps)
        world = World(
            Agent("boss", lambda s: Delegate("w1", f"Try {next(rounds)}."), delegates_to=("w1",)),
            Agent("w1", lambda seen: next(turns), ("read_records",)),
        )
        app = self.driver.instrument(self.driver.supervisor(world), make_guard(max_tool_repeats=2))
        with pytest.raises(ToolLoopDetected):
            self.driver.run(app, REQUEST, style)
        assert len(world.ran) == 2

    @pytest.mark.parametrize("pattern", HEALTHY)
    def test_healthy_repetition_is_untouched(self, style: str, pattern: str) -> None:
        caught: list[Violation] = []
        plain, world = _alone(HEALTHY[pattern]), _alone(HEALTHY[pattern])
        expected = self.driver.run(self.driver.team(plain), REQUEST, style)
        guard = make_guard(max_tool_repeats=2, repeatable=["fetch_url"], on_violation=caught.append)
        assert serve(self.driver, world, guard, style) == expected
        assert (len(world.ran), caught) == (len(plain.ran), []) and world.ran

    def test_five_workers_may_read_the_same_config(self, style: str) -> None:
        names = tuple(f"w{n}" for n in range(5))
        world = World(
            Agent("boss", [Delegate(name, f"Do {name}.") for name in names], delegates_to=names),
            *(Agent(name, [READ], ("read_records",)) for name in names),
        )
        app = self.driver.instrument(self.driver.supervisor(world), make_guard(max_tool_repeats=2))
        assert "is done" in self.driver.run(app, REQUEST, style)
        assert len(world.ran) == 5

    @pytest.mark.parametrize(
        ("budget", "models", "tools"),
        [({"tool_calls": 2}, 3, 2), ({"model_calls": 2}, 2, 2), ({"tokens": TOKENS + 1}, 2, 1)],
        ids=["tool_calls", "model_calls", "tokens"],
    )
    def test_a_budget_stops_the_next_call(
        self, style: str, budget: dict[str, int], models: int, tools: int
    ) -> None:
        world = _alone(HEALTHY["paging"])
        with pytest.raises(BudgetExceeded, match=next(iter(budget))):
            serve(self.driver, world, make_guard(budget=Budget(**budget)), style)
        assert (len(world.seen), len(world.ran)) == (models, tools)

    def test_a_time_budget_stops_the_next_call(
        self, style: str, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        world = _alone(HEALTHY["paging"])

        class Clock:  # each tool call takes an hour
            @staticmethod
            def monotonic() -> float:
                return time.monotonic() + 3600 * len(world.ran)

        monkeypatch.setattr("hopguard.core.budget.time", Clock)
        with pytest.raises(BudgetExceeded, match="seconds"):
            serve(self.driver, world, make_guard(budget=Budget(seconds=5400)), style)
        assert (len(world.seen), len(world.ran)) == (2, 2)

    def test_calls_side_by_side_never_overspend_and_are_told_to_answer(self, style: str) -> None:
        world = _alone([[_page(n) for n in range(8)]])
        guard = make_guard(budget=Budget(tool_calls=3), corrections=1)
        assert "is done" in serve(self.driver, world, guard, style)
        assert len(world.ran) == 3
        assert "no tool calls left" in world.seen[-1].text

    def test_delegates_side_by_side_never_overspend(self, style: str) -> None:
        names = ("w1", "w2", "w3")
        world = World(
            Agent("boss", [[Delegate(name) for name in names]], delegates_to=names),
            *(Agent(name, HEALTHY["paging"], ("read_records",)) for name in names),
        )
        with pytest.raises(BudgetExceeded):
            serve(self.driver, world, make_guard(budget=Budget(model_calls=5)), style)
        assert 2 <= len(world.seen) <= 5

    def test_a_run_that_just_fits_its_budget_finishes_and_shows_its_cost(
        self, style: str, spans: Spans
    ) -> None:
        plain, world = handoff(READ), handoff(READ)
        self.driver.run(self.driver.team(plain), REQUEST, style)
        calls = len(plain.seen)
        budget = Budget(model_calls=calls, tool_calls=2, tokens=calls * TOKENS, seconds=3600)
        assert "is done" in serve(self.driver, world, make_guard(budget=budget), style)
        by_name = {span.name: span.attributes for span in spans.get_finished_spans()}
        whole, billing = by_name["invoke_workflow support"], by_name["invoke_agent billing"]
        assert (whole["hopguard.model_calls"], whole["hopguard.tokens"]) == (calls, calls * TOKENS)
        costs = [billing[f"hopguard.{name}"] for name in ("model_calls", "tool_calls", "tokens")]
        assert costs == [2, 1, 2 * TOKENS]

    @pytest.mark.parametrize(
        ("script", "refunds"),
        [([REFUND], 0), ([WRONG, REFUND], 0), ([[WRONG, REFUND]], 0), ([REFUND, RIGHT, REFUND], 1)],
        ids=["never", "failed", "failed_in_the_same_turn", "succeeded"],
    )
    def test_a_refund_waits_for_a_verification(
        self, style: str, script: list[Turn], refunds: int
    ) -> None:
        world = _alone(script)
        assert "is done" in serve(self.driver, world, make_guard(constraints=[VERIFY_FIRST]), style)
        assert world.ran_names.count("refund") == refunds

    @pytest.mark.parametrize("same_turn", [False, True])
    def test_no_mail_goes_once_a_fetch_has_started(self, style: str, same_turn: bool) -> None:
        both: list[Action] = [Call("fetch_url"), Call("send_email")]
        world = _alone([Call("send_email"), *([both] if same_turn else both)])
        serve(self.driver, world, make_guard(constraints=[NO_MAIL_AFTER_FETCH]), style)
        assert world.ran_names == ["send_email", "fetch_url"]

    def test_what_ran_and_what_was_spent_cross_a_pause(self, style: str) -> None:
        world = _alone([RIGHT, Call("fetch_url"), REFUND, Call("send_email"), READ])
        guard = make_guard(
            constraints=[VERIFY_FIRST, NO_MAIL_AFTER_FETCH], budget=Budget(tool_calls=3)
        )
        app = self.driver.team(world, stored=True, confirm=("refund",))
        with pytest.raises(BudgetExceeded):
            self.driver.run(self.driver.instrument(app, guard), REQUEST, style, "c1")
        assert "paused" in world.hooked
        assert world.ran_names == ["verify_identity", "fetch_url", "refund"]

    @pytest.mark.parametrize("inherit", [False, True])
    def test_a_delegate_inherits_its_callers_tools(self, style: str, inherit: bool) -> None:
        world = World(
            Agent("boss", [Delegate("w1")], delegates_to=("w1",)),
            Agent("w1", [READ, REFUND], ("read_records", "refund")),
        )
        guard = make_guard(inherit_tools=inherit)
        guard.declare("boss", tools=["read_records", "*w1", "delegate*", "transfer*"])
        assert "is done" in serve(self.driver, world, guard, style)
        assert world.ran_names == ["read_records", *([] if inherit else ["refund"])]
