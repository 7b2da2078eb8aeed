"""Translates what an agent's model is sent, and what it answers."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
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
    UserError,
)
from agents.run_config import CallModelData, ModelInputData

from hopguard.adapters import AgentRun, HostedTool
from hopguard.adapters.formats import OPENAI_RESPONSES

InputFilter = Callable[[CallModelData[Any]], Any]
_LOCAL = (FunctionTool, ApplyPatchTool, ComputerTool, CustomTool, LocalShellTool)


class ModelReader:
    """Reports each model call of one run, around the app's own ``call_model_input_filter``."""

    def __init__(self, their_filter: InputFilter | None, *, server_history: bool) -> None:
        self.their_filter = their_filter
        # With history kept at the provider, a model call's input is only what is new.
        self._sent: list[Any] | None = [] if server_history else None

    async def read(self, agent: AgentRun, data: CallModelData[Any]) -> ModelInputData:
        given, kept = await self._filtered(agent, data), self._sent or ()
        seen = agent.before_model(
            given.input,
            OPENAI_RESPONSES,
            instructions=given.instructions or "",
            tools=_offered(data.agent),
            kept=kept,
        )
        if self._sent is not None:
            self._sent = [*kept, *seen.messages]
        return ModelInputData(seen.messages, seen.instructions or given.instructions)

    async def _filtered(self, agent: AgentRun, data: CallModelData[Any]) -> ModelInputData:
        if self.their_filter is None:
            return data.model_data
        hooks = agent.before_hooks(data.model_data.input, OPENAI_RESPONSES, kept=self._sent or ())
        data.model_data.input = hooks.messages
        filtered = self.their_filter(data)
        given = await filtered if inspect.isawaitable(filtered) else filtered
        if not isinstance(given, ModelInputData):
            raise UserError("Your call_model_input_filter must return a ModelInputData.")
        return ModelInputData(hooks.finish(given.input), given.instructions)


def _offered(agent: Agent[Any]) -> Iterator[HostedTool | Mapping[str, Any]]:
    for tool in agent.tools:
        if isinstance(tool, HostedMCPTool):
            yield {**tool.tool_config, "name": tool.name}
        elif isinstance(tool, ShellTool):
            yield {"type": "shell", "name": tool.name, "environment": tool.environment}
        elif not isinstance(tool, _LOCAL):
            yield HostedTool(tool.name)


def receivers_of(agent: Agent[Any]) -> dict[str, str]:
    """Map each handoff tool's name to the name of its receiver."""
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
