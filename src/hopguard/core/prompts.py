"""The check on what a receiver really gets, and the repair of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from hopguard.core import messages, verbatim
from hopguard.core.errors import RequestAltered, Violation, quote
from hopguard.core.ledger import Ledger
from hopguard.core.turns import AgentTurn

_LISTS = (list, tuple)
Status = Literal["present", "restored", "missing", "unchecked"]


# What the agent gets (the very object that came in, if nothing had to change), and what was found.
Reading = tuple[Any, Status, Sequence[Violation]]


def review(
    ledger: Ledger, turn: AgentTurn, prompt: Any, instructions: str, received: int | None
) -> Reading:
    """Check a string or a message list, and return what the agent is to get in its place.

    ``instructions`` is a system prompt kept outside the list. ``received`` is how many messages
    the agent was handed: a history filter leaves alone those that it has added since.
    """
    policy = ledger.policy
    mode = policy.verbatim_for(turn.agent, turn.own)
    enforce = policy.mode == "enforce"
    is_list = isinstance(prompt, _LISTS) and (not prompt or any(map(messages.read, prompt)))
    seen = prompt
    if is_list and enforce and (history := turn.own.history or policy.rules(turn.agent).history):
        handed = len(prompt) if received is None else received
        seen = messages.keep_pairs([*history(list(prompt[:handed])), *prompt[handed:]])
    if (turn.first and seen is prompt) or mode == "off":
        return seen, "unchecked", ()

    words, rules, text = ledger.words, ledger.constraints.rendered, ledger.text
    if not text and (text := ledger.asked(turn)).strip():
        words = [*words, text]
    if is_list:
        chat = messages.read_all(seen)
        places = messages.locate(words, chat)
        told = "\n".join([instructions, *(m.text for m in chat if m.role in ("user", "system"))])
    elif isinstance(prompt, str):
        places, told = verbatim.locate(words, prompt), prompt
    else:
        return prompt, "unchecked", _lacking(ledger, turn) if mode == "require" else ()
    if mode == "require" and text.strip() and places[-1] < 0:
        return prompt, "missing", _lacking(ledger, turn)
    whole = -1 not in places
    if not enforce:
        return prompt, "present" if whole else "missing", ()
    rules = verbatim.missing_constraints(rules, told) if rules else ""
    if is_list and (rules or not whole):
        inserts = messages.insertions(chat, words, places, rules)
        seen = messages.insert(seen, inserts, messages.user_message_like(prompt))
    elif rules or not whole:
        seen = verbatim.restore_text(prompt, words, places, rules)
    return seen, "present" if whole else "restored", ()


def _lacking(ledger: Ledger, turn: AgentTurn) -> list[Violation]:
    source = f" from {quote(turn.sender)}" if turn.sender else ""
    violation = RequestAltered(
        f"The prompt that {quote(turn.agent)} got{source} (hop {turn.node.hop}) lacks the user's "
        'exact words, and verbatim="require". Put hopguard.current().request in it (in a user '
        'message, if it is a list), or let the guard do so with verbatim="restore".'
    )
    return ledger.record([violation], turn.sender, turn.agent, turn.node)
