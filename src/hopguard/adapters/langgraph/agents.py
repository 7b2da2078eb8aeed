"""Follows control through graphs and nodes, and starts an agent wherever control reaches one.

An undeclared node is known to be an agent only once it calls a model. So each node is given the
agents that control came from, and either takes over from them or passes them to the next node.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from hopguard.adapters import AgentRun, Frames, ToolRun
from hopguard.adapters.langgraph import shape
from hopguard.adapters.langgraph.spec import ADAPTER
from hopguard.adapters.langgraph.state import (
    GraphAgent,
    LangGraphRunState,
    Path,
    Steps,
    SubgraphWork,
    Trails,
)
from hopguard.adapters.langgraph.sync import now


class LangGraphFrame(NamedTuple):
    """Says which node the running code is in, and which of that node's tools, if any."""

    node: NodeRun
    tool: ToolRun | None = None
    tool_name: str = ""
    arguments: Any = None
    in_middleware: bool = False  # in a `wrap_model_call`, outside its handler
    in_model: ModelRead | None = None  # in a model's call


class ModelRead(NamedTuple):
    """What the app gave a model's call, and what the model reads."""

    given: list[Any]
    seen: list[Any]
    chained: bool  # the model continues a response that the provider has stored


class GraphRun:
    """One run of one graph: the outermost, a subgraph, or a graph called by a tool.

    A ``@task`` of the functional API is a level with one node and no graph.
    """

    def __init__(
        self, state: LangGraphRunState, graph: Any, frame: LangGraphFrame | None, task: str
    ) -> None:
        self.state = state
        self.graph = graph
        self.task = task
        self.host = host = frame.node if frame else None
        self.prebuilt = shape.is_prebuilt_agent(graph)
        self.path: Path = host.path if host else ()
        self.prefix = host.name if host else ""  # goes before the names of this graph's nodes
        self.under: AgentRun | ToolRun | None = None
        self.said: Any = None
        self.caller: GraphAgent | None = None  # the agent that this graph runs under
        # The declared agent that this graph's undeclared nodes belong to.
        self.owner: GraphAgent | None = None
        self.member: GraphAgent | None = None  # set if the whole graph is one prebuilt agent
        self.started: list[GraphAgent] = []
        self.last: Trails = {}
        self.exits: Trails = {}
        self.pending: dict[Hashable, list[tuple[int, str, Trails]]] = {}
        self.steps = Steps()
        self.given: list[Any] = []  # a subgraph's input messages, as it received them
        self.in_tool = frame is not None and frame.tool is not None
        self.inline = False  # whether control passes from the host node into this graph, and back
        if frame is not None and frame.tool is not None:
            self.path += (frame.tool_name,)
            self.prefix = (graph and shape.own_name(graph)) or frame.tool_name
            self.under, self.said, self.caller = frame.tool, frame.arguments, frame.node.actor()
        elif host is not None and host.member is not None:
            self.under, self.caller = host.member.agent, host.member
            self.owner = host.member if host.declared else None
        elif host is not None:
            outer, self.inline = host.level, True
            self.under, self.said, self.caller = outer.under, outer.said, outer.caller
            self.owner, self.started, self.last = outer.owner, outer.started, host.onward()
        if graph is None and host is not None:
            self.prefix = host.level.prefix
        self.entry = self.last

    async def begin(self, blocking: bool) -> None:
        if not self.prebuilt:
            return
        name, owner = shape.own_name(self.graph), self.owner
        if owner and (name in (None, owner.agent.name) or not (self.inline or self._knows(name))):
            self.member = owner
        else:
            name = name or self.prefix or self.graph.name
            self.member = await self.seat(name, (*self.path, name), self.entry, blocking, True)
            self.last = {self.member: False}

    def finish(self, error: BaseException | None) -> None:
        if self.inline and self.host is not None:
            # An agent that started inside the subgraph didn't choose a receiver by leaving it.
            left = (self.exits or self.last).items()
            self.host.passed({member: chosen and member in self.entry for member, chosen in left})
        elif self.host is not None:
            for member in self.started[::-1]:
                member.agent.end(error)

    def note_waiting(self) -> None:
        """Record the nodes that were due to run when the graph stopped."""
        for arrivals in list(self.pending.values()):
            for _, target, trails in arrivals:
                self.state.wait_at((*self.path, target), trails)

    def expect(self, key: Hashable, step: int, target: str, trails: Trails) -> None:
        self.pending.setdefault(key, []).append((step, target, trails))

    def arrivals(self, key: Hashable, step: int, *, one: bool) -> Trails | None:
        """Remove and return the agents that earlier steps sent to a node.

        With ``one``, take only the first arrival, since each `Send` starts a task of its own.
        """
        sent = self.pending.get(key, [])
        due: list[Trails] = []
        while sent and sent[0][0] < step and not (one and due):
            due.append(sent.pop(0)[2])
        if not sent:
            self.pending.pop(key, None)
        return merge(due) if due else None

    async def reseat(self, path: Path, blocking: bool) -> Trails | None:
        """After a pause, give control back to the agent that had it at ``path``."""
        state = self.state
        # A node keeps its seat, since several `Send` tasks may wait there. A @task uses its seat
        # up, since a second call of that @task is new work.
        seat = state.seats.pop(path, None) if self.graph is None else state.seats.get(path)
        if seat is None:
            return None
        key = seat.name, seat.home
        if key not in state.reseated:
            state.reseated[key] = await self.seat(seat.name, seat.home, {}, blocking)
        return {state.reseated[key]: seat.chosen}

    async def seat(
        self, name: str, home: Path, trails: Trails, blocking: bool, afresh: bool = False
    ) -> GraphAgent:
        """Give an agent control. ``afresh`` means that it starts on a new list of messages."""
        run = self.state.run
        others = [member for member in trails if member.home != home]
        sender = max(others or trails, key=lambda m: (trails[m], _hop(m)), default=None)
        how: dict[str, Any] = {"under": self.under, "task": self.task, "said": self.said}
        if sender is not None:
            for member in others:
                if member is not sender:  # at a join, each sender's own choice is checked
                    if trails[member] and not member.stand_in:
                        _hand_off(member, name, {})
                    member.agent.end()
            fixed = sender.stand_in or not trails[sender]
            ask = None if fixed else next((a for a in sender.asks if a.target in home), None)
            if not others and not (ask and ask.stock):
                if sender.agent in run.agents and not (afresh and sender.said):
                    return sender
            elif ask is not None:
                sender.asks.remove(ask)
                _hand_off(sender, name, ask.arguments)
            elif not fixed and sender.agent.name == name:  # another agent with the same name
                _hand_off(sender, name, {})
            task = sender.said[0] if sender.said else ""
            how = {"after": sender.agent, "fixed": fixed, "task": task, "said": sender.said}
        agent = run.start_agent(name, **how) if blocking else await run.astart_agent(name, **how)
        member = self.state.latest = GraphAgent(agent, home)
        self.started.append(member)
        self.state.homes.add(home)
        return member

    def reachable(self) -> list[str]:
        """Return the names of the nodes in this graph and in the graphs that contain it."""
        own = [] if self.prebuilt or self.graph is None else shape.node_names(self.graph)
        return [*own, *(self.host.level.reachable() if self.host else ())]

    def _knows(self, name: str | None) -> bool:
        return name is not None and self.state.run.knows(name)


