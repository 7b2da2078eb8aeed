"""``@guard.tool``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opentelemetry import context as otel

from hopguard._calls import RUNNERS, UNFINISHED, Call, follow
from hopguard._context import SCOPES, Scope, owner, refresh, take_place
from hopguard._engine import Engine
from hopguard._gating import ToolUse
from hopguard._session import Session, outside, report_no_request
from hopguard._signatures import Args, Kwargs, kind_of, name_of, namespace_of, signature_of
from hopguard._wrapping import site_of
from hopguard.core.arguments import Binder
from hopguard.core.conditions import Undecidable
from hopguard.core.gate import is_free
from hopguard.core.policy import a_name
from hopguard.telemetry._spans import Record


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

    def invoke(self, args: Args, kwargs: Kwargs) -> Any:
        scope = SCOPES.get().get(self.engine)
        if scope is None or scope.focus is not None or not self._plain:
            return self._run(ToolCall(self, scope, args, kwargs), self.fn)
        session, turn, record = scope.session, scope.branch.within, None
        recorder, ledger = session.recorder, session.ledger
        if (
            session.ended
            or ledger.tripped
            or recorder.captures
            or not is_free(ledger, turn, self.name)
        ):
            return self._run(ToolCall(self, scope, args, kwargs), self.fn)
        # The short way, which most calls take: all that is left to do is the span.
        if ledger.max_repeats:
            take_place(scope)[0].branch.repeats.tool_ran()
        if recorder.tracer is not None:
            record = recorder.tool(self.name, turn, otel.get_current())
        token = None if record is None else otel.attach(record.context)
        try:
            result = self.fn(*args, **kwargs)
            if type(result) in UNFINISHED:
                return follow(ToolCall(self, scope, args, kwargs, record), result)
        except BaseException as error:
            if record is not None:
                record.end(error)
            raise
        finally:
            if token is not None:
                otel.detach(token)
        if record is not None:
            record.end()
        return result


class ToolCall(Call):
    def __init__(
        self,
        site: ToolSite,
        scope: Scope | None,
        args: Args,
        kwargs: Kwargs,
        record: Record | None = None,
    ) -> None:
        if scope and scope.focus is None and scope.owner is not owner():
            take_place(scope)  # fork out here, or the task's branch would end with this call
            scope = SCOPES.get()[site.engine]
        self._record = record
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
        if self._record is not None:
            self._record.end(error)
        refresh(self._site.engine)  # agents that it called may have moved its caller's branch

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
        self._record = use.record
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
