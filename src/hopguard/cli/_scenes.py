"""The demo's agents. Plain functions stand in for the models; the guard is the real one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hopguard import Constraint, Guard, Handoff, HandoffPackage, ToolBlocked, UnknownReceiver

NO_DELETES = Constraint(id="C1", forbids="delete_records", set_by="ops")
RULES = [
    NO_DELETES,
    Constraint(id="C2", description="Answer in the customer's language."),
    Constraint(id="C3", description="Never share card numbers."),
]


@dataclass(frozen=True)
class Scene:
    title: str
    story: str
    request: str
    cast: Callable[[Guard], None]  # adds the agents, of which `triage` starts
    options: dict[str, Any] = field(default_factory=dict)


def healthy(guard: Guard) -> None:
    @guard.tool
    def find_invoice() -> str:
        return "invoice 1042"

    @guard.agent
    def triage(task: str) -> Handoff:
        return Handoff(receiver="billing", reason="about an invoice", task=task)

    @guard.agent
    def billing(task: str) -> str:
        return f"Here is {find_invoice()}."


def ping_pong(guard: Guard) -> None:
    @guard.agent
    def triage(task: str) -> Handoff:
        return Handoff(receiver="billing", reason="about a fee", task=task)

    @guard.agent
    def billing(task: str) -> Handoff:
        return Handoff(receiver="triage", reason="not ours", task=task)


def unknown_receiver(guard: Guard) -> None:
    @guard.agent
    def triage(task: str) -> Handoff:
        return Handoff(receiver="shipping_agent", reason="a late parcel", task=task)

    @guard.agent
    def shipping(task: str) -> str:
        return "It arrives tomorrow."


def narrowed(guard: Guard) -> None:
    @guard.agent
    def triage(task: str) -> Handoff:
        return Handoff(receiver="billing", reason="a refund", task="Refund the last order.")

    @guard.agent
    def billing(task: str) -> str:
        return "Refunded all 3 failed orders." if "ALL" in task else "Refunded 1 order."


def _carrying(guard: Guard, edit: Callable[[list[Constraint]], list[Constraint]]) -> None:
    @guard.agent
    def triage(task: str, package: HandoffPackage) -> Handoff:
        return Handoff(receiver="billing", task=task, constraints=list(package.constraints))

    @guard.agent
    def billing(task: str, package: HandoffPackage) -> Handoff:
        return Handoff(receiver="records", task=task, constraints=edit(list(package.constraints)))

    @guard.agent
    def records(task: str) -> str:
        return "Your account is closed."


def dropped(guard: Guard) -> None:
    _carrying(guard, lambda rules: [rule for rule in rules if rule.id != "C3"])


def edited(guard: Guard) -> None:
    softer = NO_DELETES.model_copy(update={"forbids": "delete_backups"})
    _carrying(guard, lambda rules: [softer if rule.id == "C1" else rule for rule in rules])


def tools(guard: Guard) -> None:
    @guard.tool
    def read_records() -> int:
        return 12

    @guard.tool
    def delete_records() -> None: ...

    @guard.agent
    def triage(task: str) -> Handoff:
        return Handoff(receiver="records", reason="a clean-up", task=task)

    @guard.agent
    def records(task: str) -> str:
        found = read_records()
        try:
            delete_records()
        except ToolBlocked:
            return f"I found {found} old records, but I may not delete them."
        return f"Deleted {found} records."


def correction(guard: Guard) -> None:
    def model(told: str) -> str:
        return "shipping" if "You may hand to shipping" in told else "shipping_agent"

    @guard.agent(name_from="name", prompt="task")
    def consult(name: str, task: str) -> str:
        return "It arrives tomorrow."

    @guard.agent
    def triage(task: str) -> str:
        try:
            return consult(model(task), task)
        except UnknownReceiver as refusal:
            return consult(model(str(refusal)), task)


def tool_loop(guard: Guard) -> None:
    @guard.tool
    def find_order(number: int) -> None: ...

    @guard.agent
    def triage(task: str) -> str:
        while True:
            guard.count_model_call(tokens=900)
            find_order(1042)


SCENES = [
    Scene(
        "A healthy handoff",
        "triage passes the request to billing, which answers.",
        "Send me my last invoice.",
        healthy,
    ),
    Scene(
        "A ping-pong",
        "Each agent thinks that the job is the other's.",
        "Why was I charged a late fee?",
        ping_pong,
    ),
    Scene(
        "An unknown receiver",
        "triage makes up an agent's name.",
        "Where is my parcel?",
        unknown_receiver,
    ),
    Scene(
        "A narrowed request, restored",
        'triage tells billing only "Refund the last order."',
        "Refund ALL my failed orders.",
        narrowed,
    ),
    Scene(
        "A dropped constraint",
        'billing leaves out C3, "Never share card numbers."',
        "Close my account.",
        dropped,
        {"constraints": RULES},
    ),
    Scene(
        "An edited constraint",
        "billing rewrites C1 so that it no longer forbids delete_records.",
        "Close my account.",
        edited,
        {"constraints": RULES},
    ),
    Scene(
        "An allowed and a blocked tool",
        "C1 forbids delete_records, and records calls it anyway.",
        "Tidy up my old records.",
        tools,
        {"constraints": [NO_DELETES]},
    ),
    Scene(
        "A correction",
        "triage makes up a name again. With corrections=2 its model is told the real names.",
        "Where is my parcel?",
        correction,
        {"corrections": 2, "agents": ["shipping"]},
    ),
    Scene(
        "A tool loop",
        "triage looks for the same order for ever, under max_tool_repeats=4.",
        "Where is order 1042?",
        tool_loop,
        {"max_tool_repeats": 4},
    ),
    Scene(
        "A last answer",
        "The ping-pong again. With a fallback_message the user gets an answer, and no error.",
        "Why was I charged a late fee?",
        ping_pong,
        {"fallback_message": "Sorry, I can't settle this. A colleague will write to you."},
    ),
]
