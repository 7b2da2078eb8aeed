"""What one run's model is sent: its messages, and its instructions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic_ai.messages import InstructionPart, ModelMessage, ModelRequest, ModelResponse
from pydantic_ai.models import ModelRequestParameters

from hopguard.adapters import AgentRun, HostedTool
from hopguard.adapters.pydantic_ai.messages import (
    PydanticItem,
    PydanticItems,
    compacts,
    join,
    split,
)

_OURS = "hopguard"  # the name of the instruction part that holds a guard's constraints


class InstructionChange(NamedTuple):
    parts: list[InstructionPart]
    before: str
    after: str

    def apply(self, offered: ModelRequestParameters) -> list[InstructionPart]:
        """Return the instruction parts to send, with the guard's change applied.

        Another guard, or the app's own model wrapper, may have added parts since ``parts`` was
        read.
        """
        parts = self.parts if offered.instruction_parts is None else offered.instruction_parts
        # Static parts are sorted ahead of dynamic ones, and the guard's part has to stay last.
        dynamic = any(part.dynamic for part in parts)
        # The guard removed a copy of the constraints from the app's own instructions.
        if not self.after.startswith(self.before):
            others = (part for part in parts if part.name == _OURS or part not in self.parts)
            return [*others, InstructionPart(self.after, dynamic=dynamic)]
        added = self.after.removeprefix(self.before).lstrip()
        ours = InstructionPart(added, dynamic=dynamic, name=_OURS)
        return parts if ours in parts else [*parts, ours]


class PromptReader:
    """Reports each model call of one run to one guard."""

    def __init__(self, agent: AgentRun) -> None:
        self._agent = agent
        self._format = PydanticItems()
        # The last model call's items as the guard received them and as it sent them, and everything
        # that the provider held after that call.
        self._given: list[PydanticItem] = []
        self._sent: list[PydanticItem] = []
        self._held: list[PydanticItem] = []

    def read(
        self,
        messages: list[ModelMessage],
        offered: ModelRequestParameters,
        settings: Mapping[str, Any],
        tools: Iterable[HostedTool | Mapping[str, Any]],
    ) -> tuple[list[ModelMessage], InstructionChange | None]:
        """Return the messages and, if they have to change, the instructions."""
        items = split(messages)
        # A provider reads nothing from before its last compaction.
        start = max((index + 1 for index, item in enumerate(items) if compacts(item)), default=0)
        given = items[start:]
        cut = _count_kept(given, settings)
        old, new = given[:cut], given[cut:]
        kept = [*self._held, old[-1]] if old and self._held else old
        if old and _contents(old[:-1]) == _contents(self._given):
            old = [*self._sent, old[-1]]  # for a fallback model, which gets the whole list
        parts = _instructions(messages, offered)
        theirs = "\n\n".join(part.content for part in parts if part.name != _OURS)
        seen = self._agent.before_model(
            new, self._format, instructions=theirs, tools=tools, kept=kept
        )
        self._given, self._sent = given, [*old, *seen.messages]
        self._held = [*kept, *seen.messages]
        if _contents(self._sent) != _contents(given):
            messages = join([*items[:start], *self._sent])
        after = seen.instructions or ""
        return messages, None if after == theirs else InstructionChange(parts, theirs, after)


def _contents(items: list[PydanticItem]) -> list[Any]:
    return [item.part or item.message for item in items]


def _count_kept(items: list[PydanticItem], settings: Mapping[str, Any]) -> int:
    """Count the items that OpenAI already holds, which aren't resent even if the guard edits them.

    The count is 0 if the previous response has a history digest. The model class then notices a
    change to the earlier items, and sends them all.
    """
    for index in reversed(range(len(items))):
        if isinstance(response := items[index].message, ModelResponse):
            conversation = (response.provider_details or {}).get("conversation_id")
            if conversation and settings.get("openai_conversation_id") in ("auto", conversation):
                return index + 1
            if settings.get("openai_previous_response_id") and response.provider_response_id:
                return 0 if response.history_digest else index + 1
    return 0


def _instructions(
    messages: list[ModelMessage], offered: ModelRequestParameters
) -> list[InstructionPart]:
    if offered.instruction_parts is not None:
        return offered.instruction_parts
    last = next((m.instructions for m in reversed(messages) if isinstance(m, ModelRequest)), None)
    return [InstructionPart(last)] if last else []
