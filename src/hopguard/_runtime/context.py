"""How a decorator finds its request and branch."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, Token
from typing import Any, Protocol

from opentelemetry import context as otel
from opentelemetry.trace import get_current_span

from hopguard._runtime.agent import ActiveAgent
from hopguard._runtime.callbacks import trio_task
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.request import OpenRequest
from hopguard.core.records import HandoffPackage
from hopguard.core.turns import AgentTurn, Branch, BranchTip, CallPosition


class AgentLocator(Protocol):
    """Tells which agent is in control of a framework's run, whose hooks can't set a context."""

    exact: bool  # false if it is the best guess among agents that run side by side

    def __call__(self) -> AgentTurn | None: ...

    def body_of(self, name: str) -> ActiveAgent | None:
        """Return the agent ``name`` if the running code is that agent's, and not its tool's."""


class Scope:
    """Which of one guard's requests and branches the running code is in.

    A scope is never changed, so the copy that a new task inherits is a snapshot.
    """

    __slots__ = ("branch", "called", "home", "locator", "owner", "request")

    def __init__(
        self,
        request: OpenRequest,
        branch: Branch,
        owner: object,
        home: bool = False,
        called: BranchTip | None = None,
        locator: AgentLocator | None = None,
    ) -> None:
        self.request = request
        self.branch = branch
        self.owner = owner  # the task or thread that owns the branch; any other must fork it
        self.home = home  # whether this is the branch that opened the request
        self.called = called or BranchTip(branch.tip.turn)  # where the owner's last call was made
        self.locator = locator

    def turn(self) -> AgentTurn | None:
        return (self.locator and self.locator()) or self.branch.within

    def fork(self, owner: object) -> Scope:
        """Start a branch from where the owner stood when this scope was copied."""
        tip = self.called.next or self.called
        branch = self.branch.fork(tip.turn)
        branch.work = owner if hasattr(owner, "done") else None
        return Scope(self.request, branch, owner, locator=self.locator)

    def moved_to(self, owner: object) -> Scope:
        return Scope(self.request, self.branch, owner, self.home, self.called, self.locator)


Scopes = dict[GuardConfig, Scope]
SCOPES: ContextVar[Scopes] = ContextVar("hopguard", default={})  # noqa: B039 - copied to change


# Where the running code stands in each adapter's run. It is kept beside the scopes, and not in one,
# since a framework calls some hooks before its request can open. Thread pools carry both.
FRAMES: ContextVar[dict[object, object]] = ContextVar("hopguard.frames", default={})  # noqa: B039 - copied to change

_THREAD = threading.local()


def owner() -> object:
    """Return the running asyncio or trio task, or else an object that stands for this thread."""
    asyncio = sys.modules.get("asyncio")  # no task runs if nobody has imported it
    # asyncio exports _get_running_loop, which is get_running_loop without the costly exception.
    if loop := asyncio and getattr(asyncio, "_get_running_loop", bool)():
        return asyncio.current_task(loop) or _THREAD.__dict__
    return ("trio" in sys.modules and trio_task()) or _THREAD.__dict__


def open_scope(config: GuardConfig) -> Scope | None:
    scope = SCOPES.get().get(config)
    return None if scope is None or scope.request.ended else scope


def take_position(scope: Scope) -> tuple[CallPosition, bool]:
    """Return the position of a call made now, and whether it is on the request's home branch."""
    if scope.locator is not None and (turn := scope.locator()):
        return CallPosition(turn.body), False
    me = owner()
    if scope.owner is not me:
        scope = scope.fork(me)
    branch = scope.branch
    if scope.called is not branch.tip:
        scope = Scope(scope.request, branch, me, scope.home, branch.tip, scope.locator)
        SCOPES.set({**SCOPES.get(), scope.request.config: scope})
    return CallPosition(branch), scope.home


