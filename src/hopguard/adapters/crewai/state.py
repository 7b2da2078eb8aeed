"""The state of one guarded kickoff, and how code that CrewAI calls finds it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from crewai.hooks import HookAborted

from hopguard import Violation
from hopguard.adapters import AgentRun, CacheScope, Frames, Run, ToolRun
from hopguard.adapters.crewai.spec import ADAPTER


class CrewRunState:
    """One kickoff. ``crew`` is ``None`` where a tool kicks off an agent in a run of its own."""

    def __init__(
        self, run: Run, crew: Any = None, given: Sequence[str] = (), *, in_batch: bool = False
    ) -> None:
        self.run = run
        self.crew = crew
        self.given = given  # the texts of its inputs and of the user's earlier turns
        self.in_batch = in_batch
        self.started = False
        self.over = False
        self.steps: dict[int, AgentRun] = {}  # who ran each task, by the task's identity
        self.old_outputs: dict[int, Any] = {}  # what each task held when it began, by the same
        self._failure: Exception | None = None

    @property
    def tasks(self) -> list[Any]:
        return [] if self.crew is None else list(self.crew.tasks)

    @property
    def agents(self) -> list[Any]:
        return [] if self.crew is None else list(self.crew.agents)

    @property
    def abandoned(self) -> bool:
        """Whether an observed crew runs on in its thread, after its caller has given up."""
        return self.over and self.run.guard.mode == "observe"

    def has_finished(self, task: Any) -> bool:
        """A task keeps its output from an earlier kickoff, which may have served another user."""
        return task.output is not self.old_outputs.get(id(task), task.output)

    def check(self) -> None:
        self.run.check()
        if self._failure is not None:
            raise self._failure

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """Stop the crew if the block fails, or if anything has before it.

        CrewAI swallows or retries every exception but ``HookAborted``, and in a tool even that.
        So the error is kept, each later step aborts too, and the caller gets it from `running`.
        A correction stops nothing, and is raised as it is.
        """
        try:
            self.check()
            yield
        except Exception as error:
            if is_correction(error):
                raise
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


def is_correction(error: BaseException) -> bool:
    return isinstance(error, Violation) and error.outcome == "corrected"


@dataclass
class CrewDelegation:
    """Equal delegations in one model turn count as one, and are refused alike."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    counted: bool = False


@dataclass
class CrewAgentState:
    """A CrewAI agent in control."""

    agent: Any
    handle: AgentRun
    executor: Any = None
    said: dict[tuple[str, ...], CrewDelegation] = field(default_factory=dict)  # in this model turn
    corrections: set[str] = field(default_factory=set)  # the results that we gave in it
    error: BaseException | None = None  # of its last try, since CrewAI retries


@dataclass
class CrewToolCall:
    """What lasts between the two tool hooks. CrewAI runs both, and the tool, in one context."""

    arguments: Any  # the very object that both hooks get
    cache: CacheScope
    ending: ExitStack = field(default_factory=ExitStack)
    refusal: str | None = None
    names: tuple[str, ...] = ()  # all that its tool goes by
    failed: bool = False  # on its MCP server, though the tool returns that as its result


@dataclass(frozen=True)
class CrewFrame:
    state: CrewRunState
    seat: CrewAgentState | None = None  # the agent in control
    call: CrewToolCall | None = None
    tool: ToolRun | None = None  # that call, if the gate has let it through
    delegate: CrewAgentState | None = None  # whom the running delegation tool is about to call
    in_model: bool = False  # a model's `call` may go through its base class's, or call itself
    in_cache: bool = False  # and so may a cache's methods
    tokens: list[int] | None = None  # collects what the model call that is running reports


class CrewBatch:
    """The frame inside ``kickoff_for_each``, between its kickoffs."""


FRAMES = Frames[CrewFrame | CrewBatch](ADAPTER)


def where() -> CrewFrame | None:
    """Return the frame, if this code runs in a kickoff that is still followed."""
    frame = FRAMES.get()
    return frame if isinstance(frame, CrewFrame) and not frame.state.abandoned else None


def name_of(agent: Any) -> str:
    """The role as it was written: filled in, a template would put users' text into metrics."""
    ADAPTER.require(agent, "_original_role")
    template = agent._original_role or ""  # CrewAI keeps it nowhere else
    return " ".join((template if "{" in template else agent.role).split())
