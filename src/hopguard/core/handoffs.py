"""Reading a returned handoff, and copying and hashing what it says."""

from __future__ import annotations

import copy
import hashlib
import json
from collections import deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

from hopguard.core.errors import ConfigurationError
from hopguard.core.formats.base import field
from hopguard.core.records import Handoff

_FIELDS = tuple(Handoff.__dataclass_fields__)


def as_handoff(value: Any) -> Handoff | None:
    """Read a handoff from the app's own object or mapping."""
    if value is None or isinstance(value, Handoff):
        return value
    has = value.__contains__ if isinstance(value, Mapping) else lambda name: hasattr(value, name)
    if not any(map(has, _FIELDS)):
        if not value:
            return None
        raise ConfigurationError(
            f"`handoff` returned a {type(value).__name__} with none of the fields "
            f"{', '.join(_FIELDS)}. Return None, or build one: Handoff(receiver=...)."
        )
    return Handoff(**{name: field(value, name) for name in _FIELDS})


def as_name(value: Any) -> str:
    if type(value) is str:
        return value
    if callable(value):
        raise ConfigurationError("Give a receiver by its name, and not as a function.")
    return as_name(value.value) if isinstance(value, Enum) else str(value)


def copy_containers(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Copy dicts, lists, sets and tuples at any depth, and share everything else."""
    if not isinstance(value, (dict, list, tuple, set, deque, bytearray)):
        return value
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, tuple):
        if type(value) is not tuple and not hasattr(value, "_make"):
            return value
        items = [copy_containers(item, memo) for item in value]
        return memo.setdefault(id(value), getattr(value, "_make", tuple)(items))
    made = memo[id(value)] = copy.copy(value)
    if isinstance(value, (dict, list, deque)):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (copied := copy_containers(item, memo)) is not item:
                made[key] = copied  # type: ignore[index]
    return made


def fingerprint(said: Any) -> bytes | None:
    """Hash what a sender says. ``None`` if it isn't plain data, and so can't be compared."""
    try:
        return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).digest()
    except (TypeError, ValueError, RecursionError):
        return None
