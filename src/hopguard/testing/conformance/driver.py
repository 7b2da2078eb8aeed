"""What the suite needs of each framework: how its users build and run an app."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, ClassVar

import hopguard
from hopguard.adapters import Adapter
from hopguard.testing.conformance.world import World


class Driver:
    adapter: Adapter

    hosted_tool = "shell"
    """The tool at the provider that an `Agent` with ``hosted`` has. Pick an unusual one."""

    styles: tuple[str, ...]
    """Every way to run an app, such as "sync", "async" and "stream"."""

    streams: tuple[str, ...] = ("stream",)
    """The styles in which `run` adds each piece of an answer's text to ``world.shown``."""

    blocking: tuple[str, ...] = ("sync",)
    """The styles that a caller can't `leave`: no stream to drop, and no task to cancel."""

    stores_tool_calls = True
    """False where a stored conversation never holds tool calls, with or without a guard."""

    passes_by = "transfer"
    """What a `Pass` really is: "transfer" or "delegation"."""

    receivers_can_pass = True
    """False where the framework gives a receiver no way to pass on or back."""

    gaps: ClassVar[dict[str, str]] = {}
    """Strict expected failures: a case's name, with or without its ``[style]``, and the reason."""

    def team(
        self,
        world: World,
        *,
        hooks: bool = False,
        stored: bool = False,
        confirm: tuple[str, ...] = (),
    ) -> Any:
        """Build an unguarded app from ``world.agents``, with tools from ``world.tools``.

        ``hooks``: attach the app's own hooks, which add "model" and "tool" to ``world.hooked``.
        ``stored``: keep conversations in the framework's session or thread store.
        ``confirm``: tools for which the framework itself pauses the run for a human's approval.
        """
        raise NotImplementedError

    def pipeline(self, world: World) -> Any:
        """Build an app that runs each agent once, in an order that its author fixed."""
        raise NotImplementedError

    def supervisor(self, world: World) -> Any:
        """Build the framework's usual supervisor, whose model picks workers with `Delegate`."""
        return self.team(world)

    def limited(self, world: World) -> Any:
        """Build a `team` that the framework's own limit on turns fails within ten model calls."""
        raise NotImplementedError

    def instrument(self, app: Any, guard: hopguard.Guard) -> Any:
        return hopguard.instrument(app, guard)

    def run(self, app: Any, text: str, style: str, conversation: str | None = None) -> str:
        """Serve one user message to its end, and return the final answer's text.

        At a pause for approval, approve and resume, and add "paused" to ``world.hooked``.
        """
        raise NotImplementedError

    def run_with_picture(self, app: Any, text: str, style: str) -> str:
        """Like `run`, with one picture in the user's message."""
        raise NotImplementedError

    def start(self, app: Any, text: str, style: str, conversation: str) -> Any:
        """Serve ``text`` up to a pause, and return what an app would keep to resume it."""
        raise NotImplementedError

    def resume(self, app: Any, paused: Any, style: str) -> Any:
        """Approve and go on. Returns the next pause, or ``None`` at the end."""
        raise NotImplementedError

    def ask_a_person(self) -> None:
        """Called in a tool's body. Raise what pauses the run there, so that `start` returns."""
        raise NotImplementedError

    def leave(self, app: Any, text: str, style: str, when: Callable[[], bool]) -> None:
        """Serve ``text`` until ``when()``. Then close the stream, or else `cancel` the run."""
        raise NotImplementedError

    def cancel(self, run: Awaitable[Any], when: Callable[[], bool]) -> None:
        """For `leave`: await ``run`` in a new event loop, and cancel it once ``when()``."""

        async def until_cancelled() -> None:
            task = asyncio.ensure_future(run)
            while not (task.done() or when()):
                await asyncio.sleep(0)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

        asyncio.run(until_cancelled())

    def stored_calls(self, app: Any, conversation: str) -> tuple[list[str], list[str]]:
        """Return the IDs of a stored conversation's tool calls, and those of its tool results."""
        raise NotImplementedError

    def rebuild(self, app: Any) -> Any:
        """Build a `team` again, unguarded, on the same stores, as a server does for each call."""
        raise NotImplementedError

    def run_many(self, app: Any, texts: list[str], style: str) -> list[str]:
        """Serve each text as its own user, all at once. Async styles use one event loop."""
        with ThreadPoolExecutor(len(texts)) as pool:
            return list(pool.map(lambda text: self.run(app, text, style), texts))

    def run_copies(self, app: Any, text: str, style: str) -> int:
        """Serve ``text`` through each of the framework's own copies and batch runs of ``app``.

        Returns how many runs that made.
        """
        raise NotImplementedError
