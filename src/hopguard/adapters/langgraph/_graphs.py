"""The hook on ``stream`` and ``astream``, through which every way to run a graph goes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from langgraph.pregel import Pregel
from langgraph.types import Command

from hopguard import ConfigurationError, Guard
from hopguard.adapters import Run, current_runs, require_same_guard
from hopguard.adapters.langgraph import _words
from hopguard.adapters.langgraph._flow import Level
from hopguard.adapters.langgraph._streams import Request, asteps, once_open, steps
from hopguard.adapters.langgraph._sync import now
from hopguard.adapters.langgraph._threads import Attachment, Resumed, Thread
from hopguard.adapters.langgraph._watch import HERE, Watch, current_frame

_ATTACHMENT = "_hopguard"


def attach(graph: Any, guard: Guard, prompt: str | None) -> None:
    for part in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
        _require_same(_attachment(part), guard)
    channels = getattr(getattr(graph, "builder", None), "channels", None)
    if prompt is not None and channels is not None and prompt not in channels:
        raise ConfigurationError(
            f"prompt={prompt!r} is no key of this graph's state. It has {', '.join(channels)}."
        )
    if prompt is not None or _attachment(graph) is None:
        setattr(graph, _ATTACHMENT, Attachment(guard, prompt))


def _attachment(graph: Any) -> Attachment | None:
    return getattr(graph, _ATTACHMENT, None)


def _require_same(attached: Attachment | None, guard: Guard) -> None:
    if attached is not None:
        require_same_guard("This graph, or one that it runs,", attached.guard, guard)


def _copy(original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = original(graph, *args, **kwargs)
    if (attached := _attachment(graph)) is not None:
        setattr(made, _ATTACHMENT, attached)
    return made


def _start(
    blocking: bool,
    original: Callable[..., Any],
    graph: Any,
    /,
    input: Any,
    config: Any = None,
    **kwargs: Any,
) -> Any:
    attached, frame = _attachment(graph), current_frame()
    chunks = partial(original, graph, input, config, **kwargs)
    follow = steps if blocking else asteps
    if frame is not None and (watch := frame.node.watch).open:
        if watch.run in current_runs():
            _require_same(attached, watch.run.guard)
            task = "".join(_words.turns_in(input, None)[-1:])
            return follow(Level(watch, graph, frame, task), chunks, None)
        # In a decorated agent or a request of its own, which knows better where this belongs.
        attached = attached or Attachment(watch.run.guard, None)
    if attached is None:
        return chunks() if HERE.get() is None else follow(None, chunks, None)

    thread = Thread(graph, config, attached)

    def open_run(resumed: Resumed | None) -> Any:
        words = resumed.turns if resumed else _words.turns_in(input, attached.prompt)
        *earlier, text = words or [""]
        run = Run(
            attached.guard,
            text,
            earlier=earlier if resumed or not thread.stored else (),
            conversation_id=thread.id,
            resume=thread.key if resumed and resumed.carries_on else None,
        )
        run.state = Watch(run, resumed.seats if resumed else {})
        request = Request(attached, thread, run.state, None if resumed else words or [""])
        return run.call(follow, Level(run.state, graph, None, text), chunks, request)

    if not (thread.stored and (input is None or isinstance(input, Command))):
        return open_run(None)
    if blocking:
        return open_run(now(thread.resumed(input, True)))

    async def resume() -> Any:
        return open_run(await thread.resumed(input, False))

    return once_open(resume)


HOOKS: list[tuple[Any, str, Callable[..., Any]]] = [
    (Pregel, "copy", _copy),
    (Pregel, "stream", partial(_start, True)),
    (Pregel, "astream", partial(_start, False)),
]
