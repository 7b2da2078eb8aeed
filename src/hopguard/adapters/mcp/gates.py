"""The gate on a server's own tools."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from opentelemetry import context as otel

from hopguard._callables.proxy import decorated_of
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import SCOPES, Scope, enter, leave, open_scope, owner, take_position
from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.tool import GatedCall, Repeat
from hopguard.adapters import holding, violation_in
from hopguard.adapters._kit.wrapping import WrappingTool
from hopguard.adapters.mcp.doors import VISIT, explain
from hopguard.core.conditions import Undecidable
from hopguard.core.gate import EarlierGate
from hopguard.core.schemas import from_schema
from hopguard.telemetry._names import UNKNOWN

T = TypeVar("T")


class ServedTool(NamedTuple):
    """A call, as the server is about to run it."""

    names: tuple[str, ...]  # the name that it was called by, and then others that a rule may use
    arguments: dict[str, Any]
    schema: dict[str, Any] | None  # None if the server lists no such tool

    def read(self) -> dict[str, Any]:
        return from_schema(self.arguments, self.schema)


@dataclass
class _PassedCall:
    """A call that has passed the gate, so that its later stages don't count it again.

    FastMCP takes one call through a server twice, and then through each mounted server.
    """

    gated: GatedCall
    tool: ServedTool
    stages: set[object] = field(default_factory=set)

    def goes_on_to(self, stage: object, tool: ServedTool) -> bool:
        is_it = tool.names[0] in self.tool.names and stage not in self.stages
        return is_it and self.gated.is_running


_PASSED: ContextVar[_PassedCall | None] = ContextVar("hopguard.mcp.passed", default=None)


def decorated_names(fn: Any) -> tuple[str, ...]:
    """Return the name that ``@guard.tool`` gave the function, so that it isn't gated twice."""
    names: tuple[str, ...] = getattr(decorated_of(fn), "names", ())
    return names


class McpGate:
    """Gates a server's tools. ``refusal`` builds the exception that sends an error result."""

    def __init__(
        self,
        config: GuardConfig,
        refusal: Callable[[str], Exception],
        succeeded: Callable[[Any], bool],
    ) -> None:
        self._config = config
        self._refusal = refusal
        self._succeeded = succeeded

    async def run(self, stage: object, tool: ServedTool, proceed: Callable[[], Awaitable[T]]) -> T:
        """Run a call if the rules allow. ``stage`` identifies the point that it has reached."""
        try:
            with self._in_request() as scope:
                return await self._pass(scope, stage, tool, proceed)
        except Exception as error:
            if (violation := violation_in(error)) is None:
                raise
            outer = _PASSED.get()
            if (visit := VISIT.get()) and not (outer and outer.gated.request is visit.request):
                visit.refusal = violation
            raise self._refusal(explain(violation)) from violation

    async def _pass(
        self, scope: Scope, stage: object, tool: ServedTool, proceed: Callable[[], Awaitable[T]]
    ) -> T:
        request, outer = scope.request, _PASSED.get()
        if outer and outer.gated.request is request and outer.goes_on_to(stage, tool):
            stages = {*outer.stages, stage}
            if tool.arguments == outer.tool.arguments:
                with holding(_PASSED, _PassedCall(outer.gated, outer.tool, stages)):
                    return await proceed()
            earlier = WrappingTool(outer.gated, None).pass_on(tool.names[0])
        else:
            stages, earlier = {stage}, self._earlier_gate(scope, tool)
        repeats = take_position(scope)[0].branch.repeats
        gated = self._open(scope, tool, earlier)
        await gated.clear_async(tool.read, Repeat(repeats, lambda: [tool.names[0], tool.arguments]))
        hops, clearance = request.ledger.total, gated.clearance()
        request.cleared.append(clearance)
        entered = enter(SCOPES.get(), gated.handle.context if gated.handle else None)
        failure = None
        try:
            with holding(_PASSED, _PassedCall(gated, tool, stages)):
                result = await proceed()
            gated.failed = not self._succeeded(result)
            return result
        except BaseException as error:
            failure = violation_in(error) or error
            raise
        finally:
            leave(entered)
            with suppress(ValueError):  # a decorator may have taken it
                request.cleared.remove(clearance)
            if request.ledger.total > hops:  # a tool that runs an agent is a delegation
                gated.passed_control()
            else:
                request.ledger.tool_ran(repeats)
            gated.end(failure)

    def _open(self, scope: Scope, tool: ServedTool, earlier: EarlierGate | None) -> GatedCall:
        names = tuple(dict.fromkeys(tool.names))
        if tool.schema is None:
            names = (UNKNOWN, *names)  # a name that a model made up stays out of spans and logs
        else:
            self._config.meet_tool(names)
        gated = GatedCall(
            scope.request, scope.turn(), names[0], otel.get_current(), aliases=names[1:]
        )
        gated.earlier = earlier and _for_arguments(earlier, tool)
        return gated

    def _earlier_gate(self, scope: Scope, tool: ServedTool) -> EarlierGate | None:
        visit = VISIT.get()
        if visit is not None and visit.request is scope.request and visit.earlier is not None:
            earlier, visit.earlier = visit.earlier, None
            return earlier
        wrapper = WrappingTool.here(scope)  # where the caller is in this process
        return wrapper.pass_on(tool.names[0]) if wrapper else None

    @contextmanager
    def _in_request(self) -> Iterator[Scope]:
        """A call that is in no request gets one of its own, which has no user's words."""
        if (scope := open_scope(self._config)) is not None:
            yield scope
            return
        entry = RequestEntry(self._config, "", join=False)
        entry.begin()
        # With home=False, a run that the tool starts with a text opens its own request for those
        # words.
        scope = Scope(entry.request, entry.branch, owner(), home=False)
        entered, failure = enter({**entry.scopes, self._config: scope}, entry.trace_context), None
        try:
            yield scope
        except BaseException as error:
            failure = violation_in(error) or error
            raise
        finally:
            leave(entered)
            entry.finish(failure)


def _for_arguments(earlier: EarlierGate, tool: ServedTool) -> EarlierGate:
    """Drop the earlier gate's approvals if the arguments differ from what the approver saw."""
    with suppress(Undecidable):
        if not earlier.approved or earlier.args in (tool.arguments, tool.read()):
            return earlier
    return earlier._replace(approved=())
