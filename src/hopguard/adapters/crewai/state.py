"""The state of one guarded kickoff, and how code that CrewAI calls finds it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from crewai.hooks import HookAborted

from hopguard import Guard, Violation
from hopguard.adapters import AgentRun, CacheScope, Frames, Run, ToolRun
from hopguard.adapters.crewai.spec import ADAPTER


class CrewRunState:
    """One kickoff. ``crew`` is ``None`` for an agent that runs with no crew."""

    def __init__(
        self,
        run: Run,
        crew: Any = None,
        given: Sequence[str] = (),
        *,
        in_batch: bool = False,
        in_flow: FlowFrame | None = None,
        message: str = "",
    ) -> None:
        self.run = run
        self.crew = crew
        self.given = given  # the texts of its inputs and of the user's earlier turns
        self.in_batch = in_batch
        self.in_flow = in_flow
        # The agent that its first agent follows.
        self.after = in_flow.follows.last if in_flow else None
        self.last: CrewAgentState | None = None  # the agent of its latest step
        self.message = message  # what an agent with no crew was asked
        self.started = False
        self.over = False
        self.steps: dict[int, AgentRun] = {}  # who ran each task, by the task's identity
        # Each task's output when it began, by the task's identity.
        self.old_outputs: dict[int, Any] = {}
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
        """Whether a task has a new output. It may still hold one from another user's kickoff."""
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
            if self.in_flow is not None and self.last is not None:
                self.in_flow.line.last = self.last
        self.check()

    def blame(self, error: BaseException | None) -> BaseException | None:
        """Return the error for an agent's span, or ``None`` if we aborted the crew ourselves."""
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
    # The corrections given to the model in this turn.
    corrections: set[str] = field(default_factory=set)
    error: BaseException | None = None  # of its last try, since CrewAI retries
    answer: str = ""


@dataclass
class CrewToolCall:
    """What lasts between the two tool hooks. CrewAI runs both, and the tool, in one context."""

    arguments: Any  # the very object that both hooks get
    cache: CacheScope
    ending: ExitStack = field(default_factory=ExitStack)
    refusal: str | None = None
    names: tuple[str, ...] = ()  # all that its tool goes by
    failed: bool = False  # the MCP server failed, though the tool returns that as a result


@dataclass(frozen=True)
class CrewFrame:
    state: CrewRunState
    seat: CrewAgentState | None = None  # the agent in control
    call: CrewToolCall | None = None
    tool: ToolRun | None = None  # that call, if the gate has let it through
    delegate: CrewAgentState | None = None  # the coworker that the delegation tool is about to call
    in_model: bool = False  # a model's `call` may go through its base class's, or call itself
    in_cache: bool = False  # likewise for a cache's methods
    tokens: list[int] | None = None  # collects what the model call that is running reports


class CrewBatch:
    """The frame inside ``kickoff_for_each``, between its kickoffs."""


@dataclass
class FlowLine:
    """One line of a Flow's work. Methods that run side by side each have their own."""

    last: CrewAgentState | None = None  # the agent with which its latest kickoff ended


@dataclass(frozen=True)
class FlowFrame:
    """The frame inside a Flow, between its kickoffs."""

    run: Run
    flow: Any
    line: FlowLine
    follows: FlowLine  # the line that a kickoff follows; in a batch, as it stood before the batch
    looping: bool = False  # in a method that has run before
    begun: set[str] | None = None  # the methods that have begun; None until `kickoff_async` starts


FRAMES = Frames[CrewFrame | CrewBatch | FlowFrame](ADAPTER)

# The guard of the run whose guardrail this code is in.
JUDGING: ContextVar[Guard | None] = ContextVar("hopguard.crewai.judging", default=None)


def guard_of(app: Any) -> Guard | None:
    """Return the app's own guard, or else that of the crew or Flow around it, or the default."""
    frame, here = FRAMES.get(), where()
    around = frame.run if isinstance(frame, FlowFrame) else here and here.state.run
    return ADAPTER.guard_for(app, around.guard if around else None)


def guard_outside_crews() -> Guard | None:
    """Return the guard of an agent that starts outside any crew, even an abandoned one."""
    return None if isinstance(FRAMES.get(), CrewFrame) else guard_of(None)


def flow_around(guard: Guard) -> FlowFrame | None:
    """Return the frame of the Flow whose request a kickoff made here belongs to."""
    frame = FRAMES.get()
    if isinstance(frame, FlowFrame) and frame.run.guard is guard and frame.run.is_current():
        return frame
    return None


def new_state(
    guard: Guard,
    crew: Any = None,
    texts: Sequence[str] = (),
    earlier: Sequence[str] = (),
    message: str = "",
) -> CrewRunState:
    """Prepare a kickoff, which in a Flow is a part of the Flow's request."""
    in_flow = flow_around(guard)
    run = in_flow.run.part() if in_flow else Run(guard, "", earlier=earlier)
    in_batch = isinstance(FRAMES.get(), CrewBatch)
    return CrewRunState(
        run, crew, [*texts, *earlier], in_batch=in_batch, in_flow=in_flow, message=message
    )


def where() -> CrewFrame | None:
    """Return the frame, if this code runs in a kickoff that is still followed."""
    frame = FRAMES.get()
    return frame if isinstance(frame, CrewFrame) and not frame.state.abandoned else None


def name_of(agent: Any) -> str:
    """Return an agent's role. Keep a template unfilled, or users' text would get into metrics."""
    ADAPTER.require(agent, "_original_role")
    template = agent._original_role or ""  # CrewAI keeps it nowhere else
    return " ".join((template if "{" in template else agent.role).split())
