"""Reads a request from a checkpointer's thread, and remembers who was in control at a pause."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from langchain_core.messages import AIMessage
from langchain_core.runnables.config import ensure_config, merge_configs
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import START

from hopguard import Guard
from hopguard.adapters import PauseNotes, Recent
from hopguard.adapters.langgraph import words
from hopguard.adapters.langgraph.edits import ThreadEdits, write_note
from hopguard.adapters.langgraph.state import AgentAtPause, Path

MAX_READ_THREADS = 1_000  # for each guard
# Read the user's words from a thread's input checkpoints, since its state may hold an agent's
# paraphrase as a HumanMessage.
_INPUTS = {"source": "input"}
_LOOK_BACK = 8  # steps searched for the agent that last spoke
_SERVERS_SAVER = "__pregel_checkpointer"  # how LangGraph's server gives a graph its checkpointer

_SEATS = PauseNotes[dict[Path, AgentAtPause]]()
# A cache for each thread: the ID of the last input checkpoint read, the edited turns up to there,
# and the edits. Each input checkpoint holds the whole state, so reading them all at each turn is
# slow. An entry is used only if the thread still has that checkpoint.
_READ: WeakKeyDictionary[Guard, Recent[tuple[str, list[str], dict[str, str]]]] = WeakKeyDictionary()


class ResumedThread(NamedTuple):
    turns: list[str]
    seats: dict[Path, AgentAtPause]
    carries_on: bool  # whether to keep the path and the budget of the paused run
    replay: bool = False  # the thread has finished or failed, so don't expect a saved pause


class CheckpointThread:
    """One thread of a checkpointer.

    ``blocking`` picks the checkpointer's sync or async methods, since many have only one kind.
    """

    def __init__(self, graph: Any, config: Any, guard: Guard, prompt: str | None) -> None:
        self._graph = graph
        self._config = ensure_config(merge_configs(graph.config, config))
        self._guard = guard
        self._prompt = prompt
        self._read = _READ.setdefault(guard, Recent(MAX_READ_THREADS))
        self._last_input: str | None = None  # the checkpoint up to which `turns` has read
        self._input_text: str | None = None
        self._turns: list[str] = []
        self.edits = ThreadEdits()
        self.last_input_text: str | None = None
        """The text that another process will read as the request.

        It can differ from this run's text, because a turn in a Command is not stored as an input.
        """
        options = self._config["configurable"]
        self._saver: Any = options.get(_SERVERS_SAVER, graph.checkpointer)
        self.id = None if options.get("thread_id") is None else str(options["thread_id"])
        self.stored = self.id is not None and isinstance(self._saver, BaseCheckpointSaver)
        # In another graph's node, the namespace is that node's task.
        self._namespace = options.get("checkpoint_ns", "")
        self._where = {"configurable": {"thread_id": self.id, "checkpoint_ns": self._namespace}}
        # The key omits the graph and checkpointer objects: an app may rebuild both for each call.
        self.key = graph.name, self.id, self._namespace, prompt

    def keep_seats(self, text: str, seats: dict[Path, AgentAtPause] | None) -> None:
        """Save which agent waits at each paused node of the request ``text``. ``None`` clears."""
        for key in self._seat_keys(text):
            _SEATS.put(self._guard, key, seats)

    def _seat_keys(self, text: str) -> tuple[Any, ...]:
        # The text tells apart two checkpointers' threads of one id. The key without it serves a
        # resume that can't read the text back, as when the state holds only a paraphrase.
        return (self.key, hash(text)), self.key

    async def turns(self, blocking: bool) -> list[str]:
        """Return the user's stored turns, oldest first."""
        saver, where = self._saver, self._where
        read_id, turns, edits = self._read.get(self.key) or ("", [], {})
        for limit in (2, None):
            listing = saver.list if blocking else saver.alist
            inputs = await _listed(partial(listing, where, filter=_INPUTS, limit=limit))
            own = _lineage(inputs, self._config["configurable"].get("checkpoint_id"))
            ids = [checkpoint["id"] for checkpoint in own]
            if read_id in ids or len(inputs) != limit:
                break
        if not inputs:  # durability="exit" stores no inputs, so read the turns from the state
            saved = await self._latest(blocking)
            if saved is None:
                return []
            self.edits.read([saved])
            return words.turns_in(saved.checkpoint["channel_values"], self._prompt)
        self._input_text = next((t for c in own for t in self._turns_of(c)[::-1]), None)
        self.edits.known.update(edits if read_id in ids else {})
        self.edits.read(inputs)
        if read_id in ids:
            # Undo the edits of the cached input's turns: a resume needs its request's original text
            # to recognise that request in the state.
            last = self._turns_of(own[ids.index(read_id)])
            came = {self.edits(turn): turn for turn in last}
            own, turns = own[: ids.index(read_id)], [came.get(turn, turn) for turn in turns]
        else:
            turns = []
        for checkpoint in own[::-1]:
            turns = words.extend(turns, self._turns_of(checkpoint), self.edits)
        self._last_input = ids[0] if ids else None
        self._keep_turns(turns)
        return turns

    async def keep_edits(self, edits: dict[str, str], blocking: bool) -> None:
        """Save a run's edits on its input checkpoint, for later turns and for other processes."""
        if not edits:
            return
        note = self.edits.add(edits)
        self._keep_turns(self._turns)
        listing = self._saver.list if blocking else self._saver.alist
        inputs = await _listed(partial(listing, self._where, filter=_INPUTS, limit=1))
        if not inputs:  # only the newest checkpoint will be read, so put every edit on it
            inputs, note = [await self._latest(blocking)], ThreadEdits().add(edits)
        if note and inputs[0] is not None:
            await write_note(self._saver, inputs[0].config, note, blocking)

    async def _latest(self, blocking: bool) -> Any:
        saver, where = self._saver, self._where
        return saver.get_tuple(where) if blocking else await saver.aget_tuple(where)

    def _turns_of(self, checkpoint: Any) -> list[str]:
        return words.turns_in(checkpoint["channel_values"].get(START), self._prompt)

    def _keep_turns(self, turns: list[str]) -> None:
        self._turns, last = turns, self._last_input
        edited = [self.edits(turn) for turn in turns]
        self._read.put(self.key, (last, edited, dict(self.edits.known)) if last else None)

    async def resumed(self, given: Any, blocking: bool) -> ResumedThread:
        history = self._graph.get_state_history if blocking else self._graph.aget_state_history
        latest = partial(history, _head(self._config), limit=_LOOK_BACK)
        steps = [] if self._namespace else await _listed(latest)
        turns = await self.turns(blocking)
        self.last_input_text = self._input_text
        notes = (_SEATS.get(self._guard, key) for key in self._seat_keys("".join(turns[-1:])))
        kept = next((note for note in notes if note is not None), None)
        if said := words.turns_in(given, self._prompt):
            turns = words.extend(turns, said, self.edits)
            self._keep_turns(turns)  # a Command is not stored as an input
        answered = bool(steps) and words.ends_with_answer(steps[0].values)
        if said and answered:
            return ResumedThread(turns, {}, False)
        # Text that follows a finished answer is the user's next turn, and not an approval.
        is_reply = answered and isinstance(getattr(given, "resume", None), str)
        seats = _last_speaker(steps) if kept is None else dict(kept)
        replay = any(not step.tasks or any(t.error for t in step.tasks) for step in steps[:1])
        return ResumedThread(turns, seats, not (said or is_reply), replay)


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
        # Skip checkpoints stored between an input and its parent: they belong to another fork.
        if until is None or saved.checkpoint["id"] <= until:
            own.append(saved.checkpoint)
            if saved.parent_config is None:
                break
            until = saved.parent_config["configurable"]["checkpoint_id"]
    return own


def _head(config: Any) -> Any:
    options = config["configurable"]
    return {"configurable": {k: v for k, v in options.items() if k != "checkpoint_id"}}


def _last_speaker(steps: list[Any]) -> dict[Path, AgentAtPause]:
    """Work out who is in control at a pause that another process made.

    That is the node whose model spoke last, if its message has tool calls.
    """
    for task in (task for step in steps[1:] for task in step.tasks):
        written = task.result.get("messages") if isinstance(task.result, dict) else None
        last = written[-1] if isinstance(written, list) and written else written
        if isinstance(last, AIMessage):
            seat = AgentAtPause(task.name, (task.name,), True)
            return {(name,): seat for name in steps[0].next} if last.tool_calls else {}
    return {}
