"""The state of one agent's run under one guard, and which part of that run the code is in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any, Literal, NamedTuple

from opentelemetry.trace import Span
from pydantic_ai import DeferredToolRequests
from pydantic_ai.messages import ModelMessage, ModelRequest, UserPromptPart

from hopguard import Guard, Violation
from hopguard.adapters import AgentRun, Frames, PatchedCall, Run, marks_of, warn_once
from hopguard.adapters.pydantic_ai.endings import PydanticEnding
from hopguard.adapters.pydantic_ai.hooks import HookWindow
from hopguard.adapters.pydantic_ai.messages import text_of, user_turns
from hopguard.adapters.pydantic_ai.prompts import PromptReader
from hopguard.adapters.pydantic_ai.spec import ADAPTER
from hopguard.adapters.pydantic_ai.team import guards_of

# The metadata key under which a paused receiver's last `ModelRequest` stores the user's words.
_WORDS = "hopguard_request"

# "call" is a tool or an output function. "block" is the app's own code under `async with`.
Kind = Literal["call", "hook", "block"]
CallKey = tuple[str | None, str]  # a call's ID, and its tool


class PydanticFrame(NamedTuple):
    state: PydanticRunState
    kind: Kind
    arguments: Any
    picked: bool  # the model asked for this hand-off, and can be told of a refusal


# An agent may be under several guards, and each has a frame of its own.
GuardFrames = Mapping[Guard, PydanticFrame]
_FRAMES = Frames[GuardFrames](ADAPTER)


def _frames() -> GuardFrames:
    return _FRAMES.get() or {}


class PydanticRunState:
    run: Run
    reader: PromptReader
    output_type: Any

    def __init__(
        self,
        guard: Guard,
        target: Any,
        call: PatchedCall,
        window: HookWindow,
        ending: PydanticEnding,
    ) -> None:
        prompt, options = call["user_prompt"], call.kwargs
        self.target = target
        self.window = window
        self.ending = ending
        self.used = False
        self.run_id: str | None = None
        self._agent: AgentRun | None = None
        self.receivers: list[str] = []  # the agents that the model was last offered hand-offs to
        # This step's calls: those that passed the gate, those deferred to the app, and those
        # refused because the tool doesn't exist.
        self.gated: set[CallKey] = set()
        self.deferred: set[CallKey] = set()
        self.refused: dict[CallKey, Violation] = {}
        self.called_in = copy_context()
        caller = _frames().get(guard)
        # A hook may run an uninstrumented agent, such as a summariser. Only a default guard sees
        # it.
        by_default = guard is ADAPTER.default_guard and not marks_of(target)
        running = by_default and caller is not None and caller.state.run.is_current()
        aside = running and caller is not None and not _delegates(caller)
        self.caller = None if aside else caller
        if running and self.caller and _are_namesakes(self.caller.state.target, target):
            warn_once(
                guard,
                f"two Pydantic AI agents are both called {target.name or 'agent'!r}, so no rule "
                'can tell them apart. Give each a name of its own: Agent(..., name="triage").',
            )
        self.task = text_of(prompt)

        conversation = options.get("conversation")
        history = options.get("message_history") or getattr(conversation, "messages", ())
        self.results = options.get("deferred_tool_results")
        resumes = prompt is None and self.results is not None
        paused = history[-1].run_id if resumes and history else None
        self.words = _kept_words(history, paused) or _words(history, prompt)
        self.given = [
            *history,
            *([] if prompt is None else [ModelRequest([UserPromptPart(prompt)])]),
        ]
        named = options.get("conversation_id") or getattr(conversation, "conversation_id", None)
        self._conversation_id = None if named == "new" else named
        results = self.results if resumes else None
        answered = [*results.calls, *results.approvals] if results else []
        self.run = Run(
            guard,
            self.words[-1],
            earlier=self.words[:-1],
            conversation_id=self._conversation_id,
            resume=paused or (self._calls_key(answered) if answered else None),
            aside=aside,
        )
        self._deps = options.get("deps")
        self.said = self._said(prompt)
        ending.runs.append(self.run)

    @property
    def agent(self) -> AgentRun:
        """The agent's `AgentRun`. Raises the violation if the agent was refused at its start.

        A refused agent has no `AgentRun`, and its run only gives the last answer.
        """
        if self._agent is None:
            self.ending.check()
        assert self._agent is not None
        return self._agent

    async def start(self, span: Span | None) -> None:
        self._agent = await self.run.astart_agent(
            self.target.name or "agent",
            task=self.task,
            said=self.said,
            span=span,
            picked=self.caller is not None and self.caller.picked,
            receivers=self.caller.state.receivers if self.caller else (),
        )
        self.reader = PromptReader(self._agent)

    def refuses(self, error: Violation) -> bool:
        """Whether ``error`` should become the call's result, instead of being raised.

        If the error stopped this run, it is raised at the next model call. If it stopped some other
        guard's request, it is treated as the tool's own error.
        """
        return error.outcome in ("blocked", "corrected") or self.ending.stop is not None

    def _said(self, prompt: Any) -> Any:
        """Return what the caller gave this delegate, or ``None`` if there is no caller.

        A delegate's job is often not in its prompt, but in the caller's tool arguments or in deps.
        """
        if self.caller is None:
            return None
        deps = None if self._deps is self.caller.state._deps else self._deps
        return [prompt, self.caller.arguments, deps]

    def at(
        self, kind: Kind, arguments: Any = None, *, picked: bool = False
    ) -> AbstractContextManager[None]:
        frame = PydanticFrame(self, kind, arguments, picked)
        return _FRAMES.at({**_frames(), self.run.guard: frame})

    def pause(self, history: Sequence[ModelMessage], requests: DeferredToolRequests) -> None:
        self.run.pause(history[-1].run_id)
        if self._conversation_id is not None:
            waiting = [*requests.calls, *requests.approvals]
            self.run.pause(self._calls_key(call.tool_call_id for call in waiting))
        words = self._restorable()
        lost = words != user_turns(history)[-len(words) :]
        # Store the user's words in the history, which is all that a resumed run is given. A
        # receiver's history would otherwise hold only its sender's task.
        if self.run.guard.mode == "enforce" and (lost or self.agent.package.hop):
            last = next(m for m in reversed(history) if isinstance(m, ModelRequest))
            last.metadata = {**(last.metadata or {}), _WORDS: words}

    def _calls_key(self, call_ids: Iterable[str]) -> tuple[str | None, ...]:
        """Return a pause's key for a history with no run IDs, such as one sent back by a browser.

        Some providers reuse call IDs, so the IDs alone could match another user's pause.
        """
        return self._conversation_id, *sorted(call_ids)

    def _restorable(self) -> list[str]:
        """Return the restorable turns as edited. The guard doesn't see edits of any other turns."""
        words: list[str] = []

        def note(text: str) -> str:
            words.append(text)
            return text

        self.agent.screen(note)
        return words


