"""The tool gate: whether a call may run, and whose approval it needs first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from hopguard.core.conditions import Undecidable, holds
from hopguard.core.constraints import Rule, matches
from hopguard.core.errors import ConfigurationError, Mode, ToolBlocked, Violation, quote
from hopguard.core.ledger import Ledger
from hopguard.core.turns import AgentTurn

_REFUSALS = {
    "refused": "the approver refused this call (only True approves)",
    "timeout": "the approver did not answer within approval_timeout",
    "error": "the approver raised an exception",
    "no_approver": "there is nobody to ask: set Guard(approver=...)",
    "changed": "the arguments kept changing while the approver was asked",
    "observed": "nobody is asked in observe mode",
}


class EarlierGate(NamedTuple):
    """What one gate decided about a call that now reaches a second gate, as at an MCP server.

    The call has been counted. The rules judge it again, since the second gate may know more.
    """

    names: Sequence[str] = ()  # the tool's names there; the agent's `tools` may list any
    first_start: Sequence[str] = ()  # the names that this very call added to `started`
    args: dict[str, Any] | None = None  # as the rules saw them
    approved: Sequence[str] = ()  # the keys of the rules approved for those arguments
    observed: Sequence[str] = ()  # the `grounds_of` each violation that has been recorded


_NO_GATE = EarlierGate()


class Verdict:
    """What the rules say of one call."""

    def __init__(
        self, tool: str, turn: AgentTurn | None, mode: Mode, aliases: Sequence[str] = ()
    ) -> None:
        self.mode = mode
        self.tool = tool
        self.names = (tool, *aliases)
        self.turn = turn
        self.earlier = _NO_GATE
        self.violations: list[Violation] = []
        self.approvals: list[Rule] = []
        self.args: dict[str, Any] | None = None  # None if no rule looked at them

    def block(self, rule: Rule, why: str = "", detail: str = "") -> None:
        constraint = rule.constraint
        caller = f"{quote(self.turn.agent)} may not call" if self.turn else "This code may not call"
        when = f" when {constraint.when}" if constraint.when else ""
        head = (
            f"{caller} the tool {quote(self.tool)}: constraint {constraint.id}, "
            f"set by {constraint.set_by}, forbids it{when}{why}."
        )
        # The description stays out of the summary: a request's constraint may quote its user.
        extra = " ".join(filter(None, [constraint.description, detail and f"({detail[:300]})"]))
        fix = self.ending(
            f"Go on without it, or ask {constraint.set_by} to lift the rule.", constraint.mode
        )
        self.violations.append(
            ToolBlocked(
                " ".join(filter(None, [head, extra, fix])),
                summary=f"{head} {fix}",
                tool=self.tool,
                constraint_ids=[constraint.id],
                mode=constraint.mode,
            )
        )

    def ending(self, advice: str, mode: Mode = "enforce") -> str:
        if "observe" in (mode, self.mode):
            return "The rule is only observed, so it did not stop the tool."
        return f"The tool did not run. {advice}"

    def refuse(self, rule: Rule, outcome: str) -> None:
        self.block(rule, f" without approval, and {_REFUSALS[outcome]}")


def judge(
    ledger: Ledger,
    turn: AgentTurn | None,
    tool: str,
    arguments: Callable[[], dict[str, Any]],
    aliases: Sequence[str] = (),
    earlier: EarlierGate | None = None,
) -> Verdict:
    verdict = Verdict(tool, turn, ledger.policy.mode, aliases)
    verdict.earlier = earlier or _NO_GATE
    if turn is not None:
        _check_allowed(verdict, ledger, turn)
    named = {id(rule): rule for name in verdict.names for rule in ledger.constraints.naming(name)}
    for rule in named.values():
        constraint = rule.constraint
        try:
            if verdict.args is None and (rule.condition is not None or constraint.unless_approved):
                verdict.args = arguments()
            if rule.condition is not None and not _meets(rule, verdict, ledger):
                continue
        except Undecidable as error:
            verdict.block(rule, f", and this call can't be cleared because {error}", error.detail)
            continue
        if not constraint.unless_approved:
            verdict.block(rule)
        elif "observe" in (constraint.mode, ledger.policy.mode):
            verdict.refuse(rule, "observed")
        elif rule.key not in verdict.earlier.approved:
            verdict.approvals.append(rule)
    if earlier is not None:
        verdict.violations = [v for v in verdict.violations if not _is_old_news(v, verdict)]
    if any(violation.mode == "enforce" for violation in verdict.violations):
        verdict.approvals.clear()  # nobody is asked about a call that can't run
    # Observed rules come first, since an enforced violation is the last to be recorded.
    verdict.violations.sort(key=lambda violation: violation.mode == "enforce")
    return verdict


def check_ungated(
    ledger: Ledger, turn: AgentTurn, tool: str, aliases: Sequence[str] = (), *, acts: bool = True
) -> None:
    """Raise if a rule restricts a tool whose calls the guard can't see, such as a hosted one.

    The agent's ``tools`` must list the tool only if ``acts`` is true.
    """
    if turn.note is not None:
        turn.note.setdefault("hosted", {})[tool] = {"aliases": list(aliases), "acts": acts}
    verdict = Verdict(tool, turn, ledger.policy.mode, aliases)
    if acts:
        _check_allowed(verdict, ledger, turn)
    rules = (rule for name in verdict.names for rule in ledger.constraints.naming(name))
    named = any(rule.constraint.mode == "enforce" for rule in rules)
    if (named or verdict.violations) and ledger.policy.mode == "enforce":
        raise ConfigurationError(
            f"A rule restricts the tool {tool!r} of {turn.agent!r}, but that tool runs where "
            "no guard can stop it, such as at the model's provider. Take it off the agent."
        )


def inherited_lists(ledger: Ledger, turn: AgentTurn) -> list[tuple[str, ...]]:
    """Return the ``tools`` of all of the agent's callers, where those bind it too."""
    lists = list(ledger.inherited)
    caller = turn if ledger.tool_rules.inherited else None
    while caller is not None:
        lists += caller.own.inherited
        if (caller := caller.position.branch.within) is not None:
            lists += ledger.policy.limits_on(caller.agent, "tools", caller.own)
    return lists


