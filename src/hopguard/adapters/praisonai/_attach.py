"""PraisonAI: ``hopguard.instrument(agent, guard)``.

Its public hooks are not enough. They belong to one agent and not to those it reaches, the model
hook fires once for a whole tool loop and not for a stream, and ``handoff_to`` passes no hook. So
methods are wrapped on its classes, once, and do nothing outside a guarded run.
"""

from __future__ import annotations

from typing import Any

from praisonaiagents.agent.agent import Agent
from praisonaiagents.agents.agents import AgentTeam
from praisonaiagents.workflows.workflows import AgentFlow

from hopguard import ConfigurationError, Guard
from hopguard.adapters import patch, require
from hopguard.adapters.praisonai import _entries, _marks, _models, _tools

_HOOKS = (*_entries.HOOKS, *_tools.HOOKS, *_models.HOOKS)


def instrument(obj: Any, guard: Guard) -> Any:
    """Guard an agent, a team or a flow, or a list of them, in place."""
    apps = list(obj) if isinstance(obj, (list, tuple)) else [obj]
    for app in apps:
        if not isinstance(app, (Agent, AgentTeam, AgentFlow)):
            kind = f"the class {app.__name__}" if isinstance(app, type) else type(app).__name__
            raise ConfigurationError(
                "For PraisonAI, instrument an Agent, an AgentTeam or an AgentFlow, or a list of "
                f"them, not {kind}."
            )
        for part in _marks.reachable(app):
            _marks.check(part, guard)
    for cls, name in (*_tools.USES, *_models.USES):
        require("praisonaiagents", cls, name)
    patch("praisonaiagents", _HOOKS)
    _models.wrap_openai_clients()
    for app in apps:
        _marks.mark(app, guard)
    return obj
