"""`--hopguard-coverage`: the routes that no test took, and the constraints that none fired."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import pytest

from hopguard._api.check import routes
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.request import REQUEST_PROBES, OpenRequest, RequestProbe
from hopguard.core.gate import Verdict
from hopguard.core.policy import Policy
from hopguard.core.turns import Hop
from hopguard.telemetry._chains.drawing import printable
from hopguard.testing._bounce import REASON

Item = tuple[str, str, str]  # the guard's name, "route" or "constraint", and which
_KINDS = {
    "route": ("routes taken", "never taken"),
    "constraint": ("constraints fired", "never fired"),
}


class _Tally(RequestProbe):
    """Guards of one name count as one, so that each test may build its own."""

    def __init__(self) -> None:
        self.policies: set[Policy] = set()
        self.seen: set[Item] = set()

    def opened(self, request: OpenRequest) -> None:
        self.policies.add(request.config.policy)

    def hop(self, request: OpenRequest, hop: Hop) -> None:
        if hop.message.reason != REASON:
            self.seen.add(_route(request.config.policy, hop.sender.agent, hop.node.agent))

    def judged(self, request: OpenRequest, verdict: Verdict) -> None:
        ids = [id_ for violation in verdict.violations for id_ in violation.constraint_ids]
        ids += [rule.constraint.id for rule in verdict.approvals]
        self.seen.update((request.config.policy.name, "constraint", id_) for id_ in ids)


def _route(policy: Policy, sender: str, receiver: str) -> Item:
    return policy.name, "route", f"{sender} -> {receiver}"


def _declared(policy: Policy) -> Iterator[Item]:
    for sender, receiver in routes(policy):
        for_teams = any(who.startswith("team:") for who in policy.rules(receiver).accepts or ())
        if for_teams or policy.rules(sender).hands_to is not None:
            yield _route(policy, sender, receiver)
    for rule in policy.constraints.rules:
        if rule.constraint.forbids is not None:  # one in prose has nothing to fire on
            yield policy.name, "constraint", rule.constraint.id


class CoveragePlugin:
    def __init__(self, config: pytest.Config, required: bool) -> None:
        self._config = config
        self._required = required and not config.getoption("collectonly")
        self._tally = _Tally()
        self._guards: set[str] = set()
        self._declared: set[Item] = set()
        REQUEST_PROBES.append(self._tally)

    def pytest_unconfigure(self) -> None:
        REQUEST_PROBES.remove(self._tally)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Adds what a pytest-xdist worker saw."""
        guards, declared, seen = getattr(node, "workeroutput", {}).get("hopguard", ((), (), ()))
        self._guards.update(guards)
        self._declared.update(declared)
        self._tally.seen.update(seen)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # A guard that no test used has told nobody that it exists, and is the least tested of all.
        gc.collect()
        unused = {thing.policy for thing in gc.get_objects() if type(thing) is GuardConfig}
        for policy in self._tally.policies | unused:
            self._guards.add(policy.name)
            self._declared.update(_declared(policy))
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output["hopguard"] = list(self._guards), list(self._declared), list(self._tally.seen)
        elif self._fails() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        write = terminalreporter.write_line
        terminalreporter.section("hopguard coverage")
        if not self._guards:
            write("The tests loaded no guard.")
        for guard in sorted(self._guards):
            for line in self._lines(guard):
                write(printable(line))
        if self._fails():
            write("FAILED: --hopguard-require-coverage is not met.", red=True)

    def _fails(self) -> bool:
        return self._required and not (self._guards and self._declared <= self._tally.seen)

    def _lines(self, guard: str) -> list[str]:
        scores, missing = [], []
        for kind, (done, never) in _KINDS.items():
            declared = {item for item in self._declared if item[:2] == (guard, kind)}
            unseen = declared - self._tally.seen
            scores.append(f"{len(declared) - len(unseen)} of {len(declared)} {done}")
            missing += [f"  {never}: {which}" for _, _, which in sorted(unseen)]
        return [f"{guard}: {', '.join(scores)}", *missing]
