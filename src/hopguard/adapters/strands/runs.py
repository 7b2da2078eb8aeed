"""Opens a run where an app is called, and reads from its stream how it ended."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from strands import Agent
from strands.agent import AgentResult
from strands.interrupt import InterruptException
from strands.multiagent import GraphResult, MultiAgentResult, Status, Swarm, SwarmResult
from strands.multiagent.base import NodeResult
from strands.multiagent.graph import Graph
from strands.telemetry import EventLoopMetrics

from hopguard import ConfigurationError, Guard, Violation
from hopguard.adapters import (
    PatchedCall,
    Run,
    arelay,
    declare_control_flow,
    mark,
    marks_of,
    require_same_guard,
    user_turns,
)
from hopguard.adapters.formats import BEDROCK
from hopguard.adapters.strands.spec import ADAPTER
from hopguard.adapters.strands.visits import FRAMES, StrandsVisit, answer, current_visit

declare_control_flow(InterruptException)
_DIRECT_CALL = " direct tool call.\nInput parameters: "  # Strands records one as a user's turn


def attach(app: Any, guard: Guard) -> Any:
    """Guard an agent, a Swarm or a Graph, or each in a list, in place."""
    apps = app if isinstance(app, (list, tuple)) else [app]
    for one in apps:
        if not isinstance(one, (Agent, Swarm, Graph)):
            raise ConfigurationError(
                f"For Strands, instrument an Agent, a Swarm or a built Graph, not {one!r}."
            )
    for one in apps:
        mark(one, guard)
    return app


def call_app(call: PatchedCall) -> Any:
    def body() -> Any:
        with FRAMES.at(visit):
            return call.proceed()

    return within(visit, body) if (visit := _visit_for(call)) else call.proceed()


def invoke_app(call: PatchedCall) -> Any:
    async def body() -> Any:
        with FRAMES.at(visit):
            return await call.proceed()

    return within(visit, body) if (visit := _visit_for(call)) else call.proceed()


def stream_app(call: PatchedCall) -> Any:
    if visit := _visit_for(call):
        return within(visit, _events, visit, call)
    visit = current_visit(call.instance)
    return _events(visit, call) if visit and not visit.streams else call.proceed()


def within(visit: StrandsVisit, body: Callable[..., Any], *args: Any) -> Any:
    return body(*args) if visit.parent else visit.run.call(body, *args)


def _visit_for(call: PatchedCall) -> StrandsVisit | None:
    """``None`` if there is no guard, or if the method that called this one has made the visit."""
    app = call.instance
    if (visit := current_visit(app)) and not visit.streams:
        return None
    return new_visit(app, call.get("prompt") if isinstance(app, Agent) else call["task"])


def new_visit(app: Any, prompt: Any, *, has_words: bool = True) -> StrandsVisit | None:
    frame, outer, own = FRAMES.get(), current_visit(), _own_guard(app)
    if (guard := own or (outer.run.guard if outer else ADAPTER.default_guard)) is None:
        return None
    in_a_hook = outer is not None and frame is outer and not outer.is_team
    if in_a_hook and not own and isinstance(app, Agent) and not app.tool_names:
        return None  # a summariser or a judge, which can only answer
    given, answers = _read(prompt)
    if outer and outer.run.guard is not ADAPTER.default_guard:
        require_same_guard(f"This {type(app).__name__}", guard, outer.run.guard)
    if outer and outer.run.guard is guard and outer.run.is_current():
        return StrandsVisit(app, outer.run, frame, given, "\n".join(user_turns(given)))
    stored = _stored(app) if has_words and (answers or isinstance(app, Agent)) else []
    *earlier, text = _turns([*stored, *given])
    run = Run(guard, text, earlier=earlier, resume=_key(app, answers[0]) if answers else None)
    return StrandsVisit(app, run, None, [*stored, *given], text)


def _own_guard(app: Any) -> Guard | None:
    """A team that nobody has instrumented takes the guard of an agent in it."""
    nodes = app.nodes.values() if isinstance(app, (Swarm, Graph)) else ()
    inner = filter(None, (_own_guard(node.executor) for node in nodes))
    return marks[0].guard if (marks := marks_of(app)) else next(inner, None)


def _read(prompt: Any) -> tuple[list[Any], list[str]]:
    """Return a prompt's messages, or else the IDs of the pauses that it answers."""
    if isinstance(prompt, dict) and "checkpointResume" in prompt:
        return [], ["checkpoint"]
    items: Any = [{"text": prompt}] if isinstance(prompt, str) else prompt
    if not (items and isinstance(items, list) and all(isinstance(i, dict) for i in items)):
        return [], []  # there is none, or Strands will refuse it
    if "interruptResponse" in items[0]:
        return [], [items[0]["interruptResponse"]["interruptId"]]
    return (items if "role" in items[0] else [{"role": "user", "content": items}]), []


