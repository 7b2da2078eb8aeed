"""LangGraph: ``graph = hopguard.instrument(builder.compile(), guard)``."""

from __future__ import annotations

from typing import Any

from langchain_core.runnables.base import RunnableBindingBase
from langgraph.pregel import Pregel

from hopguard import ConfigurationError, Guard
from hopguard.adapters import patch
from hopguard.adapters.langgraph import _graphs, _models, _tasks, _tools

# Each is process-wide, and does nothing outside a guarded run.
_HOOKS = [*_tasks.HOOKS, *_tools.HOOKS, *_models.HOOKS, *_graphs.HOOKS]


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
    patch("langgraph", _HOOKS)
    _graphs.attach(graph, guard, prompt)
    return app
