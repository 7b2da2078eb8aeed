"""``@guard.workflow``: a request around the user's own loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hopguard._calls import RUNNERS, Call
from hopguard._engine import Engine
from hopguard._opening import Opening
from hopguard._signatures import ABSENT, Args, Kwargs, kind_of, prompt_slot, signature_of
from hopguard.core.errors import ConfigurationError
from hopguard.core.messages import user_turns


class WorkflowSite:
    visible = None

    def __init__(self, engine: Engine, fn: Callable[..., Any], prompt: str | None) -> None:
        self.engine = engine
        self.fn = fn
        self._run = RUNNERS[kind_of(fn)]
        self._signature = signature_of(fn)
        slot = prompt_slot(self._signature, prompt)
        if slot is None:
            raise ConfigurationError(
                "Say which parameter holds the user's words: @guard.workflow(prompt=...). "
                f"This function has {', '.join(self._signature.parameters) or 'none'}."
            )
        self._prompt = slot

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
        opening = Opening(self.engine, text, earlier, join=True)
        return self._run(WorkflowCall(opening, args, kwargs), self.fn)


class WorkflowCall(Call):
    def __init__(self, opening: Opening, args: Args, kwargs: Kwargs) -> None:
        self._opening = opening
        self.args = args
        self.kwargs = kwargs
        self.session = opening.joins

    def begin(self) -> None:
        self._opening.begin()
        self.scopes, self.trace_context = self._opening.scopes, self._opening.trace_context

    def finish(self, error: BaseException | None) -> None:
        self._opening.finish(error)
