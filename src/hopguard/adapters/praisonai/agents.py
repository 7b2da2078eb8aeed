"""Who is in control here: an agent, one of its tool calls, or a team between its steps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from hopguard.adapters import AgentRun, Frames, Run
from hopguard.adapters.praisonai.spec import ADAPTER


class PraisonHalt(BaseException):
    """Carries an error through the framework, which would retry or swallow an ``Exception``."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def halting() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise PraisonHalt(error) from None


@contextmanager
def unwrapping() -> Iterator[None]:
    try:
        yield
    except PraisonHalt as halt:
        error = halt.error
    else:
        return
    raise error


class PraisonFrame:
    """Something that a run's code is inside of."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def turn_of(self, agent: Any) -> PraisonTurn | None:
        """Return the turn that this is, or is a tool call of, if it is ``agent``'s."""
        return None

    def here(self) -> AbstractContextManager[None]:
        return FRAMES.at(self)


FRAMES = Frames[PraisonFrame](ADAPTER)


def turn_of(agent: Any) -> PraisonTurn | None:
    here = FRAMES.get()
    return here.turn_of(agent) if here else None


class PraisonSteps(PraisonFrame):
    """A running team or flow."""

    last: AgentRun | None = None  # the step that finished last


class PraisonTurn(PraisonFrame):
    """One agent's work on one prompt, however many of its own methods that goes through."""

    def __init__(self, agent: Any, running: AgentRun, *, entry: bool) -> None:
        super().__init__(running.run)
        self.agent = agent
        self.running = running
        self.entry = entry  # the app itself called it, so its history is the user's
        self.prompt = ""
        self.has_read = False
        self.failure: Exception | None = None  # met in a tool call, where it can't be raised

    def turn_of(self, agent: Any) -> PraisonTurn | None:
        return self if agent is self.agent else None

    @property
    def ended(self) -> bool:
        return self.running not in self.run.agents

    @contextmanager
    def inside(self) -> Iterator[None]:
        with self.here(), self.running.inside():
            yield

    def check(self) -> None:
        self.run.check()
        if self.failure is not None:
            raise self.failure
