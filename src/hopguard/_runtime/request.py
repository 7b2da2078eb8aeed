"""An open request: its ledger, its recorder, and who still holds it open."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from opentelemetry.trace import TracerProvider

from hopguard._runtime.callbacks import watch
from hopguard._runtime.config import GuardConfig
from hopguard.core.errors import NoRequest, Violation, quote
from hopguard.core.gate import Verdict
from hopguard.core.ledger import Ledger
from hopguard.core.turns import AgentTurn, Hop
from hopguard.core.words import MAX_CHARACTERS
from hopguard.telemetry._control_flow import is_failure
from hopguard.telemetry._spans import RequestRecorder, SpanHandle


class RequestProbe:
    """Watches every request in the process, for the pytest plugin. Override what you need."""

    tracer_provider: TracerProvider | None = None
    """Takes the place of each guard's own provider."""

    def opened(self, request: OpenRequest) -> None:
        """A request has started."""

    def hop(self, request: OpenRequest, hop: Hop) -> None:
        """A hop was made."""

    def judged(self, request: OpenRequest, verdict: Verdict) -> None:
        """Rules have looked at a tool call, and nobody has yet been asked to approve it."""

    def violation(self, request: OpenRequest, violation: Violation) -> None:
        """A violation was recorded."""


REQUEST_PROBES: list[RequestProbe] = []


@dataclass(eq=False)
class Clearance:
    """A running tool call that an adapter has allowed, so a decorator needn't judge it again."""

    turn: AgentTurn | None
    names: tuple[str, ...]
    args: dict[str, Any] | None  # as the rules saw them, if any looked
    handle: SpanHandle | None


class OpenRequest:
    def __init__(
        self, config: GuardConfig, ledger: Ledger, conversation_id: str | None = None
    ) -> None:
        self.config = config
        self.ledger = ledger
        self.conversation_id = conversation_id
        override = next((p.tracer_provider for p in REQUEST_PROBES if p.tracer_provider), None)
        self.recorder = RequestRecorder(config.providers, ledger, conversation_id, override)
        self.ended = False
        self.sticky = False  # it came in an envelope, so even guard.request joins it
        self.has_picks = False  # an agent with rules on its tools has returned
        self.cleared: list[Clearance] = []
        # Keeps objects alive whose ids are used to spot repeats.
        self.pinned: dict[int, object] = {}
        self.open_runs = 0  # how many `guard.run` loops and framework runs are open
        self.replies = False  # a caller in another process waits, so the last answer is left to it
        self.answered = False  # a run has given the last answer, so leaving raises nothing
        self._holds = 1
        self._error: BaseException | None = None

    def check(self) -> None:
        """Raise the violation that tripped this request, if one has."""
        if (tripped := self.ledger.tripped) is not None:
            raise tripped

    def report(self, violations: Iterable[Violation], handle: SpanHandle | None) -> None:
        """Announce violations that the ledger has recorded, and raise the one that is enforced."""
        for violation in violations:
            self.recorder.violation(violation, handle)
            for probe in REQUEST_PROBES:
                probe.violation(self, violation)
            if self.config.on_violation is not None:
                watch("on_violation", self.config.on_violation, violation)
            if violation.mode == "enforce":
                raise violation

    def count_tokens(
        self, turn: AgentTurn | None, tokens: int | None, asked: Sequence[str] = ()
    ) -> None:
        purse = self.ledger.purse
        reports = tokens or (turn and turn.model_turn and turn.model_turn.tokens)
        if not reports and purse is not None and purse.budget.tokens is not None:
            self.config.warn_once(
                "a model reported no usage, so Budget(tokens=...) can't count its calls. Have it "
                "report usage, in streams too, or set Budget(model_calls=...) as well."
            )
        self.ledger.finish_model(turn, tokens or 0, asked)

    def mention_left_out(self) -> None:
        if self.ledger.words.left_out:
            self.config.warn_once(
                f"an earlier turn has over {MAX_CHARACTERS:,} characters, so it is never restored."
            )

    def hold(self) -> bool:
        """Keep the request open until a matching `release`. False if it has already ended."""
        with self.ledger.lock:
            self._holds += not self.ended
            return not self.ended

    def release(self, error: BaseException | None = None) -> bool:
        """Drop one hold, and return whether that ended the request."""
        with self.ledger.lock:
            if self.ended:
                return False  # in a forked child
            self._holds -= 1
            self._error = self._error if is_failure(self._error) else error or self._error
            if self._holds:
                return False
            self.ended = True
        error, self._error = self._error, None
        self.recorder.close(error, self.answered)
        return True

    def surface(self, error: BaseException | None) -> None:
        """On leaving, raise the request's violation if the app swallowed or wrapped it.

        A cancellation is left to propagate.
        """
        if self.answered:
            return
        if error is not self.ledger.tripped and (error is None or isinstance(error, Exception)):
            self.check()


def outside(config: GuardConfig, ended: OpenRequest | None = None) -> OpenRequest:
    """Return a request for one call made outside any request. It has the guard's constraints.

    If the call has outlived a request that came in an envelope, it has that one's too.
    """
    ledger = Ledger(config.policy, "")
    if ended is not None and ended.sticky:
        ledger.inherit(ended.ledger, budget=False)
    return OpenRequest(config, ledger)


def report_no_request(
    request: OpenRequest, kind: str, name: str, handle: SpanHandle | None
) -> None:
    violation = NoRequest(
        f"The {kind} {quote(name)} was called outside any request of guard "
        f"{request.config.policy.name!r}, or after its request had ended. Put\n"
        "    with guard.request(user_text):\n"
        "around the code that serves one user's request, and wait for its work inside it. "
        "A bare Thread is outside the request; a ThreadPoolExecutor or an asyncio task is inside. "
        "For a streamed response, put @guard.workflow on the generator. "
        "In FastAPI, a dependency that opens the request must be `async def`.",
        tool=name if kind == "tool" else None,
    )
    receiver = name if kind == "agent" else None
    request.report(request.ledger.record([violation], None, receiver, None), handle)