class NodeRun:
    """One run of one node."""

    def __init__(self, level: GraphRun, label: str, trails: Trails) -> None:
        self.level = level
        self.state = level.state
        self.label = label
        self.path = (*level.path, label)
        self.name: str = f"{level.prefix}/{label}" if level.prefix else label
        self.trails = self.came_from = trails
        self.member: GraphAgent | None = level.member
        self.declared: bool = False
        self.has_passed = False
        self.given: list[Any] = []  # the messages in its input
        self.work: list[SubgraphWork] = []  # the messages of the subgraphs that this node has run

    async def begin(self, blocking: bool) -> None:
        """Start the node's agent now, if the guard knows its name.

        Such a node may never call a model that the guard can see.
        """
        level, knows = self.level, self.state.run.knows
        if level.prebuilt or shape.is_plumbing(level.graph, self.label):
            return
        name = next(filter(knows, (self.label, self.name)), None)
        if name is not None:
            self.name, self.declared = name, True
            if level.owner is not None and level.owner.agent.name == name:
                self.member = level.owner
            else:
                self.member = await level.seat(name, self.path, self.trails, blocking)

    def reader(self) -> GraphAgent | None:
        """Return the agent whose model this node calls, or ``None`` for middleware's own calls."""
        level = self.level
        if level.prebuilt and not shape.is_model_node(level.graph, self.label):
            return None
        member = self._take_over()
        member.stand_in = False
        return member

    def actor(self) -> GraphAgent:
        """Return the agent responsible for this node's actions: its own, or the last one to run."""
        with self.state.lock:
            found = self._known_actor()
            if found is None:
                found = self._take_over()
                found.stand_in = True
            return found

    def is_stranded(self) -> bool:
        """Whether the run has closed, and no agent is responsible for this node's leftover work."""
        return not self.state.open and self._known_actor() is None

    def onward(self) -> Trails:
        """Return the senders for the next subgraph or @task that this node calls.

        Each call after the first counts as a choice, because the node's code picked it.
        """
        return dict.fromkeys(self.trails, True) if self.has_passed else self.trails

    def passed(self, trails: Trails) -> None:
        self.trails, self.has_passed = trails, True

    def reports_back(self, target: str) -> bool:
        """Whether this node's code ran a worker for the agent at ``target``, and returns there."""
        graph, place = self.level.graph, (*self.level.path, target)
        if self.member or not self.has_passed or shape.is_subgraph(graph, self.label):
            return False
        # If ``target`` is also a function that calls an agent, the two nodes are peers, and
        # ``target`` is not a supervisor.
        whole = shape.is_subgraph(graph, target)
        return any((m.home[: len(place)] if whole else m.home) == place for m in self.came_from)

    def outgoing(self) -> Trails:
        if self.member is None:
            return self.trails
        return {} if self.member is self.level.owner else {self.member: False}

    def _known_actor(self) -> GraphAgent | None:
        return self.member or next(iter(self.trails), None) or self.level.caller

    def _take_over(self) -> GraphAgent:
        # An agent that starts here is not declared, so it has no `echo` to wait for.
        with self.state.lock:
            if self.member is None:
                level = self.level
                self.member = level.owner or now(
                    level.seat(self.name, self.path, self.trails, True)
                )
            return self.member


# While a graph is between nodes, the current place is its `GraphRun`.
Place = GraphRun | LangGraphFrame
FRAMES = Frames[Place](ADAPTER)


def merge(arrivals: Iterable[Trails]) -> Trails:
    """Join branches. If an agent ran on several, keep its furthest run and end the others."""
    best: dict[Path, tuple[GraphAgent, bool]] = {}
    for trails in arrivals:
        for member, chosen in trails.items():
            rival = best.setdefault(member.home, (member, chosen))
            if rival[0] is member:
                best[member.home] = member, chosen or rival[1]
            elif (chosen, _hop(member)) > (rival[1], _hop(rival[0])):
                best[member.home] = member, chosen
                rival[0].agent.end()
            else:
                member.agent.end()
    return dict(best.values())


def _hop(member: GraphAgent) -> int:
    return member.agent.package.hop


def _hand_off(sender: GraphAgent, receiver: str, arguments: dict[str, Any]) -> None:
    sender.agent.hand_off(
        receiver,
        reachable=[receiver],
        reason=str(arguments.get("reason") or ""),
        task=sender.said[0] if sender.said else "",
        context=arguments,
    )
