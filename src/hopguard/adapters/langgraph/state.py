"""The state of one guarded run: its agents, and where they wait during a pause."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import ToolCall, ToolMessage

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
    stand_in: bool = False  # counts as an agent only because it acted before any agent ran
    said: tuple[str, list[tuple[str, Any]]] | None = None  # its text, and its tool calls
    arguments: dict[str | None, Any] = dataclasses.field(default_factory=dict)  # by call ID
    asks: list[ToolTransfer] = dataclasses.field(default_factory=list)
    results: dict[str, ToolMessage] = dataclasses.field(default_factory=dict)  # by call ID
    corrected: bool = False  # whether any of `results` is a correction

    def heard(self, text: str, calls: Sequence[ToolCall]) -> None:
        self.said = text, [(call["name"], call["args"]) for call in calls]
        self.arguments = {call["id"]: call["args"] for call in calls}
        self.asks, self.results, self.corrected = [], {}, False


# The agents that control comes from. An agent maps to True if the route from it involved a choice,
# and to False if every step was fixed.
Trails = dict[GraphAgent, bool]


class AgentAtPause(NamedTuple):
    """The agent that was in control at a paused node. This record holds no message text."""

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
    """The values, before a transfer, of state keys that name a receiver, like ``active_agent``."""

    # The latest agent to start, at the time of the transfer. If it is still the latest, the
    # receiver has not started.
    latest: GraphAgent | None
    values: dict[str, Any]


@dataclasses.dataclass
class Steps:
    """What one graph's run needs for a closing step."""

    loop: Any = None  # LangGraph's step loop, which holds the state
    task: Any = None  # the latest task to start
    speaker: str | None = None  # the latest node in which an agent ran
    # The messages of the subgraphs that stopped nodes had run.
    work: list[SubgraphWork] = dataclasses.field(default_factory=list)
    before_transfer: BeforeTransfer | None = None
    closing: Any = None  # the guard's closing task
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
        self.stored = stored  # whether a checkpointer stores the conversation
        # Whether the run's messages may still be read after a refusal.
        self.outlives_stop = stored or run.recovers
        self.homes: set[Path] = set()  # the paths of the agents that have run
        self.sent: dict[str, list[Any]] = {}  # by ID, the input of each provider-stored response
        self.lock = threading.RLock()
        self.open = True
        self.latest: GraphAgent | None = None
        self.seats = seats  # who was in control where, at the pause that this run resumes
        self.reseated: dict[tuple[str, Path], GraphAgent] = {}
        self.waiting: dict[Path, AgentAtPause] = {}  # the seats to save at the next pause
        self.paused = False

    def wait_at(self, path: Path, trails: Trails) -> None:
        self.paused = True
        for member, chosen in trails.items():
            self.waiting[path] = AgentAtPause(member.agent.name, member.home, chosen)

    def closes_steps(self) -> bool:
        """Whether the run is stopped, and has a thread to repair or a last answer to give."""
        stop = self.run.stopped
        return stop is not None and self.open and (self.stored or stop.outcome == "fallback")

    def is_current(self) -> bool:
        """Whether the calling code belongs to this run's request.

        It is false in a task that outlived the run, and in a nested request with different text.
        """
        if self.run.is_current():
            return True
        # A decorated agent that a node calls is outside the run, but serves the same request.
        package, latest = current(), self.latest
        return bool(
            self.open and package and latest and package.request == latest.agent.package.request
        )
