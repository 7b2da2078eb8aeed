"""The tools that an agent's result asks for, where the app's own loop then runs them."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

_KEYS = ("name", "tool", "tool_name")  # every provider's tool call has "name"
_MOST_VALUES = 10_000


def picks_in(result: Any, name_of: Callable[[Any], str | None]) -> set[str]:
    """Find tool calls at any depth. ``name_of`` names a value that is itself a tool."""
    found: set[str] = set()
    left = deque([result])
    for _ in range(_MOST_VALUES):
        if not left:
            break
        value = left.pop()  # the last first, since a whole conversation ends in the newest calls
        if (name := name_of(value)) is not None:
            found.add(name)
        elif isinstance(value, (list, tuple)):
            left.extend(value[-_MOST_VALUES:])
        elif fields := _fields(value):
            found.update(name for key in _KEYS if isinstance(name := fields.get(key), str))
            left.extend(fields.values())
    return found


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, (BaseModel, SimpleNamespace)) else None
