"""The guard: one policy, and the ways to put code under it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hopguard._api.agent import AgentCatalog, DecoratedAgent
from hopguard._api.loop import AgentLoop
from hopguard._api.request import RequestBlock
from hopguard._api.tool import DecoratedTool
from hopguard._api.workflow import DecoratedWorkflow
from hopguard._callables.proxy import decorated_of, wrap
from hopguard._callables.signatures import kind_of
from hopguard._runtime.callbacks import watch
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import open_scope, take_position
from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.request import outside, report_no_request
from hopguard.core import options as rules
from hopguard.core.budget import Budget, Usage
from hopguard.core.constraints import compile_rules, copies
from hopguard.core.errors import Mode, Violation
from hopguard.core.options import AgentOptions, Layout, Spans, Verbatim
from hopguard.core.policy import Policy
from hopguard.core.records import ApprovalRequest, Constraint, ConstraintLike, HandoffPackage
from hopguard.core.words import check_length, check_words
from hopguard.telemetry._spans import Providers

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from hopguard._api.check import Finding
    from hopguard._api.transfer import TransferTool

# Not bound to Callable, since a classmethod object isn't one. The type comes back unchanged.
F = TypeVar("F")


class Guard:
    """A policy for a team of agents. Safe to share between threads and tasks.

    docs/reference.md describes each option.
    """

    def __init__(
        self,
        *,
        max_hops: int,
        max_total_hops: int | None = None,
        max_repeats: int | None = None,
        max_tool_repeats: int | None = None,
        repeatable: Iterable[str] = (),
        budget: Budget | None = None,
        corrections: int = 0,
        fallback_message: str | Callable[[Violation], str] | None = None,
        inherit_tools: bool = False,
        name: str = "agents",
        constraints: Iterable[ConstraintLike] = (),
        agents: Iterable[str] = (),
        mode: Mode = "enforce",
        verbatim: Verbatim = "restore",
        earlier_turns: int | None = None,
        attachments: bool = False,
        layout: Layout = "separate",
        redact: Callable[[str], str] | None = None,
        require_request: bool = True,
        propagate: bool = True,
        before_handoff: Callable[[HandoffPackage], object] | None = None,
        on_handoff: Callable[[HandoffPackage], object] | None = None,
        on_violation: Callable[[Violation], object] | None = None,
        approver: Callable[[ApprovalRequest], object] | None = None,
        approval_timeout: float = 300,
        router: Callable[[HandoffPackage], str | None] | None = None,
        fallback: str | None = None,
        keys: Sequence[str | bytes] = (),
        store: Any = None,
        spans: Spans = "all",
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        callbacks: dict[str, Any] = {
            "before_handoff": before_handoff,
            "on_handoff": on_handoff,
            "on_violation": on_violation,
            "router": router,
        }
        is_answer = isinstance(fallback_message, str | None) or callable(fallback_message)
        rules.require(is_answer, "fallback_message", "text or a function", fallback_message)
        for option, function in {
            **callbacks,
            "redact": redact,
            "fallback_message": None if isinstance(fallback_message, str) else fallback_message,
        }.items():
            rules.callback(option, function)
            # An async veto that nobody awaits would let every handoff through.
            plain = function is None or kind_of(function) == "plain"
            rules.require(plain, option, "a plain function, as nothing awaits it", function)
        rules.require(spans in ("all", "handoffs"), "spans", '"all" or "handoffs"', spans)
        rules.callback("approver", approver)
        timely = isinstance(approval_timeout, (int, float)) and 0 < approval_timeout < math.inf
        rules.require(timely, "approval_timeout", "a positive number of seconds", approval_timeout)
        if fallback is not None:
            rules.a_name("fallback", fallback)
        self._config = GuardConfig(
            policy=Policy(
                name=name,
                max_hops=max_hops,
                max_total_hops=max_total_hops,
                max_repeats=max_repeats,
                constraints=constraints,
                agents=agents,
                mode=mode,
                verbatim=verbatim,
                earlier_turns=earlier_turns,
                attachments=attachments,
                layout=layout,
                redact=_never_failing(redact) if redact and mode == "observe" else redact,
                corrections=corrections,
                max_tool_repeats=max_tool_repeats,
                repeatable=repeatable,
                inherit_tools=inherit_tools,
                budget=budget,
            ),
            providers=Providers(tracer_provider, meter_provider, spans),
            require_request=require_request,
            propagate=propagate,
            approver=approver,
            approval_timeout=approval_timeout,
            fallback=fallback,
            fallback_message=fallback_message,
            **callbacks,
        )
        self._agents: AgentCatalog = {}
        self._tools: set[str] = set()
        if keys or store is not None:
            from hopguard._remote.sealing import give_keys, sealer_of
            from hopguard._remote.shelf import SealedShelf

            give_keys(self._config, keys, store)
            if store is not None:
                self._config.pauses.shelf = SealedShelf(sealer_of(self._config))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Guard:
        """Build a guard from a TOML policy. ``overrides`` replace the file's top-level keys."""
        from hopguard._api.policy_file import load

        return load(cls, path, overrides)

    @property
    def name(self) -> str:
        return self._config.policy.name

    @property
    def mode(self) -> Mode:
        return self._config.policy.mode

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        return copies(self._config.policy.constraints.rules)

    @overload
    def agent(
        self,
        fn: None = None,
        /,
        *,
        name: str | None = None,
        name_from: str | None = None,
        prompt: str | None = None,
        handoff: Callable[[Any], object] | None = None,
        **options: Unpack[AgentOptions],
    ) -> Callable[[F], F]: ...

    @overload
    def agent(
        self,
        fn: F,
        /,
        *,
        name: str | None = None,
        name_from: str | None = None,
        prompt: str | None = None,
        handoff: Callable[[Any], object] | None = None,
        **options: Unpack[AgentOptions],
    ) -> F: ...

    def agent(self, fn: Any = None, /, **given: Any) -> Any:
        """Guard an agent: count its hops, restore its prompt and check its handoffs."""

        def decorate(function: Any, bound_to: Any) -> DecoratedAgent:
            options, inner = given, decorated_of(function)
            if isinstance(inner, DecoratedAgent) and inner.config is self._config:
                function, options = inner.fn, {**inner.options, **given}  # guard it once
            decorated = DecoratedAgent(self._config, function, bound_to, options)
            decorated.register(self._agents)
            return decorated

        return _decorate(fn, decorate)

    @overload
    def tool(self, fn: None = None, /, *, name: str | None = None) -> Callable[[F], F]: ...

    @overload
    def tool(self, fn: F, /, *, name: str | None = None) -> F: ...

    def tool(self, fn: Any = None, /, *, name: str | None = None) -> Any:
        """Gate a tool: its body runs only if no constraint forbids the call."""

        def decorate(function: Any, bound_to: Any) -> DecoratedTool:
            decorated = DecoratedTool(self._config, function, name)
            self._tools.add(decorated.name)
            return decorated

        return _decorate(fn, decorate)

    @overload
    def workflow(
        self, fn: None = None, /, *, prompt: str | None = None, conversation_from: str | None = None
    ) -> Callable[[F], F]: ...

    @overload
    def workflow(
        self, fn: F, /, *, prompt: str | None = None, conversation_from: str | None = None
    ) -> F: ...

    def workflow(
        self, fn: Any = None, /, *, prompt: str | None = None, conversation_from: str | None = None
    ) -> Any:
        """Put a request around each call of your own loop, or join the one that is open."""
        return _decorate(
            fn,
            lambda function, _: DecoratedWorkflow(
                self._config, function, prompt, conversation_from
            ),
        )

    def declare(self, name: str, **options: Unpack[AgentOptions]) -> None:
        """Give rules to an agent that no decorator names, or to all that a glob matches."""
        self._config.policy.declare(name, rules.agent_rules(options))

    def request(
        self,
        text: str,
        *,
        constraints: Iterable[ConstraintLike] = (),
        earlier: Iterable[str] = (),
        conversation_id: str | None = None,
    ) -> RequestBlock:
        """Start a request with the user's exact words, in a ``with`` or ``async with`` block."""
        turns, added = check_words(text, earlier), compile_rules(constraints)
        check_length(text, self.mode)

        def begin() -> RequestEntry:
            entry = RequestEntry(self._config, text, turns, added, conversation_id, join=False)
            entry.begin()
            return entry

        return RequestBlock(begin)

    def count_model_call(self, tokens: int = 0) -> None:
        """Call after each model call that no adapter sees. Raises if a budget is now spent."""
        rules.count("tokens", tokens, 0)
        if (scope := open_scope(self._config)) is None:
            if self._config.require_request:
                report_no_request(outside(self._config), "method", "count_model_call", None)
            return
        request, turn = scope.request, scope.turn()
        if scope.locator is None:
            request.ledger.model_called(turn, take_position(scope)[0].branch.repeats)
            request.count_tokens(turn, tokens)
        else:  # under an adapter it is a tool's own call, and no new turn of the agent's model
            request.ledger.add_usage(Usage(model_calls=1))
            request.count_tokens(None, tokens)
        request.check()
        request.report(request.ledger.check_budget(turn), request.recorder.workflow)

    def resume(self, token: str, max_age: float = 86400) -> RequestBlock:
        """Continue the request that ``request.snapshot()`` saved."""
        from hopguard._remote.snapshots import resume

        return RequestBlock(resume(self._config, token, max_age))

    def run(
        self,
        agent: str | Callable[..., Any],
        text: str,
        *,
        constraints: Iterable[ConstraintLike] = (),
    ) -> Any:
        """Call ``agent(text)``, follow each handoff, and return the first result that isn't one."""
        return AgentLoop(self._config, self._agents, agent, text, constraints).run()

    def arun(
        self,
        agent: str | Callable[..., Any],
        text: str,
        *,
        constraints: Iterable[ConstraintLike] = (),
    ) -> Coroutine[Any, Any, Any]:
        """Like `run`, to be awaited. The agents may be sync or async."""
        return AgentLoop(self._config, self._agents, agent, text, constraints).run_async()

    def transfer_tools(self, sender: str) -> list[TransferTool]:
        """Return a ``transfer_to_<name>`` tool for each other agent that ``sender`` may pick."""
        from hopguard._api.transfer import transfer_tools

        return transfer_tools(self._config.policy, sender)

    def transfer_tool(
        self, receiver: str, *, name: str | None = None, description: str | None = None
    ) -> TransferTool:
        from hopguard._api.transfer import transfer_tool

        return transfer_tool(self._config.policy, receiver, name, description)

    def check(self, *, tools: Iterable[str] = ()) -> list[Finding]:
        """List mistakes in the set-up. ``tools`` names those that no decorator does."""
        from hopguard._api.check import check

        return check(self._config, self._agents, {*self._tools, *rules.names("tools", tools)})

    def routes(self) -> list[tuple[str, str]]:
        """List the sender and receiver of each handoff that the rules allow."""
        from hopguard._api.check import routes

        return routes(self._config.policy)

    # Frameworks copy apps that hold a guard, and the copy must share its requests.
    def __copy__(self) -> Guard:
        return self

    def __deepcopy__(self, memo: object) -> Guard:
        return self

    def __repr__(self) -> str:
        return (
            f"<Guard {self.name!r} max_hops={self._config.policy.limits.max_hops} mode={self.mode}>"
        )


def _never_failing(redact: Callable[[str], str]) -> Callable[[str], str]:
    """In observe mode a text that can't be redacted is kept from everyone, and stops nothing."""
    return lambda text: "[redacted]" if (done := watch("redact", redact, text)) is None else done


def _decorate(fn: Any, decorate: Callable[[Any, Any], Any]) -> Any:
    return (lambda function: wrap(function, decorate)) if fn is None else wrap(fn, decorate)
