"""An agent's instructions: its system prompt in any form, and those that ADK puts in the list."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.genai import types

from hopguard.adapters.google_adk.contents import is_answer, text_of
from hopguard.adapters.google_adk.formats import is_instruction


def system_text(config: types.GenerateContentConfig) -> str | None:
    """Return the system prompt's text.

    Return ``None`` if the app set ``cached_content``, since Gemini then accepts no system prompt.
    """
    if config.cached_content:
        return None
    given = config.system_instruction or ""
    return given if isinstance(given, str) else text_of(_as_content(given))


def with_system_text(config: types.GenerateContentConfig, text: str) -> types.GenerateContentConfig:
    """Return a copy of ``config`` with ``text`` as its system prompt.

    It is a copy because a callback may have put the app's own object in the request.
    """
    given = config.system_instruction or ""
    if isinstance(given, str):
        return config.model_copy(update={"system_instruction": text})
    content = _as_content(given)
    parts, old = content.parts or [], text_of(content)
    if text.startswith(old):
        parts = [*parts, types.Part(text=text.removeprefix(old))]
    else:  # the old prompt held a stored copy of the constraints, so replace its text
        parts = [*(part for part in parts if not part.text), types.Part(text=text)]
    system = content.model_copy(update={"parts": parts})
    return config.model_copy(update={"system_instruction": system})


def _as_content(given: Any) -> types.Content:
    if isinstance(given, Mapping) and "parts" in given:
        return types.Content.model_validate(given)
    return given if isinstance(given, types.Content) else types.UserContent(given)


class ListedInstructions:
    """Keeps instructions out of ``conversation``, so no history filter drops or counts them."""

    def __init__(self, contents: list[types.Content]) -> None:
        self._taken = {n: content for n, content in enumerate(contents) if is_instruction(content)}
        self.conversation = [content for n, content in enumerate(contents) if n not in self._taken]

    def put_back(self, conversation: list[types.Content]) -> list[types.Content]:
        contents = list(conversation)
        resized = len(contents) != len(self.conversation)
        for number, (index, content) in enumerate(self._taken.items()):
            # Like ADK, put an instruction that doesn't lead the list before the last user messages.
            if resized and index > number:
                index = len(contents)
                while index > number and _is_plain(contents[index - 1]):
                    index -= 1
            contents.insert(index, content)
        return contents


def _is_plain(content: types.Content) -> bool:
    return content.role == "user" and not is_answer(content) and not is_instruction(content)
