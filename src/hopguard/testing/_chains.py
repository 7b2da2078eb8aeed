"""The `chains` fixture."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NoReturn

from hopguard._runtime.request import REQUEST_PROBES, OpenRequest, RequestProbe
from hopguard.core.errors import Outcome, ToolBlocked, Violation
from hopguard.core.turns import Hop
from hopguard.telemetry._chains.capture import Capture
from hopguard.telemetry._chains.chain import Chain, Kind, Step
from hopguard.telemetry._chains.drawing import draw_text, printable

__tracebackhide__ = True


class CapturedChain:
    """What happened in one request, with assertions for tests.

    An assertion that fails raises `AssertionError`, with a drawing of the chain.
    """

    def __init__(self, session: OpenRequest, capture: Capture) -> None:
        self._request = session
        self._capture = capture
        self.handoffs: list[tuple[str, str]] = []
        """The sender and receiver of each hop that was made, on any branch."""

    @property
    def guard(self) -> str:
        """The guard's name."""
        return self._request.config.policy.name

    @property
    def text(self) -> str:
        """The user's words."""
        return self._request.ledger.text

    @property
    def path(self) -> tuple[str, ...]:
        """The names of the agents on the longest path. A refused receiver is not in it."""
        longest = self._request.ledger.longest
        return longest.names() if longest else ()

    @property
    def violations(self) -> list[Violation]:
        """All the violations, including those that didn't stop the request."""
        return list(self._request.ledger.violations)

    @property
    def tools(self) -> list[str]:
        """The tools that ran."""
        return [step.name for step in self._steps("tool") if not step.refused]

    @property
    def blocked(self) -> list[str]:
        """The tools that a constraint or an agent's `tools` kept from running."""
        return [str(v.tool) for v in self._blocks()]

    @property
    def corrections(self) -> list[Violation]:
        """The violations that refused one step, and left the request running."""
        return [v for v in self.violations if v.outcome == "corrected"]

    @property
    def answered(self) -> bool:
        """Whether the request was stopped, and ended with the guard's `fallback_message`."""
        return self._request.answered

    @property
    def model_calls(self) -> int:
        """How many model calls were counted."""
        return self._request.ledger.usage.model_calls

    @property
    def tool_calls(self) -> int:
        """How many tool calls the guard let through."""
        return self._request.ledger.usage.tool_calls

    @property
    def tokens(self) -> int:
        """How many tokens were counted."""
        return self._request.ledger.usage.tokens

    def draw(self) -> str:
        """Return a drawing of the chain, as text."""
        return "\n".join(map(draw_text, self._chains(self._capture.chains())))

    def assert_path(self, *agents: str) -> None:
        """Assert that `path` is exactly these agents, as in `assert_path("triage", "billing")`."""
        if not all(isinstance(agent, str) for agent in agents):
            raise TypeError("assert_path takes the names as separate arguments.")
        if self.path != agents:
            self._fail(f"Expected the path {_arrows(agents)}, but it was {_arrows(self.path)}.")

    def assert_no_violations(self) -> None:
        """Assert that the request broke no rule."""
        if self.violations:
            self._fail(f"Expected no violations, but found {_listed(self.violations)}.")

    def assert_violation(
        self,
        rule: str | type[Violation],
        *,
        sender: str | None = None,
        receiver: str | None = None,
        constraint: str | None = None,
        tool: str | None = None,
        outcome: Outcome | None = None,
    ) -> Violation:
        """Assert that the request has a matching violation, and return the first one.

        `rule` is a rule's name or an error class. Each keyword that you give must match too.
        """
        for found in self.violations:
            if (
                _breaks(found, rule)
                and sender in (None, found.sender)
                and receiver in (None, found.receiver)
                and constraint in (None, *found.constraint_ids)
                and tool in (None, found.tool)
                and outcome in (None, found.outcome)
            ):
                return found
        ids = [constraint] if constraint else []
        wanted = _describe(_name(rule), sender, receiver, ids, tool, outcome)
        listed = _listed(self.violations, in_full=bool(tool or outcome))
        self._fail(f"Expected {wanted}, but found {listed}.")

    def assert_corrected(self, rule: str | type[Violation] = Violation) -> Violation:
        """Assert that a step was corrected, for `rule` if given. Return that violation."""
        return self.assert_violation(rule, outcome="corrected")

    def assert_last_answer(self, rule: str | type[Violation] = Violation) -> Violation:
        """Assert that a stop ended in `fallback_message`, and return the violation behind it.

        If you give `rule`, the stop must be for that rule.
        """
        if not self.answered:
            found = _listed(self.violations, in_full=True)
            self._fail(f"Expected a last answer, but none was given. Violations: {found}.")
        if (stop := self._request.ledger.tripped) is None:  # guard.run in observe mode
            return self.assert_violation(rule)
        if not _breaks(stop, rule):
            self._fail(f"Expected a last answer after {_name(rule)}, but it followed {stop.rule}.")
        return stop

    def assert_blocked(self, tool: str, *, by: str | None = None) -> Violation:
        """Assert that a call of `tool` was blocked, and return the violation.

        If you give `by`, the constraint with that ID must have blocked it.
        """
        for found in self._blocks():
            if found.tool == tool and by in (None, *found.constraint_ids):
                return found
        if tool in self.blocked:
            instead = f"found {_listed(v for v in self._blocks() if v.tool == tool)}"
        elif rule := self._refusal(tool):
            instead = f"it was refused for {rule}: use assert_violation"
        else:
            instead = "it ran" if tool in self.tools else "it was never called"
        self._fail(f"Expected {tool} to be blocked{f' by {by}' if by else ''}, but {instead}.")

    def assert_ran(self, tool: str) -> None:
        """Assert that `tool` ran at least once."""
        if tool not in self.tools:
            instead = "blocked" if tool in self.blocked else "never called"
            if rule := self._refusal(tool):
                instead = f"refused for {rule}"
            self._fail(f"Expected {tool} to run, but it was {instead}.")

    def assert_restored(self, agent: str) -> None:
        """Assert that `agent`'s prompt lacked the user's words, and the guard put them back."""
        states = [step.verbatim for step in self._steps("agent") if step.name == agent]
        if "restored" not in states:
            instead = f"it was {states[-1]}" if states else "that agent never ran"
            self._fail(f"Expected the request to be restored for {agent}, but {instead}.")

    def __repr__(self) -> str:
        return f"<chain {self.guard}: {_arrows(self.path)}>"

    def _blocks(self) -> list[Violation]:
        return [v for v in self.violations if isinstance(v, ToolBlocked) and v.mode == "enforce"]

    def _refusal(self, tool: str) -> str | None:
        """The rule that kept a call of `tool` from running, where that is no block."""
        enforced = (v for v in self.violations if v.outcome not in ("blocked", "observed"))
        return next((v.rule for v in enforced if v.tool == tool), None)

    def _chains(self, chains: list[Chain]) -> list[Chain]:
        workflow, trace_id = self._request.recorder.workflow, self._request.ledger.trace_id
        # Until the request ends, its steps have no workflow span above them.
        ended = workflow is not None and self._request.ended
        span_id = f"{workflow.span.get_span_context().span_id:016x}" if workflow and ended else ""
        return [
            c for c in chains if (c.trace_id, c.span_id, c.guard) == (trace_id, span_id, self.guard)
        ]

    def _steps(self, kind: Kind) -> list[Step]:
        return [step for c in self._chains(self._capture.chains()) for step in c.steps(kind)]

    def _fail(self, message: str) -> NoReturn:
        raise AssertionError(f"{printable(message)}\n\n{self.draw()}")


