"""The records that users write and agents receive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict

from hopguard.core.errors import Mode, Violation
from hopguard.core.verbatim import brief, render_constraints


class Constraint(BaseModel):
    """A rule that binds every agent in a request, such as "never call this tool".

    The guard enforces a constraint that has ``forbids``. Without it, the constraint is only text:
    the models are shown it, but nothing makes them obey.

    Attributes:
        id: A short name for the rule, such as ``"C1"``.
        forbids: The name of the forbidden tool, or a glob such as ``"delete_*"``.
        set_by: Who set the rule.
        description: The rule in words, for the models to read.
        when: A CEL condition, such as ``"args.amount > 100"``. The tool is forbidden only if it is
            true. It needs the extra ``cel``.
        unless_approved: Allow a call if the guard's ``approver`` approves it.
        mode: With ``"observe"``, the guard only records when this rule would block a call, and
            agents never see the rule.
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
    """What an agent returns to pass control to another agent.

    Attributes:
        receiver: The name of the agent that should take over.
        reason: Why it should take over.
        task: What it should do.
        context: Any data for the receiver, which finds it in its `HandoffPackage`.
        request: The sender's own copy of the user's words, if your app carries one. The guard
            checks it against the original, and never trusts it.
        constraints: The sender's own copy of the constraints, which is checked in the same way.
    """

    receiver: str | None = None
    reason: str = ""
    task: str = ""
    context: dict[str, Any] = field(default_factory=dict)
    request: str | None = None
    constraints: Sequence[Constraint | Mapping[str, Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class HandoffPackage:
    """What the guard knows of the handoff that started an agent.

    To get it, annotate one of the agent's parameters with this type, or call `hopguard.current`.
    Changing anything inside it doesn't change the guard's record of the request.

    Attributes:
        sender: The agent that handed off, or ``None`` if there was none.
        receiver: This agent.
        reason: The reason that the sender gave.
        task: The task that the sender gave.
        context: The data that the sender gave.
        request: The user's words.
        earlier: The user's earlier messages, oldest first.
        constraints: The constraints that bind this agent.
        digest: A SHA-256 hash of those constraints.
        hop: The number of hops on the path to this agent.
        path: The names of the agents on that path, ending with this one.
    """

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
        """Return a prompt for the receiver: the user's words, the constraints and then the task."""
        rules = render_constraints([describe(c) for c in self.constraints])
        return brief([*self.earlier, self.request, rules], self.task)


@dataclass(frozen=True, kw_only=True)
class ApprovalRequest:
    """One tool call that the guard's ``approver`` is asked about. Only ``True`` approves it.

    Attributes:
        tool: The tool's name.
        args: The call's arguments, by parameter name.
        agent: The agent that made the call, or ``None`` if there is none.
        constraint: The constraint that requires the approval.
        request: The user's words.
    """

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
