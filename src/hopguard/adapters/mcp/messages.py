"""The few parts of MCP's messages that both ends know."""

from __future__ import annotations

from typing import Any

from hopguard._remote.calls import ENVELOPE

Message = dict[str, Any]

CALL_TOOL = "tools/call"
GATE = "gate"  # the field of an envelope that holds the caller's `EarlierGate`


def continues(params: Message) -> bool:
    """Whether this is a further round of a call whose tool has asked for input."""
    return any(params.get(key) is not None for key in ("inputResponses", "requestState"))


def envelope_in(meta: object) -> Any:
    """Return the envelope, or ``None`` if the key is absent. A blank one is rejected later."""
    return (meta[ENVELOPE] or "") if isinstance(meta, dict) and ENVELOPE in meta else None


def text_content(text: str) -> list[Message]:
    return [{"type": "text", "text": text}]
