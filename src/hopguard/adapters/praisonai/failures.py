"""Failures that PraisonAI only logs. It then returns ``None`` or a text, as if all were well."""

from __future__ import annotations

from hopguard.adapters import Run
from hopguard.adapters.praisonai.agents import PraisonTurn


class StepLimitReached(Exception):
    """For the spans of a run in which PraisonAI cut an agent off at its ``max_steps``."""


def note_outcome(turn: PraisonTurn) -> None:
    """Remember whether an agent has failed. Its later success in the same run makes up for that."""
    run, agent = turn.run, turn.agent
    error, rounds = turn.model_error, turn.tool_rounds
    if error is None and rounds is None:  # an inner method has already noted this turn's outcome
        return
    turn.model_error = turn.tool_rounds = None
    # Agents share a client, and with it `last_stop_reason`, so that alone proves nothing.
    if rounds and rounds >= agent._resolve_max_steps() and agent.last_stop_reason == "max_steps":
        error = error or StepLimitReached(f"{agent.name!r} reached PraisonAI's max_steps.")
    run.state = {**(run.state or {}), agent.name: error}


def failure_in(run: Run) -> Exception | None:
    return next(filter(None, (run.state or {}).values()), None)


def close_if_failed(run: Run) -> None:
    """Put the failure on the spans. The caller still gets what PraisonAI returned."""
    if (error := failure_in(run)) is not None:
        for agent in run.agents[::-1]:  # a sender is not to blame for its receiver
            agent.end(run.state.get(agent.name))
        run.close(error)
