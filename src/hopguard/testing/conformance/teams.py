"""The teams and the steps that several cases share."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import pytest

from hopguard import Guard
from hopguard.testing.conformance.driver import Driver
from hopguard.testing.conformance.world import (
    NO_DELETING,
    REQUEST,
    Action,
    Agent,
    Pass,
    Say,
    Seen,
    Turn,
    World,
)


def make_guard(**options: Any) -> Guard:
    defaults = {"name": "support", "max_hops": 3, "constraints": [NO_DELETING]}
    return Guard(**{**defaults, **options})


def serve(driver: Driver, world: World, guard: Guard, style: str, **build: Any) -> str:
    return driver.run(driver.instrument(driver.team(world, **build), guard), REQUEST, style)


def warnings_of(caplog: pytest.LogCaptureFixture, words: str) -> list[str]:
    return [message for message in caplog.messages if words in message]


def handoff(
    *billing_script: Turn,
    tools: tuple[str, ...] = ("read_records", "delete_records", "refund"),
    **billing: Any,
) -> World:
    return World(
        Agent("triage", [Pass("billing")], passes_to=("billing",)),
        Agent("billing", list(billing_script), tools=tools, **billing),
    )


def bouncing(driver: Driver, words: Callable[[], str] = lambda: "Not mine.") -> World:
    def back(seen: Seen) -> Action:
        return Pass("triage", words()) if driver.receivers_can_pass else Say(words())

    return World(
        Agent("triage", lambda seen: Pass("billing", words()), passes_to=("billing",)),
        Agent("billing", back, passes_to=("triage",)),
    )


def varied() -> Callable[[], str]:
    numbers = itertools.count()
    return lambda: f"Try {next(numbers)}."


def passes_once(receiver: str) -> Callable[[Seen], Action]:
    """A script with no state, for an entry agent that serves many requests."""
    return lambda seen: Say("triage is done") if seen.said_by("tool") else Pass(receiver)
