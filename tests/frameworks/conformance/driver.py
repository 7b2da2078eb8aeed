"""What the suite needs of each framework: how its users build and run an app."""

from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import hopguard


class Driver:
    styles: tuple[str, ...]
    """Every way to run an app, such as "sync", "async" and "stream"."""

    passes_by = "transfer"
    """What a `Pass` really is: "transfer" or "delegation"."""

    receivers_can_pass = True
    """False where the framework gives a receiver no way to pass on or back."""

    gaps: ClassVar[dict[str, str]] = {}
    """Strict expected failures: a case's name, with or without its ``[style]``, and the reason."""

    def team(self, world, *, hooks=False, stored=False, confirm=()):
        """Build an unguarded app from ``world.agents``, with tools from ``world.tools``.

        ``hooks``: attach the app's own hooks, which add "model" and "tool" to ``world.hooked``.
        ``stored``: keep conversations in the framework's session or thread store.
        ``confirm``: tools for which the framework itself pauses the run for a human's approval.
        """
        raise NotImplementedError

    def pipeline(self, world):
        """Build an app that runs each agent once, in an order that its author fixed."""
        raise NotImplementedError

    def supervisor(self, world):
        """Build the framework's usual supervisor, whose model picks workers with `Delegate`."""
        return self.team(world)

    def instrument(self, app, guard):
        return hopguard.instrument(app, guard)

    def run(self, app, text, style, conversation=None):
        """Serve one user message to its end, and return the final answer's text.

        At a pause for approval, approve and resume, and add "paused" to ``world.hooked``.
        """
        raise NotImplementedError

    def run_many(self, app, texts, style):
        """Serve each text as its own user, all at once. Async styles use one event loop."""
        with ThreadPoolExecutor(len(texts)) as pool:
            return list(pool.map(lambda text: self.run(app, text, style), texts))

    def run_copies(self, app, text, style):
        """Serve ``text`` through each of the framework's own copies and batch runs of ``app``.

        Returns how many runs that made.
        """
        raise NotImplementedError
