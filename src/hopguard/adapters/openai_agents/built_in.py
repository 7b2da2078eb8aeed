"""Shell, patch, custom and computer tools. `on_tool_start` gates them, after the SDK's approval."""

from __future__ import annotations

import json
from typing import Any

from agents import ItemHelpers, RunItem, ToolCallOutputItem
from pydantic_core import to_jsonable_python

from hopguard import Violation
from hopguard.adapters import PatchedCall, result_for
from hopguard.adapters.openai_agents.agents import FRAMES, BuiltInCall, OpenAIFrame, OpenAIRunState

_ARGUMENTS = ("action", "operation", "operations", "input")


async def execute(call: PatchedCall, frame: OpenAIFrame) -> Any:
    asked = to_jsonable_python(call["call"].tool_call, fallback=vars)
    # Pass the values as a list. They then tell calls apart, but no condition can read them by name.
    arguments = json.dumps([asked.get(key) for key in _ARGUMENTS])
    try:
        return await _proceed(call, frame, BuiltInCall(arguments))
    except Violation as error:
        if error.outcome == "blocked" or not isinstance(call["hooks"], OpenAIRunState):
            raise
        call["hooks"].corrected = True
        return _refusal(call["agent"], asked, result_for(error))


async def use_computer(call: PatchedCall, frame: OpenAIFrame) -> Any:
    """Run a computer action without showing the guard its arguments.

    The same action on another screen isn't a repeat. The result must be a screenshot, so a refusal
    can't be returned as the result.
    """
    return await _proceed(call, frame, BuiltInCall(None))


def on_failure(call: PatchedCall, frame: OpenAIFrame) -> Any:
    if frame.built_in is not None and frame.built_in.cleared is not None:
        frame.built_in.cleared.failed = True
    return call.proceed()


async def _proceed(call: PatchedCall, frame: OpenAIFrame, built_in: BuiltInCall) -> Any:
    with FRAMES.at(frame._replace(built_in=built_in)):
        item = await call.proceed()
    if built_in.cleared is not None:
        built_in.cleared.failed |= item.raw_item.get("status") == "failed"
        built_in.cleared.end()
    return item


def _refusal(agent: Any, asked: dict[str, Any], text: str) -> RunItem:
    raw = {"type": f"{asked['type']}_output", "call_id": asked["call_id"], "output": text}
    if asked["type"] == "shell_call":
        outcome = {"type": "exit", "exit_code": 1}
        raw["output"] = [{"stdout": "", "stderr": text, "outcome": outcome}]
    elif asked["type"] == "apply_patch_call":
        raw["status"] = "failed"
    ItemHelpers.copy_tool_call_caller(asked, raw)
    return ToolCallOutputItem(agent=agent, output=text, raw_item=raw)
