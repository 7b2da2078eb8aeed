"""Adds the guard's capability to each run. Agents outside any guard pass straight through."""

from __future__ import annotations

import sys
from asyncio import CancelledError
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.exceptions import RunCancelled, RunTimedOut

from hopguard import ConfigurationError, Guard, Violation
from hopguard.adapters import PatchedCall, cannot_guard
from hopguard.adapters.pydantic_ai.agents import PydanticRunState, states_for
from hopguard.adapters.pydantic_ai.capability import GuardCapability, OutermostCapability
from hopguard.adapters.pydantic_ai.messages import PydanticItems, split
from hopguard.adapters.pydantic_ai.outputs import holds_text
from hopguard.adapters.pydantic_ai.refusals import StreamedHandOffs
from hopguard.adapters.pydantic_ai.team import enrol, guards_of, unwrap

_OURS = (GuardCapability, OutermostCapability, StreamedHandOffs)


def attach(app: Any, guard: Guard) -> Any:
    """Guard an agent, or each in a list, in place."""
    agents = [unwrap(item) for item in (app if isinstance(app, (list, tuple)) else [app])]
    for agent in agents:
        if not isinstance(agent, Agent):
            kind = f"class {agent.__name__}" if isinstance(agent, type) else type(agent).__name__
            raise ConfigurationError(
                f"For Pydantic AI, instrument an Agent or a list of them, not a {kind}."
            )
        if not agent.name:
            # It would be named after a variable at its first run. In a loop over agents that is
            # one name for all of them, and no hop between them would be counted.
            raise ConfigurationError(
                'Give each agent that you instrument a name: Agent(..., name="triage").'
            )
    for agent in agents:
        enrol(agent, guard)
    return app


def start(call: PatchedCall) -> Any:
    """Add the guard's capabilities, for a method whose body runs after this wrapper returns."""
    return call.proceed(**_prepare(call)[1])


def start_stream(call: PatchedCall) -> Any:
    """Add the guard's capabilities to `run_stream`, which `run_stream_sync` also calls."""
    states, changes = _prepare(call)
    if recovering := [state for state in states if state.run.recovers]:
        given = changes.get("capabilities") or call.kwargs["capabilities"]
        changes = {"capabilities": [*given, StreamedHandOffs(recovering)]}
    return call.proceed(**changes)


def name_and_start(call: PatchedCall) -> Any:
    """Like `start`, but name the agent first, for a method whose body runs at once.

    This wrapper hides the method's caller, whose variable would give an unnamed agent its name.
    """
    _name_after_callers_variable(call)
    return start(call)


def iterate(call: PatchedCall) -> Any:
    states, changes = _prepare(call)
    for state in states:
        state.output_type = call.kwargs.get("output_type") or call.instance.output_type
    block = call.proceed(**changes)
    return _guarded(call.instance, states, block) if states else block


def realtime(call: PatchedCall) -> Any:
    _name_after_callers_variable(call)
    for guard in guards_of(unwrap(call.instance)):
        cannot_guard(
            guard,
            f"hopguard can't guard a realtime session of {call.instance.name!r}. Use an agent that "
            "is not instrumented, put @guard.tool on its tools, and open a guard.request.",
        )
    return call.proceed()


def _prepare(call: PatchedCall) -> tuple[list[PydanticRunState], dict[str, Any]]:
    """Return a state for each of the run's guards, and the arguments that have to change."""
    agent, given = unwrap(call.instance), list(call.kwargs.get("capabilities") or ())
    ours = [item.state for item in given if isinstance(item, GuardCapability)]
    if ours and all(state.target is agent and not state.used for state in ours):
        return ours, {}  # an outer run method has already added the capabilities
    states = states_for(agent, call)
    if not (ours or states):
        return [], {}
    theirs = [item for item in given if not isinstance(item, _OURS)]
    outermost = [OutermostCapability(states)] if states else []
    return states, {"capabilities": [*outermost, *theirs, *map(GuardCapability, states)]}


def _name_after_callers_variable(call: PatchedCall) -> None:
    """Name an unnamed agent after the caller's variable, as Pydantic AI does without the wrapper.

    Pydantic AI's own search then looks in `PatchedCall.proceed`, which has no variable for the
    agent.
    """
    if call.instance.name is None and call.kwargs.get("infer_name", True):
        outermost = sys._getframe(1)
        while (caller := outermost.f_back) and _is_ours(caller.f_globals.get("__name__")):
            outermost = caller
        call.instance._infer_name(outermost)


def _is_ours(module: object) -> bool:
    return str(module).startswith("hopguard.adapters.")


@asynccontextmanager
async def _guarded(self: Any, states: list[PydanticRunState], block: Any) -> AsyncIterator[Any]:
    """Keep each guard's run open around ``block``.

    The agent's parameter must be named ``self``, so that Pydantic AI skips this frame when it looks
    for a variable to name the agent after.
    """
    ending = states[0].ending
    with ExitStack() as stack:
        stack.callback(ending.close_calls)
        for state in states:
            stack.enter_context(_opened(state))
        async with block as agent_run:
            ending.graph = agent_run
            yield agent_run


@contextmanager
def _opened(state: PydanticRunState) -> Iterator[None]:
    state.used = True
    state.run.can_answer(holds_text(state.output_type))
    state.run.open(hold=True)
    try:
        state.run.recall(state.words[:-1])
        state.run.notice(split(state.given), PydanticItems())
        with state.run.inside():
            yield
    except BaseException as error:
        state.run.close(_outcome(state, error))
        raise
    # After a `break` out of `iter` or of a stream, the block ends with no error and no result.
    left = state.ending.graph is not None and state.ending.graph.result is None
    state.run.close(_outcome(state, CancelledError()) if left and not state.run.stopped else None)


def _outcome(state: PydanticRunState, error: BaseException) -> BaseException | None:
    """Return the error, if any, to close the request with when a run ends with ``error``."""
    if state.run.stopped or isinstance(error, Violation):
        return error
    if state.caller is not None and state.caller.state.run.agents:
        return None  # its caller is still running, and may carry on
    cancelled = isinstance(error, RunCancelled) and not isinstance(error, RunTimedOut)
    return CancelledError() if cancelled else error
