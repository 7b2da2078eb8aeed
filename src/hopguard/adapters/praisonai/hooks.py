"""The app's own hooks on what a model reads, any of which may redact the user's words."""

from __future__ import annotations

import copy
import re
from typing import Any

from praisonaiagents.hooks import HookEvent

from hopguard.adapters import PatchedCall
from hopguard.adapters.formats import OPENAI_CHAT
from hopguard.adapters.praisonai.agents import PraisonAside, PraisonFrame, PraisonTurn

_OPEN, _CLOSE = "\n\n(quoted for checking)\n", "\n(end of quote)"
_QUOTE = re.compile(
    rf"\s*{re.escape(_OPEN.strip())}\s(.*?)\s{re.escape(_CLOSE.strip())}", re.I | re.S
)


class _ListPass:
    """Takes a message list through hooks. What they change in place still reaches that list."""

    def __init__(self, turn: PraisonTurn, messages: list[Any]) -> None:
        self._turn, self._theirs = turn, messages
        self._hooks = turn.running.before_hooks(messages, OPENAI_CHAT)
        self._added = len(self._hooks.messages) > len(messages)
        self.messages = self._hooks.messages if self._added else messages

    def finish(self, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        left = self._hooks.finish(given)
        self._turn.note_prompt(left)
        if not self._added:
            return given
        if given is not self.messages:
            return left
        self._theirs[:] = left
        return self._theirs


class _PromptPass:
    """Takes a prompt through hooks that get only a string, with any missing words quoted in it."""

    def __init__(self, turn: PraisonTurn, prompt: str) -> None:
        self._turn = turn
        self._hooks = turn.running.before_hooks([OPENAI_CHAT.user(prompt)], OPENAI_CHAT)
        self._quoted = [m["content"].partition("\n") for m in self._hooks.messages[:-1]]
        self.prompt = prompt + "".join(f"{_OPEN}{text}{_CLOSE}" for _, _, text in self._quoted)

    def finish(self, given: str) -> str | None:
        """Return the prompt without our quotes, or ``None`` if we can't find them all again."""
        texts = _QUOTE.findall(given) if self._quoted else []
        if len(texts) != len(self._quoted):
            return None
        prompt = _QUOTE.sub("", given) if texts else given
        pairs = zip(self._quoted, texts, strict=True)
        said = [*(f"{label}\n{text}" for (label, _, _), text in pairs), prompt]
        messages = [OPENAI_CHAT.user(text) for text in said]
        self._hooks.finish(messages)
        self._turn.note_prompt(messages)
        return prompt

    def leave_out(self, *, refused: bool) -> None:
        """Drop our quotes, so that the hooks can be asked again without them.

        If the hooks ``refused`` the quoted words, those words are not restored.
        """
        texts = {text for _, _, text in self._quoted}
        if refused:
            self._turn.running.screen(lambda text: "" if text in texts else text)
        self._quoted = []


def input_guardrail(call: PatchedCall, frame: PraisonFrame) -> Any:
    """Watch the input guardrail, which returns ``(passed, prompt to use, error)``."""
    prompt = call["prompt"]
    if not isinstance(frame, PraisonTurn) or frame.agent is not call.instance:
        return call.proceed()
    with PraisonAside(frame).here():
        if not isinstance(prompt, str):
            _notice_attachments(frame, prompt)
            return call.proceed()
        if not hasattr(call.instance._guardrail_fn, "validate_input"):
            return call.proceed()
        hooks = _PromptPass(frame, prompt)
        passed, given, error = call.proceed(prompt=hooks.prompt)
        if passed and (left := hooks.finish(given)) is not None:
            return passed, left, error
        if hooks.prompt != prompt:
            hooks.leave_out(refused=not passed)
            passed, given, error = call.proceed()
        return passed, hooks.finish(given) if passed else given, error


async def event_hooks(call: PatchedCall, frame: PraisonFrame) -> Any:
    event, data = call["event"], call["input_data"]
    if not isinstance(frame, PraisonTurn) or getattr(data, "agent_name", None) != frame.agent.name:
        return await call.proceed()
    if event == HookEvent.BEFORE_AGENT:
        with PraisonAside(frame).here():
            return await _before_agent(call, frame, data)
    if event != HookEvent.BEFORE_LLM:
        return await call.proceed()
    hooks = _ListPass(frame, data.messages)
    data.messages = hooks.messages
    with PraisonAside(frame).here():
        results = await call.proceed()
    data.messages = hooks.finish(data.messages)
    return results


async def _before_agent(call: PatchedCall, turn: PraisonTurn, data: Any) -> Any:
    prompt = data.prompt
    hooks = _PromptPass(turn, prompt)
    data.prompt = hooks.prompt
    results = await call.proceed()
    if not _take_prompt(call.instance, results, hooks) and hooks.prompt != prompt:
        hooks.leave_out(refused=call.instance.is_blocked(results))
        data.prompt = prompt
        results = await call.proceed()
        _take_prompt(call.instance, results, hooks)
    return results


def _take_prompt(runner: Any, results: list[Any], hooks: _PromptPass) -> bool:
    """Strip our quotes from the last prompt that a hook returns, which PraisonAI will use.

    Returns False if the hooks blocked the prompt, or the quotes can't be found.
    """
    if runner.is_blocked(results):
        return False
    changed = [r for r in results if r.output and "prompt" in (r.output.modified_input or ())]
    for result in changed[-1:]:
        given = result.output.modified_input["prompt"]
        left = hooks.finish(given) if isinstance(given, str) else given
        if left is None:
            return False
        result.output = copy.copy(result.output)
        result.output.modified_input = {**result.output.modified_input, "prompt": left}
    return True


def middleware(call: PatchedCall, frame: PraisonFrame) -> Any:
    if not isinstance(frame, PraisonTurn):
        return call.proceed()
    request, model = call["request"], call["model_fn"]
    hooks = _ListPass(frame, request.messages)
    request.messages = hooks.messages

    def send(given: Any) -> Any:
        left = hooks.finish(given.messages)
        if left is not given.messages:
            given = copy.copy(given)
            given.messages = left
        with frame.here():
            return model(given)

    with PraisonAside(frame).here():
        return call.proceed(model_fn=send)


def handoff_filter(call: PatchedCall, frame: PraisonFrame) -> Any:
    if not isinstance(frame, PraisonTurn) or not call.instance.input_filter:
        return call.proceed()
    hooks = frame.running.before_hooks(call["source_agent"].chat_history, OPENAI_CHAT)
    data = call.proceed()
    hooks.finish(data.messages, may_summarise=True)
    return data


def multimodal_prompt(call: PatchedCall, frame: PraisonFrame) -> Any:
    parts = call.proceed()
    if isinstance(frame, PraisonTurn):
        _notice_attachments(frame, parts)
    return parts


def _notice_attachments(turn: PraisonTurn, parts: Any) -> None:
    if turn.entry and isinstance(parts, list):
        content = [turn.prompt, *OPENAI_CHAT.attachments({"content": parts})]
        turn.run.notice([{"role": "user", "content": content}], OPENAI_CHAT)


def may_edit_history(agent: Any) -> bool:
    """Whether the agent has hooks that change its history for a model, and not in its store."""
    on_event = agent._hook_runner.registry.has_hooks(HookEvent.BEFORE_LLM)
    return bool(on_event or agent._get_model_middleware_manager())
