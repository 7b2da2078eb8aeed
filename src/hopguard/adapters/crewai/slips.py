"""Counts the calls that never come to the gate, since a model can repeat those for ever too."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from crewai.agent.core import AgentExecutor  # type: ignore[attr-defined]  # its own module has moved
from crewai.tools.tool_usage import ToolUsageError
from crewai.utilities.string_utils import sanitize_tool_name

from hopguard import Violation
from hopguard.adapters import PatchedCall, result_for
from hopguard.adapters.crewai.spec import ADAPTER, PARSE_ARGUMENTS
from hopguard.adapters.crewai.state import CrewAgentState, where


def watch_arguments() -> None:
    """Patch the argument parser under both its names: the executor's and planned steps'."""
    for module in (AgentExecutor.__module__, "crewai.utilities.agent_utils"):
        ADAPTER.patch_class(import_module(module), PARSE_ARGUMENTS)


def count_slip(seat: CrewAgentState, name: str, arguments: Any) -> str | None:
    """Count a faulty call, and return any refusal. After a stop, the next model call aborts."""
    known = any(sanitize_tool_name(tool.name) == name for tool in seat.executor.tools)
    try:
        seat.handle.failed_call(name, arguments, receivers=None if known else ())
    except Violation as error:
        return result_for(error)
    return None


def parse_arguments(call: PatchedCall, _: object) -> Any:
    """Count a native call whose arguments aren't JSON."""
    arguments, error = call.proceed()
    if error is not None and (here := where()) and here.seat:
        refusal = count_slip(here.seat, call["func_name"], call["func_args"])
        error["result"] = refusal or error["result"]
    return arguments, error


def parse_action(call: PatchedCall, _: object) -> Any:
    """Count a text-protocol action whose tool doesn't exist, or whose input can't be read."""
    parsed = call.proceed()
    if isinstance(parsed, ToolUsageError) and (here := where()) and here.seat:
        action = call.instance.action
        if refusal := count_slip(here.seat, sanitize_tool_name(action.tool), action.tool_input):
            return ToolUsageError(refusal)
    return parsed
