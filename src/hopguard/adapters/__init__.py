"""The interface through which an adapter reports a framework's events. See docs/adapters.md."""

from hopguard.adapters._kit.handles import AgentRun, Run, ToolRun, current_runs, current_tools
from hopguard.adapters._kit.models import hosted_tool_names
from hopguard.adapters._kit.patching import (
    cannot_guard,
    holding,
    patch,
    require,
    require_same_guard,
)
from hopguard.core.messages import user_turns

__all__ = [
    "AgentRun",
    "Run",
    "ToolRun",
    "cannot_guard",
    "current_runs",
    "current_tools",
    "holding",
    "hosted_tool_names",
    "patch",
    "require",
    "require_same_guard",
    "user_turns",
]
