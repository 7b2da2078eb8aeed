"""The records that users write and agents receive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict

from hopguard.core.errors import Mode, Violation
from hopguard.core.verbatim import brief, render_constraints


class Constraint(BaseModel):
    """Something that no agent in a request may do.

    ``forbids`` is a tool name or a glob. Without it the rule is prose: carried and hashed, but
    not enforced.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)

    id: str
    forbids: str | None = None
    set_by: str = "orchestrator"
    description: str = ""
    when: str | None = None
    unless_approved: bool = False
    mode: Mode = "enforce"

    def __init__(self, /, *args: str | None, **fields: Any) -> None:
        names = ("id", "forbids", "set_by", "description")[: len(args)]
        super().__init__(**dict(zip(names, args, strict=True)), **fields)


ConstraintLike = Constraint | Mapping[str, Any]


@dataclass
class Handoff:
    """What an agent returns to pass control.

    ``request`` and ``constraints`` are the agent's own copies, if it carries any. They are checked
    against the ledger and never trusted.
    """

    receiver: str | None = None
    reason: str = ""
    task: str = ""
    context: dict[str, Any] = field(default_factory=dict)
    request: str | None = None
    constraints: Sequence[Constraint | Mapping[str, Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class HandoffPackage:
    """What a receiver gets. Changing anything inside it changes nothing in the ledger."""

    sender: str | None
    receiver: str
    reason: str
    task: str
    context: dict[str, Any]
    request: str
    earlier: tuple[str, ...]
    constraints: tuple[Constraint, ...]
    digest: str
    hop: int
    path: tuple[str, ...]
    input: Any = None
    """The ``context`` as an instance of the receiver's ``input_type``, if it has one."""
    violation: Violation | None = None
    """Why the guard's ``fallback`` agent was called."""

    def brief(self) -> str:
        """Render the user's words, then the constraints, then the task."""
        rules = render_constraints([describe(c) for c in self.constraints])
        return brief([*self.earlier, self.request, rules], self.task)


@dataclass(frozen=True, kw_only=True)
class ApprovalRequest:
    """What ``Guard(approver=)`` is asked about: one call of one tool."""

    tool: str
    args: dict[str, Any]
    agent: str | None
    constraint: Constraint
    request: str


def describe(constraint: Constraint) -> str:
    """Say a constraint in one line, as a model reads it."""
    parts = [f"- {constraint.id}:", constraint.description]
    if constraint.forbids is not None:
        rule = f"Never call {constraint.forbids}"
        if constraint.when is not None:
            rule += f" when {constraint.when}"
        parts.append(rule + (" without approval." if constraint.unless_approved else "."))
    parts.append(f"(set by {constraint.set_by})")
    return " ".join(" ".join(parts).split())
