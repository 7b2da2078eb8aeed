"""Pydantic AI: ``hopguard.instrument([triage, billing], guard)``."""

from __future__ import annotations

from typing import Any

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability

from hopguard import ConfigurationError, Guard
from hopguard.adapters import require
from hopguard.adapters.pydantic_ai._entries import patch_agents
from hopguard.adapters.pydantic_ai._team import enrol, unwrap

# A hook that the installed version doesn't have would simply never be called.
_HOOKS = (
    "after_model_request",
    "get_wrapper_model",
    "get_wrapper_toolset",
    "prepare_model_request",
    "wrap_node_run",
    "wrap_output_process",
    "wrap_run",
    "wrap_tool_validate",
)


def instrument(app: Any, guard: Guard) -> Any:
    """Guard an agent, or each in a list, in place."""
    require("pydantic-ai", AbstractCapability, *_HOOKS)
    agents = [unwrap(item) for item in (app if isinstance(app, (list, tuple)) else [app])]
    for agent in agents:
        if not isinstance(agent, Agent):
            kind = f"class {agent.__name__}" if isinstance(agent, type) else type(agent).__name__
            raise ConfigurationError(
                f"For Pydantic AI, instrument an Agent or a list of them, not a {kind}."
            )
        if not agent.name:
            # It would be named after a variable at its first run. In a loop over agents that is
            # one name for all of them, and no hop between them would be counted.
            raise ConfigurationError(
                'Give each agent that you instrument a name: Agent(..., name="triage").'
            )
    patch_agents()
    for agent in agents:
        enrol(agent, guard)
    return app
