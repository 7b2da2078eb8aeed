"""Tools that run at the model's provider."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def hosted_tool_names(spec: Mapping[str, Any]) -> list[str]:
    """Return the names to give `AgentRun.cannot_gate` for a tool in OpenAI's or Anthropic's format.

    An MCP server stands for its ``allowed_tools``, if it lists any.
    """
    allowed = spec.get("allowed_tools") or ()
    listed = allowed.get("tool_names") if isinstance(allowed, Mapping) else allowed
    name = (spec.get("function") or spec).get("name") or spec.get("type")
    return list(listed or filter(None, [name]))
