"""Observe mode, concurrency, later turns, pauses, the app's own hooks, and copies."""

from __future__ import annotations

import re
from typing import Any

import pytest

import hopguard
from hopguard import Constraint, HopLimitExceeded
from hopguard.testing.conformance.cases import Cases, Spans
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, passes_once, serve
from hopguard.testing.conformance.world import REQUEST, Action, Agent, Call, Pass, Say, Seen, World


def many_times(tools: tuple[str, ...] = (), budget: int = 400) -> World:
    def billing(seen: Seen) -> Action:
        if tools and "did not run" not in seen.text and "deleted" not in seen.text:
            return Call(tools[0])
        return Say("billing is done")

    return World(
        Agent("triage", passes_once("billing"), passes_to=("billing",)),
        Agent("billing", billing, tools=tools),
        budget=budget,
    )


class LifecycleCases(Cases):
    def test_observe_mode_changes_nothing(self, style: str) -> None:
        plain, world = (handoff(Call("delete_records"), forgetful=True) for _ in range(2))
        expected = self.driver.run(self.driver.team(plain), REQUEST, style)
        caught: list[Any] = []
        guard = make_guard(max_hops=0, mode="observe", on_violation=caught.append)
        assert serve(self.driver, world, guard, style) == expected
        assert world.seen == plain.seen
        assert world.ran_names == ["delete_records"]
        assert [violation.rule for violation in caught] == ["hop_limit", "tool_blocked"]

    def test_fifty_concurrent_requests_share_nothing(self, style: str) -> None:
        world = many_times()
        handed: list[Any] = []
        guard = make_guard(max_hops=1, max_total_hops=1, on_handoff=handed.append)
        app = self.driver.instrument(self.driver.team(world), guard)
        texts = [f"Refund user-{n:02}." for n in range(50)]
        assert all("is done" in answer for answer in self.driver.run_many(app, texts, style))
        assert sorted((p.request, p.earlier) for p in handed) == [(text, ()) for text in texts]
        users = [set(re.findall(r"user-\d\d", seen.text)) for seen in world.seen_by("billing")]
        assert sorted(map(sorted, users)) == [[f"user-{n:02}"] for n in range(50)]

    def test_the_next_turn_has_a_new_budget(self, style: str) -> None:
        world = handoff(passes_to=("triage",))
        handed: list[Any] = []
        guard = make_guard(max_hops=1, max_total_hops=1, on_handoff=handed.append)
        app = self.driver.instrument(self.driver.team(world, stored=True), guard)
        self.driver.run(app, REQUEST, style, conversation="c1")
        # Whoever has the conversation now passes it to the other.
        pending = [True]
        for name, other in (("triage", "billing"), ("billing", "triage")):
            world.agents[name].script = lambda seen, other=other: (
                Pass(other) if pending and pending.pop() else Say("all is done")
            )
        self.driver.run(app, "One more thing.", style, conversation="c1")
        assert [(p.request, p.hop) for p in handed] == [(REQUEST, 1), ("One more thing.", 1)]

    def test_a_pause_for_approval_is_no_hop(self, style: str) -> None:
        world = handoff(Call("refund", {"amount": 5}), Call("delete_records"))
        handed: list[Any] = []
        guard = make_guard(max_hops=1, max_total_hops=1, on_handoff=handed.append)
        assert "is done" in serve(self.driver, world, guard, style, confirm=("refund",))
        assert "paused" in world.hooked
        assert (world.ran_names, len(handed)) == (["refund"], 1)
        assert world.seen_by("billing")[-1].said_by("user").count(REQUEST) == 1

    def test_the_app_still_works_after_a_violation(self, style: str) -> None:
        world = bouncing(self.driver)
        app = self.driver.instrument(self.driver.team(world), make_guard(max_total_hops=3))
        with pytest.raises(HopLimitExceeded):
            self.driver.run(app, REQUEST, style)
        for agent in world.agents.values():
            agent.script = lambda seen: Say("all is done")
        assert self.driver.run(app, "Hello again.", style) == "all is done"

    def test_the_apps_own_hooks_still_run(self, style: str) -> None:
        plain, world = handoff(Call("read_records")), handoff(Call("read_records"))
        self.driver.run(self.driver.team(plain, hooks=True), REQUEST, style)
        serve(self.driver, world, make_guard(), style, hooks=True)
        assert {"model", "tool"} <= set(plain.hooked)
        assert world.hooked == plain.hooked

    def test_nothing_is_counted_twice(self, style: str, spans: Spans) -> None:
        world = handoff(Call("refund", {"amount": 5}))
        asked: list[Any] = []
        handed: list[Any] = []

        def approver(call: Any) -> bool:
            asked.append(call)
            return True

        guard = make_guard(
            max_hops=1,
            constraints=[Constraint("C2", "refund", unless_approved=True)],
            approver=approver,
            on_handoff=handed.append,
        )
        world.tools["refund"] = guard.tool(world.tools["refund"])
        app = self.driver.instrument(self.driver.instrument(self.driver.team(world), guard), guard)
        self.driver.run(app, REQUEST, style)
        names = [span.name for span in spans.get_finished_spans()]
        assert (world.ran_names, len(asked), len(handed)) == (["refund"], 1, 1)
        assert names.count("execute_tool refund") == names.count("invoke_workflow support") == 1

    def test_code_in_a_tool_is_inside_the_request(self, style: str) -> None:
        world, guard = handoff(Call("read_records")), make_guard()
        found: list[Any] = []
        delete = guard.tool(world.tools["delete_records"])

        def read_records(table: str = "orders") -> str:
            """Read a table."""
            try:
                delete()
            except hopguard.ToolBlocked as error:
                package: Any = hopguard.current()
                found.append((package.receiver, package.request, error.sender))
            return "3 rows"

        world.tools["read_records"] = read_records
        serve(self.driver, world, guard, style)
        assert (found, world.ran) == ([("billing", REQUEST, "billing")], [])

    def test_a_constraint_of_the_open_request_holds(self, style: str) -> None:
        world, guard = handoff(Call("read_records")), make_guard()
        with guard.request(REQUEST, constraints=[{"id": "R1", "forbids": "read_*"}]) as request:
            serve(self.driver, world, guard, style)
        assert (world.ran, request.path) == ([], ("triage", "billing"))
        assert [violation.constraint_ids for violation in request.violations] == [("R1",)]

    def test_an_app_that_was_not_instrumented_is_unaffected(self, style: str) -> None:
        guard = make_guard(max_hops=1)
        serve(self.driver, handoff(), guard, style)
        world = handoff(Call("delete_records"))
        self.driver.run(self.driver.team(world), REQUEST, style)
        assert world.ran_names == ["delete_records"]
        assert all("C1" not in seen.text for seen in world.seen)

    def test_copies_stay_guarded(self, style: str) -> None:
        world = many_times(tools=("delete_records",))
        caught: list[Any] = []
        app = self.driver.instrument(
            self.driver.team(world), make_guard(on_violation=caught.append)
        )
        runs = self.driver.run_copies(app, REQUEST, style)
        assert runs > 0
        assert (world.ran, [v.rule for v in caught]) == ([], ["tool_blocked"] * runs)
