"""Which agents are under which guard, and which tool names stand for a hand-off to one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai.agent import WrapperAgent

from hopguard import Guard

_MARK = "_hopguard_guards"  # on the agent itself, so that a copy of it has it too
_NAMES: WeakKeyDictionary[Guard, set[str]] = WeakKeyDictionary()
# Pydantic AI puts "final_result_" before the name of an output function.
_HAND_OFF = re.compile(r"(?:final_result_)?(?:hand_?off|transfer|delegate)_to_(.+)")


def unwrap(agent: Any) -> Any:
    while isinstance(agent, WrapperAgent):
        agent = agent.wrapped
    return agent


def enrol(agent: Any, guard: Guard) -> None:
    if guard not in guards_of(agent):
        setattr(agent, _MARK, (*guards_of(agent), guard))
    _NAMES.setdefault(guard, set()).add(agent.name)


def guards_of(agent: Any) -> tuple[Guard, ...]:
    return getattr(agent, _MARK, ())


def addressee(tool: str) -> str | None:
    """Return the "billing" of "hand_off_to_billing", whether or not there is such an agent."""
    match = _HAND_OFF.fullmatch(tool)
    return match[1] if match else None


def receivers(tools: Iterable[str], guard: Guard) -> list[str]:
    """Return the guard's agents that ``tools`` hand off to. "transfer_to_savings" names none."""
    known = _NAMES.get(guard, ())
    return [name for tool in tools if (name := addressee(tool)) and name in known]
