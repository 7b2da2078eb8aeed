"""OpenAI's Chat Completions, which most other providers take too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hopguard.core.formats.base import MessageFormat, Part, field

_ATTACHMENTS = ("image_url", "input_audio", "file")


class OpenAIChat(MessageFormat):
    """The format of messages in OpenAI's Chat Completions API."""

    call_lists = ("tool_calls",)

    def read_part(self, part: Any) -> Part:
        if field(part, "type") in _ATTACHMENTS:
            return "attachment", None
        return super().read_part(part)

    def user(self, text: str, like: Any = None) -> Any:
        """Return a new user message, of the same class as ``like`` if that takes these fields."""
        if like is not None and not isinstance(like, Mapping):
            for fields in ({"role": "user", "content": text}, {"content": text}):
                try:
                    made = type(like)(**fields)
                except (TypeError, ValueError):
                    continue
                if self.role(made) == "user" and self.parts(made) == [text]:
                    return made
        return super().user(text)

    def system(self, text: str, like: Any = None) -> Any:
        return {"role": "system", "content": text}


OPENAI_CHAT = OpenAIChat()
