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

    corrections = 0  # how many corrections the request has used
    # The runs that will give the last answer, each with the rules whose stops it covers.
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
        """Replace the lock in a forked child, where the thread that held it may not exist."""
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
        """Correct the violations, if a correction is left. One model turn uses at most one."""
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
        """Turn a correction into a stop, because it never reached a model."""
        with self.lock:
            if violation.outcome != "corrected" or self.tripped or violation not in self.violations:
                return False
            violation.args = (violation.summary,)
            self._trip(violation)
            return True

    def leave_unanswered(self) -> Violation | None:
        """If the trip was to end in a last answer, mark it as a plain stop and return it."""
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
        """Record violations up to the first enforced one, and return those to report.

        An observed rule is reported once in a request, except that each blocked tool call is.
        """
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