def grounds_of(violation: Violation) -> str:
    """Name the rule that a call broke, in the same way at every gate."""
    return ",".join((violation.rule, *violation.constraint_ids))


def _is_old_news(violation: Violation, verdict: Verdict) -> bool:
    is_observed = "observe" in (violation.mode, verdict.mode)
    return is_observed and grounds_of(violation) in verdict.earlier.observed


def _check_allowed(verdict: Verdict, ledger: Ledger, turn: AgentTurn) -> None:
    own = ledger.policy.limits_on(turn.agent, "tools", turn.own)
    for allowed in (*own, *inherited_lists(ledger, turn)):
        if not any(matches(name, allowed) for name in (*verdict.names, *verdict.earlier.names)):
            whose, fix = (
                (
                    "its tools are",
                    "Hand the job to an agent that has it, or add it to this agent's `tools`.",
                )
                if allowed in own
                else (
                    "with inherit_tools it has only its caller's, which are",
                    "Add it to the caller's `tools`.",
                )
            )
            message = (
                f"{quote(turn.agent)} may not call the tool {quote(verdict.tool)}: {whose} "
                f"{', '.join(allowed) or 'none'}. {verdict.ending(fix)}"
            )
            violation = ToolBlocked(message, rule="tool_not_allowed", tool=verdict.tool)
            verdict.violations.append(violation)
            return


def _meets(rule: Rule, verdict: Verdict, ledger: Ledger) -> bool:
    """Whether the call meets the rule's condition."""
    variables, log = _variables(verdict), ledger.tool_log
    if not rule.reads_tool_log:
        return holds(rule.condition, variables)
    if log.losses:
        raise Undecidable("the list of the tools that were called before was lost on the way here")
    started = log.started.difference(verdict.earlier.first_start)
    variables.update(ran=sorted(log.ran), started=sorted(started))
    if holds(rule.condition, variables):
        return True
    # The calls of one model turn race to the gate. So try again, counting the tools that the model
    # named before this one as started.
    asked = verdict.turn.model_turn.asked if verdict.turn and verdict.turn.model_turn else ()
    ahead = set(takewhile(lambda name: name not in verdict.names, asked)) - started
    if not ahead or set(asked).isdisjoint(verdict.names):
        return False
    return holds(rule.condition, {**variables, "started": sorted(started | ahead)})


def _variables(verdict: Verdict) -> dict[str, Any]:
    turn = verdict.turn
    return {
        "args": verdict.args,
        "agent": turn.agent if turn else "",
        "path": list(turn.node.names()) if turn else [],
        "hop": turn.node.hop if turn else 0,
    }
