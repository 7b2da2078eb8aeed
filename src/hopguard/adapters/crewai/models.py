"""Checks what an agent's model is offered, and restores what it reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from hopguard.adapters import HostedTool, PatchedCall
from hopguard.adapters.crewai.messages import WITH_FILES, format_for
from hopguard.adapters.crewai.spec import ADAPTER, MODEL_METHODS
from hopguard.adapters.crewai.state import FRAMES, CrewAgentState, CrewRunState, where


def watch_model(llm: Any) -> None:
    ADAPTER.patch_class(type(llm), *MODEL_METHODS)


def call(patched: PatchedCall, _: object) -> Any:
    with _reading(patched) as proceed:
        return proceed()


async def acall(patched: PatchedCall, _: object) -> Any:
    with _reading(patched) as proceed:
        return await proceed()


def _is_its_turn(seat: CrewAgentState, messages: Any, caller: Any) -> bool:
    """The same model also writes summaries and fills memory. A forced answer names no caller."""
    if not isinstance(messages, list):
        return False
    return caller is seat.agent or messages[:1] == list(seat.executor.messages[:1])


@contextmanager
def _reading(patched: PatchedCall) -> Iterator[Callable[[], Any]]:
    """Yield the function that calls the model, with the messages that it is to read."""
    here = where()
    proceed: Callable[[], Any] = patched.proceed
    if here is None or (seat := here.seat) is None or here.in_model:
        yield proceed
        return
    # Read by position: an app's own model class may give its first parameter any name.
    (llm, *args), kwargs = patched.args, patched.kwargs
    messages: Any = args[0] if args else kwargs.get("messages")
    with here.state.aborting():
        if here.tool is None and _is_its_turn(seat, messages, kwargs.get("from_agent")):
            seat.said.clear()
            _show_files(here.state, seat, messages)
            seen = seat.handle.before_model(messages, format_for(llm), tools=_offered(llm)).messages
            if args:
                proceed = partial(patched.original, llm, seen, *args[1:], **kwargs)
            else:
                proceed = partial(patched.proceed, messages=seen)
    with FRAMES.at(replace(here, in_model=True)):
        yield proceed


def _show_files(state: CrewRunState, seat: CrewAgentState, messages: list[Any]) -> None:
    """A crew has no user message. The files that its first task is given stand for the user's."""
    if any(task is seat.executor.task for task in state.tasks[:1]):
        for message in messages:
            if isinstance(message, Mapping) and message.get("files"):
                state.run.notice([{**message, "content": ""}], WITH_FILES)


def _offered(llm: Any) -> Iterator[HostedTool | Mapping[str, Any]]:
    """The tools that the model's own settings add. CrewAI runs an agent's tools itself."""
    types = getattr(llm, "BUILTIN_TOOL_TYPES", {})
    for name in getattr(llm, "builtin_tools", None) or ():
        yield HostedTool(name, (types[name],) if name in types else ())
    # CrewAI sends the provider every keyword that it doesn't know.
    extra = getattr(llm, "additional_params", None) or {}
    for params in (extra, extra.get("extra_body") or {}):
        yield from (tool for tool in params.get("tools") or () if isinstance(tool, Mapping))
        if params.get("web_search_options") is not None:
            yield HostedTool("web_search")