def states_for(agent: Any, call: PatchedCall) -> list[PydanticRunState]:
    """Make a state for each guard of the agent, and for each guard of its caller."""
    frames = _frames()
    for frame in frames.values():
        # Pydantic AI keeps a run's context active in the app's `async with` block. A run started
        # there isn't a delegate and may be another user's, so use the context from before the
        # block.
        if frame.kind == "block" and frame.state.run.is_current():
            return frame.state.called_in.copy().run(states_for, agent, call)
    inherited = [guard for guard, frame in frames.items() if _delegates(frame)]
    window, ending, guards = HookWindow(), PydanticEnding(), guards_of(agent, inherited)
    return [PydanticRunState(guard, agent, call, window, ending) for guard in guards]


def _are_namesakes(one: Any, other: Any) -> bool:
    return one is not other and one.name == other.name


def _delegates(frame: PydanticFrame) -> bool:
    """Whether an agent started in ``frame`` is a delegate. A summariser in a hook is not."""
    caller = frame.state.caller
    return frame.kind == "call" or (frame.kind == "block" and bool(caller and _delegates(caller)))


def _words(history: Sequence[ModelMessage], prompt: Any) -> list[str]:
    """Return the user's turns, the request last."""
    turns = user_turns(history)
    return [*turns, text_of(prompt)] if prompt is not None or not turns else turns


def _kept_words(history: Sequence[ModelMessage], run_id: str | None) -> list[str] | None:
    kept = ((m.metadata or {}).get(_WORDS) for m in history if run_id and m.run_id == run_id)
    return next((words for words in kept if isinstance(words, list)), None)
