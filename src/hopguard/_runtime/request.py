"""An open request: its ledger, its recorder, and who still holds it open."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from hopguard._runtime.config import GuardConfig, watch
from hopguard._runtime.probes import PROBES
from hopguard.core.errors import NoRequest, Violation, quote
from hopguard.core.ledger import Ledger
from hopguard.telemetry._spans import RequestRecorder, SpanHandle

if TYPE_CHECKING:
    from hopguard._runtime.tool import GatedCall


class OpenRequest:
    def __init__(
        self, config: GuardConfig, ledger: Ledger, conversation_id: str | None = None
    ) -> None:
        self.config = config
        self.ledger = ledger
        self.conversation_id = conversation_id
        override = next((p.tracer_provider for p in PROBES if p.tracer_provider), None)
        self.recorder = RequestRecorder(config.providers, ledger, conversation_id, override)
        self.ended = False
        self.sticky = False  # it came in an envelope, so even guard.request joins it
        self.cleared: list[GatedCall] = []  # calls that an adapter has let through, still running
        self.pinned: dict[int, object] = {}  # objects whose ids count as something said
        self._holds = 1
        self._error: BaseException | None = None

    def check(self) -> None:
        """Raise the violation that tripped this request, if one has."""
        if (tripped := self.ledger.tripped) is not None:
            raise tripped

    def report(self, violations: Iterable[Violation], handle: SpanHandle | None) -> None:
        """Record faults that the ledger has entered, and raise the one that is enforced."""
        for violation in violations:
            self.recorder.violation(violation, handle)
            for probe in PROBES:
                probe.violation(self, violation)
            if self.config.on_violation is not None:
                watch("on_violation", self.config.on_violation, violation)
            if violation.mode == "enforce":
                raise violation

    def hold(self) -> bool:
        """Keep the request open until a matching `release`. False if it has already ended."""
        with self.ledger.lock:
            self._holds += not self.ended
            return not self.ended

    def release(self, error: BaseException | None = None) -> bool:
        """Let go, and return whether that ended the request."""
        with self.ledger.lock:
            if self.ended:
                return False  # in a forked child
            self._holds -= 1
            self._error = self._error or error
            if self._holds:
                return False
            self.ended = True
        error, self._error = self._error, None
        self.recorder.close(error)
        return True

    def surface(self, error: BaseException | None) -> None:
        """On the way out, raise a trip that was swallowed or wrapped. Cancellation passes."""
        if error is not self.ledger.tripped and (error is None or isinstance(error, Exception)):
            self.check()


def outside(config: GuardConfig) -> OpenRequest:
    """Return a session for one call made outside any request. It has the guard's constraints."""
    return OpenRequest(config, Ledger(config.policy, ""))


def report_no_request(
    request: OpenRequest, kind: str, name: str, handle: SpanHandle | None
) -> None:
    violation = NoRequest(
        f"The {kind} {quote(name)} was called outside any request of guard "
        f"{request.config.policy.name!r}, or after its request had ended. Put\n"
        "    with guard.request(user_text):\n"
        "around the code that serves one user's request, and wait for its work inside it. "
        "A bare Thread is outside the request; a ThreadPoolExecutor or an asyncio task is inside. "
        "For a streamed response, put @guard.workflow on the generator.",
        tool=name if kind == "tool" else None,
    )
    receiver = name if kind == "agent" else None
    request.report(request.ledger.record([violation], None, receiver, None), handle)
