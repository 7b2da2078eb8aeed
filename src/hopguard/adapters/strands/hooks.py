"""What happens around the app's own hooks: an agent starts and fails, and text gets redacted."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from strands import Agent, hooks
from strands.middleware import ExecuteToolStage, InvokeModelStage

from hopguard.adapters import PatchedCall, cannot_guard
from hopguard.adapters.formats import BEDROCK
from hopguard.adapters.strands.models import guard_model
from hopguard.adapters.strands.spec import ADAPTER
from hopguard.adapters.strands.tools import guard_tool, report_failures
from hopguard.adapters.strands.visits import FRAMES, StrandsVisit, current_visit

# Both are keyed by an agent's hook registry, which its copies share along with its middleware.
_ours_is_last: WeakSet[hooks.HookRegistry] = WeakSet()
_latest: WeakKeyDictionary[hooks.HookRegistry, object] = WeakKeyDictionary()


def add_middleware(call: PatchedCall) -> Any:
    _ours_is_last.discard(call.instance.hooks)
    return call.proceed()


def _add_ours(agent: Agent) -> None:
    """Add our middleware last. It can't be removed, so an older copy just passes calls on."""

    def unless_replaced(mine: object, context: Any, proceed: Any) -> Any:
        is_latest = _latest.get(context.agent.hooks) is mine
        return guard_model(context, proceed) if is_latest else proceed(context)

    if agent.hooks not in _ours_is_last:
        _latest[agent.hooks] = mine = object()
        agent.add_middleware(InvokeModelStage, partial(unless_replaced, mine))
        agent.add_middleware(ExecuteToolStage, guard_tool)
        _ours_is_last.add(agent.hooks)


def invoke_hooks(call: PatchedCall) -> Any:
    event, visit = call["event"], FRAMES.get()
    if isinstance(event, hooks.BeforeToolCallEvent):  # also for `agent.tool.name()`, outside a run
        outer = current_visit()
        if guard := ADAPTER.guard_for(event.agent, outer.run.guard if outer else None):
            if isinstance(event.agent, Agent):
                _add_ours(event.agent)
            else:
                cannot_guard(
                    guard,
                    "hopguard can't gate the tools of a Strands BidiAgent. Use an Agent, or run "
                    "the BidiAgent outside the guarded app.",
                )
    elif isinstance(visit, StrandsVisit) and getattr(event, "agent", None) is visit.app:
        return _around_hooks(call, event, visit)
    return call.proceed()


async def _around_hooks(call: PatchedCall, event: Any, visit: StrandsVisit) -> Any:
    app = visit.app
    if isinstance(event, hooks.BeforeInvocationEvent) and visit.agent is None:
        await visit.start(app.trace_span)
    if (agent := visit.agent) is None:
        return await call.proceed()
    if isinstance(event, hooks.AfterInvocationEvent) and event.result is None:
        agent.end(sys.exc_info()[1])  # Strands ends its span before the error reaches us
    elif isinstance(event, hooks.AfterToolsEvent):
        report_failures(visit, agent, event.message)
    elif isinstance(event, hooks.MessageAddedEvent):  # this message is stored, so add nothing to it
        shown = agent.before_hooks([event.message], BEDROCK)
        result = await call.proceed()
        shown.finish([event.message])
        return result
    elif isinstance(event, hooks.BeforeInvocationEvent) and event.messages:
        shown = agent.before_hooks(event.messages, BEDROCK, kept=app.messages)
        event.messages = shown.messages
        result = await call.proceed()
        # A hook may set None, which to Strands means the prompt as it was.
        event.messages = event.messages and shown.finish(event.messages)
        return result
    elif isinstance(event, hooks.BeforeModelCallEvent):
        shown = agent.before_hooks(app.messages, BEDROCK)
        app.messages[:] = shown.messages
        try:
            return await call.proceed()
        finally:
            app.messages[:] = shown.finish(app.messages, may_summarise=True)
            visit.shown = None
            _add_ours(app)
    return await call.proceed()
