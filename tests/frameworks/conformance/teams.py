"""The teams and the steps that several cases share."""

import itertools

from hopguard import Guard

from .world import NO_DELETING, REQUEST, Agent, Pass, Say, World


def make_guard(**options):
    return Guard(**{"name": "support", "max_hops": 3, "constraints": [NO_DELETING], **options})


def serve(driver, world, guard, style, **build):
    return driver.run(driver.instrument(driver.team(world, **build), guard), REQUEST, style)


def handoff(*billing_script, tools=("read_records", "delete_records", "refund"), **billing):
    return World(
        Agent("triage", [Pass("billing")], passes_to=("billing",)),
        Agent("billing", list(billing_script), tools=tools, **billing),
    )


def bouncing(driver, words=lambda: "Not mine."):
    def back(seen):
        return Pass("triage", words()) if driver.receivers_can_pass else Say(words())

    return World(
        Agent("triage", lambda seen: Pass("billing", words()), passes_to=("billing",)),
        Agent("billing", back, passes_to=("triage",)),
    )


def varied():
    numbers = itertools.count()
    return lambda: f"Try {next(numbers)}."


def passes_once(receiver):
    """A script with no state, for an entry agent that serves many requests."""
    return lambda seen: Say("triage is done") if seen.said_by("tool") else Pass(receiver)
