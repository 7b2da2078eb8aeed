"""Ends a stopped crew with the guard's last answer, once its abort has come all the way out."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing
from typing import Any

from crewai import CrewOutput, TaskOutput
from crewai.types.streaming import StreamChunk

from hopguard.adapters.crewai.spec import ADAPTER
from hopguard.adapters.crewai.state import CrewRunState


def ends_in_text(crew: Any) -> bool:
    """Whether a crew's output, which is that of its last task, is plain text."""
    return not any(t.output_pydantic or t.output_json or t.response_model for t in crew.tasks[-1:])


def last_output(state: CrewRunState, error: Exception) -> CrewOutput | None:
    """Return an output of the finished tasks and the last answer, or ``None`` if there is none."""
    if (text := state.run.last_answer(error)) is None:
        return None
    task = _stopped_task(state)
    answer = TaskOutput(
        name=task.name,
        description=task.description,
        expected_output=task.expected_output,
        agent=task.agent.role if task.agent else "",
        raw=text,
    )
    return CrewOutput(
        raw=text,
        tasks_output=[*(done.output for done in state.tasks if state.has_finished(done)), answer],
        token_usage=state.crew.calculate_usage_metrics(),
    )


def answering(
    state: CrewRunState, stream: Any, chunks: Iterator[Any]
) -> Generator[Any, None, None]:
    """Yield a stream's chunks, and then any last answer."""
    try:
        yield from chunks
    except Exception as error:
        if (output := last_output(state, error)) is None:
            raise
    else:
        return
    yield _conclude(state, stream, output)


async def aanswering(
    state: CrewRunState, stream: Any, chunks: AsyncGenerator[Any, Any]
) -> AsyncIterator[Any]:
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk
    except Exception as error:
        if (output := last_output(state, error)) is None:
            raise
    else:
        return
    yield _conclude(state, stream, output)


def _conclude(state: CrewRunState, stream: Any, output: CrewOutput) -> StreamChunk:
    """Give the stream its result, and return its last chunk."""
    ADAPTER.require(stream, "_result")  # it has no public setter
    stream._result = output
    task = _stopped_task(state)
    return StreamChunk(
        content=output.raw,
        task_index=next(index for index, one in enumerate(state.tasks) if one is task),
        task_name=task.name or "",
        task_id=str(task.id),
        agent_role=task.agent.role if task.agent else "",
        agent_id=str(task.agent.id) if task.agent else "",
    )


def _stopped_task(state: CrewRunState) -> Any:
    """Return the first task that began and didn't finish. A refused one has begun too."""
    begun = (task for task in state.tasks if id(task) in state.old_outputs)
    return next((task for task in begun if not state.has_finished(task)), state.tasks[-1])
