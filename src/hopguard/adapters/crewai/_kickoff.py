"""The state of one guarded kickoff, and how code that CrewAI calls finds it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from crewai.hooks import HookAborted

from hopguard import Violation
from hopguard.adapters import AgentRun, Run, ToolRun, current_tools, holding


class Kickoff:
    def __init__(self, run: Run, crew: Any, *, in_batch: bool) -> None:
        run.state = self
        self.run = run
        self.crew = crew
        self.in_batch = in_batch
        self.started = False
        self.over = False
        self.steps: dict[int, AgentRun] = {}  # who ran each task, by the task's identity
        self._failure: Exception | None = None

    @property
    def abandoned(self) -> bool:
        """Whether an observed crew runs on in its thread, after its caller has given up."""
        return self.over and self.run.guard.mode == "observe"

    def check(self) -> None:
        self.run.check()
        if self._failure is not None:
            raise self._failure

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """Stop the crew if the block fails, or if anything has before it.

        CrewAI swallows or retries every exception but ``HookAborted``, and in a tool even that.
        So the error is kept, each later step aborts too, and the caller gets it from `running`.
        """
        try:
            self.check()
            yield
        except Exception as error:
            self._failure = self._failure or error
            reason = error.summary if isinstance(error, Violation) else type(error).__name__
            raise HookAborted(reason, source="hopguard") from None

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self._failure is None:
                raise
        finally:
            self.over = True
        self.check()

    def blame(self, error: BaseException | None) -> BaseException | None:
        """An agent that we stopped has not itself failed."""
        return None if self._failure is not None else error


@dataclass
class Seat:
    """A CrewAI agent in control."""

    agent: Any
    handle: AgentRun
    executor: Any = None
    said: set[tuple[str, ...]] = field(default_factory=set)  # delegations of this model turn
    error: BaseException | None = None  # of its last try, since CrewAI retries


@dataclass(frozen=True)
class Where:
    kickoff: Kickoff
    seat: Seat | None = None
    tool: ToolRun | None = None
    delegate: Seat | None = None  # whom the running delegation tool is about to call


HERE: ContextVar[Where | None] = ContextVar("hopguard.crewai", default=None)


def where() -> Where | None:
    if (here := HERE.get()) is not None:
        return None if here.kickoff.abandoned else here
    # CrewAI copies the context into its own threads. A tool's thread pool gets only the request.
    for tool in current_tools():
        if isinstance(kickoff := tool.agent.run.state, Kickoff):
            return Where(kickoff, tool=tool)
    return None


def at(here: Where) -> AbstractContextManager[None]:
    return holding(HERE, here)


def name_of(agent: Any) -> str:
    """The role as it was written: filled in, a template would put users' text into metrics."""
    template = agent._original_role or ""  # CrewAI keeps it nowhere else
    return " ".join((template if "{" in template else agent.role).split())
