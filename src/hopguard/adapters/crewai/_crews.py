"""Opens a `Run` around each way to start a crew, and keeps a crew's copies guarded."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import aclosing, closing, suppress
from contextvars import ContextVar
from types import MethodType
from typing import Any

from crewai import Agent, Crew
from crewai.state.checkpoint_config import apply_checkpoint

from hopguard import Guard
from hopguard.adapters import Run, cannot_guard, holding, user_turns
from hopguard.adapters.crewai._kickoff import Kickoff, Where, at, where

Method = Callable[..., Any]
_ASYNC = ("kickoff_async", "akickoff")
_IN_BATCH = ContextVar("hopguard.crewai.batch", default=False)


def mark(crew: Any, guard: Guard) -> None:
    """Pydantic copies a crew's private attributes, and never serialises them."""
    crew.__pydantic_private__["_hopguard"] = guard


def guard_of(crew: Any) -> Guard | None:
    guard: Guard | None = crew.__pydantic_private__.get("_hopguard")
    return guard


def check_agents(crew: Any, guard: Guard) -> None:
    for agent in (*crew.agents, crew.manager_agent, *(task.agent for task in crew.tasks)):
        if agent is not None and not isinstance(agent, Agent):
            cannot_guard(
                guard,
                f"The agent {agent.role!r} is a {type(agent).__name__}, which calls its model and "
                "tools outside CrewAI, where hopguard can't see them. Make it a crewai.Agent.",
            )


def _copy(original: Method, crew: Any, /, *args: Any, **kwargs: Any) -> Any:
    copy = original(crew, *args, **kwargs)
    if (guard := guard_of(crew)) is not None:
        mark(copy, guard)
    return copy


def _for_each(original: Method, crew: Any, /, *args: Any, **kwargs: Any) -> Any:
    with holding(_IN_BATCH, True):
        return original(crew, *args, **kwargs)


# Not `async def` for any method: a coroutine belongs to the request in which it was called.
def _kick_off(method: str, original: Method, crew: Any, /, *args: Any, **kwargs: Any) -> Any:
    here = where()
    guard = guard_of(crew) or (here.kickoff.run.guard if here else None)
    # `kickoff_async` and streams call `kickoff` in their turn.
    if guard is None or (here and here.kickoff.crew is crew and not here.kickoff.started):
        return original(crew, *args, **kwargs)
    given = inspect.signature(MethodType(original, crew)).bind(*args, **kwargs).arguments
    if (restored := apply_checkpoint(crew, given.pop("from_checkpoint", None))) is not None:
        mark(restored, guard)
        return getattr(restored, method)(**given)
    check_agents(crew, guard)
    run = Run(guard, "", earlier=_earlier(given.get("inputs")))
    kickoff = Kickoff(run, crew, in_batch=_IN_BATCH.get() and here is None)
    here = Where(kickoff)
    streams = crew.stream and method != "replay"

    def call() -> Any:
        with at(here):
            return original(crew, *args, **kwargs)

    async def acall() -> Any:
        with at(here):
            return await original(crew, *args, **kwargs)

    def whole() -> Any:
        with kickoff.running():
            return call()

    async def awhole() -> Any:
        with kickoff.running():
            return await acall()

    # A stream starts its crew when it is first read, and has no public hook on that or its end.
    async def astream() -> Any:
        output = await acall()
        output._async_iterator = run.call(_achunks, here, output._async_iterator)
        return output

    if method in _ASYNC:
        return astream() if streams else run.call(awhole)
    if not streams:
        return run.call(whole)
    output = call()
    output._sync_iterator = run.call(_chunks, here, output._sync_iterator)
    return output


def _chunks(here: Where, chunks: Generator[Any, None, None]) -> Generator[Any, None, None]:
    with here.kickoff.running(), closing(chunks):
        while True:
            with at(here):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk


async def _achunks(here: Where, chunks: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    with here.kickoff.running():
        async with aclosing(chunks):
            while True:
                with at(here):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                yield chunk


def _earlier(inputs: Any) -> list[str]:
    """The user's turns in the input by which CrewAI gives a crew its conversation."""
    if isinstance(inputs, Mapping) and (history := inputs.get("crew_chat_messages")):
        with suppress(ValueError):  # CrewAI reports it, unless a callback converts it first
            return user_turns(json.loads(str(history)))
    return []


HOOKS: list[tuple[type, str, Method]] = [
    *((Crew, name, functools.partial(_kick_off, name)) for name in ("kickoff", "replay", *_ASYNC)),
    (Crew, "kickoff_for_each", _for_each),
    (Crew, "copy", _copy),
]
