"""Who is in control here: an agent, one of its tool calls, or a team between its steps."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from hopguard.adapters import AgentRun, CacheScope, Frames, Run, user_turns
from hopguard.adapters.praisonai.asked import AskedCalls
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


class PraisonJob(PraisonFrame):
    """Background work. Its agents start in the run that was opened when the work was ordered."""

    def __init__(self, run: Run, sender: AgentRun | None) -> None:
        super().__init__(run)
        self.sender = sender


class PraisonSteps(PraisonFrame):
    """A running team or flow."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.last: AgentRun | None = None  # the step that finished last
        self.cache_scopes: dict[str, CacheScope] = {}
        # The app's edits of the user's words, by a hash of each original.
        self.edits: dict[str, str] = {}

    def skip(self, agent: str, edits: dict[str, str]) -> None:
        """Record a cached step, so that the next isn't the first, and gets the words as edited."""
        self.edits.update(edits)
        if self.last is None:
            self.last = self.run.start_agent(agent, fixed=True)
            self.last.end()

    @contextmanager
    def step(self, running: AgentRun) -> Iterator[None]:
        """Keep `edits` up to date, so that they can be cached with the step's result."""
        before: list[str] = []

        def apply(text: str) -> str:
            before.append(_digest(text))
            for _ in range(len(self.edits)):
                text = self.edits.get(_digest(text), text)
            return text

        def record(text: str) -> str:
            if before and (was := before.pop(0)) != _digest(text):
                self.edits[was] = text
            return text

        if self.cache_scopes:
            running.screen(apply)
        yield
        running.screen(record)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


class PraisonTurn(PraisonFrame):
    """One agent's work on one prompt, however many of its own methods that goes through."""

    def __init__(self, agent: Any, running: AgentRun, *, entry: bool) -> None:
        super().__init__(running.run)
        self.agent = agent
        self.running = running
        self.entry = entry  # the app itself called it, so its history is the user's
        self.prompt = ""
        self.edited_prompt: str | None = None  # as the app's hooks left it
        self.has_read = False
        self.calls_its_model = False  # the latest model call was its own, and not a judge's
        self.asked = AskedCalls(running)
        self.model_error: Exception | None = None  # of its latest model call
        # How many of its model's answers had tool calls; None before any answer.
        self.tool_rounds: int | None = None
        # Raised during a tool call, and kept to raise afterwards.
        self.failure: Exception | None = None

    def turn_of(self, agent: Any) -> PraisonTurn | None:
        return self if agent is self.agent else None

    def note_prompt(self, messages: list[Any]) -> None:
        self.edited_prompt = "".join(user_turns(messages)[-1:]) or self.edited_prompt

    def note_result(self, result: Any) -> None:
        if self.has_read and isinstance(result, str):
            self.running.answered(result)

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


class PraisonAside(PraisonFrame):
    """A hook or an adviser within a turn. The models that it calls are not the agent's."""

    def __init__(self, turn: PraisonTurn) -> None:
        super().__init__(turn.run)
        self._turn = turn

    def turn_of(self, agent: Any) -> PraisonTurn | None:
        return self._turn.turn_of(agent)
