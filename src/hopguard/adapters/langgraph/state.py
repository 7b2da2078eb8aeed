"""The state of one guarded run: its agents, and where they wait during a pause."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any, NamedTuple

from langchain_core.messages import ToolMessage

from hopguard import current
from hopguard.adapters import AgentRun, Run

Path = tuple[str, ...]  # the nodes and tools that lead to a place, from the outermost graph


class ToolTransfer(NamedTuple):
    """A transfer that a tool made."""

    target: str
    arguments: dict[str, Any]
    stock: bool


@dataclasses.dataclass(eq=False)
class GraphAgent:
    """An agent, and what its model last said."""

    agent: AgentRun
    home: Path
    stand_in: bool = False  # a node that is an agent only because it acted before any other
    said: tuple[str, list[tuple[str, Any]]] | None = None  # its text, and its tool calls
    asks: list[ToolTransfer] = dataclasses.field(default_factory=list)
    results: dict[str, ToolMessage] = dataclasses.field(default_factory=dict)  # by call ID
    corrected: bool = False  # one of those results is a correction

    def heard(self, text: str, calls: list[tuple[str, Any]]) -> None:
        self.said, self.asks, self.results, self.corrected = (text, calls), [], {}, False


# The agents that control comes from, and for each whether a choice was made on the way.
Trails = dict[GraphAgent, bool]


class AgentAtPause(NamedTuple):
    """Who was in control at a paused node. It holds no text."""

    name: str
    home: Path
    chosen: bool


def save_seats(seats: dict[Path, AgentAtPause]) -> list[Any]:
    return [[path, *seat] for path, seat in list(seats.items())]


def load_seats(saved: list[Any]) -> dict[Path, AgentAtPause]:
    return {tuple(at): AgentAtPause(name, tuple(home), chosen) for at, name, home, chosen in saved}


class SubgraphWork(NamedTuple):
    """The messages that a subgraph was given, and those that it ended with."""

    given: list[Any]
    ended_with: list[Any]


class BeforeTransfer(NamedTuple):
    """What the keys that name a receiver, such as ``active_agent``, held before its transfer."""

    latest: GraphAgent | None  # while it is the latest agent to start, the receiver has not
    values: dict[str, Any]


@dataclasses.dataclass
class Steps:
    """What one graph's run needs for a closing step."""

    loop: Any = None  # LangGraph's own, which has the state
    task: Any = None  # the latest to start
    speaker: str | None = None  # the latest node in which an agent ran
    work: list[SubgraphWork] = dataclasses.field(default_factory=list)  # of stopped nodes
    before_transfer: BeforeTransfer | None = None
    closing: Any = None  # our own task
    answered: bool = False


class LangGraphRunState:
    def __init__(
        self,
        run: Run,
        seats: dict[Path, AgentAtPause],
        prompt: str | None = None,
        *,
        resumed: bool = False,
        stored: bool = False,
    ) -> None:
        self.run = run
        self.prompt = prompt  # the state's key for the user's words, if the app named one
        self.resumed = resumed
        self.stored = stored  # a checkpointer keeps its conversation
        self.outlives_stop = stored or run.recovers  # its messages may be read after a refusal
        self.homes: set[Path] = set()  # of the agents that have run
        self.sent: dict[str, list[Any]] = {}  # what led to each response that a provider keeps
        self.lock = threading.RLock()
        self.open = True
        self.latest: GraphAgent | None = None
        self.seats = seats  # from the pause that this run resumes
        self.reseated: dict[tuple[str, Path], GraphAgent] = {}
        self.waiting: dict[Path, AgentAtPause] = {}  # for the next pause
        self.paused = False

    def wait_at(self, path: Path, trails: Trails) -> None:
        self.paused = True
        for member, chosen in trails.items():
            self.waiting[path] = AgentAtPause(member.agent.name, member.home, chosen)

    def closes_steps(self) -> bool:
        """Whether it is stopped, and has a thread to leave valid or a last answer to give."""
        stop = self.run.stopped
        return stop is not None and self.open and (self.stored or stop.outcome == "fallback")

    def is_current(self) -> bool:
        """False in a task that outlived the run, or under a request opened for other words."""
        if self.run.is_current():
            return True
        # A decorated agent that a node calls is outside the run, but serves the same request.
        package, latest = current(), self.latest
        return bool(
            self.open and package and latest and package.request == latest.agent.package.request
        )
