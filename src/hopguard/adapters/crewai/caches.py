"""Keeps a tool's or a coworker's cached result from a request with other words or constraints."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hopguard.adapters import PatchedCall
from hopguard.adapters.crewai.spec import CACHE_METHODS, patch_where_defined
from hopguard.adapters.crewai.state import FRAMES, CrewFrame, where


def watch_cache(executor: Any) -> None:
    if (cache := _cache_of(executor)) is not None:
        patch_where_defined(type(cache), *CACHE_METHODS)


def read(call: PatchedCall, _: object) -> Any:
    if (here := _frame_of(call)) is None:
        return call.proceed()
    scope = here.state.run.cache_scope()
    with FRAMES.at(replace(here, in_cache=True)):
        for suffix in scope.to_read():
            if (found := call.proceed(input=call.kwargs["input"] + suffix)) is not None:
                scope.hit(suffix)
                return found
    return None


def add(call: PatchedCall, _: object) -> Any:
    if (here := _frame_of(call)) is None:
        return call.proceed()
    if here.call and here.call.failed:
        return None  # don't cache an MCP server's error: it would later pass for a success
    # If we didn't see the call begin, its result may depend on anything: use the most private key.
    suffix = here.call.cache.to_write() if here.call else here.state.run.cache_scope().to_read()[0]
    with FRAMES.at(replace(here, in_cache=True)):
        return call.proceed(input=call.kwargs["input"] + suffix)


def _cache_of(executor: Any) -> Any:
    return executor.tools_handler.cache if executor.tools_handler else None


def _frame_of(call: PatchedCall) -> CrewFrame | None:
    """Return the frame if this is the agent's tool cache. ``@CrewBase`` uses the same class."""
    here = where()
    if here is None or here.seat is None or here.in_cache or "input" not in call.kwargs:
        return None
    return here if call.instance is _cache_of(here.seat.executor) else None
