"""What a model is told when one of its steps is refused, and the run goes on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hopguard.core.errors import Violation, quote

# The rules whose stop can end in the guard's `fallback_message`.
ANSWERABLE = ("hop_limit", "ping_pong", "tool_loop", "budget")

ANSWER_NOW = "You can't hand this off again. Answer the user now, with what you have."
NO_TOOL_CALLS = (
    "The tool did not run: you have no tool calls left. Answer the user now, with what you have."
)
_MOST_NAMES = 50


def advise(violation: Violation, advice: str) -> Violation:
    """Make a violation correctable, by giving it the ``advice`` that a model would be told."""
    violation._advice = advice
    return violation


def can_correct(violations: Sequence[Violation]) -> bool:
    """Whether all are correctable. A mistake that comes with tampering is never corrected."""
    return all(violation._advice for violation in violations)


def correct(violation: Violation) -> None:
    """Mark a violation as corrected. Its message becomes the advice, and its summary stays."""
    violation.outcome, violation.args = "corrected", (violation._advice,)


def pick_another(sender: str, receiver: str, allowed: Iterable[str] | None) -> str:
    """Return the advice for a refused handoff. ``allowed`` is ``None`` if we can't know it."""
    whom = "yourself" if is_same_agent(sender, receiver) else quote(receiver)
    if allowed is None:
        return f"You can't hand off to {whom}. Go on without that, or answer the user yourself."
    names = [name for name in allowed if name != sender][:_MOST_NAMES]
    if not names:
        return f"You can't hand off to {whom}, or to anyone else. Answer the user yourself."
    return f"You can't hand off to {whom}. You may hand to {', '.join(names)}, or answer yourself."


def is_same_agent(one: str, other: str) -> bool:
    """Compare names loosely, since a tool's name has an agent's in lower case, with no spaces."""
    return one.lower().replace(" ", "_") == other.lower().replace(" ", "_")


def call_something_else(tool: str) -> str:
    return (
        f"The tool did not run: you have already called {quote(tool)} with these very arguments. "
        "Do something else, or answer the user with what you have."
    )


def result_for(violation: Violation) -> str:
    """Return the text to give the model as the result of a call that ``violation`` refused.

    After a stop, the model reads it only on the conversation's next turn, so it asks for nothing.
    """
    if violation.outcome in ("blocked", "corrected"):
        return str(violation)
    return f"This call did not finish, because the run was stopped ({violation.rule})."
