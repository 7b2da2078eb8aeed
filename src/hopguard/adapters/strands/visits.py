"""One run of an agent, a Swarm or a Graph, and whom it follows or works for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from opentelemetry.trace import Span
from strands import Agent
from strands.multiagent import Swarm

from hopguard import Violation
from hopguard.adapters import AgentRun, Frames, HookPass, Run, ToolRun
from hopguard.adapters.strands.spec import ADAPTER

_UNNAMED = "Strands Agents"


@dataclass(eq=False)
class StrandsVisit:
    app: Any
    run: Run
    parent: StrandsVisit | StrandsCall | None  # None for the one that opened the run
    prompt: list[Any]  # as messages
    task: str = ""
    streams: bool = False  # true once in `stream_async`, which every way of running an app calls
    agent: AgentRun | None = None  # an agent's own, or the last of a team's to finish
    shown: HookPass | None = None  # what the app's middleware has been given for this model call
    ungated: dict[str, Any] = field(default_factory=dict)  # the model's calls, until they run
    asked: dict[str, Any] | None = None  # in a Swarm, the handoff that will be made next
    done: dict[str, AgentRun] = field(default_factory=dict)  # a team's nodes, latest last
    error: BaseException | None = None  # raised by an agent under it, and swallowed by Strands
    waits: bool = False  # one of a team's agents has paused

    @property
    def visit(self) -> StrandsVisit:
        return self

    @property
    def is_team(self) -> bool:
        return not isinstance(self.app, Agent)

    @property
    def team(self) -> StrandsVisit | None:
        parent = self.parent
        return parent if isinstance(parent, StrandsVisit) and parent.is_team else None

    @property
    def node(self) -> str | None:
        nodes = self.team.app.nodes.items() if self.team else ()
        return next((name for name, node in nodes if node.executor is self.app), None)

    async def start(self, span: Span | None) -> None:
        caller = self.parent if isinstance(self.parent, StrandsCall) else None
        name = self.app.name
        if name == _UNNAMED:
            name = self.node or (caller.name if caller else name)
        try:
            self.agent = await self.run.astart_agent(
                name, task=self.task, said=self.task, span=span, **self._place(name)
            )
        except Violation as refusal:
            if caller:
                caller.refusal = refusal
            raise

    def finish(self, *, paused: bool = False) -> None:
        """End the agent, and let its team's next node follow it."""
        if self.agent:
            self.agent.end()
        if (team := self.team) and self.agent:
            team.waits |= paused
            team.agent, node = self.agent, self.node or ""
            team.done.pop(node, None)
            team.done[node] = self.agent

    def _place(self, name: str) -> dict[str, Any]:
        parent, team = self.parent, self.team
        if isinstance(parent, StrandsCall):
            under, receivers = parent.tool or parent.visit.agent, parent.visit.receivers()
            return {"under": under, "picked": True, "receivers": receivers}
        if team is None:  # the run's first agent, or one that a hook has run
            return {"under": parent and parent.agent, "picked": False}
        before, fixed = team.agent, not isinstance(team.app, Swarm)
        if fixed and (node := self.node):
            edges = {e.from_node.node_id: e for e in team.app.edges if e.to_node.node_id == node}
            if source := next((name for name in reversed(team.done) if name in edges), None):
                before, fixed = team.done[source], edges[source].condition is None
        if before is None:
            return team._place(name)
        asked, team.asked = team.asked, None
        # The guard counts no hop when an agent follows itself, unless we report a handoff.
        if asked or (before.name == name and self.node in team.done):
            before.hand_off(name, reachable=[name], **asked or {})
        return {"after": before, "fixed": fixed}

    def receivers(self) -> list[str]:
        """Name the other agents that this one's model can pick."""
        names = list(self.team.app.nodes) if self.team and isinstance(self.team.app, Swarm) else []
        tools: Any = self.app.tool_registry.registry.values()
        names += [tool.agent.name for tool in tools if getattr(tool, "delegate", None) is not None]
        return [name for name in names if name != self.app.name]


@dataclass(eq=False)
class StrandsCall:
    """The frame inside a tool's body. ``tool`` is ``None`` for a tool that only hands off."""

    visit: StrandsVisit
    name: str
    tool: ToolRun | None = None
    refusal: Violation | None = None  # of an agent that it ran, which Strands turns into text


FRAMES: Frames[StrandsVisit | StrandsCall] = Frames(ADAPTER)


def answer(text: str) -> Any:
    return {"role": "assistant", "content": [{"text": text}]}


def current_visit(app: Any = None) -> StrandsVisit | None:
    """Return the visit that this code is in. With ``app``, only a visit of that app."""
    frame = FRAMES.get()
    return frame.visit if frame and (app is None or frame.visit.app is app) else None
