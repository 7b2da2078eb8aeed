"""The hook around each node's run: where control came from, and where it goes next."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from langgraph.constants import START
from langgraph.errors import GraphInterrupt
from langgraph.types import Send

from hopguard.adapters import PatchedCall
from hopguard.adapters.langgraph import caches, endings, middleware, shape, transfers, words
from hopguard.adapters.langgraph.agents import FRAMES, GraphRun, LangGraphFrame, NodeRun, Place
from hopguard.adapters.langgraph.messages import MESSAGES
from hopguard.adapters.langgraph.state import Trails
from hopguard.adapters.langgraph.sync import now

_GOTO = "branch:to:"
_SENT = "__pregel_push"


def run_node(call: PatchedCall, here: Place) -> Any:
    task, level = call["task"], _level_of(here)
    if task is level.steps.closing:
        return endings.close(level)
    with endings.ending_quietly(level, task) as nodes:
        with level.state.lock:
            nodes.append(node := now(_arrive(level, task, True)))
        with _running(node, task):
            return call.proceed(task=middleware.watched(node, task))


async def arun_node(call: PatchedCall, here: Place) -> Any:
    task, level = call["task"], _level_of(here)
    if task is level.steps.closing:
        return await endings.aclose(level)
    with endings.ending_quietly(level, task) as nodes:
        nodes.append(node := await _arrive(level, task, False))
        with _running(node, task):
            return await call.proceed(task=middleware.watched(node, task))


def _level_of(here: Place) -> GraphRun:
    """Return the graph run for a task. A @task gets its own, like a subgraph of its caller."""
    if isinstance(here, LangGraphFrame):
        return GraphRun(here.node.state, None, here, here.node.level.task)
    return here


async def _arrive(level: GraphRun, task: Any, blocking: bool) -> NodeRun:
    trails: Trails | None = None
    if level.graph is not None:
        sent = _SENT in task.triggers
        key = (task.name, id(task.input)) if sent else task.name
        trails = level.arrivals(key, _step(task), one=sent)
    if not (task.name == START and level.state.closes_steps()):  # START only stores the input
        level.state.run.check()
    # Show the guard the messages now that the state has given them IDs. By those IDs it recognises
    # a message that the app has edited in a later node's input.
    given = [] if level.graph is None else words.messages_in(task.input, level.state.prompt)
    if said := [message for message in given if message.type not in ("ai", "tool")]:
        level.state.run.notice(said, MESSAGES)
    if trails is None and not level.prebuilt:
        trails = await level.reseat((*level.path, task.name), blocking)
    # A graph's first node, an error handler and the node after a cached one have no recorded
    # arrival. They follow the agents that were last in control.
    node = NodeRun(level, task.name, level.last if trails is None else trails)
    node.given = given
    await node.begin(blocking)
    return node


@contextmanager
def _running(node: NodeRun, task: Any) -> Iterator[None]:
    level, state = node.level, node.state
    try:
        with ExitStack() as stack:
            stack.enter_context(caches.keyed(state, task))
            if node.member is not None:
                stack.enter_context(node.member.agent.inside())
            stack.enter_context(FRAMES.at(LangGraphFrame(node)))
            yield
    except GraphInterrupt:
        state.wait_at(node.path, node.outgoing())
        raise
    else:
        if level.prebuilt:
            _tell_model(node, task)
        elif level.graph is not None:
            with state.lock:
                _route(node, task)
    finally:
        if node.member or node.has_passed:
            level.steps.speaker = node.label
        if not level.prebuilt:
            level.last = node.outgoing()
        if level.graph is None:
            level.finish(None)


def _tell_model(node: NodeRun, task: Any) -> None:
    """Send a prebuilt agent back to its model if a corrected tool call would end its turn.

    Otherwise, under ``return_direct``, the correction would become the agent's answer.
    """
    graph, corrected = node.level.graph, node.member and node.member.corrected
    if corrected and node.label == "tools" and not any(_targets(graph, task)):
        task.writes.append((f"{_GOTO}{shape.start_of_turn(graph)}", None))


def _route(node: NodeRun, task: Any) -> None:
    level, graph = node.level, node.level.graph
    targets = list(_targets(graph, task))
    transfers.note_made(node, task, [target for _, target in targets])
    for _, target in targets:
        if target not in graph.nodes:  # LangGraph would log it, and end the run as a success
            node.actor().agent.hand_off(target, reachable=shape.node_names(graph))
    trails = node.outgoing()
    asked = any(member.asks for member in trails)
    for key, target in targets:
        fixed = (key == target and shape.is_static(graph, node.label, target)) or (
            not asked and (shape.is_return(graph, node.label, target) or node.reports_back(target))
        )
        level.expect(key, _step(task), target, trails if fixed else dict.fromkeys(trails, True))
    if not targets:
        level.exits.update(trails)
        if level.host is None and node.member is not None:
            node.member.agent.end()  # end it now, since other branches may run much longer


def _targets(graph: Any, task: Any) -> Iterator[tuple[Hashable, str]]:
    """Yield each node that the task's writes will start, with the key that its task will have."""
    for channel, value in task.writes:
        if isinstance(value, Send):
            yield (value.node, id(value.arg)), value.node
        elif channel.startswith(_GOTO):
            yield (channel.removeprefix(_GOTO),) * 2
        else:
            yield from ((name, name) for name in graph.trigger_to_nodes.get(channel, ()))


def _step(task: Any) -> int:
    return int(task.config["metadata"]["langgraph_step"])
