"""Ending a stopped run with the guard's ``fallback_message`` in place of an exception."""

from __future__ import annotations

from hopguard._runtime.callbacks import watch
from hopguard._runtime.entry import RequestEntry
from hopguard.core.corrections import ANSWERABLE
from hopguard.core.errors import Violation, violation_in
from hopguard.telemetry._failures import logger


class LastAnswer:
    """Decides whether one run, ``guard.run``'s or a framework's, gives the last answer.

    Make it once the run is open.
    """

    def __init__(self, entry: RequestEntry, *, holds_text: bool = True) -> None:
        self._request = request = entry.request
        at_the_top = entry.branch.within is None and not (entry.outer and entry.outer.locator)
        with request.ledger.lock:
            self.is_outermost = at_the_top or not request.open_runs
            request.open_runs += 1
        self._text: str | None = None
        self._can_answer = False
        self.expect(holds_text=holds_text)

    def expect(self, *, holds_text: bool) -> None:
        """Say whether the run's result can be text, as things stand."""
        has_one = self._request.config.fallback_message is not None
        can_answer = has_one and holds_text and self.is_outermost and not self._request.replies
        if can_answer != self._can_answer:
            self._can_answer = can_answer
            self._request.ledger.expect_answer(self, ANSWERABLE if can_answer else ())

    def give_up(self, error: BaseException | None) -> None:
        """Stop the request if a correction escapes the outermost run, since no model saw it."""
        request, violation = self._request, violation_in(error)
        if self.is_outermost and violation is not None and request.ledger.escalate(violation):
            request.recorder.violation(violation, None)

    def take(self, stop: Violation | None) -> str | None:
        """Return the text that this run is to end with, or ``None`` if ``stop`` is to be raised."""
        request = self._request
        if self._text is not None or not self._can_answer:
            return self._text
        with request.ledger.lock:
            if stop is None or stop.rule not in ANSWERABLE or request.answered:
                return None
            request.answered = True
        message = request.config.fallback_message
        text = watch("fallback_message", message, stop) if callable(message) else message
        if not isinstance(text, str):
            logger.error("fallback_message gave no text, so the violation is raised.")
            request.answered = False
            self.expect(holds_text=False)
            return None
        self._text = text
        return text

    def close(self) -> None:
        request = self._request
        with request.ledger.lock:
            request.open_runs -= 1
        ledger = request.ledger
        if self._can_answer:
            ledger.expect_answer(self, ())
        if not (request.answered or ledger.answers) and (stop := ledger.leave_unanswered()):
            # Report it again: its first report was only a warning.
            request.recorder.violation(stop, None)