class Chains:
    """The requests that a test has made, each as a `CapturedChain`, in the order they started.

    Get it from the `chains` fixture, or use `with Chains() as chains`.
    """

    def __init__(self) -> None:
        self._watcher = _Watcher()

    def __enter__(self) -> Chains:
        REQUEST_PROBES.insert(0, self._watcher)  # the first provider wins
        return self

    def __exit__(self, *error: object) -> None:
        REQUEST_PROBES.remove(self._watcher)

    def __len__(self) -> int:
        return len(self._watcher.seen)

    def __iter__(self) -> Iterator[CapturedChain]:
        return iter(list(self._watcher.seen.values()))

    def __getitem__(self, index: int) -> CapturedChain:
        self._assert_any()
        return list(self)[index]

    @property
    def last(self) -> CapturedChain:
        """The request that started last. Raises `AssertionError` if there was none."""
        return self[-1]

    def assert_no_violations(self) -> None:
        """Assert that at least one request was made, and that none broke a rule."""
        self._assert_any()
        for chain in self:
            chain.assert_no_violations()

    def draw(self) -> str:
        """Return a drawing of every chain, as text."""
        return "\n\n".join(map(draw_text, self._watcher.capture.chains()))

    def __repr__(self) -> str:
        return repr(list(self))

    def _assert_any(self) -> None:
        if not self._watcher.seen:
            raise AssertionError(
                "No guarded request was made. Is the app under guard.request, guard.run or "
                "hopguard.instrument, in this process?"
            )


class _Watcher(RequestProbe):
    def __init__(self) -> None:
        self.capture = Capture()
        self.tracer_provider = self.capture.provider
        self.seen: dict[OpenRequest, CapturedChain] = {}

    def opened(self, request: OpenRequest) -> None:
        self.seen.setdefault(request, CapturedChain(request, self.capture))

    def hop(self, request: OpenRequest, hop: Hop) -> None:
        self.opened(request)
        self.seen[request].handoffs.append((hop.sender.agent, hop.node.agent))

    def violation(self, request: OpenRequest, violation: Violation) -> None:
        self.opened(request)  # a call outside any request opens none


def _arrows(agents: Iterable[str]) -> str:
    return " > ".join(map(str, agents)) or "empty"


def _breaks(violation: Violation, rule: str | type[Violation]) -> bool:
    return violation.rule == rule if isinstance(rule, str) else isinstance(violation, rule)


def _name(rule: str | type[Violation]) -> str:
    return rule if isinstance(rule, str) else "a violation" if rule is Violation else rule.__name__


def _describe(
    rule: str,
    sender: str | None,
    receiver: str | None,
    ids: Iterable[str],
    tool: str | None = None,
    outcome: str | None = None,
) -> str:
    parts = {"": rule, "of ": ", ".join(ids), "from ": sender, "to ": receiver, "calling ": tool}
    words = " ".join(word + value for word, value in parts.items() if value)
    return f"{words} ({outcome})" if outcome else words


def _listed(violations: Iterable[Violation], *, in_full: bool = False) -> str:
    found = []
    for v in violations:
        more = (v.tool, v.outcome) if in_full or v.outcome in ("corrected", "fallback") else ()
        found.append(_describe(v.rule, v.sender, v.receiver, v.constraint_ids, *more))
    return "; ".join(found) or "none"
