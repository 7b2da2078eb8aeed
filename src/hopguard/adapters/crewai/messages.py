"""CrewAI's messages: OpenAI-style dicts, with a message's files under a key of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hopguard.adapters.formats import MessageFormat, OpenAIChat


class CrewMessages(OpenAIChat):
    """For a model that takes no files, whose call CrewAI fails if a message has any."""

    def system(self, text: str, like: Any = None) -> Any:
        """Add no system message: an agent without one has switched it off, as some models need."""
        return None


class CrewMessagesWithFiles(CrewMessages):
    def attachments(self, item: Any) -> list[Any]:
        return list((item.get("files") or {}).items())

    def with_added(self, item: Any, added: Sequence[Any], *, front: bool) -> Any:
        if texts := [part for part in added if isinstance(part, str)]:
            item = super().with_added(item, texts, front=front)
        if files := dict(part for part in added if not isinstance(part, str)):
            item = {**item, "files": {**files, **(item.get("files") or {})}}
        return item


PLAIN = CrewMessages()
WITH_FILES = CrewMessagesWithFiles()


def format_for(llm: Any) -> MessageFormat:
    takes_files = getattr(llm, "supports_multimodal", None)
    return WITH_FILES if takes_files and takes_files() else PLAIN
