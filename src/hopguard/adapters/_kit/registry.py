"""``hopguard.instrument``: finds the adapter that accepts an object."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from importlib import import_module
from typing import Any, TypeVar

from hopguard._api.guard import Guard
from hopguard.adapters._kit.spec import Adapter
from hopguard.core.errors import ConfigurationError

T = TypeVar("T")

# Modules of hopguard.adapters, none of which imports its framework. The OpenAI Agents SDK comes
# last, since an app's own package may well be called "agents" too.
_SHIPPED = (
    *("langgraph", "agent_framework", "praisonai", "google_adk", "crewai", "pydantic_ai"),
    *("strands", "a2a", "mcp", "httpx", "celery", "asgi", "openai_agents"),
)
ENTRY_POINTS = "hopguard.adapters"


def instrument(obj: T, guard: Guard, **options: Any) -> T:
    """Put a framework's app under ``guard``, and return the object to use in its place.

    Args:
        obj: The app, such as a compiled graph or a crew. docs/frameworks.md says what to pass for
            each framework. It can also be a client or a server, as in docs/services.md.
        guard: The guard whose rules apply.
        **options: Options of that framework's adapter, such as ``prompt=`` for LangGraph.

    Raises:
        ConfigurationError: No adapter takes ``obj``, the framework's version isn't supported, or
            an option is unknown.
    """
    if not isinstance(guard, Guard):
        raise ConfigurationError("Call it as hopguard.instrument(app, guard).")
    sample = obj[0] if isinstance(obj, (list, tuple)) and obj else obj
    adapter = next((adapter for adapter in adapters() if adapter.accepts(sample)), None)
    if adapter is None:
        raise ConfigurationError(
            f"hopguard can't instrument a {type(obj).__name__}. It takes the OpenAI Agents SDK's "
            "Runner class, a compiled LangGraph graph, an Agent Framework Workflow, a PraisonAI "
            "agent or team, a Pydantic AI Agent, an ADK Runner or App, a Crew or a Flow, a "
            "Strands Agent, Swarm or Graph, an A2A Client or AgentExecutor, an MCP client or "
            "server, an ASGI app, an httpx client or a Celery app. Guard anything else with "
            "@guard.agent and @guard.tool."
        )
    guarded: T = adapter.instrument(obj, guard, **options)
    return guarded


def adapters() -> Iterator[Adapter]:
    """Yield the adapters that ship, and then those that other packages register."""
    for name in _SHIPPED:
        yield import_module(f"hopguard.adapters.{name}").ADAPTER
    yield from _registered()


@functools.cache
def _registered() -> list[Adapter]:
    from importlib.metadata import entry_points

    found = []
    for point in entry_points(group=ENTRY_POINTS):
        if not isinstance(adapter := point.load(), Adapter):
            raise ConfigurationError(
                f"The entry point {point.name!r} in {ENTRY_POINTS} is {point.value}, which is no "
                "hopguard.adapters.Adapter."
            )
        found.append(adapter)
    return found
