"""``@guard.tool``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opentelemetry import context as otel

from hopguard._calls import RUNNERS, UNFINISHED, Call, follow
from hopguard._context import SCOPES, Scope, catch_up, owner
from hopguard._engine import Engine
from hopguard._gating import ToolUse
from hopguard._session import Session, outside, report_no_request
from hopguard._signatures import Args, Kwargs, kind_of, name_of, namespace_of, signature_of
from hopguard._wrapping import site_of
from hopguard.core.arguments import Binder
from hopguard.core.conditions import Undecidable
from hopguard.core.gate import is_free
from hopguard.core.policy import a_name


class ToolSite:
    visible = None

    def __init__(self, engine: Engine, fn: Callable[..., Any], name: str | None) -> None:
        self.engine = engine
        self.name: str = name_of(fn) if name is None else name
        a_name("name", self.name)
        inner = site_of(fn)
        twice = isinstance(inner, ToolSite) and inner.engine is engine
        if twice and name in (None, inner.name):
            fn, self.name = inner.fn, inner.name
        self.fn = fn
        self.bind = Binder(signature_of(fn), namespace_of(fn))
        self._plain = kind_of(fn) == "plain"
        self._run = RUNNERS[kind_of(fn)]
        engine.tools.add(self.name)

    def invoke(self, fn: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        scope = SCOPES.get().get(self.engine)
        if self._plain and scope is not None and self._is_trivial(scope):
            if scope.session.ledger.max_repeats:
                scope.branch.repeats.tool_ran()
            result = self.fn(*args, **kwargs)
            if type(result) not in UNFINISHED:
                return result
            return follow(ToolCall(self, scope, args, kwargs), result)
        return self._run(ToolCall(self, scope, args, kwargs), self.fn)

    def _is_trivial(self, scope: Scope) -> bool:
        """Whether the call is allowed, and there is nothing to record."""
        session = scope.session
        return (
            session.recorder.tracer is None
            and scope.focus is None
            and not session.ended
            and session.ledger.tripped is None
            and is_free(session.ledger, scope.branch.within, self.name)
        )


class ToolCall(Call):
    _use: ToolUse | None = None

    def __init__(self, site: ToolSite, scope: Scope | None, args: Args, kwargs: Kwargs) -> None:
        self._site = site
        self._scope = scope
        self.args = args
        self.kwargs = kwargs
        self.session = scope.session if scope else None
        self.scopes = SCOPES.get()
        self.trace_context = otel.get_current()

    def begin(self) -> None:
        if use := self._open():
            use.clear(self._arguments)
            self._cleared(use)

    async def begin_async(self) -> None:
        if use := self._open():
            await use.clear_async(self._arguments)
            self._cleared(use)

    def finish(self, error: BaseException | None) -> None:
        if self._use is not None:
            self._use.end(error)
        # Agents that the tool called have moved its caller's branch, in a context that is gone.
        scope = self._scope
        if (
            scope is not None
            and (scope.called.next or scope.called).turn is not scope.branch.stand.turn
        ):
            catch_up(self._site.engine, owner())

    def _arguments(self) -> dict[str, Any]:
        return self._site.bind(self.args, self.kwargs)

    def _open(self) -> ToolUse | None:
        """Start the call's way through the gate, unless an adapter has already taken it there."""
        site, scope = self._site, self._scope
        if scope is not None and not scope.session.ended:
            if scope.session.cleared and self._claim(scope.session, scope):
                return None
            return ToolUse(scope.session, scope.turn(), site.name, self.trace_context)
        use = ToolUse(outside(site.engine), None, site.name, self.trace_context)
        if site.engine.require_request:
            try:
                report_no_request(use.session, "tool", site.name, use.record)
            except BaseException as error:
                use.end(error)
                raise
        return use

    def _cleared(self, use: ToolUse) -> None:
        self._use = use
        if use.record is not None:
            self.trace_context = use.record.context
        if self._scope is not None and use.session.ledger.max_repeats:
            self._scope.branch.repeats.tool_ran()

    def _claim(self, session: Session, scope: Scope) -> bool:
        """Take up an adapter's clearance for this very call. Each is good for one."""
        session.check()
        with session.ledger.lock:
            for use in session.cleared:
                ours = use.turn is scope.turn() or (scope.focus and not scope.focus.exact)
                if ours and self._site.name in (use.tool, *use.aliases) and self._has(use.args):
                    session.cleared.remove(use)
                    if use.record is not None:
                        self.trace_context = use.record.context
                    return True
        return False

    def _has(self, judged: dict[str, Any] | None) -> bool:
        if judged is None:
            return True
        try:
            return self._site.bind(self.args, self.kwargs, only=judged) == judged
        except Undecidable:
            return False
