"""Rules that just miss the name of a framework's agent do nothing, so the guard says so."""

from __future__ import annotations

import pytest

from hopguard.testing.conformance.cases import Cases
from hopguard.testing.conformance.teams import handoff, make_guard, warnings_of
from hopguard.testing.conformance.world import REQUEST, Call


class SlipCases(Cases):
    @pytest.mark.parametrize(
        ("declared", "warnings"), [("Triage", 1), ("biling", 1), ("billing", 0)]
    )
    def test_rules_under_a_nearly_right_name_are_warned_of_once(
        self, style: str, declared: str, warnings: int, caplog: pytest.LogCaptureFixture
    ) -> None:
        guard = make_guard()
        guard.declare(declared, tools=["read_records"])
        for _ in range(2):
            app = self.driver.instrument(self.driver.team(handoff(Call("read_records"))), guard)
            self.driver.run(app, REQUEST, style)
        assert len(warnings_of(caplog, f"Rules are set for {declared!r}")) == warnings
