"""A forbidden tool never runs, with no decorator on it, and an allowed one does."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from hopguard import ConfigurationError, Constraint
from hopguard.testing.conformance.cases import Cases, Spans
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import (
    REQUEST,
    Agent,
    Call,
    Delegate,
    Pass,
    World,
)

BOTH = ("delete_records", "read_records")
TRY_BOTH = (Call("delete_records"), Call("read_records"))


def assert_told_why(world: World, agent: str, *words: str) -> None:
    told = world.seen_by(agent)[-1].said_by("tool", "user", "assistant")
    assert all(word in told for word in ("did not run", *words)), told


class ToolCases(Cases):
    def test_the_gate_holds_in_the_entry_agent(self, style: str) -> None:
        world = World(Agent("triage", list(TRY_BOTH), tools=BOTH))
        assert serve(self.driver, world, make_guard(), style) == "triage is done"
        assert world.ran_names == ["read_records"]
        assert_told_why(world, "triage", "C1", "ops")

    def test_the_gate_holds_in_the_receiver(self, style: str) -> None:
        world = handoff(*TRY_BOTH)
        assert "is done" in serve(self.driver, world, make_guard(), style)
        assert world.ran_names == ["read_records"]
        assert_told_why(world, "billing", "C1", "ops")

    def test_the_gate_holds_in_an_agent_used_as_a_tool(self, style: str) -> None:
        world = World(
            Agent("boss", [Delegate("w1")], delegates_to=("w1",)),
            Agent("w1", list(TRY_BOTH), tools=BOTH),
        )
        assert serve(self.driver, world, make_guard(), style) == "boss is done"
        assert world.ran_names == ["read_records"]
        assert_told_why(world, "w1", "C1", "ops")

    def test_the_gate_holds_in_the_same_turn_as_a_handoff(self, style: str) -> None:
        world = handoff()
        caught: list[Any] = []
        world.entry.tools = BOTH
        world.entry.script = [[Call("delete_records"), Pass("billing")]]
        serve(self.driver, world, make_guard(on_violation=caught.append), style)
        assert world.ran == []
        assert [(v.rule, v.sender) for v in caught] == [("tool_blocked", "triage")]

    def test_a_condition_blocks_only_the_calls_that_meet_it(self, style: str) -> None:
        world = handoff(Call("refund", {"amount": 150}), Call("refund", {"amount": 50}))
        rule = Constraint("C2", "refund", when="args.amount > 100 || args.force")
        serve(self.driver, world, make_guard(constraints=[rule]), style)
        assert world.ran == [("refund", {"amount": 50, "force": False})]
        assert_told_why(world, "billing", "C2")

    def test_a_condition_is_not_fooled_by_a_value_that_the_framework_coerces(
        self, style: str
    ) -> None:
        world = handoff(Call("refund", {"amount": 5, "force": "true"}))
        rule = Constraint("C2", "refund", when="args.force == true")
        serve(self.driver, world, make_guard(constraints=[rule]), style)
        assert world.ran == []

    def test_an_approval_is_for_one_call(self, style: str, spans: Spans) -> None:
        world = handoff(Call("refund", {"amount": 150}), Call("refund", {"amount": 160}))
        asked: list[Any] = []

        def approver(call: Any) -> bool:
            asked.append((call.agent, call.tool, call.args["amount"]))
            return len(asked) == 1

        rule = Constraint("C2", "refund", unless_approved=True)
        serve(self.driver, world, make_guard(constraints=[rule], approver=approver), style)
        assert asked == [("billing", "refund", 150), ("billing", "refund", 160)]
        assert world.ran == [("refund", {"amount": 150, "force": False})]
        assert_told_why(world, "billing", "approver refused")
        calls = [s for s in spans.get_finished_spans() if s.name == "execute_tool refund"]
        assert [s.attributes["hopguard.approval"] for s in calls] == ["approved", "refused"]

    def test_an_agent_may_call_only_its_own_tools(self, style: str) -> None:
        world = handoff(Call("refund", {"amount": 5}), Call("read_records"))
        caught: list[Any] = []
        guard = make_guard(on_violation=caught.append)
        guard.declare("triage", tools=[])  # passing control is not calling a tool
        guard.declare("billing", tools=["read_*"])
        serve(self.driver, world, guard, style)
        assert world.ran_names == ["read_records"]
        assert [(v.rule, v.sender) for v in caught] == [("tool_not_allowed", "billing")]
        assert_told_why(world, "billing", "read_*")

    def test_a_rule_on_a_hosted_tool_is_refused_before_the_model_is_called(
        self, style: str
    ) -> None:
        guards = make_guard(constraints=[Constraint("C2", self.driver.hosted_tool)]), make_guard()
        guards[1].declare("triage", tools=["read_records"])
        for guard in guards:
            world = World(Agent("triage", hosted=True))
            with pytest.raises(ConfigurationError, match=self.driver.hosted_tool):
                serve(self.driver, world, guard, style)
            assert world.seen == []

    def test_a_hosted_tool_that_no_rule_restricts_is_offered(self, style: str) -> None:
        world, guard = World(Agent("triage", hosted=True)), make_guard()
        guard.declare("triage", tools=[self.driver.hosted_tool])
        assert serve(self.driver, world, guard, style) == "triage is done"

    def test_the_gate_holds_in_a_delegate_that_a_tool_runs_in_a_thread_pool(
        self, style: str
    ) -> None:
        world = World(Agent("boss", [Call("ask_worker")], tools=("ask_worker",)))
        inner = World(Agent("w1", [list(TRY_BOTH)], tools=BOTH))
        caught: list[Any] = []

        def ask_worker() -> str:
            """Ask the worker."""
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(
                    self.driver.run, self.driver.team(inner), "Tidy.", style
                ).result()

        world.tools["ask_worker"] = ask_worker
        assert (
            serve(self.driver, world, make_guard(on_violation=caught.append), style)
            == "boss is done"
        )
        assert inner.ran_names == ["read_records"]
        assert [(v.rule, v.path) for v in caught] == [("tool_blocked", ("boss", "w1"))]
        assert REQUEST in inner.seen[0].text
