"""What the provider already holds, for an agent that uses the Interactions API."""

from __future__ import annotations

from collections.abc import Sequence

from google.genai import types


def split(
    contents: list[types.Content], previous_id: str | None
) -> tuple[list[types.Content], list[types.Content]]:
    """Split ``contents`` into what ADK leaves out and what it sends.

    When ADK continues an earlier interaction, it sends only the trailing user messages.
    """
    start = len(contents) if previous_id else 0
    while start and contents[start - 1].role == "user":
        start -= 1
    return contents[:start], contents[start:]


class InteractionChain:
    """What one agent has sent in one run, with the guard's additions, which the session lacks."""

    def __init__(self) -> None:
        self._previous_id: str | None = None
        self._kept: Sequence[types.Content] = ()
        self._sent: Sequence[types.Content] = ()

    def kept(self, previous_id: str | None) -> Sequence[types.Content]:
        if not previous_id:
            return ()
        # The same ID again means that the last call failed, and left nothing at the provider.
        return self._kept if previous_id == self._previous_id else [*self._kept, *self._sent]

    def add(
        self, previous_id: str | None, kept: Sequence[types.Content], sent: list[types.Content]
    ) -> None:
        self._previous_id, self._kept, self._sent = previous_id, kept, sent
