"""Adds the guard's capability to each run. Agents outside any guard pass straight through.

The methods are wrapped on the class: a delegate doesn't inherit its caller's capabilities,
``override`` drops an agent's own, and no public call adds one to an agent that is already built.
"""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

from pydantic_ai import Agent, _output
from pydantic_ai.agent import AbstractAgent

from hopguard.adapters import cannot_guard, patch
from hopguard.adapters.pydantic_ai._capability import Guarding
from hopguard.adapters.pydantic_ai._team import guards_of, unwrap
from hopguard.adapters.pydantic_ai._tools import run_choice
from hopguard.adapters.pydantic_ai._watch import Watch, watches_for

Method = Callable[..., Any]


@functools.cache
def patch_agents() -> None:
    patch("pydantic-ai", _HOOKS)
    # All of them end in `iter`, but often in another task. A run belongs where it was called.
    for name in ("run_sync", "run_stream", "run_stream_sync", "run_stream_events"):
        setattr(AbstractAgent, name, _entry(getattr(AbstractAgent, name)))
    Agent.iter = _iter(Agent.iter)  # type: ignore[method-assign]
    AbstractAgent.realtime = _realtime(AbstractAgent.realtime)  # type: ignore[method-assign]


def _attach(agent: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Watch]:
    """Put our capabilities into ``kwargs``, unless the method that called this one has."""
    agent, given = unwrap(agent), list(kwargs.get("capabilities") or ())
    ours = [item.watch for item in given if isinstance(item, Guarding)]
    if ours and all(watch.target is agent and not watch.used for watch in ours):
        return ours
    watches = watches_for(agent, args[0] if args else kwargs.get("user_prompt"), kwargs)
    if ours or watches:
        theirs = [item for item in given if not isinstance(item, Guarding)]
        kwargs["capabilities"] = [*theirs, *(Guarding(watch) for watch in watches)]
    return watches


def _run(original: Method, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    _attach(agent, args, kwargs)
    return original(agent, *args, **kwargs)


_HOOKS: list[tuple[Any, str, Method]] = [
    (AbstractAgent, "run", _run),
    # Private, because no hook is told which function a `Choice` stands for.
    (_output, "execute_choice_action", run_choice),
]


# Below, the agent must be called `self`. Pydantic AI names an agent after its caller's variable,
# and skips such frames to find the caller. So these can't go through `patch`.


def _entry(original: Method) -> Method:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        _attach(self, args, kwargs)
        return original(self, *args, **kwargs)

    return method


def _iter(original: Method) -> Method:
    @asynccontextmanager
    async def guarded(self: Any, watches: list[Watch], block: Any) -> AsyncIterator[Any]:
        with ExitStack() as stack:
            for watch in watches:
                stack.enter_context(_opened(watch))
            async with block as agent_run:
                yield agent_run

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        watches = _attach(self, args, kwargs)
        block = original(self, *args, **kwargs)
        return guarded(self, watches, block) if watches else block

    return method


def _realtime(original: Method) -> Method:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        for guard in guards_of(unwrap(self)):
            cannot_guard(
                guard,
                f"hopguard can't guard a realtime session of {self.name!r}. Use an agent that is "
                "not instrumented, put @guard.tool on its tools, and open a guard.request.",
            )
        return original(self, *args, **kwargs)

    return method


@contextmanager
def _opened(watch: Watch) -> Iterator[None]:
    watch.used = True
    watch.run.open(hold=True)
    try:
        watch.run.recall(watch.words[:-1])
        with watch.run.inside():
            yield
    except BaseException as error:
        watch.run.close(error)
        raise
    watch.run.close()
