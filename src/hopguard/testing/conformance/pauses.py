"""A request that pauses for a person is the same request when it resumes."""

from __future__ import annotations

from typing import Any

import pytest

from hopguard import Guard
from hopguard._runtime import pauses
from hopguard.testing.conformance.cases import Cases
from hopguard.testing.conformance.teams import make_guard, passes_once
from hopguard.testing.conformance.world import REQUEST, Action, Agent, Call, Say, Seen, World

NO_READING = {"id": "R1", "forbids": "read_*"}


def refunds_then_reads(refunds: int) -> World:
    def billing(seen: Seen) -> Action:
        if seen.said_by("tool").count("refunded") < refunds:
            return Call("refund", {"amount": 5})
        tried = any(result in seen.text for result in ("did not run", "3 rows"))
        return Say("billing is done") if tried else Call("read_records")

    return World(
        Agent("triage", passes_once("billing"), passes_to=("billing",)),
        Agent("billing", billing, tools=("refund", "read_records")),
    )


class PauseCases(Cases):
    def pause(self, app: Any, guard: Guard, style: str, conversation: str) -> Any:
        with guard.request(REQUEST, constraints=[NO_READING]):
            paused = self.driver.start(app, REQUEST, style, conversation)
        assert paused is not None
        return paused

    def test_an_app_that_is_rebuilt_during_a_pause_keeps_the_requests_constraints(
        self, style: str
    ) -> None:
        caught: list[Any] = []
        world, guard = refunds_then_reads(1), make_guard(on_violation=caught.append)
        app = self.driver.instrument(
            self.driver.team(world, stored=True, confirm=("refund",)), guard
        )
        paused = self.pause(app, guard, style, "c1")
        rebuilt = self.driver.instrument(self.driver.rebuild(app), guard)
        assert self.driver.resume(rebuilt, paused, style) is None
        assert world.ran_names == ["refund"]
        assert [(v.constraint_ids, v.path) for v in caught] == [(("R1",), ("triage", "billing"))]

    def test_a_pause_that_was_renewed_outlasts_an_older_one(
        self, style: str, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setattr(pauses, "MAX_PAUSES", 2)
        world, guard = refunds_then_reads(2), make_guard()
        app = self.driver.team(world, stored=True, confirm=("refund",))
        ours, older, newer = (
            self.driver.instrument(self.driver.rebuild(app), guard) for _ in range(3)
        )
        paused = self.pause(ours, guard, style, "c1")
        self.pause(older, guard, style, "c2")
        paused = self.driver.resume(ours, paused, style)
        self.pause(newer, guard, style, "c3")
        assert self.driver.resume(ours, paused, style) is None
        assert world.ran_names == ["refund", "refund"]
