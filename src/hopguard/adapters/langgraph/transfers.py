"""Refusing the transfer that a tool asks for, while its model can still be told.

A transfer is counted only when its receiver starts, since it may yet be paused or dropped.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.constants import END
from langgraph.types import Command, Send

from hopguard.adapters import transfer_to_nobody
from hopguard.adapters.langgraph import history, shape
from hopguard.adapters.langgraph.agents import GraphRun, NodeRun
from hopguard.adapters.langgraph.state import BeforeTransfer, GraphAgent, ToolTransfer

_DESTINATION = "__handoff_destination"  # how langgraph-swarm and -supervisor mark a handoff tool
_PREFIXES = ("transfer_to_",)
_ACTIVE = "active_agent"


def destination_of(tool: Any) -> str | None:
    """Name the receiver of a handoff tool that a library made."""
    return (tool.metadata or {}).get(_DESTINATION)


def targets_in(result: Any) -> Iterator[tuple[str, bool]]:
    """Yield each node that a tool's result goes to, and whether it is in the graph above."""
    for command in result if isinstance(result, list) else [result]:
        if isinstance(command, Command):
            goto = command.goto
            for target in [goto] if isinstance(goto, (str, Send)) else goto:
                if target != END:
                    yield target.node if isinstance(target, Send) else target, bool(command.graph)


def check(node: NodeRun, sender: GraphAgent, ask: ToolTransfer, *, upward: bool) -> None:
    """Raise if the transfer would be refused. Do nothing if the graph doesn't show its receiver."""
    level = node.level
    if upward:
        if level.host is None or level.in_tool:
            return
        level = level.host.level
    if level.prebuilt or level.graph is None or sender.stand_in:
        return
    if ask.target in sender.home and not ask.stock:
        return
    labels = shape.node_names(level.graph)
    agents = {label: _agent_at(level, level.graph, level.prefix, label) for label in labels}
    if (receiver := agents.get(ask.target, ask.target)) is not None:
        sender.agent.check_hand_off(
            receiver,
            reachable=[
                name or label
                for label, name in agents.items()
                if not shape.is_plumbing(level.graph, label)
            ],
            reason=str(ask.arguments.get("reason") or ""),
            task=sender.said[0] if sender.said else "",
            context=ask.arguments,
        )


def receivers_for(node: NodeRun, missing: str, tools: dict[str, Any]) -> list[str]:
    """Return the possible receivers, to judge whether calling a ``missing`` tool is a transfer."""
    nodes = node.level.reachable()
    if (
        node.state.run.can_correct
    ):  # otherwise, a transfer to itself is left to LangGraph's own error
        nodes = [name for name in nodes if name not in node.actor().home]
    if transfer_to_nobody(missing, nodes, _PREFIXES) is None:
        return nodes
    offered = {destination_of(tool) or name for name, tool in tools.items()}
    return [name for name in nodes if {name, f"transfer_to_{name}"} & offered] or nodes


def note_made(node: NodeRun, task: Any, targets: list[str]) -> None:
    """When a node finishes, save what is needed to undo a transfer that it made."""
    senders = [member for member in node.outgoing() if member.asks]
    steps = node.level.steps
    channels = steps.loop.channels
    before = {
        key: channels[key].get() if channels[key].is_available() else node.label
        for key, value in task.writes
        if (senders or key == _ACTIVE)
        and isinstance(value, str)
        and value in targets
        and history.is_plain(channels.get(key))
    }
    if before:
        steps.before_transfer = BeforeTransfer(node.state.latest, before)
    for sender in senders:
        if sender.corrected:
            _keep_results(sender, task, channels)


def _keep_results(sender: GraphAgent, task: Any, channels: Any) -> None:
    """Write the results of the sender's other tool calls into the task's messages.

    A transfer drops the results of parallel calls, and so would drop the guard's refusal.
    """
    channel = channels.get(history.KEY)
    appends = channel is not None and not history.is_plain(channel)
    if appends and all(key != history.KEY for key, _ in task.writes):
        # langgraph-supervisor sends each worker its own call, and stores nothing of this turn.
        task.writes.append((history.KEY, _refused_calls(sender)))
        return
    for place, (key, written) in enumerate(list(task.writes)):
        if key == history.KEY and isinstance(written, list):
            calls = history.open_calls(written)
            kept: list[ToolMessage] = [sender.results[i] for i, _ in calls if i in sender.results]
            task.writes[place] = key, [*written, *kept]


def _refused_calls(sender: GraphAgent) -> list[Any]:
    """Return the calls of the sender's last turn that got an error, and then those errors."""
    errors = [result for result in sender.results.values() if result.status == "error"]
    calls = [
        {"id": e.tool_call_id, "name": e.name, "args": sender.arguments.get(e.tool_call_id, {})}
        for e in errors
    ]
    return [AIMessage("", tool_calls=calls), *errors] if errors else []


def _agent_at(level: GraphRun, graph: Any, prefix: str, label: str) -> str | None:
    """Name the agent that a node starts, or return ``None`` if that isn't known until it runs."""
    name = f"{prefix}/{label}" if prefix else label
    if shape.is_plumbing(graph, label):
        return None
    if declared := next(filter(level.state.run.knows, (label, name)), None):
        return None if level.owner and level.owner.agent.name == declared else declared
    if level.owner is not None:
        return None
    if graph is level.graph and (*level.path, label) in level.state.homes:
        return name
    if (inner := shape.subgraph_of(graph, label)) is None:
        return None
    if shape.is_prebuilt_agent(inner):
        return shape.own_name(inner) or name
    first = shape.first_node(inner)
    return None if first is None else _agent_at(level, inner, name, first)
