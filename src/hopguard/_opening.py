"""Starting a request, or joining the one that is open."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opentelemetry import context as otel
from opentelemetry.trace import Span

from hopguard._context import SCOPES, Caller, Focus, Scope, Scopes, open_scope, owner, take_place
from hopguard._engine import Engine
from hopguard._forks import end_in_children
from hopguard._probes import PROBES
from hopguard._propagate import patch_thread_pools
from hopguard._session import Session
from hopguard.core.constraints import Rule
from hopguard.core.ledger import Ledger, check_words
from hopguard.core.turns import Branch, Place, Turn


class Opening:
    """Made where ``request``, ``workflow``, ``run`` or an instrumented app is called."""

    session: Session
    branch: Branch

    def __init__(
        self,
        engine: Engine,
        text: str,
        earlier: Iterable[str] = (),
        rules: Sequence[Rule] = (),
        conversation_id: str | None = None,
        *,
        join: bool,
        scopes: Scopes | None = None,
    ) -> None:
        self.engine = engine
        self.text = text
        self.earlier = check_words(text, earlier)
        self.rules = rules
        self.conversation_id = None if conversation_id is None else str(conversation_id)
        self.trace_context: otel.Context | None = otel.get_current()
        self.place: Place | None = None  # where it joins the open request; None if it has its own
        self.home = True
        # ``scopes`` are those of a call that was made elsewhere, outside any request.
        self.outer = open_scope(engine) if scopes is None else None
        if self.outer is not None and (join or self.outer.session.sticky):
            place, home = take_place(self.outer)
            within = place.branch.within
            if home or (within and within.running()) or self._is_for(self.outer.session):
                self.place, self.home = place, home
        self._caller = Caller.here(self.place) if self.place else None
        self.scopes = SCOPES.get() if scopes is None else scopes

    @property
    def joins(self) -> Session | None:
        return self.outer.session if self.outer and self.place else None

    def _is_for(self, session: Session) -> bool:
        """Whether this, on another branch, is the same user's work and not a worker's next job."""
        ledger = session.ledger
        return session.sticky or (
            self.text == ledger.text
            and (not self.earlier or not ledger.earlier or self.earlier == ledger.earlier)
            and len({self.conversation_id, session.conversation_id} - {None}) < 2
        )

    def begin(
        self, *, focus: Focus | None = None, span: Span | None = None, ledger: Ledger | None = None
    ) -> None:
        """Open or join. ``scopes`` and ``trace_context`` are then those of the code inside.

        A ``ledger`` is one that comes from another process, to be continued.
        """
        if self.place is not None and (joined := self.joins) and not joined.ended:
            self.session = joined
            self.session.check()
            self.session.ledger.tighten(self.rules)
            self.branch = self.session.ledger.step_aside(self.place)
        else:
            self.place, self.home = None, True
            self._start(ledger or Ledger(self.engine.policy, self.text, self.earlier), span)
        scope = Scope(self.session, self.branch, owner(), self.home, focus=focus)
        self.scopes = {**self.scopes, self.engine: scope}

    def _start(self, ledger: Ledger, span: Span | None) -> None:
        if self.outer is not None:
            ledger.block = self.outer.session.ledger.block.plus(ledger.block.rules)
        ledger.tighten(self.rules)
        if self.engine.propagate:
            patch_thread_pools()
        self.session = Session(self.engine, ledger, self.conversation_id)
        end_in_children(self.session)
        self.branch = ledger.root
        recorder = self.session.recorder
        recorder.open(self.trace_context, span)
        self.trace_context = recorder.workflow.context if recorder.workflow else None
        for probe in PROBES:
            probe.opened(self.session)

    def finish(self, error: BaseException | None, last: Turn | None = None) -> None:
        """Leave, raising a trip that ``error`` hides. ``last`` is the agent that it ended with."""
        if self.place is None:
            self.session.release(error)
        else:
            self.session.ledger.step_back(self.place, last or self.branch.stand.turn)
            if self._caller is not None:
                self._caller.moved(self.engine)
        self.session.surface(error)
