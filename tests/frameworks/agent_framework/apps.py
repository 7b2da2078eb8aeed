"""Short ways to build and run a guarded workflow."""

import asyncio

import agent_framework as af

import hopguard
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import Agent, Call
from tests.frameworks.agent_framework.driver import agents, events_of, team_builder


def guarded(builder, **options):
    """Return the workflow, and the list of its handoffs."""
    handed = []
    guard = make_guard(on_handoff=handed.append, **options)
    return hopguard.instrument(builder.build(), guard), handed


def team(world, **options):
    return team_builder(world, agents(world, **options))


def run(workflow, how, *args, **kwargs):
    return asyncio.run(events_of(workflow, how, *args, **kwargs))


def edges(handed):
    return [(package.sender, package.receiver) for package in handed]


def deleter(name):
    return Agent(name, [Call("delete_records")], tools=("delete_records",))


def step(body, id="step"):
    async def handle(text: str, ctx: af.WorkflowContext[str, str]) -> None:
        await body(text, ctx)

    return af.FunctionExecutor(handle, id=id)
