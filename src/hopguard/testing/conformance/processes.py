"""A pause that resumes under a new guard and a rebuilt app, as it does in another process."""

from __future__ import annotations

import base64
import os
from typing import Any

import pytest

from hopguard import Guard
from hopguard.testing.conformance.cases import Cases, Spans
from hopguard.testing.conformance.teams import handoff, make_guard, warnings_of
from hopguard.testing.conformance.world import REQUEST, Call, World

LOST = "a pause that this process doesn't know"
RULES = [
    {"id": "R1", "forbids": "read_*"},
    {"id": "R2", "forbids": "send_email", "when": "!('verify_identity' in ran)"},
]


class Store:
    """As much of Redis as a guard uses."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def set(self, name: str, value: Any, ex: int | None = None) -> None:
        self._values[name] = value


def shared() -> dict[str, Any]:
    return {"keys": [base64.urlsafe_b64encode(os.urandom(32))], "store": Store()}


def pausing_twice(**billing: Any) -> World:
    return handoff(
        Call("verify_identity", {"code": "right"}),
        Call("refund", {"amount": 5}),
        Call("refund", {"amount": 6}),
        Call("read_records"),
        Call("send_email"),
        tools=("verify_identity", "refund", "read_records", "send_email"),
        **billing,
    )


class ProcessCases(Cases):
    def serve_in_turn(self, world: World, style: str, first: Guard, *later: Guard) -> None:
        """Start under ``first``, and give each resume to the next guard."""
        app = self.driver.team(world, stored=True, confirm=("refund",))
        with first.request(REQUEST, constraints=RULES):
            paused = self.driver.start(self.driver.instrument(app, first), REQUEST, style, "c1")
        for guard in later:
            assert paused is not None
            rebuilt = self.driver.instrument(self.driver.rebuild(app), guard)
            paused = self.driver.resume(rebuilt, paused, style)
        assert paused is None

    @pytest.mark.parametrize("forgetful", [False, True], ids=["whole", "filtered"])
    def test_another_guard_with_the_same_store_carries_the_request_on(
        self, style: str, forgetful: bool, spans: Spans, caplog: pytest.LogCaptureFixture
    ) -> None:
        caught: list[Any] = []
        world, options = pausing_twice(forgetful=forgetful), shared()
        guards = [make_guard(on_violation=caught.append, **options) for _ in range(3)]
        self.serve_in_turn(world, style, *guards)
        assert world.ran_names == ["verify_identity", "refund", "refund", "send_email"]
        assert [(v.constraint_ids, v.path) for v in caught] == [(("R1",), ("triage", "billing"))]
        hops = [span.attributes.get("hopguard.hops") for span in spans.get_finished_spans()]
        assert [count for count in hops if count is not None] == [1, 1, 1]
        assert warnings_of(caplog, LOST) == []

    def test_another_guard_with_no_store_warns_once(
        self, style: str, caplog: pytest.LogCaptureFixture
    ) -> None:
        other = make_guard()
        for _ in range(2):
            self.serve_in_turn(pausing_twice(), style, make_guard(), other, other)
        assert len(warnings_of(caplog, LOST)) == 1

    def test_a_later_turn_under_another_guard_is_no_lost_pause(
        self, style: str, caplog: pytest.LogCaptureFixture
    ) -> None:
        world = handoff(passes_to=("triage",))
        app = self.driver.team(world, stored=True)
        self.driver.run(self.driver.instrument(app, make_guard()), REQUEST, style, "c1")
        rebuilt = self.driver.instrument(self.driver.rebuild(app), make_guard())
        assert "is done" in self.driver.run(rebuilt, "One more thing.", style, "c1")
        assert warnings_of(caplog, LOST) == []
