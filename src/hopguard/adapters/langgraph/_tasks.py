"""The hook around each node's run: where control came from, and where it goes next."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from langgraph.errors import GraphInterrupt

# Private, because a callback can't put a node's body inside an agent, and doesn't see where a
# conditional edge or a subgraph's Command really leads.
from langgraph.pregel import _runner
from langgraph.types import Send

from hopguard.adapters.langgraph import _shape
from hopguard.adapters.langgraph._flow import Level, Node
from hopguard.adapters.langgraph._sync import now
from hopguard.adapters.langgraph._watch import HERE, Frame, Trails, at

_GOTO = "branch:to:"
_SENT = "__pregel_push"


def _run(original: Callable[..., Any], /, task: Any, *args: Any, **kwargs: Any) -> Any:
    if (here := HERE.get()) is None:
        return original(task, *args, **kwargs)
    with (here.node if isinstance(here, Frame) else here).watch.lock:
        node = now(_arrive(here, task, True))
    with _running(node, task):
        return original(task, *args, **kwargs)


async def _arun(original: Callable[..., Any], /, task: Any, *args: Any, **kwargs: Any) -> Any:
    if (here := HERE.get()) is None:
        return await original(task, *args, **kwargs)
    with _running(await _arrive(here, task, False), task):
        return await original(task, *args, **kwargs)


async def _arrive(here: Level | Frame, task: Any, blocking: bool) -> Node:
    trails: Trails | None = None
    if isinstance(here, Frame):  # a @task, which runs like a subgraph of the code that calls it
        level = Level(here.node.watch, None, here, here.node.level.task)
    else:
        level, sent = here, _SENT in task.triggers
        key = (task.name, id(task.input)) if sent else task.name
        trails = level.arrivals(key, _step(task), one=sent)
    level.watch.run.check()
    if trails is None and not level.prebuilt:
        trails = await level.reseat((*level.path, task.name), blocking)
    # Nothing is sent to a graph's first node, an error handler, or the node after a cached one.
    node = Node(level, task.name, level.last if trails is None else trails)
    await node.begin(blocking)
    return node


@contextmanager
def _running(node: Node, task: Any) -> Iterator[None]:
    level, watch = node.level, node.watch
    try:
        with ExitStack() as stack:
            if node.member is not None:
                stack.enter_context(node.member.agent.inside())
            stack.enter_context(at(Frame(node)))
            yield
    except GraphInterrupt:
        watch.wait_at(node.path, node.outgoing())
        raise
    else:
        if not level.prebuilt and level.graph is not None:
            with watch.lock:
                _route(node, task)
    finally:
        if not level.prebuilt:
            level.last = node.outgoing()
        if level.graph is None:
            level.finish(None)


def _route(node: Node, task: Any) -> None:
    level, graph = node.level, node.level.graph
    targets = list(_targets(graph, task))
    for _, target in targets:
        if target not in graph.nodes:  # LangGraph would log it, and end the run as a success
            node.actor().agent.hand_off(target, reachable=_shape.node_names(graph))
    trails = node.outgoing()
    asked = any(member.asks for member in trails)
    for key, target in targets:
        fixed = (key == target and _shape.is_static(graph, node.label, target)) or (
            not asked and _shape.is_return(graph, node.label, target)
        )
        level.expect(key, _step(task), target, trails if fixed else dict.fromkeys(trails, True))
    if not targets:
        level.exits.update(trails)
        if level.host is None and node.member is not None:
            node.member.agent.end()  # other branches may go on for long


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


HOOKS: list[tuple[Any, str, Callable[..., Any]]] = [
    (_runner, "run_with_retry", _run),
    (_runner, "arun_with_retry", _arun),
]
