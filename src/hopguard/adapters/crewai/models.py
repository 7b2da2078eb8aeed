"""Checks what an agent's model is offered, restores what it reads, and reports what it used."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from crewai.utilities.agent_utils import extract_tool_call_info

from hopguard.adapters import HostedTool, PatchedCall
from hopguard.adapters.crewai.messages import WITH_FILES, format_for
from hopguard.adapters.crewai.spec import MODEL_METHODS, patch_where_defined
from hopguard.adapters.crewai.state import FRAMES, CrewAgentState, CrewRunState, where

_TRACKING = threading.Lock()


@dataclass
class _ModelCall:
    send: Callable[[], Any]  # calls the model, with the messages that it is to read
    response: Any = None


def watch_model(llm: Any) -> None:
    patch_where_defined(type(llm), *MODEL_METHODS)


def call(patched: PatchedCall, _: object) -> Any:
    with _reading(patched) as model:
        model.response = model.send()
    return model.response


async def acall(patched: PatchedCall, _: object) -> Any:
    with _reading(patched) as model:
        model.response = await model.send()
    return model.response


def track_usage(patched: PatchedCall, _: object) -> Any:
    """Providers report usage in several shapes, so see how much the model's total grows."""
    here = where()
    if here is None or here.tokens is None:
        return patched.proceed()
    summary = patched.instance.get_token_usage_summary
    with _TRACKING, FRAMES.at(replace(here, tokens=None)):  # it may call its base class's
        before = summary().total_tokens
        result = patched.proceed()
        here.tokens.append(summary().total_tokens - before)
    return result


def _is_its_turn(seat: CrewAgentState, messages: Any, caller: Any) -> bool:
    """Whether this is the agent's own model call, and not one for a summary or for memory.

    A forced final answer names no caller, so that is recognised by its first message.
    """
    if not isinstance(messages, list):
        return False
    return caller is seat.agent or messages[:1] == list(seat.executor.messages[:1])


@contextmanager
def _reading(patched: PatchedCall) -> Iterator[_ModelCall]:
    """Report a model's request before the block, and its response after."""
    here, model = where(), _ModelCall(patched.proceed)
    if here is None or (seat := here.seat) is None or here.in_model:
        yield model
        return
    # Read by position: an app's own model class may give its first parameter any name.
    (llm, *args), kwargs = patched.args, patched.kwargs
    messages: Any = args[0] if args else kwargs.get("messages")
    with here.state.aborting():
        if counts := here.tool is None and _is_its_turn(seat, messages, kwargs.get("from_agent")):
            seat.said.clear()
            seat.corrections.clear()
            _show_files(here.state, seat, messages)
            seen = seat.handle.before_model(messages, format_for(llm), tools=_offered(llm)).messages
            if args:
                model.send = partial(patched.original, llm, seen, *args[1:], **kwargs)
            else:
                model.send = partial(patched.proceed, messages=seen)
    tokens: list[int] = []
    try:
        with FRAMES.at(replace(here, in_model=True, tokens=tokens)):
            yield model
    finally:
        # A failed call may still have cost tokens. The text is reported later, once the app's hooks
        # have edited it.
        if counts and (tokens or model.response is not None):
            seat.handle.after_model("", _tools_asked(model.response), sum(tokens) or None)


def _tools_asked(response: Any) -> list[str]:
    """Name the native calls. Only those can race: the text protocol has one action per turn."""
    calls = map(extract_tool_call_info, response if isinstance(response, list) else ())
    return [name for _, name, _ in filter(None, calls)]


def _show_files(state: CrewRunState, seat: CrewAgentState, messages: list[Any]) -> None:
    """Treat the first task's files as the user's attachments, since a crew has no user message."""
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
