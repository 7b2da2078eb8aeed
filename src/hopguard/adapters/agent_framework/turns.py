"""Finds the user's words for a workflow's run: a first turn, a later one, or a pause's end."""

from __future__ import annotations

import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from agent_framework import Message, Workflow, WorkflowEvent, WorkflowRunState

from hopguard import Guard
from hopguard.adapters.agent_framework.answers import text_output
from hopguard.adapters.agent_framework.formats import MESSAGES
from hopguard.adapters.agent_framework.frames import AgentFrameworkRunState, framework_span
from hopguard.adapters.agent_framework.messages import messages_in, words_in

_STATE_KEY = "_hopguard"
_NEXT_TURN = "HandoffAgentUserRequest"  # how a handoff workflow ends every turn
# The original of each edited turn, to recognise it in a session. It is kept only in memory.
_originals: WeakKeyDictionary[Workflow, dict[str, str]] = WeakKeyDictionary()


class AgentFrameworkWorkflowState(AgentFrameworkRunState):
    """Keeps the words, as redacted, in the workflow's state and so in its checkpoints."""

    workflow: Workflow

    def __init__(
        self,
        guard: Guard,
        workflow: Workflow,
        *,
        message: Any = None,
        responses: Mapping[str, Any] | None = None,
        checkpoint_id: str | None = None,
        cancels: bool = False,
    ) -> None:
        super().__init__(guard)
        self.workflow = workflow
        self.is_new = True
        self.output = text_output(workflow)
        # Private: only an executor is given the state.
        self._store = workflow._runner.state
        self._message = message
        self._replies = _replies(responses or {})
        self._has_input = False
        self._answers = bool(responses) or cancels
        self._asks_for: set[str] = set()  # the type of each request that this run has made
        self._restores = checkpoint_id is not None
        self._restores_on_start = self._restores and not cancels
        if not self._restores:
            self._find_words()

    async def start(self, deliver_input: Callable[[], Awaitable[None]]) -> None:
        """Open the run in the framework's span, before any agent and after any restoring."""
        if self._restores_on_start:
            await deliver_input()
        if self._restores:
            waiting = await self.workflow._runner.context.get_pending_request_info_events()
            self._find_words(replay=not (self._answers or waiting))
        self.run.can_answer(self.output is not None)
        self.open(framework_span())
        self._recall_edits()
        self.run.notice([*messages_in(self._message), *self._replies], MESSAGES)
        self.save_words()
        self._store.commit()  # no executor is running, so this commits nothing of theirs
        if not self._restores_on_start:
            with self.inside():  # cancelling a request runs its agent from here
                await deliver_input()

    def see_event(self, event: WorkflowEvent[Any]) -> None:
        if event.type == "request_info":
            self._asks_for.add(type(event.data).__name__)

    def close(self, error: BaseException | None) -> None:
        waits = self.workflow.status is WorkflowRunState.IDLE_WITH_PENDING_REQUESTS
        # After an error in another branch, a request can still be answered.
        if self.is_open and (waits or (self._asks_for and isinstance(error, Exception))):
            self.run.pause(self._key, finished=self._asks_for == {_NEXT_TURN})
        super().close(error)

    def see_input(self, messages: Sequence[Message]) -> None:
        if self._has_input:
            return
        self._has_input = True
        if self._message is not None:
            self._recall(words_in(messages))
        else:  # after a pause, only the history has the request's attachments
            self.run.notice(messages, MESSAGES)

    def save_words(self) -> None:
        if not self.is_open:
            return
        words = self.run.as_stored(self._words)
        edited = {
            now: self._edited.get(was, was)
            for now, was in zip(words, self._words, strict=True)
            if now != was or was in self._edited
        }
        _originals[self.workflow] = edited
        self._store.set(_STATE_KEY, {"words": words, "edited": list(edited), "key": self._key})

    def _find_words(self, *, replay: bool = False) -> None:
        saved = self._store.get(_STATE_KEY) or {}
        self._before: list[str] = saved.get("words", [])
        known = _originals.get(self.workflow, {})
        self._edited = {text: known.get(text, "") for text in saved.get("edited", ())}
        self._key: str = uuid.uuid4().hex
        resume = None
        if self._message is not None:
            self._words = words_in(self._message)
        elif any(words_in(self._replies)):
            self._words = [*self._before, *filter(None, words_in(self._replies))]
        else:
            self._words = self._before
            resume = self._key = saved.get("key", self._key)
        self.prepare(self._words, resume, replay=replay)

    def _recall(self, first_input: list[str]) -> None:
        """Recall the saved turns that are still in the history that the model reads.

        A workflow may be run again for another user, so no other saved turn can be trusted.
        """
        shown = set(first_input)
        shown.update([text for text, was in self._edited.items() if was and was in shown])
        if len(self._words) == 1 and (kept := [turn for turn in self._before if turn in shown]):
            self.run.recall(kept)
            self._words = [*kept, *self._words]
            self._recall_edits()

    def _recall_edits(self) -> None:
        """Recall the originals of edited turns, but never for a new message that reads like one."""
        for text in self._edited.keys() & self._words[: None if self._message is None else -1]:
            self.run.recall_original(text, self._edited[text])


def _replies(responses: Mapping[str, Any]) -> list[Message]:
    """Return the answers that are messages: the user's next turn. Any other only ends a pause."""
    answers = (answer if isinstance(answer, list) else [answer] for answer in responses.values())
    return [item for items in answers for item in items if isinstance(item, Message)]
