"""What an adapter reports before and after each call of an agent's model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hopguard._runtime.agent import ActiveAgent
from hopguard.adapters._kit.models import HostedTool, hosted_tools
from hopguard.core.budget import Activity
from hopguard.core.formats.base import MessageFormat
from hopguard.core.gate import check_ungated
from hopguard.core.hooks import HookPass
from hopguard.core.prompts import Delivery
from hopguard.core.turns import AgentTurn


class ModelInput(NamedTuple):
    """What to send to the model. If no message had to change, ``messages`` is the given list."""

    messages: list[Any]
    instructions: str | None


class ModelCalls:
    """The part of an `AgentRun` that deals with its model."""

    _active: ActiveAgent
    _turn: AgentTurn
    _received: int | None  # how many messages its first model call had

    def read(
        self,
        messages: list[Any],
        *,
        instructions: str = "",
        as_chat: Callable[[Any], dict[str, Any]] | None = None,
        from_chat: Callable[[dict[str, Any]], Any] | None = None,
    ) -> list[Any]:
        """Like `before_model`, but each restored text is a user message of its own.

        It is ``messages`` itself if nothing has to change. Messages that aren't OpenAI-style
        dicts need ``as_chat``, which turns one into such a dict, and ``from_chat``, which builds
        one from a ``role`` and a string ``content``.
        """
        self._start_model()
        if self._received is None:
            self._received = len(messages)
        chat = messages if as_chat is None else [as_chat(message) for message in messages]
        delivery = Delivery(None, instructions, self._received, separate=True)
        seen: list[Any] = self._active.read(chat, delivery).prompt
        if seen is chat:
            return messages
        if from_chat is None:
            return seen
        native = dict(zip(map(id, chat), messages, strict=True))
        return [native[id(item)] if id(item) in native else from_chat(item) for item in seen]

    def before_hooks(
        self, messages: Sequence[Any], format: MessageFormat, *, kept: Sequence[Any] = ()
    ) -> HookPass:
        """Call before the app's own filters or callbacks get what a model is to read."""
        ledger, first_call = self._active.request.ledger, self._received is None
        return HookPass(ledger, self._turn, messages, format, kept if first_call else None)

    def screen(self, change: Callable[[str], str]) -> None:
        """Pass the user's words through the app's redactor, if that takes plain text."""
        ledger = self._active.request.ledger
        for turn in ledger.restorable(self._turn):
            ledger.words.edit(turn, change(turn.text))

    def before_model(
        self,
        messages: list[Any],
        format: MessageFormat,
        *,
        instructions: str | None = None,
        tools: Iterable[HostedTool | Mapping[str, Any]] = (),
        kept: Sequence[Any] = (),
    ) -> ModelInput:
        """Report a model call, after all of the app's hooks, and return what to send.

        Send the result to the model, and never store it.

        Args:
            messages: The messages that the framework is about to send.
            format: Their format, from ``hopguard.adapters.formats``.
            instructions: The system prompt, if the API takes it apart from the messages. Pass
                ``""`` if it is empty.
            tools: The tools that the model is offered: definitions in a provider's format, and a
                `HostedTool` for each object that you don't know to be local.
            kept: The messages that the provider already holds, as they were sent.

        Raises:
            Violation: The request has stopped, or this call would break a rule.
            ConfigurationError: A rule restricts a hosted tool.
        """
        self.check_tools(tools)
        self._start_model()
        whole = [*kept, *messages] if kept else messages
        if self._received is None:
            self._received = len(whole)
        review = self._active.read(whole, Delivery(format, instructions, self._received, len(kept)))
        seen = messages if review.prompt is whole else review.prompt[len(kept) :]
        return ModelInput(seen, review.instructions)

    def check_tools(self, tools: Iterable[HostedTool | Mapping[str, Any]]) -> None:
        """Check only the ``tools`` of `before_model`, for a call whose messages you can't edit."""
        self._active.request.check()
        for tool in hosted_tools(tools):
            ledger = self._active.request.ledger
            check_ungated(ledger, self._turn, tool.name, tool.aliases, acts=tool.acts)

    def after_model(self, text: str, calls: Sequence[str], tokens: int | None) -> None:
        """Report a model's response. This raises nothing.

        ``calls`` names the tools that it asks for, in order. ``tokens`` is the provider's count of
        the input and the output together, if it gave one.
        """
        self._active.work(None)
        self._active.request.count_tokens(self._turn, tokens, calls)
        self.answered(text)

    def answered(self, text: str) -> None:
        """Report only the ``text`` of `after_model`, if the app's hooks may edit it after that."""
        if text:
            self._active.request.ledger.set_last_text([text])

    def skip_model(self) -> None:
        """Report that the app's own hook answered in the model's place. No call is counted."""
        self._active.request.ledger.skip_model(self._turn)

    def _start_model(self) -> None:
        request = self._active.request
        request.check()
        request.report(request.ledger.start_model(self._turn), self._active.handle)
        self._active.work(Activity("model", self._turn))
