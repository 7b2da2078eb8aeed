"""Checks and restores what an agent's model reads.

``PRE_MODEL_CALL`` can't: its messages are the agent's stored history, a summary may replace them
after it has run, and with a custom model it misses planned steps and the forced final answer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from hopguard.adapters import holding, patch
from hopguard.adapters.crewai._kickoff import Seat, where

# A model's `call` may go through its base class's, or call itself again.
_CALLING: ContextVar[Seat | None] = ContextVar("hopguard.crewai.calling", default=None)


def watch_model(llm: Any) -> None:
    patch("crewai", [(type(llm), "call", _call), (type(llm), "acall", _acall)])


def _call(original: Callable[..., Any], llm: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _reading(llm, args, kwargs) as (args, kwargs):
        return original(llm, *args, **kwargs)


async def _acall(original: Callable[..., Any], llm: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _reading(llm, args, kwargs) as (args, kwargs):
        return await original(llm, *args, **kwargs)


def _is_its_turn(seat: Seat, messages: Any, caller: Any) -> bool:
    """The same model also writes summaries and fills memory. A forced answer names no caller."""
    if not isinstance(messages, list):
        return False
    return caller is seat.agent or messages[:1] == list(seat.executor.messages[:1])


@contextmanager
def _reading(llm: Any, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    here = where()
    if here is None or (seat := here.seat) is None or _CALLING.get() is seat:
        yield args, kwargs
        return
    messages = args[0] if args else kwargs.get("messages")
    with here.kickoff.aborting():
        if here.tool is None and _is_its_turn(seat, messages, kwargs.get("from_agent")):
            seat.said.clear()
            for name in getattr(llm, "builtin_tools", None) or ():
                seat.handle.cannot_gate(name)
            seen = seat.handle.read(messages)
            if args:
                args = (seen, *args[1:])
            else:
                kwargs = {**kwargs, "messages": seen}
    with holding(_CALLING, seat):
        yield args, kwargs
