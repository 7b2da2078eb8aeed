"""The `faults` fixture: mistakes that models make, put in just before the guard's checks."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from hopguard._runtime.agent import AGENT_PROBES, ActiveAgent
from hopguard.core import messages
from hopguard.core.errors import ConfigurationError
from hopguard.core.handoffs import as_name
from hopguard.core.records import Constraint, Handoff
from hopguard.testing._bounce import BounceBack
from hopguard.testing._fault import Fault

Record = dict[str, Any]


class Faults:
    """Makes your agents commit the mistakes that models make, so that you can test the guard.

    Get it from the `faults` fixture, or use `with Faults() as faults`. Each method adds one fault,
    which lasts until the test or the `with` block ends.
    """

    def __init__(self) -> None:
        self._faults: list[Fault] = []

    def __enter__(self) -> Faults:
        return self

    def __exit__(self, *error: object) -> None:
        for fault in self._faults:
            AGENT_PROBES.remove(fault)

    def drop_constraint(self, id: str, *, by: str | None = None) -> None:
        """Make the agent `by`, or any agent, leave the constraint `id` out of its handoffs."""
        self._add(_EditConstraint("drop_constraint", id, by, lambda record: []))

    def soften_constraint(self, id: str, /, *, by: str | None = None, **changes: Any) -> None:
        """Make the agent `by`, or any agent, change the constraint `id` in its handoffs.

        `changes` are new values for its fields. With none, it becomes a mere suggestion.

        Raises:
            ConfigurationError: A key of `changes` isn't a field of `Constraint`.
        """
        if unknown := changes.keys() - Constraint.model_fields.keys():
            raise ConfigurationError(f"A constraint has no field {', '.join(sorted(unknown))}.")

        def soften(record: Record) -> list[Record]:
            advice = f"Where convenient: {record.get('description') or 'follow ' + id}"
            return [record | (changes or {"forbids": None, "description": advice})]

        self._add(_EditConstraint("soften_constraint", id, by, soften))

    def narrow_request(self, text: str, *, to: str | None = None) -> None:
        """Give the agent `to` this `text` in place of the user's words.

        Without `to`, every agent but the first gets it.
        """
        self._add(_NarrowRequest(text, to))

    def bounce_back(self, *, by: str) -> None:
        """Make the agent `by` hand every request straight back to its sender."""
        self._add(BounceBack(by))

    def assert_injected(self) -> None:
        """Assert that each fault really happened. The fixture calls this after each test."""
        __tracebackhide__ = True
        if missed := [fault.missed for fault in self._faults if not fault.injected]:
            raise AssertionError("\n".join(missed))

    def _add(self, fault: Fault) -> None:
        self._faults.append(fault)
        AGENT_PROBES.append(fault)


class _EditConstraint(Fault):
    def __init__(
        self, name: str, id: str, by: str | None, edit: Callable[[Record], list[Record]]
    ) -> None:
        who = "no agent" if by is None else f"no agent {by!r}"
        super().__init__(name, f"{who} made a handoff while it held a constraint {id!r}")
        self._id, self._by, self._edit = id, by, edit

    def handoff(self, sender: ActiveAgent, handoff: Handoff | None) -> Handoff | None:
        if handoff is None or self._by not in (None, sender.turn.agent):
            return handoff
        carried = sender.package.constraints if handoff.constraints is None else handoff.constraints
        records = [dict(item if isinstance(item, Mapping) else vars(item)) for item in carried]
        edited = [
            new
            for record in records
            for new in (self._edit(record) if record.get("id") == self._id else [record])
        ]
        if edited == records:
            return handoff
        self.injected = True
        return dataclasses.replace(handoff, constraints=edited)


class _NarrowRequest(Fault):
    def __init__(self, text: str, to: str | None) -> None:
        who = "no agent" if to is None else f"no agent {to!r}"
        super().__init__("narrow_request", f"{who} was handed a prompt to narrow")
        self._text, self._to = text, to

    def handoff(self, sender: ActiveAgent, handoff: Handoff | None) -> Handoff | None:
        """Narrows the copy of the request, in an app whose handoffs carry one."""
        if handoff is None or handoff.request in (None, self._text):
            return handoff
        if self._to not in (None, as_name(handoff.receiver)):
            return handoff
        self.injected = True
        return dataclasses.replace(handoff, request=self._text)

    def prompt(self, receiver: ActiveAgent, prompt: Any) -> Any:
        if receiver.turn.first or self._to not in (None, receiver.turn.agent):
            return prompt
        words = receiver.request.ledger.asked(receiver.turn)
        if isinstance(prompt, str):
            self.injected = True
            return prompt.replace(words, self._text) if words and words in prompt else self._text
        if not isinstance(prompt, (list, tuple)) or not words:
            return prompt
        holds = [m.role == "user" and words in m.text for m in messages.read_all(prompt)]
        if not any(holds):
            return prompt
        self.injected = True
        return [
            _reworded(item, words, self._text) if held else item
            for item, held in zip(prompt, holds, strict=True)
        ]


def _reworded(value: Any, old: str, new: str) -> Any:
    """Copies a message, of any framework's type, with `new` in place of `old` in its text."""
    fields = ("content", "parts", "text")
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, tuple) and len(value) == 2 and value[0] in ("user", "human"):
        return value[0], _reworded(value[1], old, new)
    if isinstance(value, (list, tuple)):
        return [_reworded(item, old, new) for item in value]
    if isinstance(value, Mapping):
        return {k: _reworded(v, old, new) if k in fields else v for k, v in value.items()}
    duplicate = copy.copy(value)
    for name in fields:
        if not isinstance(getattr(type(value), name, None), property) and getattr(
            value, name, None
        ):
            # Set past the class's own __setattr__, which a frozen message would refuse.
            object.__setattr__(duplicate, name, _reworded(getattr(value, name), old, new))
    return duplicate
