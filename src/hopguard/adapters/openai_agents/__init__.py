"""The OpenAI Agents SDK: ``Runner = hopguard.instrument(Runner, guard)``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from agents import Runner

from hopguard import ConfigurationError, Guard
from hopguard.adapters import current_tools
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
    if (known := getattr(runner, "hopguard", None)) is not None:
        if known is not guard:
            raise ConfigurationError(f"This Runner is already under the guard {known.name!r}.")
        return runner
    _patch_sdk()
    methods = {name: _guarded(runner, name, lambda: guard) for name in _METHODS}
    return type(runner.__name__, (runner,), {**methods, "hopguard": guard})


@functools.cache
def _patch_sdk() -> None:
    gate_function_tools()
    # Agent.as_tool calls the SDK's own Runner, and passes it none of the caller's hooks.
    for name in _METHODS:
        setattr(Runner, name, _guarded(Runner, name, _guard_of_enclosing_tool))


def _guard_of_enclosing_tool() -> Guard | None:
    runs = (tool.agent.run for tool in current_tools())
    return next((run.guard for run in runs if isinstance(run.state, Watch)), None)


def _guarded(runner: type, name: str, find_guard: Callable[[], Guard | None]) -> Any:
    function = getattr(runner, name).__func__

    # Not `async def` for `run`: a coroutine belongs to the request in which it was called.
    @functools.wraps(function)
    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        original = function.__get__(cls)
        guard = None if is_watched(kwargs) else find_guard()
        if guard is None:
            return original(*args, **kwargs)
        return start(guard, name, original, args, kwargs)

    return classmethod(method)
