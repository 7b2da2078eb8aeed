"""A small real app that loops, spends and recovers. Each request spells out what it does."""

import asyncio
import contextlib

from hopguard import Guard, Handoff, Violation, current


def shop(provider=None, **options):
    """In "1 1 >back", `front` searches page 1 twice and hands to `back`, which hands it back.

    In "?back" it asks that agent for help. Its model takes a turn of 100 tokens for each word,
    and goes on after a correction. Returns the guard, and a function that runs one request.
    """
    guard = Guard(name="shop", agents=["helper"], tracer_provider=provider, **options)
    search = guard.tool(lambda page: None, name="search")
    consult = guard.agent(lambda name, task: "Here.", name_from="name", prompt="task")

    @guard.agent
    def front(task):
        for word in current().request.split():
            guard.count_model_call(tokens=100)
            if word.startswith(">"):
                return Handoff(word[1:], task=task)
            try:
                consult(word[1:], task) if word.startswith("?") else search(word)
            except Violation as error:
                if error.outcome != "corrected" or word.endswith("!"):
                    raise
        return "Done."

    @guard.agent
    def back(task):
        return Handoff("front", task=task)

    @guard.agent
    def human(task):
        return "I'll take this."

    def ask(text):
        with contextlib.suppress(Violation):
            return guard.run("front", text)

    return guard, ask


def fan_out(guard, *, as_agent):
    """One request starts two runs side by side, each with a text of its own."""

    async def look_up(text):
        await guard.arun("front", text)

    async def research(task):
        await asyncio.gather(look_up("1"), look_up("2"))

    async def serve():
        with guard.request("Compare them."):
            await (guard.agent(research) if as_agent else research)("Compare them.")

    asyncio.run(serve())
