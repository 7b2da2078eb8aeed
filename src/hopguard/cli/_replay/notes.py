"""Reads back what `core/witness.py` puts on spans. A damaged note counts as none."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

T = TypeVar("T")
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class CallPlace(BaseModel):
    """Where a call counts towards a loop."""

    branch: tuple[int, ...] = ()  # the call's own branch first, and then its ancestors
    turn: int = 0  # the model turn's number; 0 if none is known
    rank: int = 0  # its tool's place among those that the model turn asked for, from 1
    agent: str = ""  # set only if no span names the agent
    hop: _Count = 0


class OfferedTool(BaseModel):
    """A tool that runs at the model's provider."""

    aliases: tuple[str, ...] = ()
    acts: bool = True


class StepNote(CallPlace):
    at: int
    # Hops and tool calls so far, and then the least budget of model calls and of tokens.
    used: tuple[_Count, _Count, _Count, _Count]
    # Of a handoff.
    times: _Count = 0
    picked: bool = False
    unknown: Literal["app", "guard"] | None = None
    # Of an agent.
    entry: bool = False
    depth: _Count = 0
    own: tuple[str, ...] = ()
    hosted: dict[str, OfferedTool] | None = None
    unread: bool = False  # it returned a stream that the guard didn't read
    # Of a tool call.
    call: int | None = None
    made: int | None = None
    passed: int | None = None
    ran: int | None = None
    # For a call at a second gate: `EarlierGate.names` and `EarlierGate.first_start`.
    again: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    picker: CallPlace | None = None
    tool: str = ""  # set only if no span names the tool
    # Of a request.
    spans: int = 0  # how many step spans it should have
    milliseconds: _Count = 0  # up to the last check of the budget
    carried: bool = False
    spanless: tuple[StepNote, ...] = ()
    left_out: int = 0  # calls that `spanless` had no room for


_NOTE = TypeAdapter(StepNote)
_ALIASES = TypeAdapter(tuple[str, ...])
_ARGUMENTS = TypeAdapter(dict[str, Any])


def read_note(text: str) -> StepNote | None:
    return _read(_NOTE, text)


def read_aliases(text: str) -> tuple[str, ...]:
    return _read(_ALIASES, text) or ()


def read_arguments(text: str) -> dict[str, Any] | None:
    return _read(_ARGUMENTS, text)


def _read(kind: TypeAdapter[T], text: str) -> T | None:
    try:
        return kind.validate_json(text.encode(errors="replace")) if text else None
    except ValidationError:  # a collector may cut a long attribute short
        return None
