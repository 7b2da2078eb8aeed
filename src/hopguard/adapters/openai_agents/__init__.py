"""The OpenAI Agents SDK: ``Runner = hopguard.instrument(Runner, guard)``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from agents import Runner

from hopguard import ConfigurationError, Guard
from hopguard.adapters import current_tools, patch, require_same_guard
from hopguard.adapters.openai_agents._runs import is_watched, start
from hopguard.adapters.openai_agents._tools import gate_function_tools
from hopguard.adapters.openai_agents._watch import Watch

_METHODS = ("run", "run_sync", "run_streamed")


def instrument(runner: Any, guard: Guard) -> Any:
    """Return a guarded subclass. The SDK's own ``Runner`` stays unguarded."""
    if not (isinstance(runner, type) and issubclass(runner, Runner)):
        raise ConfigurationError(
            "For the OpenAI Agents SDK, instrument the Runner class and use what comes back: "
            "Runner = hopguard.instrument(Runner, guard)"
        )
    known = getattr(runner, "hopguard", None)
    require_same_guard("This Runner", known, guard)
    if known is guard:
        return runner
    gate_function_tools()
    patch("openai-agents", _HOOKS)
    methods = {name: _guarded(runner, name, guard) for name in _METHODS}
    return type(runner.__name__, (runner,), {**methods, "hopguard": guard})


def _under_enclosing_tool(name: str, function: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    runs = (tool.agent.run for tool in current_tools())
    guard = next((run.guard for run in runs if isinstance(run.state, Watch)), None)
    return _call(guard, name, function.__get__(cls), args, kwargs)


def _guarded(runner: type, name: str, guard: Guard) -> Any:
    function = getattr(runner, name).__func__

    # Not `async def` for `run`: a coroutine belongs to the request in which it was called.
    @functools.wraps(function)
    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return _call(guard, name, function.__get__(cls), args, kwargs)

    return classmethod(method)


def _call(
    guard: Guard | None,
    name: str,
    original: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if guard is None or is_watched(kwargs):
        return original(*args, **kwargs)
    return start(guard, name, original, args, kwargs)


# Agent.as_tool calls the SDK's own Runner, and passes it none of the caller's hooks.
_HOOKS = [(Runner, name, functools.partial(_under_enclosing_tool, name)) for name in _METHODS]