def catch_up(config: GuardConfig, me: object) -> None:
    """Update this context's scope after calls in another context have moved its branch."""
    scopes = SCOPES.get()
    scope = scopes.get(config)
    if scope is not None and scope.owner is me:
        caught_up = Scope(scope.request, scope.branch, me, scope.home, None, scope.locator)
        SCOPES.set({**scopes, config: caught_up})


def refresh(config: GuardConfig) -> None:
    """Update the scope that is restored after a call, if its branch has moved meanwhile."""
    scope = SCOPES.get().get(config)
    if scope and (scope.called.next or scope.called).turn is not scope.branch.tip.turn:
        catch_up(config, owner())


class Caller:
    """A task that calls a coroutine, which may then run in another task, as under ``gather``.

    If the coroutine moves the caller's branch on, only tasks that the caller starts afterwards
    should see the move. So it is written into the caller's own context, which those tasks copy.
    """

    _MARK: ContextVar[None] = ContextVar("hopguard.mark")

    def __init__(self, task: Any, position: CallPosition) -> None:
        self._task = task
        self._tip = position.tip
        if sys.version_info < (3, 12):
            self._token = self._MARK.set(None)

    @classmethod
    def here(cls, position: CallPosition) -> Caller | None:
        me = owner()
        return None if isinstance(me, dict) else cls(me, position)

    def moved(self, config: GuardConfig) -> None:
        me: Any = owner()
        if me is self._task or isinstance(me, dict) or self._tip.next is None:
            return
        if _loop_of(me) is _loop_of(self._task):
            with suppress(RuntimeError):  # an eager task runs inside its caller
                self._context().run(catch_up, config, self._task)
                self._tip.next = None

    def _context(self) -> Context:
        if isinstance(of_trio := getattr(self._task, "context", None), Context):
            return of_trio
        if sys.version_info >= (3, 12):
            context: Context = self._task.get_context()
            return context
        # Python 3.10 and 3.11 lack Task.get_context, but a token refers to its context.
        return next(c for c in gc.get_referents(self._token) if isinstance(c, Context))


def _loop_of(task: Any) -> object:
    if hasattr(task, "get_loop"):
        return task.get_loop()
    while task.parent_nursery is not None:  # each run of trio has one root task
        task = task.parent_nursery.parent_task
    return task


Entered = tuple[Token[Scopes], Any]


def enter(scopes: Scopes, trace_context: otel.Context | None) -> Entered:
    return SCOPES.set(scopes), None if trace_context is None else otel.attach(trace_context)


def leave(entered: Entered) -> bool:
    """Undo `enter`. Return False in another context, as when a coroutine is garbage-collected."""
    try:
        SCOPES.reset(entered[0])
    except ValueError:
        return False  # nothing is set here
    if entered[1] is not None:
        otel.detach(entered[1])
    return True


@contextmanager
def apart() -> Iterator[None]:
    """Step out of the requests that this task only inherited, as from a connection's last call."""
    me, scopes = owner(), SCOPES.get()
    own = {config: s for config, s in scopes.items() if s.owner is me and not s.request.ended}
    tokens = SCOPES.set(own), FRAMES.set(FRAMES.get() if own else {})
    # Leave the inherited trace too, or the next user's spans would join it.
    trace = otel.attach(otel.Context()) if _is_traced_by(scopes) and not own else None
    try:
        yield
    finally:
        if trace is not None:
            otel.detach(trace)
        SCOPES.reset(tokens[0])
        FRAMES.reset(tokens[1])


def _is_traced_by(scopes: Scopes) -> bool:
    spans = (scope.request.recorder.workflow for scope in scopes.values())
    return any(one and get_current_span(one.context) is get_current_span() for one in spans)


def current() -> HandoffPackage | None:
    """Return the `HandoffPackage` of the agent that is running, or ``None`` outside an agent."""
    found = [(turn, s) for s in SCOPES.get().values() if not s.request.ended and (turn := s.turn())]
    if not found:
        return None
    turn, scope = max(found, key=lambda pair: pair[0].position.order)
    if turn.ended:
        return None
    scope.request.ledger.note_shared(words=True)
    return scope.request.ledger.package_of(turn)
