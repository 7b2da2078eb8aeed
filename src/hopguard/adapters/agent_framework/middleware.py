"""Watches the app's agent and chat middleware, which may redact the user's words."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agent_framework import Message

from hopguard.adapters import HookPass, PatchedCall
from hopguard.adapters.agent_framework.formats import MESSAGES
from hopguard.adapters.agent_framework.frames import AgentFrameworkFrame, AgentFrameworkRunState
from hopguard.adapters.agent_framework.messages import last_text
from hopguard.adapters.agent_framework.models import OWN_CALL, held_by_provider

# The framework's middleware that stores messages or sends them again, and redacts none.
_BOOKKEEPING = ("agent_framework._sessions", "agent_framework._harness")

Begin = Callable[[Sequence[Message]], HookPass]


def around_agent(call: PatchedCall, frame: AgentFrameworkFrame) -> Any:
    if not frame.is_live:
        return call.proceed()
    agent = call["context"].agent
    follows = frame.last is not None or frame.under is not None

    def begin(messages: Sequence[Message]) -> HookPass:
        name = agent.name or agent.id
        return frame.state.run.before_hooks(name, messages, MESSAGES, follows=follows)

    return _watched(call, frame.state, begin)


async def around_model(call: PatchedCall, frame: AgentFrameworkFrame) -> Any:
    context = call["context"]
    if OWN_CALL not in context.kwargs and not frame.calls_models_itself:
        return await call.proceed()
    visit = frame.in_control(last_text(context.messages))
    context.kwargs[OWN_CALL] = True

    def begin(messages: Sequence[Message]) -> HookPass:
        kept = held_by_provider(context.client, context.options or {}, visit)
        return visit.agent.before_hooks(messages, MESSAGES, kept=kept)

    if not frame.calls_models_itself:
        return await _watched(call, frame.state, begin)
    # Leave the executor's frame, so a model that middleware calls isn't taken for the executor's.
    inner = AgentFrameworkFrame(frame.state, under=frame.under, visit=visit)
    try:
        with inner.entered():
            return await _watched(call, frame.state, begin)
    finally:
        inner.ended = True


def _watched(call: PatchedCall, state: AgentFrameworkRunState, begin: Begin) -> Any:
    """Run a copy of the pipeline, since every user of the agent shares it."""
    pipeline = copy.copy(call.instance)
    pipeline._middleware = [
        one if type(one).__module__.startswith(_BOOKKEEPING) else _Watched(one, state, begin)
        for one in pipeline._middleware
    ]
    call.args = (pipeline, *call.args[1:])
    return call.proceed()


class _Watched:
    """Wraps one middleware. Words that we add for it to see aren't passed on or stored."""

    def __init__(self, middleware: Any, state: AgentFrameworkRunState, begin: Begin) -> None:
        self._middleware = middleware
        self._state = state
        self._begin = begin

    async def process(self, context: Any, call_next: Callable[[], Awaitable[None]]) -> None:
        hooks = self._begin(context.messages)
        is_finished = False

        def finish() -> None:
            nonlocal is_finished
            is_finished = True
            _take_out(context, hooks.finish(context.messages))
            self._state.save_words()

        async def onward() -> None:
            finish()
            await call_next()

        if len(hooks.messages) != len(context.messages):
            context.messages = list(hooks.messages)
        try:
            await self._middleware.process(context, onward)
        finally:
            if not is_finished:
                finish()


def _take_out(context: Any, messages: list[Message]) -> None:
    """Take our added messages out again, in place, since the middleware may hold the list."""
    if len(messages) == len(context.messages):
        return
    if isinstance(context.messages, list):
        context.messages[:] = messages
    else:
        context.messages = messages
