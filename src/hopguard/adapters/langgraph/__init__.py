"""LangGraph: ``graph = hopguard.instrument(builder.compile(), guard)``."""

from __future__ import annotations

import functools
from typing import Any

from langchain_core.runnables.base import RunnableBindingBase
from langgraph.pregel import Pregel

from hopguard import ConfigurationError, Guard
from hopguard.adapters.langgraph._graphs import attach, hook_graphs
from hopguard.adapters.langgraph._models import hook_models
from hopguard.adapters.langgraph._tasks import hook_tasks
from hopguard.adapters.langgraph._tools import hook_tools


def instrument(app: Any, guard: Guard, *, prompt: str | None = None) -> Any:
    """Guard a compiled graph in place. ``prompt`` is the input's key for the user's words."""
    graph = app
    while isinstance(graph, RunnableBindingBase):
        graph = graph.bound
    if not isinstance(graph, Pregel):
        raise ConfigurationError(
            f"For LangGraph, instrument a compiled graph that runs in this process, not a "
            f"{type(graph).__name__}: graph = hopguard.instrument(builder.compile(), guard)"
        )
    _hook()
    attach(graph, guard, prompt)
    return app


@functools.cache
def _hook() -> None:
    """Each hook is process-wide, and does nothing outside a guarded run."""
    hook_tasks()
    hook_tools()
    hook_models()
    hook_graphs()
