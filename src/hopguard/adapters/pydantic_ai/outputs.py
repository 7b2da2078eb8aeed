"""What a run's ``output_type`` lets it end with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic_ai import ToolOutput

from hopguard import Guard
from hopguard.adapters.pydantic_ai.team import receivers


def holds_text(output_type: Any) -> bool:
    return any(member is str for member in _members(output_type))


def is_hand_off(tool: str, output_type: Any, guard: Guard) -> bool:
    """Whether an output tool's function is named after an agent that it hands off to."""
    names = [tool]
    if tool == "final_result":  # a lone output tool, which doesn't get its function's name
        outputs = (m.output if isinstance(m, ToolOutput) else m for m in _members(output_type))
        names = [getattr(output, "__name__", "") for output in outputs]
    return bool(receivers(names, guard))


def _members(spec: Any) -> Iterator[Any]:
    spec = getattr(spec, "__value__", spec)  # a type alias
    if get_origin(spec) in (Union, UnionType):
        spec = get_args(spec)
    if isinstance(spec, Sequence) and not isinstance(spec, str):
        for member in spec:
            yield from _members(member)
    else:
        yield spec
