"""Which guard an agent, a team or a flow is under."""

from __future__ import annotations

import inspect
from typing import Any

from praisonaiagents.agents.agents import AgentTeam
from praisonaiagents.workflows.workflows import AgentFlow

from hopguard import Guard
from hopguard.adapters import cannot_guard, require_same_guard

_ATTRIBUTE = "_hopguard"


def mark(app: Any, guard: Guard) -> None:
    setattr(app, _ATTRIBUTE, guard)


def guard_of(app: Any) -> Guard | None:
    """A team or a flow is also under the guard of any of its agents."""
    marks = (getattr(part, _ATTRIBUTE, None) for part in (app, *_members(app)))
    return next((found for found in marks if isinstance(found, Guard)), None)


def check(app: Any, guard: Guard) -> None:
    """Refuse what ``guard`` would only seem to guard."""
    name = getattr(app, "name", None) or type(app).__name__
    require_same_guard(repr(name), guard_of(app), guard)
    if getattr(app, "backend", None) or getattr(app, "_cli_backend", None):
        cannot_guard(
            guard,
            f"{name!r} runs on a managed or CLI backend, where no guard sees its model or tools.",
        )


def handoff_of(tool: Any) -> Any:
    """Return the ``Handoff`` that a tool was made from, if any."""
    # PraisonAI labels only the tools that an agent's constructor made, and a cycle needs another.
    made = inspect.unwrap(tool) if inspect.isfunction(tool) else None
    if inspect.isfunction(made) and made.__qualname__.startswith("Handoff.to_tool_function."):
        return inspect.getclosurevars(made).nonlocals.get("self")
    return getattr(tool, "_praison_handoff_source", None)


def reachable(app: Any) -> list[Any]:
    """Return ``app``, its agents, and those that they can hand off to."""
    found, waiting = {}, [app]
    while waiting:
        part = waiting.pop()
        if id(part) not in found:
            found[id(part)] = part
            tools = getattr(part, "tools", None)
            handoffs = map(handoff_of, tools if isinstance(tools, list) else ())
            waiting += [*_members(part), *(handoff.agent for handoff in handoffs if handoff)]
    return list(found.values())


def _members(app: Any) -> list[Any]:
    if isinstance(app, AgentFlow):
        return list(app._collect_agents())  # it walks routes, loops and parallel blocks
    return list(app.agents) if isinstance(app, AgentTeam) else []
