"""``hopguard.instrument``: picks the adapter for an object, and loads only that one."""

from __future__ import annotations

import inspect
from importlib import import_module
from typing import Any, TypeVar

from hopguard._api.guard import Guard
from hopguard.core.errors import ConfigurationError

T = TypeVar("T")

# A framework's top-level package, and the module in hopguard.adapters that has its `instrument`.
_ADAPTERS = {
    "agents": "openai_agents",
    "langgraph": "langgraph",
    "agent_framework": "agent_framework",
    "agent_framework_orchestrations": "agent_framework",
    "praisonaiagents": "praisonai",
    "google.adk": "google_adk",
    "crewai": "crewai",
    "pydantic_ai": "pydantic_ai",
    "httpx": "httpx",
    "httpx2": "httpx",
    "celery": "celery",
    "starlette": "asgi",
}


def instrument(obj: T, guard: Guard, **options: Any) -> T:
    """Guard a framework's object, and return what to use in its place."""
    if not isinstance(guard, Guard):
        raise ConfigurationError("Call it as hopguard.instrument(app, guard).")
    adapter = _adapter_for(obj[0] if isinstance(obj, (list, tuple)) and obj else obj)
    if adapter is None:
        raise ConfigurationError(
            f"hopguard can't instrument a {type(obj).__name__}. It takes the OpenAI Agents SDK's "
            "Runner class, a compiled LangGraph graph, an Agent Framework Workflow, a PraisonAI "
            "agent or team, a Pydantic AI Agent, an ADK Runner or App, a Crew, an ASGI app, an "
            "httpx client or a Celery app. Guard anything else with @guard.agent and @guard.tool."
        )
    try:
        attach = import_module(f"hopguard.adapters.{adapter}").instrument
    except ImportError as error:
        raise ConfigurationError(
            f"The installed framework lacks something that hopguard needs ({error}). "
            "docs/frameworks.md lists the supported versions."
        ) from error
    try:
        inspect.signature(attach).bind(obj, guard, **options)
    except TypeError as error:
        raise ConfigurationError(f"instrument() for a {type(obj).__name__}: {error}") from None
    guarded: T = attach(obj, guard, **options)
    return guarded


def _adapter_for(obj: Any) -> str | None:
    # From the base class down: an app's own package may well be called "agents".
    for base in reversed((obj if isinstance(obj, type) else type(obj)).__mro__):
        for package, adapter in _ADAPTERS.items():
            if f"{base.__module__}.".startswith(f"{package}."):
                return adapter
    if type(obj).__module__.startswith("langchain_core."):
        return "langgraph"  # a binding around a graph, as `with_retry` makes
    return "asgi" if _is_asgi(obj) else None


def _is_asgi(obj: Any) -> bool:
    try:
        names = list(inspect.signature(obj).parameters)
    except (TypeError, ValueError):
        return False
    return not isinstance(obj, type) and names[1:] == ["receive", "send"]