def _stored(app: Any) -> list[Any]:
    return app.messages if isinstance(app, Agent) else _read(app.state.task)[0]


def _turns(messages: list[Any]) -> list[str]:
    return [turn for turn in user_turns(messages) if _DIRECT_CALL not in turn] or [""]


def _key(app: Any, pause: str) -> tuple[str, Any]:
    """Some kinds of interrupt have one ID in every conversation."""
    if isinstance(app, Agent):
        return pause, app.messages[-1].get("tracking_id") if app.messages else None
    return pause, getattr(app.session_manager, "session_id", None)


async def _events(visit: StrandsVisit, call: PatchedCall) -> AsyncIterator[Any]:
    visit.streams = True
    app, run, is_team = visit.app, visit.run, visit.is_team
    if visit.parent is None:
        typed = call.kwargs.get("structured_output_model")
        # Private: an agent doesn't otherwise tell that its output is typed.
        run.can_answer(is_team or not (typed or app._default_structured_output_model))
        run.notice(visit.prompt, BEDROCK)
        if run.pause_note:  # a team paused between two nodes, and the next follows this agent
            visit.agent = await run.astart_agent(run.pause_note)
    try:
        async with aclosing(arelay(call.proceed(), step=lambda: FRAMES.at(visit))) as events:
            async for event in events:
                if isinstance(event.get("result"), (AgentResult, MultiAgentResult)):
                    _conclude(visit, event["result"])
                yield event
    except Exception as error:
        if team := visit.team:
            team.error = error
        if not is_team or visit.parent or (text := run.last_answer(error)) is None:
            raise
        for event in _last_events(app, text):
            yield event


def _conclude(visit: StrandsVisit, result: Any) -> None:
    """Report a result while Strands' span of it is still open."""
    app, run, agent, is_team = visit.app, visit.run, visit.agent, visit.is_team
    ending = result.status.value if is_team else result.stop_reason
    pauses = ["checkpoint"] if ending == "checkpoint" else [i.id for i in result.interrupts or ()]
    between_nodes = is_team and visit.parent is None and not visit.waits
    if agent and pauses and (between_nodes or not is_team):
        agent.suspend()
    visit.finish(paused=bool(pauses))
    if not (is_team or visit.parent) and (text := run.last_answer()) is not None:
        result.stop_reason, result.message = "end_turn", answer(text)  # if no model call gave it
        return
    run.check()
    if isinstance(visit.error, ConfigurationError):
        raise visit.error
    if visit.parent is None:
        note = agent.name if agent and between_nodes else None
        for pause in pauses:
            run.pause(_key(app, pause), stored_text=_turns(_stored(app))[-1], note=note)
        if ending == "cancelled":
            run.fail(CancelledError())
        elif ending == "failed" or ending.startswith("limit_"):
            run.fail(visit.error or RuntimeError(f"Strands ended the run: {ending}"))


def _last_events(team: Any, text: str) -> list[dict[str, Any]]:
    """End a team's stream as if the node at which it stopped had answered with ``text``."""
    state, is_swarm = team.state, isinstance(team, Swarm)
    failed = (name for name, one in state.results.items() if one.status is Status.FAILED)
    node = team.nodes[next(failed, None) or next(reversed(state.results or team.nodes))]
    said = AgentResult("end_turn", answer(text), EventLoopMetrics(), {})
    results = {name: one for name, one in state.results.items() if name != node.node_id}
    results[node.node_id] = NodeResult(said, status=Status.COMPLETED)
    fields: Any = {"status": Status.COMPLETED, "results": results}
    fields["accumulated_usage"] = state.accumulated_usage
    result = (
        SwarmResult(**fields, node_history=[*state.node_history, node])
        if is_swarm
        else GraphResult(**fields, execution_order=[*state.execution_order, node])
    )
    return [
        {"type": "multiagent_node_stream", "node_id": node.node_id, "event": {"data": text}},
        {"type": "multiagent_result", "result": result},
    ]
