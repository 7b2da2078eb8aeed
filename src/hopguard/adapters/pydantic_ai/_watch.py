"""One run of one agent under one guard, and where in it the running code stands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from typing import Any, Literal, NamedTuple

from pydantic_ai.messages import ModelMessage, ModelRequest

from hopguard import Guard
from hopguard.adapters import AgentRun, Run, current_runs, holding
from hopguard.adapters.pydantic_ai._messages import text_of, user_turns
from hopguard.adapters.pydantic_ai._team import guards_of

_WORDS = "hopguard_request"  # in the metadata of a paused receiver's last request

# "call" is a tool or an output function. "block" is the app's own code under `async with`.
Kind = Literal["call", "hook", "block"]


class Spot(NamedTuple):
    watch: Watch
    kind: Kind
    arguments: Any


_SPOTS: ContextVar[Mapping[Guard, Spot]] = ContextVar("hopguard.pydantic_ai", default={})  # noqa: B039 - copied to change


class Watch:
    agent: AgentRun

    def __init__(self, guard: Guard, target: Any, prompt: Any, options: dict[str, Any]) -> None:
        self.target = target
        self.used = False
        self.gated: set[tuple[str | None, str]] = set()  # this step's cleared calls: ID and tool
        self.called_in = copy_context()
        self.caller = _SPOTS.get().get(guard)
        self.task = text_of(prompt)

        conversation = options.get("conversation")
        history = options.get("message_history") or getattr(conversation, "messages", ())
        resumes = prompt is None and options.get("deferred_tool_results") is not None
        paused = history[-1].run_id if resumes and history else None
        self.words = _kept_words(history, paused) or _words(history, prompt)
        named = options.get("conversation_id") or getattr(conversation, "conversation_id", None)
        self.run = Run(
            guard,
            self.words[-1],
            earlier=self.words[:-1],
            conversation_id=None if named == "new" else named,
            resume=paused,
        )
        self._deps = options.get("deps")
        self.said = self._said(prompt)

    def _said(self, prompt: Any) -> Any:
        """A delegate's job is often not in its prompt, but in its caller's arguments or deps."""
        if self.caller is None:
            return None
        deps = None if self._deps is self.caller.watch._deps else self._deps
        return [prompt, self.caller.arguments, deps]

    def at(self, kind: Kind, arguments: Any = None) -> AbstractContextManager[None]:
        return holding(_SPOTS, {**_SPOTS.get(), self.run.guard: Spot(self, kind, arguments)})

    def pause(self, history: Sequence[ModelMessage]) -> None:
        self.run.pause(history[-1].run_id)
        package = self.agent.package
        words = [*package.earlier, package.request]
        # A receiver's history holds only its sender's task, and is all that its resume is given.
        if self.run.guard.mode == "enforce" and (words != self.words or package.hop):
            last = next(m for m in reversed(history) if isinstance(m, ModelRequest))
            last.metadata = {**(last.metadata or {}), _WORDS: words}


def running_calls() -> list[Spot]:
    """Return, for each guard, the tool or the output's processing that this code is in."""
    return [spot for spot in _SPOTS.get().values() if spot.kind == "call"]


def watches_for(agent: Any, prompt: Any, options: dict[str, Any]) -> list[Watch]:
    """Make a watch for each of the agent's guards, and for each of its caller's."""
    spots, runs = _SPOTS.get(), current_runs()
    for spot in spots.values():
        # Pydantic AI keeps a run's context in the app's block, but a run started there is no
        # delegate, and may be another user's.
        if spot.kind == "block" and spot.watch.run in runs:
            return spot.watch.called_in.copy().run(watches_for, agent, prompt, options)
    inherited = [guard for guard, spot in spots.items() if _delegates(spot)]
    guards = dict.fromkeys([*inherited, *guards_of(agent)])
    return [Watch(guard, agent, prompt, options) for guard in guards]


def _delegates(spot: Spot) -> bool:
    """Whether an agent run from here is a delegate. One in a hook, such as a summariser, isn't."""
    caller = spot.watch.caller
    return spot.kind == "call" or (spot.kind == "block" and bool(caller and _delegates(caller)))


def _words(history: Sequence[ModelMessage], prompt: Any) -> list[str]:
    """Return the user's turns, the request last."""
    turns = user_turns(history)
    return [*turns, text_of(prompt)] if prompt is not None or not turns else turns


def _kept_words(history: Sequence[ModelMessage], run_id: str | None) -> list[str] | None:
    kept = ((m.metadata or {}).get(_WORDS) for m in history if run_id and m.run_id == run_id)
    return next((words for words in kept if isinstance(words, list)), None)
