"""Reads and writes the framework's ``Message``."""

from __future__ import annotations

import re
from typing import Any

from agent_framework import Content, Message

from hopguard.adapters.formats import ChatMessage, MessageFormat, Part, replaced

_ATTACHMENTS = ("data", "uri", "hosted_file")
# Compaction numbers the messages that have no ID by their place, anew for each agent.
_BY_PLACE = re.compile(r"msg_\d{1,6}")


class _ShownPart(dict[str, Any]):
    """A part as a history filter sees it, which remembers what it stands for."""

    source: Message
    contents: list[Content]

    def standing_for(self, source: Message, contents: list[Content]) -> _ShownPart:
        self.source, self.contents = source, contents
        return self


class AgentFrameworkMessages(MessageFormat):
    def read(self, item: Any) -> ChatMessage | None:
        message = super().read(item) if isinstance(item, Message) else None
        return message and message._replace(text=item.text)

    def role(self, item: Any) -> str | None:
        # An approval comes in the user's role, but answers a call and is no turn.
        if {content.type for content in item.contents} == {"function_approval_response"}:
            return "tool"
        return super().role(item)

    def id(self, item: Any) -> Any:
        return None if _BY_PLACE.fullmatch(str(item.message_id)) else item.message_id

    def parts(self, item: Any) -> list[Any]:
        return list(item.contents)

    def read_part(self, part: Any) -> Part:
        if part.type == "text":
            return "text", part.text or ""
        if part.type == "function_call":
            return "call", part.call_id
        if part.type == "function_result":
            return "result", part.call_id
        if part.type == "text_reasoning":
            return "thought", None
        return ("attachment" if part.type in _ATTACHMENTS else "other"), None

    def with_parts(self, item: Any, parts: list[Any]) -> Any:
        """Merge new text into the text beside it, since a client may run two parts together."""
        contents: list[Content] = []
        after_new = False
        for part in parts:
            is_new = isinstance(part, str)
            content = Content.from_text(part) if is_new else part
            if contents and (is_new or after_new) and contents[-1].type == content.type == "text":
                text = f"{contents[-1].text}\n\n{content.text}"
                contents[-1] = replaced(contents[-1] if is_new else content, text=text)
            else:
                contents.append(content)
            after_new = is_new
        return replaced(item, contents=contents)

    def user(self, text: str, like: Any = None) -> Any:
        return Message("user", [text])

    def system(self, text: str, like: Any = None) -> Any:
        return Message("system", [text])

    def as_chat(self, item: Any) -> Any:
        said = [c for c in item.contents if c.type == "text" or c.type in _ATTACHMENTS]
        thoughts = [c for c in item.contents if c.type == "text_reasoning"]
        parts = []
        if item.text:
            parts.append(_ShownPart(type="text", text=item.text).standing_for(item, said))
        for content in item.contents:
            if content.type == "function_call":
                part = _ShownPart(type="tool_use", id=content.call_id)
            elif content.type == "function_result":
                part = _ShownPart(type="tool_result", tool_use_id=content.call_id)
            else:
                continue
            parts.append(part.standing_for(item, [*thoughts, content]))
        return {"role": item.role, "content": parts}

    def from_chat(self, chat: Any) -> Any:
        if isinstance(chat, Message):
            return chat
        content = chat.get("content") or []
        parts: list[Any] = [content] if isinstance(content, str) else content
        shown = [part for part in parts if _is_unchanged(part)]
        written = [p if isinstance(p, str) else p["text"] for p in parts if _is_new_text(p)]
        kept = {id(one) for part in shown for one in part.contents}
        sources = {id(part.source): part.source for part in shown}.values()
        contents = [one for source in sources for one in source.contents if id(one) in kept]
        thoughts = next((i for i, c in enumerate(contents) if c.type != "text_reasoning"), 0)
        contents[thoughts:thoughts] = map(Content.from_text, written)
        like = shown[0].source if shown else Message(chat["role"])
        return replaced(like, role=chat["role"], contents=contents)


def _is_unchanged(part: Any) -> bool:
    return isinstance(part, _ShownPart) and part.get("text", part.source.text) == part.source.text


def _is_new_text(part: Any) -> bool:
    return isinstance(part, str) or ("text" in part and not _is_unchanged(part))


MESSAGES = AgentFrameworkMessages()
