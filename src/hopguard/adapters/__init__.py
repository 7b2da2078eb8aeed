"""The interface through which an adapter reports a framework's events. See docs/adapters.md."""

from hopguard.adapters._agent import AgentRun, ToolRun
from hopguard.adapters._run import Run, current_runs, current_tools
from hopguard.core.messages import user_turns

__all__ = ["AgentRun", "Run", "ToolRun", "current_runs", "current_tools", "user_turns"]
