"""Gives a refusal as a call's result, where Pydantic AI has no hook that could."""

from __future__ import annotations

from collections.abc import AsyncIterable
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai._tool_execution import _OutputCallResult  # what the patched method returns
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailedError
from pydantic_ai.messages import AgentStreamEvent, FinalResultEvent
from pydantic_ai.tool_manager import ToolManager, ValidatedToolCall

from hopguard import Violation
from hopguard.adapters import PatchedCall
from hopguard.adapters.pydantic_ai.agents import GuardFrames, PydanticRunState
from hopguard.adapters.pydantic_ai.endings import failed
from hopguard.adapters.pydantic_ai.outputs import is_hand_off


async def unknown_tool(validate: PatchedCall, frames: GuardFrames) -> Any:
    manager, call = validate.instance, validate["call"]
    for state in _states_of(manager, frames):
        if (refusal := state.refused.get((call.tool_call_id, call.tool_name))) is not None:
            error = ToolFailedError(failed(call, refusal))
            return ValidatedToolCall(
                call=call, tool=None, ctx=manager.ctx, args_valid=False, validation_error=error
            )
    return await validate.proceed()


async def output_tool(run: PatchedCall, frames: GuardFrames) -> Any:
    try:
        return await run.proceed()
    except Violation as error:
        if not any(state.refuses(error) for state in _states_of(run.instance.tool_manager, frames)):
            raise
        return _OutputCallResult(run["call"], True, retry_part=failed(run["call"], error))


def _states_of(manager: ToolManager[Any], frames: GuardFrames) -> list[PydanticRunState]:
    """Return the states of the run that ``manager`` belongs to.

    An unguarded run, such as a summariser's, has the frames of the run around it, so the run IDs
    must be compared.
    """
    run_id = manager.ctx.run_id if manager.ctx else None
    return [frame.state for frame in frames.values() if frame.state.run_id == run_id]


@dataclass
class StreamedHandOffs(AbstractCapability[Any]):
    """Hides a hand-off's `FinalResultEvent` from `run_stream`, as the hand-off may be refused.

    `run_stream` takes no more steps after that event. Without the event, it runs the hand-off as
    `run` does, and then yields the result.
    """

    states: list[PydanticRunState]

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        async for event in stream:
            tool = event.tool_name if isinstance(event, FinalResultEvent) else None
            if not (
                tool and any(is_hand_off(tool, s.output_type, s.run.guard) for s in self.states)
            ):
                yield event
