"""What comes of a request's violations: a correction, a stop, or a stop that ends in an answer."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType

from hopguard.core import corrections
from hopguard.core.errors import ToolBlocked, Violation
from hopguard.core.paths import PathNode
from hopguard.core.policy import Policy
from hopguard.core.turns import ModelTurn


class Rulings:
    """The part of a ledger that records violations, and gives each its outcome."""

    corrections = 0  # how many have been spent
    # Who will end the run with an answer, and for which rules.
    answers: Mapping[object, Collection[str]] = MappingProxyType({})

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.trace_id: str | None = None
        self.violations: list[Violation] = []
        self.tripped: Violation | None = None
        self.observed: set[str] = set()
        self._last_text: Sequence[str] = ()
        # Re-entrant, since the garbage collector may close a guarded generator at any point.
        self.lock = threading.RLock()

    def renew_lock(self) -> None:
        """For a forked child, in which the lock's holder may not exist."""
        self.lock = threading.RLock()

    def set_trace(self, trace_id: str) -> None:
        self.trace_id = trace_id

    def set_last_text(self, chunks: Sequence[str]) -> None:
        self._last_text = chunks

    def expect_answer(self, who: object, rules: Collection[str]) -> None:
        """``who`` will end the run with an answer if one of ``rules`` stops it."""
        if rules or who in self.answers:
            with self.lock:
                self.answers = {k: v for k, v in {**self.answers, who: rules}.items() if v}

    def has_corrections(self) -> bool:
        return self.policy.mode == "enforce" and self.corrections < self.policy.corrections

    def _correct(self, violations: Sequence[Violation], model_turn: ModelTurn | None) -> None:
        """Spend a correction on them, if one is left. One model turn spends only one."""
        if self.policy.mode == "observe" or self.tripped or not corrections.can_correct(violations):
            return
        with self.lock:
            if not (model_turn and model_turn.corrected):
                if not self.has_corrections():
                    return
                self.corrections += 1
            if model_turn is not None:
                model_turn.corrected = True
            corrections.correct(violations[0])

    def escalate(self, violation: Violation) -> bool:
        """Stop the request for a corrected violation that no model was told of after all."""
        with self.lock:
            if violation.outcome != "corrected" or self.tripped or violation not in self.violations:
                return False
            violation.args = (violation.summary,)
            self._trip(violation)
            return True

    def leave_unanswered(self) -> Violation | None:
        """Return the trip if it was to end in an answer, now marked as a plain stop."""
        if self.tripped is None or self.tripped.outcome != "fallback":
            return None
        self.tripped.outcome = "stopped"
        return self.tripped

    def _trip(self, violation: Violation) -> None:
        covered = any(violation.rule in rules for rules in self.answers.values())
        violation.outcome = "fallback" if covered else "stopped"
        self.tripped = self.tripped or violation

    def record(
        self,
        violations: Iterable[Violation],
        sender: str | None,
        receiver: str | None,
        node: PathNode | None,
    ) -> list[Violation]:
        """Record violations, and return those that are news. An enforced one is the last."""
        recorded = []
        for violation in violations:
            violation.sender, violation.receiver = sender, receiver
            violation.trace_id = self.trace_id
            if self.policy.mode == "observe":
                violation.mode = "observe"
            if violation.mode == "observe":
                violation.outcome = "observed"
            violation.partial = "".join(self._last_text) or None
            with self.lock:
                if violation.mode == "observe" and not isinstance(violation, ToolBlocked):
                    if violation.rule in self.observed:
                        continue
                    self.observed.add(violation.rule)
                if node is not None and not violation.path:
                    violation.hop, violation.path = node.hop, node.names()
                self.violations.append(violation)
                recorded.append(violation)
                if violation.mode == "enforce":
                    if violation.outcome == "stopped":
                        self._trip(violation)
                    break
        return recorded

    def adopt(self, violation: Violation, *, trips: bool) -> None:
        """Take in a violation that another process has already recorded."""
        self.violations.append(violation)
        violation.partial = "".join(self._last_text) or None
        if violation.mode == "observe":
            violation.outcome = "observed"
        elif trips:
            self._trip(violation)
