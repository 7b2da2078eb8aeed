"""What a checkpointer's thread knows of a request, and what we keep while one is paused."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from langchain_core.messages import AIMessage
from langchain_core.runnables.config import ensure_config, merge_configs
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import START

from hopguard import Guard
from hopguard.adapters.langgraph import _words
from hopguard.adapters.langgraph._watch import Path, Seat

T = TypeVar("T")

MAX_PAUSES = 10_000  # for each graph; past it, the oldest resumes as if in another process
MAX_READ_THREADS = 1_000
# A thread's state may hold an agent's paraphrase as a HumanMessage. Its inputs are the user's own.
_INPUTS = {"source": "input"}
_LOOK_BACK = 8  # steps searched for the agent that last spoke
_SERVERS_SAVER = "__pregel_checkpointer"  # how LangGraph's server gives a graph its checkpointer


class _Recent(Generic[T]):
    """Keeps the values that were last put."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, T] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: T | None) -> None:
        with self._lock:
            self._values.pop(key, None)
            if value is not None:
                self._values[key] = value
            if len(self._values) > self._size:
                del self._values[next(iter(self._values))]


class Attachment:
    """A graph's guard. The graph's copies share it."""

    def __init__(self, guard: Guard, prompt: str | None) -> None:
        self.guard = guard
        self.prompt = prompt
        self.seats: _Recent[dict[Path, Seat]] = _Recent(MAX_PAUSES)
        # Each input checkpoint holds the whole state, so reading them all at each turn is slow.
        # This has a thread's turns up to one of them, and is used only if that one is still stored.
        self.read: _Recent[tuple[str, list[str]]] = _Recent(MAX_READ_THREADS)

    def __deepcopy__(self, memo: object) -> Attachment:
        return self


class Resumed(NamedTuple):
    turns: list[str]
    seats: dict[Path, Seat]
    carries_on: bool  # with the path and the budget of the paused run


class Thread:
    """``blocking`` picks the checkpointer's sync or async methods: many have only one kind."""

    def __init__(self, graph: Any, config: Any, attached: Attachment) -> None:
        self._graph = graph
        self._config = ensure_config(merge_configs(graph.config, config))
        self._attached = attached
        options = self._config["configurable"]
        self._saver: Any = options.get(_SERVERS_SAVER, graph.checkpointer)
        self.id = None if options.get("thread_id") is None else str(options["thread_id"])
        self.stored = self.id is not None and isinstance(self._saver, BaseCheckpointSaver)
        # In another graph's node, the namespace is that node's task.
        self._namespace = options.get("checkpoint_ns", "")
        self.key = id(attached), self.id, self._namespace

    async def turns(self, blocking: bool) -> list[str]:
        """Return the user's stored turns, oldest first."""
        saver, attached = self._saver, self._attached
        where = {"configurable": {"thread_id": self.id, "checkpoint_ns": self._namespace}}
        read_id, turns = attached.read.get(self.key) or ("", [])
        for limit in (2, None):
            listing = saver.list if blocking else saver.alist
            inputs = await _listed(partial(listing, where, filter=_INPUTS, limit=limit))
            own = _lineage(inputs, self._config["configurable"].get("checkpoint_id"))
            ids = [checkpoint["id"] for checkpoint in own]
            if read_id in ids or len(inputs) != limit:
                break
        if not inputs:  # with durability="exit" none is stored, and the state is all there is
            saved = saver.get(where) if blocking else await saver.aget(where)
            return _words.turns_in(saved["channel_values"], attached.prompt) if saved else []
        own, turns = (own[: ids.index(read_id)], turns) if read_id in ids else (own, [])
        for checkpoint in own[::-1]:
            given = checkpoint["channel_values"].get(START)
            turns = _words.extend(turns, _words.turns_in(given, attached.prompt))
        attached.read.put(self.key, (ids[0], turns) if ids else None)
        return turns

    async def resumed(self, given: Any, blocking: bool) -> Resumed:
        history = self._graph.get_state_history if blocking else self._graph.aget_state_history
        latest = partial(history, _head(self._config), limit=_LOOK_BACK)
        steps = [] if self._namespace else await _listed(latest)
        attached, turns = self._attached, await self.turns(blocking)
        if said := _words.turns_in(given, attached.prompt):
            turns = _words.extend(turns, said)
            if read := attached.read.get(self.key):  # a Command is not stored as an input
                attached.read.put(self.key, (read[0], turns))
        answered = bool(steps) and _words.ends_with_answer(steps[0].values)
        if said and answered:
            return Resumed(turns, {}, False)
        # Text that follows a finished answer is the user's next turn, and not an approval.
        is_reply = answered and isinstance(getattr(given, "resume", None), str)
        kept = attached.seats.get(self.key)
        seats = _last_speaker(steps) if kept is None else dict(kept)
        return Resumed(turns, seats, not (said or is_reply))


async def _listed(listing: Callable[[], Any]) -> list[Any]:
    try:
        items = listing()
        return [item async for item in items] if hasattr(items, "__aiter__") else list(items)
    except NotImplementedError:  # a graph runs on a checkpointer that can't list
        return []


def _lineage(inputs: list[Any], until: str | None) -> list[Any]:
    """Pick, newest first, the input checkpoints that lead to ``until``, or to the newest."""
    own = []
    for saved in inputs:
        # Whatever was stored between an input and its parent belongs to another fork.
        if until is None or saved.checkpoint["id"] <= until:
            own.append(saved.checkpoint)
            if saved.parent_config is None:
                break
            until = saved.parent_config["configurable"]["checkpoint_id"]
    return own


def _head(config: Any) -> Any:
    options = config["configurable"]
    return {"configurable": {k: v for k, v in options.items() if k != "checkpoint_id"}}


def _last_speaker(steps: list[Any]) -> dict[Path, Seat]:
    """For a pause in another process, find the node whose model's tool calls are still open."""
    for task in (task for step in steps[1:] for task in step.tasks):
        written = task.result.get("messages") if isinstance(task.result, dict) else None
        last = written[-1] if isinstance(written, list) and written else written
        if isinstance(last, AIMessage):
            seat = Seat(task.name, (task.name,), True)
            return {(name,): seat for name in steps[0].next} if last.tool_calls else {}
    return {}
