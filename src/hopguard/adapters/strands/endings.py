"""How a run ended: with an answer, a pause, a failure, or the guard's last answer."""

from __future__ import annotations

from asyncio import CancelledError
from typing import Any

from strands.agent import AgentResult
from strands.multiagent import GraphResult, Status, Swarm, SwarmResult
from strands.multiagent.base import NodeResult
from strands.telemetry import EventLoopMetrics

from hopguard import ConfigurationError
from hopguard.adapters.strands.visits import StrandsVisit, answer
from hopguard.adapters.strands.words import pause_key, stored_messages, turns_in


def conclude(visit: StrandsVisit, result: Any) -> None:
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
            run.pause(
                pause_key(app, pause), stored_text=turns_in(stored_messages(app))[-1], note=note
            )
        if ending == "cancelled":
            run.fail(CancelledError())
        elif ending == "failed" or ending.startswith("limit_"):
            run.fail(visit.error or RuntimeError(f"Strands ended the run: {ending}"))


def last_events(team: Any, text: str) -> list[dict[str, Any]]:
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
