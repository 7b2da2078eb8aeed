"""The state of one guarded run, and how a hook finds its place in it."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from hopguard import current
from hopguard.adapters import AgentRun, Run, ToolRun, current_runs, current_tools, holding

if TYPE_CHECKING:
    from hopguard.adapters.langgraph._flow import Level, Node

Path = tuple[str, ...]  # the nodes and tools that lead to a place, from the outermost graph


class Ask(NamedTuple):
    """A transfer that a tool made."""

    target: str
    arguments: dict[str, Any]
    stock: bool


@dataclasses.dataclass(eq=False)
class Member:
    """An agent, and what its model last said."""

    agent: AgentRun
    home: Path
    stand_in: bool = False  # a node that is an agent only because it acted before any other
    said: tuple[str, list[tuple[str, Any]]] | None = None  # its text, and its tool calls
    asks: list[Ask] = dataclasses.field(default_factory=list)


# The agents that control comes from, and for each whether a choice was made on the way.
Trails = dict[Member, bool]


class Seat(NamedTuple):
    """Who was in control at a paused node. It holds no text."""

    name: str
    home: Path
    chosen: bool


class Frame(NamedTuple):
    """Code that runs in a node, and perhaps in one of its tools."""

    node: Node
    tool: ToolRun | None = None
    tool_name: str = ""
    arguments: Any = None


class Watch:
    def __init__(self, run: Run, seats: dict[Path, Seat]) -> None:
        self.run = run
        self.lock = threading.RLock()
        self.open = True
        self.latest: Member | None = None
        self.frames: dict[int, Frame] = {}  # those that are running, oldest first
        self.seats = seats  # from the pause that this run resumes
        self.reseated: dict[tuple[str, Path], Member] = {}
        self.waiting: dict[Path, Seat] = {}  # for the next pause
        self.paused = False

    def wait_at(self, path: Path, trails: Trails) -> None:
        self.paused = True
        for member, chosen in trails.items():
            self.waiting[path] = Seat(member.agent.name, member.home, chosen)

    def is_current(self) -> bool:
        """False in a task that outlived the run, or under a request opened for other words."""
        if self.run in current_runs():
            return True
        package, latest = current(), self.latest
        return bool(
            self.open and package and latest and package.request == latest.agent.package.request
        )


HERE: ContextVar[Level | Frame | None] = ContextVar("hopguard_langgraph", default=None)


@contextmanager
def at(place: Level | Frame | None) -> Iterator[None]:
    frames = place.node.watch.frames if isinstance(place, Frame) else {}
    if isinstance(place, Frame):
        frames[id(place)] = place
    try:
        with holding(HERE, place):
            yield
    finally:
        frames.pop(id(place), None)


def current_frame() -> Frame | None:
    here = HERE.get()
    if here is not None:
        return here if isinstance(here, Frame) else None
    # A plain thread pool carries the request, but not our variable.
    for run in current_runs():
        if isinstance(run.state, Watch):
            tools, frames = current_tools(), list(run.state.frames.values())[::-1]
            in_tool = (frame for frame in frames if frame.tool in tools)
            in_node = (frame for frame in frames if frame.tool is None)
            return next(in_tool, None) or next(in_node, None)
    return None
