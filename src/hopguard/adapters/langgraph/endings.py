"""Ends a stopped graph between two steps, so that no finished work is lost.

An exception in a node would drop all that its step has done. So a stopped node ends quietly, and
the guard replaces the graph's next step with a *closing step*. That step repairs the messages, and
in the outermost graph it adds the last answer. If there is no answer, the graph then raises the
violation.

If there is no thread to repair and no answer to give, the violation is raised at once.
"""

from __future__ import annotations

import dataclasses
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.constants import TAG_HIDDEN
from langgraph.errors import GraphBubbleUp

from hopguard import Violation
from hopguard.adapters import PatchedCall, result_for, violation_in
from hopguard.adapters.langgraph import answers, history, shape
from hopguard.adapters.langgraph.agents import FRAMES, GraphRun, NodeRun, Place
from hopguard.adapters.langgraph.state import SubgraphWork


def tick(call: PatchedCall, here: Place) -> Any:
    """Let LangGraph pick a graph's next tasks, or give a stopped graph its closing step.

    Like LangGraph's own ``tick``, this returns False when no tasks are left.
    """
    if not isinstance(here, GraphRun):
        return call.proceed()
    steps, loop = here.steps, call.instance
    steps.loop = loop
    # Before the first step, the input is not yet in the state.
    if steps.task is None or (stop := _stop_to_close(here)) is None:
        if not (more := call.proceed()):
            _show_host(here)
        return more
    if steps.closing is None:
        steps.closing = _closing_task(here)
        loop.tasks, loop.interrupt_after = {steps.closing.id: steps.closing}, ()
        here.pending.clear()
        return True
    if steps.answered:
        loop.status = "done"
        return False
    _show_host(here)
    raise stop


def end_step(call: PatchedCall, here: Place) -> Any:
    """In a stopped graph, drop a parallel node's pause or transfer, so the closing step runs."""
    try:
        return call.proceed()
    except GraphBubbleUp:
        if not isinstance(here, GraphRun) or _stop_to_close(here) is None:
            raise
        return None


@contextmanager
def ending_quietly(level: GraphRun, task: Any) -> Iterator[list[NodeRun]]:
    """Wrap a task's run, and swallow its error if the graph is to take a closing step.

    The caller appends the task's node to the yielded list, once that node exists.
    """
    steps, run = level.steps, level.state.run
    steps.task, nodes = task, list[NodeRun]()
    try:
        yield nodes
    except Exception as error:
        violation = violation_in(error)
        if level.host is None and violation and violation.outcome == "corrected":
            run.last_answer(error)  # no model saw the correction, so it stops the request
        if _stop_to_close(level) is None:
            raise
        if not task.writes:
            steps.work += [work for node in nodes for work in node.work]
            # Hide the task, or the stream would show an update of None.
            task.config["tags"] = [*task.config.get("tags", ()), TAG_HIDDEN]
    finally:
        if _stop_to_close(level) is not None:
            object.__setattr__(task, "cache_key", None)
            steps.loop.interrupt_after = ()


def close(level: GraphRun) -> None:
    """Run the closing step."""
    task = level.steps.closing
    with FRAMES.at(None):
        _write(level, task.proc.invoke(task.input, task.config) if level.steps.answered else {})


async def aclose(level: GraphRun) -> None:
    task, answered = level.steps.closing, level.steps.answered
    with FRAMES.at(None):
        _write(level, await task.proc.ainvoke(task.input, task.config) if answered else {})


def _stop_to_close(level: GraphRun) -> Violation | None:
    """Return the violation that stopped the request, if this graph needs a closing step."""
    state = level.state
    return state.run.stopped if state.closes_steps() and _conversations(level) else None


def _conversations(level: GraphRun) -> dict[str, list[Any]]:
    loop = level.steps.loop
    return history.conversations(loop.channels, shape.state_keys(level.graph)) if loop else {}


def _show_host(level: GraphRun) -> None:
    """Save a subgraph's messages on its host node, which may be stopped before it returns them."""
    if level.host is not None and level.given and (held := _conversations(level).get(history.KEY)):
        level.host.work.append(SubgraphWork(level.given, held))


def _closing_task(level: GraphRun) -> Any:
    """Build the closing task, named after the node that a front end expects the answer from."""
    steps, graph, last = level.steps, level.graph, level.steps.task
    outermost = level.host is None and history.KEY in _conversations(level)
    text = level.state.run.last_answer() if outermost else None
    steps.answered = text is not None
    name = shape.model_node(graph) or steps.speaker or last.name
    task_id, metadata = str(uuid.uuid4()), last.config["metadata"]
    tags = [tag for tag in last.config.get("tags", ()) if tag != TAG_HIDDEN]
    config = {
        **last.config,
        "run_name": name,
        "tags": tags if steps.answered else [*tags, TAG_HIDDEN],
        "metadata": {**metadata, "langgraph_node": name, "langgraph_step": steps.loop.step},
    }
    return dataclasses.replace(
        last,
        id=task_id,
        name=name,
        input={},
        proc=answers.node_saying(text or ""),
        writes=deque(),
        config=config,
        triggers=tuple(graph.trigger_to_nodes),  # consume every trigger, so that no node follows
        cache_key=None,
    )


def _write(level: GraphRun, answer: dict[str, list[Any]]) -> None:
    steps, state = level.steps, level.state
    writes, result = steps.closing.writes, partial(_result, level)
    for key, held in _conversations(level).items():
        work = steps.work if key == history.KEY else []
        if added := [*history.missing_from(held, work, result), *answer.get(key, ())]:
            writes.append((key, history.appending(steps.loop.channels[key], held, added)))
    if steps.before_transfer is not None and steps.before_transfer.latest is state.latest:
        writes.extend(steps.before_transfer.values.items())


def _result(level: GraphRun, call_id: str, tool: str | None) -> ToolMessage:
    """Return a tool call's real result if there is one, or else an error result.

    The call may have finished in a node that was stopped before it could return the result.
    """
    for member in level.started:
        if call_id in member.results:
            return member.results[call_id]
    stop = level.state.run.stopped
    return history.error_result(call_id, tool, result_for(stop) if stop else "")
