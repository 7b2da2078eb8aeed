"""``@guard.agent``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from opentelemetry import context as otel

from hopguard._api.tool import DecoratedTool
from hopguard._callables import signatures
from hopguard._callables.definitions import Definition
from hopguard._callables.proxy import decorated_of
from hopguard._callables.signatures import ABSENT, Args, DottedArgument, Kwargs, Slot
from hopguard._callables.streams import is_stream, runner_for, steer
from hopguard._runtime.agent import ActiveAgent, start_agent
from hopguard._runtime.calls import GuardedCall
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import (
    FRAMES,
    SCOPES,
    AgentLocator,
    Caller,
    Scope,
    open_scope,
    owner,
    take_position,
)
from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.request import outside, report_no_request
from hopguard.core import messages
from hopguard.core.budget import Activity
from hopguard.core.errors import ConfigurationError
from hopguard.core.handoffs import as_handoff, as_name
from hopguard.core.options import AgentRules, agent_rules, callback, require
from hopguard.core.picks import picks_in
from hopguard.core.records import Handoff
from hopguard.core.turns import AgentStart, BranchTip, CallPosition
from hopguard.telemetry._failures import logger

_UNMOVED = BranchTip(None)  # where an agent's body stands before its first call


class DecoratedAgent:
    def __init__(
        self, config: GuardConfig, fn: Callable[..., Any], bound_to: Any, options: dict[str, Any]
    ) -> None:
        self.options = options
        shared: Any = dict(options)
        name, name_from, prompt, handoff = (
            shared.pop(key, None) for key in ("name", "name_from", "prompt", "handoff")
        )
        callback("handoff", handoff)
        if isinstance(fn, type):
            raise ConfigurationError(
                f"That would guard only the making of a {fn.__name__}. Decorate the method that "
                "runs the agent."
            )
        self.config = config
        self.fn = fn
        self.bound = () if bound_to is None else (bound_to,)
        self.handoff: Callable[[Any], Any] | None = handoff
        self.kind = signatures.kind_of(fn)
        self.rules = agent_rules(shared)
        self._run = runner_for(fn)
        self.definition = Definition(fn)
        self.is_wrapped = False  # true once guard.run has called it through decorators above ours
        self._full = signatures.signature_of(fn)
        namespace = signatures.namespace_of(fn)
        self._packages = [
            p.name
            for p in self._full.parameters.values()
            if signatures.wants_package(p.annotation, namespace)
        ]
        shown = [p for p in self._full.parameters.values() if p.name not in self._packages]
        self.signature = self._full.replace(parameters=shown)
        self.visible = self.signature if self._packages else None
        self.is_method = bool(shown) and shown[0].name in ("self", "cls")
        self.prompt = signatures.prompt_slot(self.signature, prompt)
        self.name = ""
        self._name_from: DottedArgument | None = None
        if name_from is None:
            self.name = signatures.name_of(fn) if name is None else name
        else:
            self._take_name_from(name_from, name)
        if (
            config.policy.reading(self.name, self.rules).verbatim == "require"
            and self.prompt is None
        ):
            raise ConfigurationError(
                f'verbatim="require" has no prompt to read in {self.name or name_from!r}. Name its '
                'parameter with prompt=, or give this agent verbatim="off".'
            )

    def _take_name_from(self, path: str, name: str | None) -> None:
        require(isinstance(path, str), "name_from", "a parameter or a dotted path", path)
        if name is not None:
            raise ConfigurationError("Give an agent `name` or `name_from`, not both.")
        if not self.config.policy.patterns and not self.config.policy.declared:
            raise ConfigurationError(
                "`name_from` needs the agents' names or globs, to tell a real receiver from a "
                "made-up one: Guard(agents=[...])."
            )
        if any(getattr(self.rules, key) is not None for key in ("accepts", "team", "input_type")):
            raise ConfigurationError(
                "With `name_from`, set accepts, team and input_type through guard.declare(name)."
            )
        root = path.partition(".")[0]
        itself = root == "self" and not inspect.isroutine(self.fn) and not self.is_method
        slot = None if itself else Slot(self.signature, root, "name_from")
        self._name_from = DottedArgument(slot, path)

    def register(self, catalog: AgentCatalog) -> None:
        """Declare the agent. Its limits apply to its name, and other options to this function."""
        config = self.config
        config.policy.allow_for(self.rules)
        namesakes = catalog.setdefault(self.name, [])
        anew = bool(self.name and namesakes) and all(map(self._replaces, namesakes))
        if self._name_from is None:
            config.decorated_agents.add(self.name)
            rules = self.rules
            config.policy.declare(
                self.name,
                AgentRules(
                    tools=rules.tools,
                    hands_to=rules.hands_to,
                    accepts=rules.accepts,
                    team=rules.team,
                    input_type=rules.input_type,
                    description=rules.description
                    or config.policy.description_of(self.name, anew=anew)
                    or signatures.doc_of(self.fn),
                ),
                exact=True,
                anew=anew,
            )
        if anew:
            namesakes.clear()
        same = [
            s
            for s in namesakes
            if s.fn is self.fn and [*map(id, s.bound)] == [*map(id, self.bound)]
        ]
        if namesakes and (clash := self.clash_with(namesakes[0])):
            logger.warning("%s", clash)
        # Two are enough to show a clash. Keeping more would leak agents made for each request.
        namesakes[:] = [*(decorated for decorated in namesakes[:1] if decorated not in same), self]

    def _replaces(self, other: DecoratedAgent) -> bool:
        return self.definition.replaces(other.definition)

    def clash_with(self, other: DecoratedAgent) -> str | None:
        """Return a warning if two methods are one agent only because they have the same name."""
        mine, theirs = (getattr(decorated.fn, "__qualname__", "") for decorated in (self, other))
        named = any(decorated.options.get("name") for decorated in (self, other))
        if named or not (self.name and self.is_method and other.is_method) or mine == theirs:
            return None
        return (
            f"{theirs} and {mine} are both the agent {self.name!r}, so passing from one to the "
            'other is no hop. Give each a name=, or use name_from="self.name".'
        )

    def invoke(self, args: Args, kwargs: Kwargs) -> Any:
        call = AgentCall(self, args, kwargs)
        if self.is_wrapped and callable(adopt := FRAMES.get().get(self)):
            adopt(call)
        return self._run(call, self.fn)

    def run(self, call: AgentCall) -> Any:
        return self._run(call, self.fn)

    def name_in(self, args: Args, kwargs: Kwargs) -> str:
        if self._name_from is None:
            return self.name
        value, holder = self._name_from.get(self.fn, args, kwargs)
        if value is ABSENT:
            raise ConfigurationError(
                f"name_from={self._name_from.path!r} found no name in {holder}."
            )
        return as_name(value)

    def with_package(self, args: Args, kwargs: Kwargs, package: Any) -> tuple[Args, Kwargs]:
        given = {name: value for name, value in kwargs.items() if name not in self._packages}
        bound = self.signature.bind(*args, **given)
        bound.apply_defaults()
        full = self._full.bind_partial()
        full.arguments.update(bound.arguments, **dict.fromkeys(self._packages, package))
        return full.args, full.kwargs


# The decorated agents by name. A second entry means that two functions have taken it.
AgentCatalog = dict[str, list[DecoratedAgent]]


class AgentCall(GuardedCall, AgentStart):
    active: ActiveAgent
    started = False
    can_retry = True  # its caller can tell its model of a refused handoff, and call it again
    _chunks: list[str] | None = None
    _position: CallPosition | None = None
    _caller: Caller | None = None
    _locator: AgentLocator | None = None
    _borrowed = False
    _entry: RequestEntry | None = None  # a request of its own, where the guard allows that

    def __init__(self, decorated: DecoratedAgent, args: Args, kwargs: Kwargs) -> None:
        self._decorated = decorated
        self.args = args
        self.kwargs = kwargs
        if scope := open_scope(decorated.config):
            self.request, self._locator = scope.request, scope.locator
            self._position, _ = take_position(scope)
            if decorated.kind != "plain":
                self._caller = Caller.here(self._position)
        self.scopes = SCOPES.get()
        if scope is None or scope.request.recorder.tracer is not None:
            self.trace_context = otel.get_current()

    def begin(self) -> None:
        try:
            self._start()
            if self.started and self.active.echoes:
                self.active.echo()
        except BaseException as error:
            self.finish(error)
            raise

    async def begin_async(self) -> None:
        try:
            self._start()
            if self.started and self.active.echoes:
                await self.active.echo_async()
        except BaseException as error:
            self.finish(error)
            raise

    def conclude(self, result: Any) -> Any:
        """Finish the call. If it returns a stream, the agent's tool rules cover that too."""
        turn = self.active.turn
        if turn.note is not None and is_stream(result):
            self.active.request.ledger.note_stream(turn)
        GuardedCall.conclude(self, result)
        bound = turn.picks is not None
        return steer(_LaterSteps(self), result) if bound and is_stream(result) else result

    def note_picks(self, value: Any) -> None:
        request, turn = self.active.request, self.active.turn
        request.ledger.note_picks(turn, picks_in(value, _tool_name))
        request.has_picks = True

    def produced(self, value: Any) -> None:
        decorated, active = self._decorated, self.active
        if active.request.ledger.binds_tools_of(active.turn):
            self.note_picks(value)
        elif (witness := active.request.ledger.witness) is not None:
            with suppress(Exception):  # no rule needs it, so an odd result must not fail the agent
                witness.picks.setdefault(active.turn, set()).update(picks_in(value, _tool_name))
        if type(value) is not Handoff and isinstance(value, str):
            self._said(value)
        if decorated.handoff is not None:
            value = decorated.config.consult("handoff", self._extract, value)
        self.active.hand_off(value if isinstance(value, Handoff) else None, None, self.can_retry)

    def finish(self, error: BaseException | None) -> None:
        if self._borrowed:
            self.active.wrapped = False
        elif self.started:
            self.active.end(error)
            if self._caller is not None:
                self._caller.moved(self._decorated.config)
        if self._entry is not None:
            self._entry.finish(error)

    def _said(self, text: str) -> None:
        """Keep the agent's text for `Violation.partial`. A stream's chunks add up to one text."""
        if text:
            self._chunks = self._chunks or []
            self._chunks.append(text)
            self.active.request.ledger.set_last_text(self._chunks)

    def _extract(self, value: Any) -> Handoff | None:
        return as_handoff(self._decorated.handoff(value)) if self._decorated.handoff else None

    def _start(self) -> None:
        decorated = self._decorated
        name = decorated.name or decorated.name_in(self.args, self.kwargs)
        prompt = decorated.prompt.get(self.args, self.kwargs) if decorated.prompt else None
        request, position = self.request, self._position
        if request is None or position is None or request.ended:
            entry = self._open_request(name, prompt)
            request, position = entry.request, CallPosition(entry.branch)
        running = self._locator.body_of(name) if self._locator else None
        if running is not None and not running.turn.ended and not running.wrapped:
            # An adapter has started this very agent, and will end it.
            request.check()
            self.active = active = running
            self._borrowed = active.wrapped = True
        else:
            self.own, self.task = decorated.rules, prompt if isinstance(prompt, str) else ""
            if request.ledger.counts_tools and (caller := position.branch.within) is not None:
                request.ledger.delegated(caller, id(owner()))
            self.active = active = start_agent(request, name, position, self, self.trace_context)
            self.started = True
            if request.ledger.purse is not None:
                active.work(Activity("agent", active.turn))
            inside = Scope(request, active.turn.body, owner(), False, _UNMOVED)
            self.scopes = {**self.scopes, decorated.config: inside}
        if prompt is not ABSENT:
            restored = active.read(prompt).prompt
            if decorated.prompt is not None and restored is not prompt:
                if isinstance(prompt, list):
                    restored = messages.Relay(restored, prompt)
                elif isinstance(prompt, tuple):
                    restored = tuple(restored)
                self.args, self.kwargs = decorated.prompt.put(self.args, self.kwargs, restored)
        if decorated.visible is not None:
            request.ledger.note_shared(words=True)
            self.args, self.kwargs = decorated.with_package(self.args, self.kwargs, active.package)
        self.trace_context = active.handle.context if active.handle else None

    def _open_request(self, name: str, prompt: Any) -> RequestEntry:
        config = self._decorated.config
        if config.require_request:
            request = outside(config)
            handle = request.recorder.stray(name, self.trace_context)
            try:
                report_no_request(request, "agent", name, handle)
            finally:
                if handle is not None:
                    handle.end(request.ledger.tripped)
        *earlier, text = messages.user_turns(prompt) or [""]
        entry = RequestEntry(config, text, earlier, join=False, found=True, scopes=self.scopes)
        entry.is_implied = True
        entry.messages = prompt if messages.is_chat(prompt) else ()
        entry.trace_context = self.trace_context
        entry.begin()
        self._entry, self.trace_context = entry, entry.trace_context
        return entry

    def said(self) -> Any:
        try:
            said = self._decorated.signature.bind(*self.args, **self.kwargs).arguments
        except TypeError:
            return None  # the function itself will say what is wrong with the call
        if self._decorated.is_method and said and self.request is not None:
            # Another object of the same class is another receiver.
            name, receiver = next(iter(said.items()))
            self.request.pinned[id(receiver)] = receiver
            said[name] = id(receiver)
        return said

    def told(self) -> list[str]:
        values = (*self.args, *self.kwargs.values())
        tasks = [task for v in values if isinstance(v, Handoff) and (task := v.task)]
        return [*tasks, *(text for value in values for text in messages.user_turns(value))]


class _LaterSteps(GuardedCall):
    """Reads the tool calls in a stream that an agent returned, after the agent has ended."""

    args: Args = ()

    def __init__(self, call: AgentCall) -> None:
        self._call, self.kwargs = call, {}
        self.scopes, self.trace_context = call.scopes, call.trace_context

    def produced(self, value: Any) -> None:
        self._call.note_picks(value)

    def finish(self, error: BaseException | None) -> None:
        pass


def _tool_name(value: Any) -> str | None:
    decorated = decorated_of(value)
    return decorated.name if isinstance(decorated, DecoratedTool) else None
