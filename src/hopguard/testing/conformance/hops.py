"""Healthy teams finish untouched, loops stop, and every framework gives the same spans."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import pytest

from hopguard import HandoffRefused, HopLimitExceeded, PingPongDetected, UnknownReceiver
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

WORKERS = ("w1", "w2", "w3", "w4")


def _working_in_between(passes: Any) -> Callable[[Seen], Action]:
    works = itertools.cycle([True, False])
    return lambda seen: Call("read_records") if next(works) else passes(seen)


class HopCases(Cases):
    def assert_untouched(
        self, make_world: Callable[[], World], build: Callable[[World], Any], style: str, hops: int
    ) -> None:
        plain, world = make_world(), make_world()
        caught: list[Any] = []
        expected = self.driver.run(build(plain), REQUEST, style)
        guard = make_guard(max_repeats=2, on_violation=caught.append)
        app = self.driver.instrument(build(world), guard)
        with guard.request(REQUEST) as request:
            assert self.driver.run(app, REQUEST, style) == expected
        assert "is done" in expected
        assert [s.agent for s in world.seen] == [s.agent for s in plain.seen]
        assert {s.agent for s in world.seen} == set(world.agents)
        assert (world.ran, caught, request.hops) == (plain.ran, [], hops)

    def test_a_handoff_is_untouched(self, style: str) -> None:
        self.assert_untouched(lambda: handoff(Call("read_records")), self.driver.team, style, 1)

    def test_a_hand_back_is_untouched(self, style: str) -> None:
        passes = self.driver.receivers_can_pass
        back = Pass("triage", "Yours again.") if passes else Say("Yours again.")
        self.assert_untouched(
            lambda: handoff(back, passes_to=("triage",)), self.driver.team, style, 1 + passes
        )

    def test_a_fixed_pipeline_of_five_is_untouched(self, style: str) -> None:
        def world() -> World:
            return World(*(Agent(f"step{n}") for n in range(5)))

        self.assert_untouched(world, self.driver.pipeline, style, 4)

    def test_a_supervisor_of_four_is_untouched(self, style: str) -> None:
        def world() -> World:
            visits = [Delegate(name, f"Do part {name}.") for name in WORKERS]
            return World(Agent("boss", visits, delegates_to=WORKERS), *map(Agent, WORKERS))

        self.assert_untouched(world, self.driver.supervisor, style, 4)

    def test_a_ping_pong_stops_within_five_model_calls(self, style: str) -> None:
        world = bouncing(self.driver)
        with pytest.raises(PingPongDetected) as caught:
            serve(self.driver, world, make_guard(max_hops=20, max_repeats=2), style)
        assert len(world.seen) <= 5
        assert {caught.value.sender, caught.value.receiver} == {"triage", "billing"}
        assert "'triage'" in str(caught.value) and "'billing'" in str(caught.value)

    def test_a_loop_that_varies_and_calls_tools_stops_at_the_limits(self, style: str) -> None:
        world = bouncing(self.driver, varied())
        for agent in world.agents.values():
            agent.tools, agent.script = ("read_records",), _working_in_between(agent.script)
        with pytest.raises(HopLimitExceeded) as caught:
            serve(self.driver, world, make_guard(max_total_hops=4, max_repeats=2), style)
        assert type(caught.value) is HopLimitExceeded
        assert {caught.value.sender, caught.value.receiver} == {"triage", "billing"}
        assert world.ran and len(world.seen) <= 20

    def test_a_loop_of_delegations_stops(self, style: str) -> None:
        boss = Agent("boss", lambda seen: Delegate("w1"), delegates_to=("w1",))
        world = World(boss, Agent("w1"))
        with pytest.raises(PingPongDetected) as caught:
            serve(self.driver, world, make_guard(max_repeats=2), style)
        assert (caught.value.sender, caught.value.receiver) == ("boss", "w1")
        assert len(world.seen) <= 5

    def test_a_receiver_that_does_not_exist_is_reported(self, style: str) -> None:
        world = handoff()
        world.entry.script = [Pass("shipping")]
        with pytest.raises(UnknownReceiver) as caught:
            serve(self.driver, world, make_guard(), style)
        assert (caught.value.sender, caught.value.receiver) == ("triage", "shipping")
        assert len(world.seen) == 1

    def test_a_forbidden_route_is_refused(self, style: str) -> None:
        world, guard = handoff(), make_guard()
        guard.declare("triage", hands_to=["orders"])
        with pytest.raises(HandoffRefused) as caught:
            serve(self.driver, world, guard, style)
        assert (caught.value.sender, caught.value.receiver) == ("triage", "billing")
        assert not world.seen_by("billing")

    def test_an_allowed_route_is_taken(self, style: str) -> None:
        world, guard = handoff(), make_guard()
        guard.declare("triage", hands_to=["billing"], team="desk")
        guard.declare("billing", accepts="team:desk")
        assert "is done" in serve(self.driver, world, guard, style)
        assert world.seen_by("billing")

    def test_the_spans_are_the_same_and_show_each_step_once(self, style: str, spans: Spans) -> None:
        serve(self.driver, handoff(Call("read_records")), make_guard(), style)
        steps = ("invoke_workflow", "invoke_agent", "execute_tool", "handoff")
        found = [s for s in spans.get_finished_spans() if s.name.split(" ")[0] in steps]
        assert sorted(span.name for span in found) == [
            "execute_tool read_records",
            "handoff triage -> billing",
            "invoke_agent billing",
            "invoke_agent triage",
            "invoke_workflow support",
        ]
        tool, hop, billing, triage, workflow = sorted(found, key=lambda span: span.name)
        assert len({span.context.trace_id for span in found}) == 1
        assert hop.parent.span_id == triage.context.span_id
        expected: list[tuple[Any, dict[str, Any]]] = [
            (tool, {"gen_ai.tool.name": "read_records", "gen_ai.agent.name": "billing"}),
            (hop, {"hopguard.sender": "triage", "hopguard.receiver": "billing"}),
            (hop, {"hopguard.kind": self.driver.passes_by, "hopguard.hop": 1}),
            (triage, {"gen_ai.agent.name": "triage", "hopguard.hop": 0}),
            (billing, {"gen_ai.agent.name": "billing", "hopguard.hop": 1}),
            (workflow, {"gen_ai.workflow.name": "support", "hopguard.path": "triage > billing"}),
        ]
        for span, attributes in expected:
            assert {key: span.attributes.get(key) for key in attributes} == attributes
        assert billing.attributes["hopguard.verbatim"] in ("present", "restored")
        assert len(billing.attributes["hopguard.constraints.digest"]) == 64

    def test_an_agent_used_as_a_tool_is_a_delegation(self, style: str, spans: Spans) -> None:
        world = World(Agent("boss", [Delegate("w1")], delegates_to=("w1",)), Agent("w1"))
        serve(self.driver, world, make_guard(), style)
        (hop,) = [s for s in spans.get_finished_spans() if s.name.startswith("handoff ")]
        assert (hop.name, hop.attributes["hopguard.kind"]) == ("handoff boss -> w1", "delegation")

    def test_a_stopped_loop_is_marked_in_the_trace(self, style: str, spans: Spans) -> None:
        with pytest.raises(HopLimitExceeded):
            serve(self.driver, bouncing(self.driver), make_guard(max_total_hops=3), style)
        marked = [s for s in spans.get_finished_spans() if "hopguard.violation" in s.attributes]
        assert sorted(s.name.split()[0] for s in marked) == ["handoff", "invoke_workflow"]
