"""``@guard.workflow``: a request around the user's own loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hopguard._callables.signatures import (
    ABSENT,
    Args,
    DottedArgument,
    Kwargs,
    Slot,
    prompt_slot,
    signature_of,
)
from hopguard._callables.streams import runner_for
from hopguard._runtime.calls import GuardedCall
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.entry import RequestEntry
from hopguard.core.errors import ConfigurationError
from hopguard.core.messages import user_turns
from hopguard.core.options import a_name


class DecoratedWorkflow:
    visible = None

    def __init__(
        self,
        config: GuardConfig,
        fn: Callable[..., Any],
        prompt: str | None,
        conversation_from: str | None,
    ) -> None:
        self.config = config
        self.fn = fn
        self._run = runner_for(fn)
        self._signature = signature_of(fn)
        slot = prompt_slot(self._signature, prompt)
        if slot is None:
            raise ConfigurationError(
                "Say which parameter holds the user's words: @guard.workflow(prompt=...). "
                f"This function has {', '.join(self._signature.parameters) or 'none'}."
            )
        self._prompt = slot
        self._conversation: DottedArgument | None = None
        if conversation_from is not None:
            a_name("conversation_from", conversation_from)
            root = Slot(self._signature, conversation_from.partition(".")[0], "conversation_from")
            self._conversation = DottedArgument(root, conversation_from)

    def invoke(self, args: Args, kwargs: Kwargs) -> Any:
        prompt = self._prompt.get(args, kwargs)
        if prompt is ABSENT:
            self._signature.bind(*args, **kwargs)  # raises Python's own TypeError
        if not isinstance(prompt, (str, list, tuple)):
            raise ConfigurationError(
                f"`{self._prompt.name}` must hold the user's words as a string or a list of chat "
                f"messages, not {type(prompt).__name__}. Use guard.request(text) in the body."
            )
        *earlier, text = user_turns(prompt) or [""]
        entry = RequestEntry(
            self.config,
            text,
            earlier,
            (),
            self._conversation_in(args, kwargs),
            join=True,
            found=True,
        )
        entry.messages = () if isinstance(prompt, str) else prompt
        return self._run(WorkflowCall(entry, args, kwargs), self.fn)

    def _conversation_in(self, args: Args, kwargs: Kwargs) -> str | None:
        """Return the conversation's ID, or ``None``: a first message may have none yet."""
        value = self._conversation.get(self.fn, args, kwargs)[0] if self._conversation else None
        return None if value is None or value is ABSENT else str(value)


class WorkflowCall(GuardedCall):
    def __init__(self, entry: RequestEntry, args: Args, kwargs: Kwargs) -> None:
        self._entry = entry
        self.args = args
        self.kwargs = kwargs
        self.request = entry.joins

    def begin(self) -> None:
        self._entry.begin()
        self.scopes, self.trace_context = self._entry.scopes, self._entry.trace_context

    def finish(self, error: BaseException | None) -> None:
        self._entry.finish(error)
