"""Translates what an agent's model is sent, and what it answers."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    Handoff,
    HostedMCPTool,
    LocalShellTool,
    ShellTool,
)
from agents.run_config import ModelInputData

from hopguard.adapters import AgentRun, HostedTool

_LOCAL = (FunctionTool, ApplyPatchTool, ComputerTool, CustomTool, LocalShellTool)


class ModelReader:
    """Reports each model call of one run."""

    def __init__(self, *, server_history: bool) -> None:
        # With history kept at the provider, a model call's input is only what is new.
        self._sent: list[Any] | None = [] if server_history else None

    def read(self, agent: AgentRun, native: Agent[Any], given: ModelInputData) -> ModelInputData:
        sent, tools = self._sent, _offered(native)
        if sent is None:
            seen = agent.before_model(
                given.input, tools=tools, instructions=given.instructions or ""
            )
            return given if seen is given.input else ModelInputData(seen, given.instructions)
        sent += given.input
        known = set(map(id, sent))
        seen = agent.before_model(list(sent), tools=tools, instructions=given.instructions or "")
        added = [item for item in seen if id(item) not in known]
        if not added:
            return given
        # The provider stores all input, but not instructions, so the constraints go there.
        request = agent.package
        words = [item for item in added if item["content"] in (*request.earlier, request.request)]
        rules = [item["content"] for item in added if item not in words]
        sent += words
        instructions = "\n\n".join(filter(None, [given.instructions, *rules]))
        return ModelInputData([*given.input, *words], instructions or None)


def _offered(agent: Agent[Any]) -> Iterator[HostedTool | Mapping[str, Any]]:
    for tool in agent.tools:
        if isinstance(tool, HostedMCPTool):
            yield {**tool.tool_config, "name": tool.name}
        elif isinstance(tool, ShellTool):
            yield {"type": "shell", "name": tool.name, "environment": tool.environment}
        elif not isinstance(tool, _LOCAL):
            yield HostedTool(tool.name)


def receivers_of(agent: Agent[Any]) -> dict[str, str]:
    """Map each handoff tool's name to its agent's."""
    return dict(
        (item.tool_name, item.agent_name)
        if isinstance(item, Handoff)
        else (Handoff.default_tool_name(item), item.name)
        for item in agent.handoffs
    )


def arguments_of(call: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(call.arguments or "{}")
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
