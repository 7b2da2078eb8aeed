"""Starting a request, or joining the one that is open."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from opentelemetry import context as otel
from opentelemetry.trace import Span

from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import (
    SCOPES,
    AgentLocator,
    Caller,
    Scope,
    Scopes,
    open_scope,
    owner,
    take_position,
)
from hopguard._runtime.finalizers import survive_finalizers
from hopguard._runtime.forks import end_in_children
from hopguard._runtime.request import REQUEST_PROBES, OpenRequest
from hopguard._runtime.thread_pools import patch_thread_pools
from hopguard.core.constraints import Rule
from hopguard.core.formats.detect import ANY_FORMAT
from hopguard.core.ledger import Ledger
from hopguard.core.prompts import take_attachments
from hopguard.core.turns import AgentTurn, Branch, CallPosition
from hopguard.core.words import check_length, check_words

_SERVED = object()  # becomes a scope's owner once `_follow` has bound the task's first request


class RequestEntry:
    """Opens a request, or joins the open one.

    It is made at the call of ``request``, ``workflow``, ``run`` or an instrumented app.
    """

    request: OpenRequest
    branch: Branch
    # The messages that held the user's words, kept for their attachments.
    messages: Sequence[Any] = ()
    is_implied = False  # an agent was called outside any request, and the app opened none

    def __init__(
        self,
        config: GuardConfig,
        text: str,
        earlier: Iterable[str] = (),
        rules: Sequence[Rule] = (),
        conversation_id: str | None = None,
        *,
        join: bool,
        found: bool = False,
        scopes: Scopes | None = None,
    ) -> None:
        self.config = config
        self.text = text
        self.earlier = check_words(text, earlier)
        check_length(text, config.policy.mode)
        self.found = found  # the guard read the words from a history, and the app didn't pick them
        self.rules = rules
        self._join = join
        self.conversation_id = None if conversation_id is None else str(conversation_id)
        self.trace_context: otel.Context | None = otel.get_current()
        self.position: CallPosition | None = None  # where it joins the open request, if it does
        self.home = True
        # ``scopes`` is given for a call that was made elsewhere, outside any request.
        self.outer = open_scope(config) if scopes is None else None
        if self.outer is not None and (join or self.outer.request.sticky):
            position, home = take_position(self.outer)
            within = position.branch.within
            if home or (within and within.running()) or self._is_for(self.outer.request):
                self.position, self.home = position, home
        self._caller = Caller.here(self.position) if self.position else None
        self.scopes = SCOPES.get() if scopes is None else scopes

    @property
    def joins(self) -> OpenRequest | None:
        return self.outer.request if self.outer and self.position else None

    def is_the_users(self) -> bool:
        """Whether the input is the user's message, not an agent's task. Call it after `begin`."""
        return (
            self.text in self.request.ledger.words.request.versions and self.branch.within is None
        )

    def _is_for(self, request: OpenRequest) -> bool:
        """Whether this call, on another branch, is part of ``request``, not a worker's next job."""
        words = request.ledger.words  # compared unredacted: two users' texts may redact alike
        earlier = tuple(turn.original for turn in words.earlier)
        return request.sticky or (
            self.text == words.request.original
            and (not self.earlier or not earlier or self.earlier == earlier)
            and len({self.conversation_id, request.conversation_id} - {None}) < 2
        )

    def begin(
        self,
        *,
        locator: AgentLocator | None = None,
        span: Span | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        """Open or join. ``scopes`` and ``trace_context`` are then those of the code inside.

        A ``ledger`` is one that comes from another process, to be continued.
        """
        if self.position is not None and (joined := self.joins) and not joined.ended:
            self.request = joined
            self.request.check()
            self.request.ledger.tighten(self.rules)
            self.branch = self.request.ledger.open_branch(self.position)
        else:
            self.position, self.home = None, True
            ledger = ledger or Ledger(self.config.policy, self.text, self.earlier, found=self.found)
            self._start(ledger, span)
            self.request.mention_left_out()
        if self.messages and self.is_the_users():
            take_attachments(self.request.ledger, self.messages, ANY_FORMAT)
        scope = Scope(self.request, self.branch, owner(), self.home, locator=locator)
        self.scopes = {**self.scopes, self.config: scope}

    def _start(self, ledger: Ledger, span: Span | None) -> None:
        if self.outer is not None:
            ledger.inherit(self.outer.request.ledger, budget=self._join)
        elif (before := self.scopes.get(self.config)) is not None and before.request.sticky:
            self._follow(before, ledger)
        ledger.tighten(self.rules)
        survive_finalizers()
        if self.config.propagate:
            patch_thread_pools()
        self.request = OpenRequest(self.config, ledger, self.conversation_id)
        end_in_children(self.request)
        self.branch = ledger.root
        recorder = self.request.recorder
        recorder.open(self.trace_context, span)
        if self._join and self.outer is not None and self.outer.branch.within is None:
            recorder.mark_separate()
        self.trace_context = recorder.workflow.context if recorder.workflow else None
        for probe in REQUEST_PROBES:
            probe.opened(self.request)

    def _follow(self, before: Scope, ledger: Ledger) -> None:
        """Apply an ended service call's constraints and budget to work that the call left running.

        Only a task's first request counts as that caller's work. A long-lived worker that the call
        happened to start goes on to serve other users.
        """
        if before.owner is not _SERVED:
            ledger.inherit(before.request.ledger, budget=True)
            if not self.is_implied:
                SCOPES.set({**SCOPES.get(), self.config: before.moved_to(_SERVED)})
        elif before.request.ledger.constraints is not self.config.policy.constraints:
            self.config.warn_once(
                "a task has opened a second request after the call that started it had ended, and "
                "only its first keeps that caller's constraints. Do all of one caller's work in "
                "one guard.request, and start a long-lived worker when the app starts."
            )

    def finish(self, error: BaseException | None, last: AgentTurn | None = None) -> None:
        """Leave the request, and raise its violation if the app swallowed or wrapped that.

        ``last`` is the agent that the work ended with.
        """
        if self.position is None:
            self.request.release(error)
        else:
            self.request.ledger.close_branch(self.position, last or self.branch.tip.turn)
            if self._caller is not None:
                self._caller.moved(self.config)
        self.request.surface(error)
