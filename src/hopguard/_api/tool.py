"""``@guard.tool``."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from opentelemetry import context as otel

from hopguard._callables.proxy import decorated_of
from hopguard._callables.signatures import (
    Args,
    Kwargs,
    name_of,
    namespace_of,
    signature_of,
)
from hopguard._callables.stepping import UNFINISHED, follow, run_plain
from hopguard._callables.streams import runner_for
from hopguard._runtime.calls import GuardedCall
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import SCOPES, Scope, owner, refresh, take_position
from hopguard._runtime.request import OpenRequest, outside, report_no_request
from hopguard._runtime.tool import RUNNING_TOOL, GatedCall, Repeat
from hopguard.core.arguments import Binder, validates_calls
from hopguard.core.conditions import Undecidable
from hopguard.core.constraints import matches
from hopguard.core.options import a_name
from hopguard.core.tool_log import now
from hopguard.core.turns import AgentTurn
from hopguard.telemetry._spans import SpanHandle


class DecoratedTool:
    visible = None

    def __init__(self, config: GuardConfig, fn: Callable[..., Any], name: str | None) -> None:
        self.config = config
        self.name: str = name_of(fn) if name is None else name
        a_name("name", self.name)
        inner = decorated_of(fn)
        twice = isinstance(inner, DecoratedTool) and inner.config is config
        if twice and name in (None, inner.name):
            fn, self.name = inner.fn, inner.name
        self.fn = fn
        self.names = (self.name,)
        self._tokens: dict[int, int] = {}
        self.signature = signature_of(fn)
        self.bind = Binder(self.signature, namespace_of(fn), converts=validates_calls(fn))
        self._run = runner_for(fn)
        self._plain = self._run is run_plain
        config.meet_tool(self.names)

    def token_of(self, owner: object) -> object:
        """Return a token for a method's object, so that calls on two objects aren't repeats."""
        try:
            token = self._tokens.get(id(owner))
            if token is None:
                weakref.finalize(owner, self._tokens.pop, id(owner), None).atexit = False
                token = self._tokens[id(owner)] = now()
        except TypeError:
            return owner  # it takes no weak reference, so each of its calls counts as new
        return token

    def invoke(self, args: Args, kwargs: Kwargs) -> Any:
        scope = SCOPES.get().get(self.config)
        if scope is None or scope.locator is not None or not self._plain:
            return self._run(ToolCall(self, scope, args, kwargs), self.fn)
        request, turn = scope.request, scope.branch.within
        recorder, ledger, name = request.recorder, request.ledger, self.name
        if (
            request.ended
            or ledger.tripped
            or recorder.captures
            or request.has_picks
            or self.config.follows_tools
            or not ledger.start_free_tool(turn, name)
        ):
            return self._run(ToolCall(self, scope, args, kwargs), self.fn)
        # The fast path, which most calls take: no rule applies, so only the span is left to do.
        if ledger.limits.max_repeats:
            ledger.tool_ran(take_position(scope)[0].branch.repeats)
        handle = token = None
        if recorder.tracer is not None and (
            handle := recorder.tool(name, turn, otel.get_current())
        ):
            token = otel.attach(handle.context)
        try:
            result = self.fn(*args, **kwargs)
            if type(result) in UNFINISHED:
                return follow(_UnfinishedToolCall(self, scope, args, kwargs, handle), result)
        except BaseException as error:
            if handle is not None:
                handle.end(error)
            raise
        finally:
            if token is not None:
                otel.detach(token)
        if name not in ledger.tool_log.ran:
            ledger.finish_tool(self.names)
        if handle is not None:
            handle.end()
        return result


class ToolCall(GuardedCall):
    _gated: GatedCall | None = None
    _picker: AgentTurn | None = None

    def __init__(
        self, decorated: DecoratedTool, scope: Scope | None, args: Args, kwargs: Kwargs
    ) -> None:
        if scope and scope.locator is None and scope.owner is not owner():
            take_position(scope)  # fork the task's branch now, or it would end with this call
            scope = SCOPES.get()[decorated.config]
        self._made_at = now()
        self._decorated = decorated
        self._scope = scope
        self._after = scope.branch.tip.turn if scope else None
        self.args = args
        self.kwargs = kwargs
        self.request = scope.request if scope else None
        self.scopes = SCOPES.get()
        self.trace_context = otel.get_current()

    def begin(self) -> None:
        if gated := self._open():
            if not gated.start_free():
                gated.clear(self._arguments, self._repeat(gated))
            self._cleared(gated)

    async def begin_async(self) -> None:
        if gated := self._open():
            if not gated.start_free():
                await gated.clear_async(self._arguments, self._repeat(gated))
            self._cleared(gated)

    def finish(self, error: BaseException | None) -> None:
        if self._gated is not None:
            self._gated.end(error)
        refresh(self._decorated.config)  # agents that it called may have moved its caller's branch

    def _arguments(self) -> dict[str, Any]:
        return self._decorated.bind(self.args, self.kwargs)

    def _repeat(self, gated: GatedCall) -> Repeat:
        branch = self._scope.branch if self._scope else gated.request.ledger.root
        return Repeat(branch.repeats, self._as_given, self._made_at, self._picker)

    def _as_given(self) -> Any:
        """Return the arguments by name, so that it makes no difference how each was passed."""
        try:
            bound = self._decorated.signature.bind(*self.args, **self.kwargs).arguments
        except TypeError:
            return [self.args, self.kwargs]
        for name in bound.keys() & {"self", "cls"}:
            bound[name] = self._decorated.token_of(bound[name])
        return bound

    def _open(self) -> GatedCall | None:
        """Return a `GatedCall` for this call, or ``None`` if an adapter has already allowed it."""
        decorated, scope = self._decorated, self._scope
        if scope is not None and not scope.request.ended:
            if scope.request.cleared and self._claim(scope.request, scope):
                return None
            turn = self._caller(scope)
            return GatedCall(scope.request, turn, decorated.name, self.trace_context)
        gated = GatedCall(
            outside(decorated.config, scope.request if scope else None),
            None,
            decorated.name,
            self.trace_context,
        )
        if decorated.config.require_request:
            try:
                report_no_request(gated.request, "tool", decorated.name, gated.handle)
            except BaseException as error:
                gated.end(error)
                raise
        return gated

    def _caller(self, scope: Scope) -> AgentTurn | None:
        """Return the calling agent: in the app's own loop, the one whose result asked for this."""
        turn, last, name = scope.turn(), self._after, self._decorated.name
        if last is None or last.picks is None:
            witness = scope.request.ledger.witness
            if turn is None and last and witness and name in witness.picks.get(last, ()):
                self._picker = last
            return turn
        if turn is None and name in last.picks:
            return last
        if turn is not None and name not in last.picks:
            return turn  # an agent's own call, after its delegate has returned
        lists = scope.request.ledger.policy.limits_on(last.agent, "tools", last.own)
        if not all(matches(name, allowed) for allowed in lists):
            scope.request.config.warn_once(
                f"the tool {name!r} ran after {last.agent!r} had returned, so that agent's `tools` "
                "did not apply. If its model picked the tool, run it inside the agent, or return "
                "the model's tool calls from the agent. If your own code did, nothing is wrong."
            )
        return turn

    def _cleared(self, gated: GatedCall) -> None:
        self._gated = gated
        if gated.handle is not None:
            self.trace_context = gated.handle.context
        if self._scope is not None and gated.request.config.follows_tools:
            running = gated, self._scope.turn()
            self.trace_context = otel.set_value(RUNNING_TOOL, running, self.trace_context)
        if self._scope is not None and gated.request.ledger.counts_repeats:
            gated.request.ledger.tool_ran(self._scope.branch.repeats)

    def _claim(self, request: OpenRequest, scope: Scope) -> bool:
        """Use up an adapter's clearance for this very call, and return whether there was one."""
        request.check()
        with request.ledger.lock:
            for cleared in request.cleared:
                ours = cleared.turn is scope.turn() or (scope.locator and not scope.locator.exact)
                if ours and self._decorated.name in cleared.names and self._has(cleared.args):
                    request.cleared.remove(cleared)
                    if cleared.handle is not None:
                        self.trace_context = cleared.handle.context
                    return True
        return False

    def _has(self, judged: dict[str, Any] | None) -> bool:
        if judged is None:
            return True
        try:
            return self._decorated.bind(self.args, self.kwargs, only=judged) == judged
        except Undecidable:
            return False


class _UnfinishedToolCall(ToolCall):
    """The coroutine or stream that a plain tool returned on the fast path."""

    def __init__(
        self,
        decorated: DecoratedTool,
        scope: Scope,
        args: Args,
        kwargs: Kwargs,
        handle: SpanHandle | None,
    ) -> None:
        super().__init__(decorated, scope, args, kwargs)
        self._handle = handle

    def finish(self, error: BaseException | None) -> None:
        if error is None and self.request is not None:
            self.request.ledger.finish_tool(self._decorated.names)
        if self._handle is not None:
            self._handle.end(error)
        super().finish(error)
