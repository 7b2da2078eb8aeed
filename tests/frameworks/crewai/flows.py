"""Flows of one-agent crews, and each way to run one."""

import asyncio
from contextlib import nullcontext

from crewai import Crew
from crewai.flow import Flow, listen, router, start

from hopguard.testing.conformance.teams import varied
from hopguard.testing.conformance.world import Agent, Say, World
from tests.frameworks.crewai.driver import App, task

STYLES = ["kickoff", "kickoff_async", "stream", "astream"]


def newsroom(approves_at=None, words=None, **writer):
    """The critic approves the draft of that number, or never."""
    words, verdicts = words or varied(), [Say(f"Fix point {n}.") for n in range(approves_at or 99)]
    verdicts[-1] = Say("Approved.")
    return World(
        Agent("writer", **{"script": lambda seen: Say(words()), **writer}),
        Agent("critic", verdicts),
        Agent("researcher"),
        Agent("publisher"),
    )


def crew_of(world, *names, **options):
    agents = [App(world).agent(name) for name in names]
    return Crew(agents=agents, tasks=[task("{text}", agent, **options) for agent in agents])


def kick_off(world, *names, text="Go."):
    return crew_of(world, *names).kickoff({"text": text}).raw


def review_loop(ask):
    """``ask(name, text)`` runs an agent, and returns its answer or a coroutine that does."""

    class Review(Flow):
        @start("again")
        def write(self):
            return ask("writer", "Write about tides.")

        @listen(write)
        def review(self, draft):
            return ask("critic", f"Review: {draft}")

        @router(review)
        def decide(self, verdict):
            return "approved" if verdict == "Approved." else "again"

        @listen("approved")
        def publish(self):
            self.state["published"] = True
            return "Published."

    return Review


def crew_loop(world):
    return review_loop(lambda name, text: kick_off(world, name, text=text))


def flow_of(body):
    class Single(Flow):
        @start()
        def work(self):
            return body()

    return Single()


def run_flow(flow, style, shown=None, around=None):
    """``around`` is entered in the task that starts the Flow."""
    around = around or nullcontext()
    shown = [] if shown is None else shown
    flow.stream = style.endswith("stream")

    async def run_async():
        with around:
            result = await flow.kickoff_async()
            if not flow.stream:
                return result
            shown.extend([frame.content async for frame in result if frame.channel == "llm"])
            return result.result

    if style in ("kickoff_async", "astream"):
        return asyncio.run(run_async())
    with around:
        result = flow.kickoff()
        if not flow.stream:
            return result
        shown.extend(frame.content for frame in result if frame.channel == "llm")
        return result.result
