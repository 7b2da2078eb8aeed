"""Which agents are under which guard, and which tool names stand for a hand-off to one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai.agent import WrapperAgent

from hopguard import Guard
from hopguard.adapters import PatchedCall, mark, marks_of
from hopguard.adapters.pydantic_ai.spec import ADAPTER

_NAMES: WeakKeyDictionary[Guard, set[str]] = WeakKeyDictionary()
# Pydantic AI puts "final_result_" before the name of an output function.
HAND_OFF_PREFIXES = tuple(
    f"{output}{verb}_to_"
    for output in ("", "final_result_")
    for verb in ("hand_off", "handoff", "transfer", "delegate")
)


def unwrap(agent: Any) -> Any:
    while isinstance(agent, WrapperAgent):
        agent = agent.wrapped
    return agent


def enrol(agent: Any, guard: Guard) -> None:
    mark(agent, guard, shared=True)
    _NAMES.setdefault(guard, set()).add(agent.name)


def built(call: PatchedCall) -> None:
    """Record a new agent's name for the default guard.

    The app never lists a default guard's agents, and a hand-off may name one that hasn't run yet.
    """
    call.proceed()
    guards_of(call.instance)


def guards_of(agent: Any, inherited: Sequence[Guard] = ()) -> list[Guard]:
    """Return the caller's guards and then the agent's own, or else the default guard."""
    guards = list(dict.fromkeys([*inherited, *(known.guard for known in marks_of(agent))]))
    default = None if guards else ADAPTER.guard_for(agent)
    if default is not None and agent.name:
        _NAMES.setdefault(default, set()).add(agent.name)
    return guards if default is None else [default]


def addressee(tool: str) -> str | None:
    """Return the "billing" of "hand_off_to_billing", whether or not there is such an agent."""
    prefix = next(filter(tool.startswith, HAND_OFF_PREFIXES), None)
    return prefix and tool.removeprefix(prefix)


def receivers(tools: Iterable[str], guard: Guard) -> list[str]:
    """Return the guard's agents that ``tools`` hand off to. "transfer_to_savings" names none."""
    known = _NAMES.get(guard, ())
    return [name for tool in tools if (name := addressee(tool)) and name in known]
