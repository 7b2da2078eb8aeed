"""A trace tells apart a run that finished, one that paused, one that failed and one cut short."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import suppress

import pytest

from hopguard.testing.conformance.cases import Cases, Spans
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, serve, varied
from hopguard.testing.conformance.world import REQUEST, Action, Call, Seen, World


class ProviderDown(Exception):
    """What the scripted model raises."""


def outcomes(spans: Spans) -> list[str]:
    """Say how each request ended, as its workflow span has it."""
    found = []
    for span in spans.get_finished_spans():
        if "hopguard.hops" in span.attributes:
            marks = [m for m in ("paused", "cancelled") if span.attributes.get(f"hopguard.{m}")]
            if not span.status.is_ok and "error.type" in span.attributes:
                marks.append("failed")
            found.append(" and ".join(marks) or "finished")
    return found


def errors(spans: Spans) -> list[str]:
    ended = spans.get_finished_spans()
    return [s.name for s in ended if not s.status.is_ok or "error.type" in s.attributes]


def asking_first(world: World, ask: Callable[[], object]) -> Callable[..., str]:
    pay = world.tools["refund"]

    def refund(amount: float) -> str:
        """Refund an amount."""
        ask()
        return str(pay(amount))

    refund.__annotations__ = {"amount": float, "return": str}  # real types, as in `World`
    return refund


class OutcomeCases(Cases):
    def test_a_run_that_answers_is_traced_as_finished(self, style: str, spans: Spans) -> None:
        serve(self.driver, handoff(Call("read_records")), make_guard(), style)
        assert (outcomes(spans), errors(spans)) == (["finished"], [])

    @pytest.mark.parametrize("decorated", [False, True], ids=["plain", "decorated"])
    def test_a_pause_is_traced_as_one_and_as_no_error(
        self, style: str, decorated: bool, spans: Spans
    ) -> None:
        world, guard = handoff(Call("refund", {"amount": 5})), make_guard()
        if decorated:
            world.tools["refund"] = guard.tool(world.tools["refund"])
        team = self.driver.team(world, stored=True, confirm=("refund",))
        app = self.driver.instrument(team, guard)
        paused = self.driver.start(app, REQUEST, style, "c1")
        assert self.driver.resume(app, paused, style) is None
        assert world.ran_names == ["refund"]
        assert (outcomes(spans), errors(spans)) == (["paused", "finished"], [])

    def test_a_request_that_holds_a_pause_and_its_resume_is_finished(
        self, style: str, spans: Spans
    ) -> None:
        world, guard = handoff(Call("refund", {"amount": 5})), make_guard()
        with guard.request(REQUEST):
            serve(self.driver, world, guard, style, confirm=("refund",))
        assert "paused" in world.hooked
        assert outcomes(spans) == ["finished"]

    @pytest.mark.parametrize("decorated", [False, True], ids=["plain", "decorated"])
    def test_a_tool_that_pauses_its_own_run_is_no_error(
        self, style: str, decorated: bool, spans: Spans
    ) -> None:
        world, guard = handoff(Call("refund", {"amount": 5})), make_guard()
        refund = asking_first(world, self.driver.ask_a_person)
        world.tools["refund"] = guard.tool(refund) if decorated else refund
        app = self.driver.instrument(self.driver.team(world, stored=True), guard)
        assert self.driver.start(app, REQUEST, style, "c1") is not None
        assert (world.ran, outcomes(spans), errors(spans)) == ([], ["paused"], [])

    @pytest.mark.parametrize("agent", ["triage", "billing"])
    def test_a_models_error_is_on_the_workflow_span(
        self, style: str, agent: str, spans: Spans
    ) -> None:
        def down(seen: Seen) -> Action:
            raise ProviderDown

        world = handoff()
        world.agents[agent].script = down
        with suppress(Exception):  # the framework may wrap it, or only log it
            serve(self.driver, world, make_guard(), style)
        assert world.seen_by(agent)
        assert outcomes(spans) == ["failed"]

    def test_the_frameworks_own_limit_is_on_the_workflow_span(
        self, style: str, spans: Spans
    ) -> None:
        world = bouncing(self.driver, varied())
        guard = make_guard(max_hops=100, max_total_hops=100)
        app = self.driver.instrument(self.driver.limited(world), guard)
        with suppress(Exception):
            self.driver.run(app, REQUEST, style)
        assert 0 < len(world.seen) < world.budget
        assert not any("hopguard.violation" in s.attributes for s in spans.get_finished_spans())
        assert outcomes(spans) == ["failed"]

    def test_a_run_that_its_caller_leaves_is_traced_as_cancelled(
        self, leavable_style: str, spans: Spans
    ) -> None:
        world = handoff(*(Call("read_records", {"table": str(n)}) for n in range(20)))
        app = self.driver.instrument(self.driver.team(world), make_guard())
        self.driver.leave(app, REQUEST, leavable_style, lambda: len(world.ran) > 1)
        gc.collect()
        assert len(world.ran) > 1
        assert outcomes(spans) == ["cancelled"]
