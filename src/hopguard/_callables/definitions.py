"""Where a decorated function was defined, and what its name stands for there."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from hopguard._callables.proxy import decorated_of
from hopguard._callables.signatures import code_of

_MOST_LAYERS = 50


class Definition:
    """Where a function was defined. Create this while the guard's decorator is being applied."""

    def __init__(self, fn: Any) -> None:
        inner = inspect.unwrap(code_of(fn))
        self.name: str = getattr(inner, "__name__", "")
        self.place = getattr(inner, "__module__", None), getattr(inner, "__qualname__", None)
        self.globals: dict[str, Any] = getattr(inner, "__globals__", {})
        self._code: CodeType | None = getattr(inner, "__code__", None)
        # Keep the frame to look up the function's name later. The name is bound only after the
        # decorators return, and only the frame can show a local name.
        self._frame = self._code and _decorating_frame(self._code)

    @property
    def has_decorators_above(self) -> bool:
        return self._frame is not None

    def named(self) -> Any:
        """Return what the function's name now refers to, with any decorators above the guard's."""
        names: Mapping[str, Any] = self._frame.f_locals if self._frame else self.globals
        return names.get(self.name)

    def replaces(self, other: Definition) -> bool:
        """Whether this is ``other``'s source run again, as in a notebook or a Streamlit script.

        Two closures from one factory are different functions, and so are two lambdas in one file.
        """
        ours, theirs = self._code, other._code
        if ours is None or theirs is None or self.place != other.place:
            return False
        if self.globals is not other.globals:
            return True
        beside = ours.co_filename == theirs.co_filename and ours != theirs
        return ours is not theirs and not (self.name == "<lambda>" and beside)


def _decorating_frame(code: CodeType) -> FrameType | None:
    """Return the frame that runs this ``def``, if it is applying a decorator below the top one."""
    body = min((n for *_, n in code.co_lines() if n and n > code.co_firstlineno), default=0)
    frame: FrameType | None = sys._getframe()
    for _ in range(12):  # enough for hopguard's frames, and an app's decorator that calls it
        if frame is None:
            break
        if frame.f_code.co_filename == code.co_filename and code in frame.f_code.co_consts:
            return frame if code.co_firstlineno < frame.f_lineno <= body else None
        frame = frame.f_back
    return None


def layers_of(outer: Any) -> list[Any]:
    """Return the guard's decorators that calling ``outer`` may reach, the outermost first."""
    found, left = [], [outer]
    seen: set[int] = set()
    while left and len(seen) < _MOST_LAYERS:
        layer = left.pop(0)
        if id(layer) in seen or not callable(layer):
            continue
        seen.add(id(layer))
        if (decorated := decorated_of(layer)) is not None:
            found.append(decorated)
            left.append(decorated.fn)
        elif (inner := getattr(layer, "__wrapped__", None)) is not None:
            left.append(inner)
        elif inspect.isfunction(layer):  # a decorator that doesn't use functools.wraps
            for cell in layer.__closure__ or ():
                with suppress(ValueError):
                    left.append(cell.cell_contents)
    return found
