"""The messages of PraisonAI's two APIs. Agents of one app may use either."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from praisonaiagents.llm.openai_client import OpenAIClient

from hopguard.adapters.formats import OpenAIChat, OpenAIResponses


class PraisonChat(OpenAIChat):
    """``takes_system`` is false for a model that PraisonAI sends no system prompt."""

    def __init__(self, *, takes_system: bool) -> None:
        self._takes_system = takes_system

    def system(self, text: str, like: Any = None) -> Any:
        return super().system(text, like) if self._takes_system else None


class PraisonResponses(PraisonChat, OpenAIResponses):
    """Also takes the attachments of a chat message, converted as PraisonAI converts them."""

    def with_added(self, item: Any, added: Sequence[Any], *, front: bool) -> Any:
        held = self.attachments(item)
        parts = OpenAIClient._build_responses_content(list(added))
        return super().with_added(item, [part for part in parts if part not in held], front=front)
