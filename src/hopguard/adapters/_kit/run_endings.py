"""Whether a run has stopped, and how it may recover: by a correction or a last answer."""

from __future__ import annotations

from hopguard._api.guard import Guard
from hopguard._runtime.recovery import LastAnswer
from hopguard._runtime.request import OpenRequest
from hopguard.core.errors import Violation


class RunEndings:
    """The part of a `Run` that deals with stops, corrections and the last answer."""

    guard: Guard
    _request: OpenRequest
    _answer: LastAnswer
    _open: bool
    _holds_text: bool

    def check(self) -> None:
        """Raise the violation that has stopped the request, if there is one."""
        self._request.check()

    @property
    def stopped(self) -> Violation | None:
        """The violation that has stopped the request, or ``None``."""
        return self._request.ledger.tripped

    @property
    def recovers(self) -> bool:
        """Whether the guard enforces, and gives corrections or a last answer."""
        config = self.guard._config
        gives = config.policy.corrections > 0 or config.fallback_message is not None
        return gives and config.policy.mode == "enforce"

    @property
    def can_correct(self) -> bool:
        """Whether a correction is left. If not, let the framework handle the mistakes it can."""
        return self._request.ledger.has_corrections()

    @property
    def corrections(self) -> list[Violation]:
        """The violations corrected so far, for a framework that keeps only an error's text."""
        return [found for found in self._request.ledger.violations if found.outcome == "corrected"]

    @property
    def counts_tokens(self) -> bool:
        """Whether a token budget applies, so that a stream has to be asked for its usage."""
        purse = self._request.ledger.purse
        return purse is not None and purse.budget.tokens is not None

    def can_answer(self, holds_text: bool = True) -> None:
        """Promise that you will deliver the `last_answer`. Pass False while the output is typed."""
        self._holds_text = holds_text
        if self._open:
            self._answer.expect(holds_text=holds_text)

    def last_answer(self, error: BaseException | None = None) -> str | None:
        """Return the text that a stopped run should end with, or ``None`` if you should raise.

        Only the outermost run gets the text. Pass as ``error`` an exception that has come all the
        way out of the framework. Once you have the text, run nothing more, and close the run with
        no error. `close` then raises nothing.
        """
        self._answer.give_up(error)
        return self._answer.take(self.stopped)
