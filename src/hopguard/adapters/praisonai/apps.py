"""Which guard an agent, a team or a flow is under."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType
from typing import Any

from praisonaiagents.agent.agent import Agent
from praisonaiagents.agents.agents import AgentTeam
from praisonaiagents.workflows.workflows import AgentFlow

from hopguard import ConfigurationError, Guard
from hopguard.adapters import (
    PatchedCall,
    cannot_guard,
    copy_marks,
    mark,
    marks_of,
    require_same_guard,
)
from hopguard.adapters.praisonai.agents import FRAMES
from hopguard.adapters.praisonai.spec import ADAPTER, PARALLEL_HANDOFFS


def attach(obj: Any, guard: Guard) -> Any:
    """Guard an agent, a team or a flow, or a list of them, in place."""
    apps = list(obj) if isinstance(obj, (list, tuple)) else [obj]
    for app in apps:
        if not isinstance(app, (Agent, AgentTeam, AgentFlow)):
            kind = f"the class {app.__name__}" if isinstance(app, type) else type(app).__name__
            raise ConfigurationError(
                "For PraisonAI, instrument an Agent, an AgentTeam or an AgentFlow, or a list of "
                f"them, not {kind}."
            )
        for part in _reachable(app):
            require_guardable(part, guard)
    for app in apps:
        mark(app, guard)
    _patch_early_imports()
    return obj


def _patch_early_imports() -> None:
    """Patch ``parallel_handoffs`` in the modules that have already imported it by name."""
    name, home = PARALLEL_HANDOFFS.target, sys.modules["praisonaiagents.agent.handoff"]
    for module in sys.modules.copy().values():
        if not issubclass(type(module), ModuleType):
            continue
        found = object.__getattribute__(module, "__dict__").get(name)  # wakes no lazy module
        if found is not vars(home)[name] and getattr(found, "__module__", "") == home.__name__:
            ADAPTER.patch_class(module, PARALLEL_HANDOFFS)


def clone(call: PatchedCall) -> Any:
    duplicate = call.proceed()
    copy_marks(call.instance, duplicate)
    return duplicate


def guard_here(app: Any) -> Guard | None:
    """Return the guard of the run around this code, or else the guard of ``app``."""
    here = FRAMES.get()
    return here.run.guard if here else ADAPTER.guard_for(app, _marked_guard(app))


def _marked_guard(app: Any) -> Guard | None:
    """A team or a flow is also under the guard of any of its agents."""
    return next((found.guard for part in (app, *_members(app)) for found in marks_of(part)), None)


def require_guardable(app: Any, guard: Guard) -> None:
    """Refuse what ``guard`` would only seem to guard."""
    name = getattr(app, "name", None) or type(app).__name__
    require_same_guard(repr(name), _marked_guard(app), guard)
    if not isinstance(app, Agent):
        return
    ADAPTER.require(app, "backend", "_cli_backend", "_allow_global_tools", "_session_id")
    ADAPTER.require(app, "_guardrail_fn", "use_system_prompt")
    if app.backend or app._cli_backend:
        cannot_guard(
            guard,
            f"{name!r} runs on a managed or CLI backend, where no guard sees its model or tools. "
            "Run it without that backend, or leave it out of the guarded app.",
        )


def handoff_of(tool: Any) -> Any:
    """Return the ``Handoff`` that a tool was made from, if any."""
    # PraisonAI labels only the tools that an agent's constructor made. A cycle of handoffs needs a
    # tool that is added later, so look in its closure.
    made = inspect.unwrap(tool) if inspect.isfunction(tool) else None
    if inspect.isfunction(made) and made.__qualname__.startswith("Handoff.to_tool_function."):
        return inspect.getclosurevars(made).nonlocals.get("self")
    return getattr(tool, "_praison_handoff_source", None)


def _reachable(app: Any) -> list[Any]:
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
