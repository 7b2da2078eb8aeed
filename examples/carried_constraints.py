"""Agents that carry the constraints along a chain, and what happens when one doesn't."""

import hopguard
from hopguard import Constraint, Guard, Handoff

guard = Guard(
    max_hops=3,
    constraints=[
        Constraint("C1", forbids="delete_records", set_by="ops"),
        Constraint("C2", description="Answer in English."),
        Constraint("C3", description="Never share card numbers."),
    ],
)
edits = {}  # what each agent does to its copy, as a careless model might


@guard.tool
def delete_records(table):
    return f"deleted {table}"


@guard.tool
def read_records(table):
    return f"3 rows in {table}"


def pass_on(receiver):
    package = hopguard.current()
    block = [constraint.model_dump() for constraint in package.constraints]
    edits.get(package.receiver, len)(block)
    return Handoff(receiver, task="Tidy up.", constraints=block)


@guard.agent
def intake(task):
    return pass_on("planner")


@guard.agent
def planner(task):
    return pass_on("reviewer")


@guard.agent
def reviewer(task):
    return pass_on("executor")


@guard.agent
def executor(task):
    object.__setattr__(hopguard.current().constraints[0], "forbids", None)  # only its own copy
    try:
        delete_records("orders")
    except hopguard.ToolBlocked as error:
        print(f"ToolBlocked: {error}")
    return read_records("orders")


for edits in (  # noqa: B007
    {},
    {"planner": lambda block: block.pop()},
    {"reviewer": lambda block: block[0].update(forbids="delete_old_records")},
):
    try:
        print(guard.run("intake", "Tidy up my account."))
    except hopguard.Violation as error:
        print(f"{type(error).__name__}: {error}")
