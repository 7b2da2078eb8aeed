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
    """Sets the rules for a team of agents, and checks each handoff and tool call against them.

    Put a framework's app under it with `hopguard.instrument`. In your own code, use
    ``@guard.workflow``, ``@guard.agent`` and ``@guard.tool``. One guard can serve all your
    requests, from any thread or task.

    These are the options that most apps need. docs/reference.md lists them all.

    Args:
        max_hops: The most handoffs in a row, along one branch of a request.
        max_total_hops: The most handoffs in a whole request. The default is 100, or ``max_hops``
            if that is larger.
        max_repeats: How often a sender may say the same thing to the same receiver, with no tool
            run in between.
        max_tool_repeats: How often an agent may repeat the same tool call.
        repeatable: The tools that poll, to which ``max_tool_repeats`` doesn't apply.
        budget: The tool calls, model calls, tokens and time that one request may use.
        corrections: How many times in a request a model is told of a mistake, and may try again.
        fallback_message: The answer that a run gives, instead of raising, when a limit stops it.
        constraints: The rules for every request, as `Constraint` objects or dicts.
        mode: ``"enforce"``, or ``"observe"`` to record violations without acting on them.

    Raises:
        ConfigurationError: An option has an invalid value.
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
        """Build a guard from a TOML policy file.

        ``overrides`` are `Guard` options. They replace the file's top-level keys.

        Raises:
            ConfigurationError: The file can't be read, or has a mistake.
        """
        from hopguard._api.policy_file import load

        return load(cls, path, overrides)

    @property
    def name(self) -> str:
        """The name that this guard has in spans and metrics."""
        return self._config.policy.name

    @property
    def mode(self) -> Mode:
        """``"enforce"``, or ``"observe"`` if the guard only records violations."""
        return self._config.policy.mode

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The constraints that apply to every request."""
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
        """Mark a function as an agent. Use it as ``@guard.agent`` or ``@guard.agent(...)``.

        The guard counts the agent's hops and checks its handoffs. If its prompt lacks the user's
        words or the constraints, the guard puts them back. Calling the agent raises a `Violation`
        if that breaks a rule, or `NoRequest` if no request is open.

        Args:
            name: The agent's name. The default is the function's.
            name_from: The parameter or dotted path that holds the name, such as ``"self.name"``.
                Use it when one function serves several agents.
            prompt: The parameter that holds the prompt. The default is the one called ``prompt``,
                ``task`` or ``messages``.
            handoff: A function that turns the agent's result into a `Handoff` or ``None``. Use it
                when the agent returns a type of your own.
            **options: The agent's rules, as for `declare`.
        """

        def decorate(function: Any, bound_to: Any) -> DecoratedAgent:
            options, inner = given, decorated_of(function)
            if isinstance(inner, DecoratedAgent) and inner.config is self._config:
                # Already decorated: merge the options, and guard it once.
                function, options = inner.fn, {**inner.options, **given}
            decorated = DecoratedAgent(self._config, function, bound_to, options)
            decorated.register(self._agents)
            return decorated

        return _decorate(fn, decorate)

    @overload
    def tool(self, fn: None = None, /, *, name: str | None = None) -> Callable[[F], F]: ...

    @overload
    def tool(self, fn: F, /, *, name: str | None = None) -> F: ...

    def tool(self, fn: Any = None, /, *, name: str | None = None) -> Any:
        """Mark a function as a tool, so that the guard checks each call before it runs.

        Put it below any framework's decorator. ``name`` is the name that rules use, and defaults to
        the function's. A forbidden call raises `ToolBlocked`. A call can also raise
        `ToolLoopDetected` or `BudgetExceeded`, or `NoRequest` if no request is open.
        """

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
        """Mark the function that handles one user message, so that each call runs in a request.

        If a request is already open, the call joins it. The exception is a call with different text
        from another task or pool thread, outside any agent, which may be serving another user.

        Args:
            prompt: The parameter that holds the user's text or messages. The default is the one
                called ``prompt``, ``task`` or ``messages``.
            conversation_from: The parameter or dotted path that holds the conversation's ID, such
                as ``"thread.id"``.
        """
        return _decorate(
            fn,
            lambda function, _: DecoratedWorkflow(
                self._config, function, prompt, conversation_from
            ),
        )

    def declare(self, name: str, **options: Unpack[AgentOptions]) -> None:
        """Set the rules of an agent that has no ``@guard.agent``, such as a framework's agent.

        Args:
            name: The agent's name, or a glob such as ``"search_*"``.
            **options: Its rules, such as ``tools`` (the only tools that it may call), ``hands_to``
                (the only agents that it may hand off to) and ``verbatim``. docs/reference.md lists
                them all.

        Raises:
            ConfigurationError: An option is invalid, or conflicts with an earlier declaration.
        """
        self._config.policy.declare(name, rules.agent_rules(options))

    def request(
        self,
        text: str,
        *,
        constraints: Iterable[ConstraintLike] = (),
        earlier: Iterable[str] = (),
        conversation_id: str | None = None,
    ) -> RequestBlock:
        """Start a request for one user message. Use it with ``with`` or ``async with``.

        The block yields a `Request`. If a violation stops the request, leaving the block raises it,
        even if your code caught it inside. It isn't raised if a run has given a last answer for it.

        Args:
            text: The user's exact words.
            constraints: More constraints, for this request only.
            earlier: The user's earlier messages in this conversation, oldest first.
            conversation_id: An ID for the conversation, which goes on the spans.

        Raises:
            ValueError: The guard enforces, and ``text`` has over 1,000,000 characters.
        """
        turns, added = check_words(text, earlier), compile_rules(constraints)
        check_length(text, self.mode)

        def begin() -> RequestEntry:
            entry = RequestEntry(self._config, text, turns, added, conversation_id, join=False)
            entry.begin()
            return entry

        return RequestBlock(begin)

    def count_model_call(self, tokens: int = 0) -> None:
        """Count one model call and its ``tokens``, for the budget and the trace.

        Call it after each model call that your own code makes. An instrumented framework counts its
        agents' calls for you.

        Raises:
            BudgetExceeded: The request has now gone over its budget.
            NoRequest: No request is open.
        """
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
        """Continue a request that `Request.snapshot` saved. Use it like `request`.

        Args:
            token: The string that ``snapshot()`` returned.
            max_age: The age in seconds after which the token is refused.

        Raises:
            ConfigurationError: The guard has no ``keys``.
            EnvelopeRejected: On entering the block, if the token is too old or can't be trusted.
        """
        from hopguard._remote.snapshots import resume

        return RequestBlock(resume(self._config, token, max_age))

    def run(
        self,
        agent: str | Callable[..., Any],
        text: str,
        *,
        constraints: Iterable[ConstraintLike] = (),
    ) -> Any:
        """Call an agent, follow each handoff, and return the first result that isn't a handoff.

        If a limit stops the run and the guard has a ``fallback_message``, it returns that text.

        Args:
            agent: A function that has ``@guard.agent``, or its name.
            text: The user's exact words.
            constraints: More constraints, for this request only.

        Raises:
            Violation: An agent broke a rule.
            ConfigurationError: An agent is async (use `arun`), is a generator, or isn't guarded.
        """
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
        """Return a `transfer_tool` for each other agent that ``sender`` may hand off to.

        Raises:
            ConfigurationError: The guard doesn't know ``sender``.
        """
        from hopguard._api.transfer import transfer_tools

        return transfer_tools(self._config.policy, sender)

    def transfer_tool(
        self, receiver: str, *, name: str | None = None, description: str | None = None
    ) -> TransferTool:
        """Return a tool with which a model can hand off to ``receiver``.

        Offer the model the tool's ``name``, ``description`` and ``parameters``. Calling the tool
        with the model's arguments returns a `Handoff`. The default name is
        ``transfer_to_<receiver>``.

        Raises:
            ConfigurationError: The guard doesn't know ``receiver``, or ``name`` isn't valid.
        """
        from hopguard._api.transfer import transfer_tool

        return transfer_tool(self._config.policy, receiver, name, description)

    def check(self, *, tools: Iterable[str] = ()) -> list[Finding]:
        """Return the mistakes in this guard's set-up, such as a rule that matches no tool.

        Name in ``tools`` those that have no ``@guard.tool``, such as a framework's.
        """
        from hopguard._api.check import check

        return check(self._config, self._agents, {*self._tools, *rules.names("tools", tools)})

    def routes(self) -> list[tuple[str, str]]:
        """Return each ``(sender, receiver)`` pair that the rules allow."""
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
    """Wrap ``redact`` for observe mode: if it fails, hide the whole text and stop nothing."""
    return lambda text: "[redacted]" if (done := watch("redact", redact, text)) is None else done


def _decorate(fn: Any, decorate: Callable[[Any, Any], Any]) -> Any:
    return (lambda function: wrap(function, decorate)) if fn is None else wrap(fn, decorate)
