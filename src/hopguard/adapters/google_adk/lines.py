"""Tracks which agent follows which.

ADK's call stack doesn't show that, since a receiver may run inside its sender or after it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from opentelemetry.trace import Span

from hopguard import Violation
from hopguard.adapters import AgentRun, Run, ToolRun


@dataclass
class AgentLine:
    """Agents that follow one another: those of a run, of one tool call or of one agent's code."""

    run: Run
    under: AgentRun | ToolRun | None = None
    task: str = ""
    said: Any = None
    picked: bool = False
    """Whether a model chose the first agent here. If not, the app's author fixed that step."""
    fixed: bool = False
    senders: dict[str, list[AgentRun]] = field(default_factory=dict)
    """For each receiver that has not started yet, the agents that transferred to it."""
    tasks: dict[str, list[tuple[AgentRun, dict[str, Any]]]] = field(default_factory=dict)
    """For each task-mode agent, the calls that it has not started yet: the caller and arguments."""
    refused_tasks: dict[str, Violation] = field(default_factory=dict)
    wraps: str | None = None
    """If this line is a call of an ``AgentTool``, the name of the agent that the tool wraps."""
    error: BaseException | None = None
    """The error that the latest agent here ended with. In a tool call, ADK may make it text."""
    _finished: dict[str, AgentRun] = field(default_factory=dict)

    def expects(self, name: str) -> bool:
        """Whether a model asked for ``name`` here."""
        return self.picked or bool(self.senders.get(name))

    async def start(self, name: str, branch: str | None, span: Span | None) -> AgentRun:
        if senders := self.senders.get(name):
            return await self.run.astart_agent(name, after=senders.pop(0), span=span)
        if last := self._last(branch or ""):
            return await self.run.astart_agent(name, after=last, fixed=True, span=span)
        fixed, said = self.fixed, self.said
        self.picked, self.fixed, self.said = False, True, None
        return await self.run.astart_agent(
            name, under=self.under, fixed=fixed, task=self.task, said=said, span=span
        )

    def finished(self, agent: AgentRun, branch: str | None) -> None:
        self._finished.pop(branch or "", None)
        self._finished[branch or ""] = agent

    def _last(self, branch: str) -> AgentRun | None:
        """Find the last agent to finish on ADK's ``branch``, an ancestor or a descendant of it.

        Agents on parallel branches don't count.
        """
        for other, agent in reversed(self._finished.items()):
            short, long = sorted((branch, other), key=len)
            if not short or f"{long}.".startswith(f"{short}."):
                return agent
        return None


def called(call: ToolRun, tool: BaseTool, arguments: dict[str, Any]) -> AgentLine:
    """Return the line of the agents that run inside a tool call."""
    request = arguments.get("request")
    task = request if isinstance(request, str) else ""
    wraps = tool.agent.name if isinstance(tool, AgentTool) else None
    return AgentLine(call.agent.run, call, task, arguments, picked=True, wraps=wraps)
