"""Marks a graph, and opens a `Run` around its ``stream`` and ``astream``."""

from __future__ import annotations

from functools import partial
from typing import Any, cast

from langchain_core.runnables.base import RunnableBindingBase
from langgraph.pregel import Pregel
from langgraph.types import Command

from hopguard import ConfigurationError, Guard
from hopguard.adapters import (
    PatchedCall,
    Run,
    arelay,
    copy_marks,
    mark,
    marks_of,
    relay,
    require_same_guard,
    warn_once,
)
from hopguard.adapters.langgraph import shape, words
from hopguard.adapters.langgraph.agents import FRAMES, GraphRun, LangGraphFrame
from hopguard.adapters.langgraph.spec import ADAPTER
from hopguard.adapters.langgraph.state import LangGraphRunState
from hopguard.adapters.langgraph.streams import GraphStream, OutermostGraphStream
from hopguard.adapters.langgraph.sync import now
from hopguard.adapters.langgraph.threads import CheckpointThread, ResumedThread


def attach(app: Any, guard: Guard, *, prompt: str | None = None) -> Any:
    """Guard a compiled graph in place. ``prompt`` is the input's key for the user's words."""
    graph = app
    while isinstance(graph, RunnableBindingBase):
        graph = graph.bound
    if not isinstance(graph, Pregel):
        raise ConfigurationError(
            f"For LangGraph, instrument a compiled graph that runs in this process, not a "
            f"{type(graph).__name__}: graph = hopguard.instrument(builder.compile(), guard)"
        )
    for part in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
        _require_same(part, guard)
    channels = getattr(getattr(graph, "builder", None), "channels", None)
    if prompt is not None and channels is not None and prompt not in channels:
        raise ConfigurationError(
            f"prompt={prompt!r} is no key of this graph's state. It has {', '.join(channels)}."
        )
    if prompt is not None or not marks_of(graph):
        mark(graph, guard, prompt)
    return app


def _prompt_of(graph: Any) -> str | None:
    """Return the state's key for the user's words in this graph.

    A default guard may serve several graphs and list several keys. Each graph uses the first listed
    key that it has.
    """
    if marks := marks_of(graph):
        return cast("str | None", marks[0].state)
    keys = ADAPTER.default_options.get("prompt") or []
    return next(
        (k for k in ([keys] if isinstance(keys, str) else keys) if k in graph.channels), None
    )


def _mention_prompt(guard: Guard, graph: Any, prompt: str | None) -> None:
    if not any(key in graph.channels for key in ([prompt] if prompt else words.PROMPT_KEYS)):
        warn_once(
            guard,
            f"the user's words were not found in the input of the graph {graph.name!r}. In the "
            'policy file, name the key that holds them: [run] prompt = "KEY".',
        )


def _require_same(graph: Any, guard: Guard) -> None:
    for known in marks_of(graph):
        require_same_guard("This graph, or one that it runs,", known.guard, guard)


def copy(call: PatchedCall) -> Any:
    made = call.proceed()
    copy_marks(call.instance, made)
    return made


def stream(call: PatchedCall) -> Any:
    return _start(call, blocking=True)


def astream(call: PatchedCall) -> Any:
    return _start(call, blocking=False)


def _start(call: PatchedCall, *, blocking: bool) -> Any:
    graph, here, inherited = call.instance, FRAMES.get(), None
    if isinstance(here, LangGraphFrame) and (state := here.node.state).open:
        if state.run.is_current():
            _require_same(graph, state.run.guard)
            task = words.last_turn_in(call["input"])
            level = GraphRun(state, graph, here, task)
            given = words.field(call["input"], "messages")
            if state.outlives_stop and not level.in_tool and isinstance(given, list):
                level.given = [*given]
            return _follow(call, blocking, GraphStream(level))
        # The graph was called inside a decorated agent or a nested request. Start a new run under
        # the same guard, so that this agent or request decides where the run belongs.
        inherited = state.run.guard
    if (guard := ADAPTER.guard_for(graph, inherited)) is not None:
        return _OutermostGraphCall(call, guard, blocking).start()
    if here is None:
        return call.proceed()
    follow: Any = relay if blocking else arelay
    return follow(call.proceed, step=partial(FRAMES.at, None))


def _follow(call: PatchedCall, blocking: bool, block: GraphStream) -> Any:
    """Relay the stream, so that the graph's tasks are in ``block.level`` and its reader is not."""
    follow: Any = relay if blocking else arelay
    step = partial(FRAMES.at, block.level)
    return follow(call.proceed, step=step, whole=block, each=block.before_chunk)


class _OutermostGraphCall:
    """A call that opens a run. For an async resume, ``async with`` first reads the thread."""

    def __init__(self, call: PatchedCall, guard: Guard, blocking: bool) -> None:
        self._call = call
        self._guard = guard
        self._blocking = blocking
        self._prompt = _prompt_of(call.instance)
        self._thread = CheckpointThread(call.instance, call["config"], guard, self._prompt)
        self._resumed: ResumedThread | None = None

    def start(self) -> Any:
        given = self._call["input"]
        if self._thread.stored and (given is None or isinstance(given, Command)):
            if not self._blocking:
                return arelay(self._stream, whole=self)
            self._resumed = now(self._thread.resumed(given, True))
        return self._stream()

    async def __aenter__(self) -> None:
        self._resumed = await self._thread.resumed(self._call["input"], False)

    async def __aexit__(self, *_: object) -> None:
        """Do nothing: the run closes when its stream ends."""

    def _stream(self) -> Any:
        call, thread, resumed = self._call, self._thread, self._resumed
        turns = (resumed.turns if resumed else words.turns_in(call["input"], self._prompt)) or [""]
        *earlier, text = turns
        if not (text or resumed) and self._guard is ADAPTER.default_guard:
            _mention_prompt(self._guard, call.instance, self._prompt)
        run = Run(
            self._guard,
            text,
            earlier=earlier if resumed or not thread.stored else (),
            conversation_id=thread.id,
            resume=thread.key if resumed and resumed.carries_on else None,
            replay=bool(resumed and resumed.replay),
        )
        run.can_answer(run.recovers and shape.answers_in_messages(call.instance))
        seats = resumed.seats if resumed else {}
        state = LangGraphRunState(
            run, seats, self._prompt, resumed=bool(resumed), stored=thread.stored
        )
        level = GraphRun(state, call.instance, None, text)
        block = OutermostGraphStream(level, thread, None if resumed else turns)
        chunks = partial(_follow, call, self._blocking, block)
        return run.stream(chunks) if self._blocking else run.astream(chunks)
