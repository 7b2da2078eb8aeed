"""PraisonAI: ``hopguard.instrument(agent, guard)``.

Its public hooks are not enough. They belong to one agent and not to those it reaches, the model
hook fires once for a whole tool loop and not for a stream, and ``handoff_to`` passes no hook. So
methods are wrapped on its classes, once, and do nothing outside a guarded run.
"""

from __future__ import annotations

import functools
from typing import Any

import wrapt
from praisonaiagents.agent.agent import Agent
from praisonaiagents.agents.agents import AgentTeam
from praisonaiagents.workflows.workflows import AgentFlow

from hopguard import ConfigurationError, Guard
from hopguard.adapters.praisonai import _entries, _marks, _models, _tools

_WRAPPERS = (*_entries.WRAPPERS, *_tools.WRAPPERS, *_models.WRAPPERS)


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
    _wrap_classes()
    for app in apps:
        _marks.mark(app, guard)
    return obj


@functools.cache
def _wrap_classes() -> None:
    needed = [(cls, name) for cls, name, _ in _WRAPPERS] + [*_tools.USES, *_models.USES]
    for cls, name in needed:
        if not hasattr(cls, name):
            raise ConfigurationError(
                f"This version of praisonaiagents has no {cls.__name__}.{name}, which hopguard "
                "needs. docs/frameworks.md lists the supported versions."
            )
    for cls, name, wrapper in _WRAPPERS:
        wrapt.wrap_function_wrapper(cls, name, wrapper)
    _models.wrap_openai_clients()
