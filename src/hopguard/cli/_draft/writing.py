"""A draft as TOML, with the evidence for each value in a comment beside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from textwrap import wrap

from hopguard.cli._draft.evidence import Evidence
from hopguard.cli._draft.needs import POLLS, Figure, ListKey
from hopguard.cli._draft.rules import BUDGET, MARGINS, DraftRules
from hopguard.cli._draft.spelling import Patterns, can_be_written, key, mention, quoted
from hopguard.cli._draft.trial import Trial
from hopguard.telemetry._chains.drawing import counted, printable

_MEASURES: dict[Figure, str] = {
    "max_hops": "longest chain of hops",
    "max_total_hops": "most hops in one request",
    "max_repeats": "most identical handoffs",
    "max_tool_repeats": "most identical calls",
    "corrections": "most slips corrected",
    "tool_calls": "most in one request",
    "model_calls": "most in one request",
}
_NONE: dict[ListKey, str] = {"tools": "it called none", "hands_to": "it picked no receiver"}


class DraftFile:
    def __init__(self, evidence: Evidence, rules: DraftRules, patterns: Patterns) -> None:
        self._evidence = evidence
        self._rules = rules
        self._patterns = patterns

    def text(self, trial: Trial, notes: list[str]) -> str:
        evidence = self._evidence
        lines = [*self._header(trial, notes), "", *self._limits(), "", *self._budget()]
        reads = evidence.would_get_words + evidence.got_words + evidence.withheld
        for agent in sorted({*(agent for agent, _ in evidence.has_list), *reads}):
            unwritten = [f"# The agent {mention(agent)} has no rules: TOML can't hold its name."]
            lines += ["", *(self._agent(agent) if can_be_written(agent) else unwritten)]
        return "\n".join(lines) + "\n"

    def _header(self, trial: Trial, notes: list[str]) -> Iterator[str]:
        evidence = self._evidence
        healthy, others = counted(evidence.healthy, "healthy request"), evidence.outcomes.total()
        yield from _comment(
            f"A hopguard policy, drafted from {healthy}. Read it before you use it."
        )
        yield from _comment(_trust(evidence, trial))
        if others:
            yield from _comment(
                f"It refuses a step in {trial.other_refused:,} of "
                f"{counted(others, 'request')} that did not end well."
            )
        for warning in (*_warnings(evidence, trial), *notes):
            yield from _comment(warning)

    def _limits(self) -> Iterator[str]:
        evidence = self._evidence
        if evidence.guard.strip() and can_be_written(evidence.guard):
            yield f"name = {quoted(evidence.guard)}"
        yield self._limit("max_hops")
        if (deepest := evidence.peaks["max_hops"]).most:
            yield f"# The longest chain is in trace {mention(deepest.trace_id)}."
        yield self._limit("max_total_hops")
        yield self._limit("max_repeats")
        yield self._limit("max_tool_repeats")
        if "max_tool_repeats" in self._rules.limits or self._rules.repeatable:
            polls = f"the identical call {POLLS} times or more in"
            none = f"no tool got {polls} one request"
            names = self._rules.repeatable
            yield from self._list("repeatable", names, evidence.repeated, none, f"got {polls}")
        yield self._limit("corrections")
        if evidence.outside:
            calls = counted(evidence.outside, "call")
            yield f"require_request = false  # {calls} ran outside any request"
        yield "# To end a stopped loop with an answer, and not with an exception:"
        yield '# fallback_message = "Sorry, I could not finish this."'
        yield "# A handoff outside hands_to still raises one, once the corrections are used up."

    def _budget(self) -> Iterator[str]:
        yield "[budget]"
        yield from map(self._limit, BUDGET)
        if most := self._evidence.peaks["tokens"].most:
            yield "# Off, since a chat uses more tokens at each turn, and a long one would stop:"
            yield f"# tokens = {2 * most}  # most with what enforcing adds: {most:,}; doubled"
        slowest = self._evidence.peaks["seconds"].most
        yield (
            f"# seconds = {max(3 * slowest, 60)}  # off, since speed varies with load; "
            f"the slowest took up to {slowest:,} s"
        )

    def _limit(self, figure: Figure) -> str:
        peak = self._evidence.peaks[figure]
        if (value := self._rules.limits.get(figure)) is not None:
            evidence = f"{_MEASURES[figure]}: {peak.most:,}; {MARGINS[figure].words}"
            return f"{figure} = {value}  # {evidence}"
        if lacking := self._evidence.healthy - peak.requests:
            return (
                f"# {figure} is not set: the spans of {counted(lacking, 'request')} don't show it. "
                'Record again with mode="observe".'
            )
        if figure == "max_tool_repeats":
            return f"# {figure} is not set: TOML can't hold the name of a tool that polls."
        return f"# {figure} is not set: no request reported any."

    def _agent(self, agent: str) -> Iterator[str]:
        evidence, head = self._evidence, f"[agents.{key(self._patterns.of(agent))}]"
        if requests := evidence.has_list[agent, "hands_to"]:
            yield f"{head}  # in {counted(requests, 'healthy request')}"
        else:
            yield f"{head}  # in no healthy request, so nothing here limits its tools or routes"
        for option, none in _NONE.items():
            if (names := self._rules.lists.get((agent, option))) is not None:
                yield from self._list(option, names, evidence.lists[agent, option], none, "in")
            elif (agent, option) in evidence.in_code:
                yield f"# {option} is not set: its decorator sets it."
            elif option == "tools" and evidence.streamed[agent]:
                yield "# tools is not set: it returned a stream, which may have asked for tools."
                yield '# To get its list, record new traces with tools = ["*"] here.'
            elif requests:
                yield f"# {option} is not set: the spans don't show every name in full."
        for tool in sorted(evidence.forbidden[agent] - set(evidence.lists[agent, "tools"])):
            yield f"# {mention(tool)} is left out: calling it broke a rule."
        yield from self._words(agent)

    def _words(self, agent: str) -> Iterator[str]:
        evidence = self._evidence
        runs = counted(evidence.runs[agent], "run")
        if withheld := evidence.withheld[agent]:
            yield f'verbatim = "withhold"  # as in {withheld:,} of its {runs}'
            return
        if added := evidence.would_get_words[agent]:
            how = f"would start to receive the user's own words, in {added:,} of its {runs}"
        elif restored := evidence.got_words[agent]:
            how = f"is given the user's own words, in {restored:,} of its {runs}"
        else:
            return
        yield f"# This agent {how}. To keep them from it:"
        yield '# verbatim = "withhold"'

    def _list(
        self, option: str, names: list[str], counts: Counter[str], none: str, how: str
    ) -> Iterator[str]:
        if not names:
            yield f"{option} = []  # {none}"
            return
        yield f"{option} = ["
        for name in names:
            requests = counted(counts[name], "request")
            yield f"    {quoted(self._patterns.of(name))},  # {how} {requests}"
        yield "]"


def _trust(evidence: Evidence, trial: Trial) -> str:
    if evidence.healthy == 1:
        return "Trust: unknown, since one request can't be tested against others. Record more."
    rules = ", ".join(f"{rule}: {count:,}" for rule, count in sorted(trial.rules.items()))
    text = (
        f"Trust: {trial.surprises:,} of the {evidence.healthy:,} would have been stopped or had a "
        "step refused by a policy drafted from all the others"
    )
    if trial.surprises:
        text += f" ({rules}). Expect about that share of new requests to be, or record more."
    else:
        text += ". Work of a kind that was never recorded may still be."
    if trial.partly_judged:
        text += f" {trial.partly_judged:,} could not be judged in full."
    return text


def _warnings(evidence: Evidence, trial: Trial) -> Iterator[str]:
    if trial.healthy_refused:
        yield (
            f"This draft itself refuses a step in {counted(trial.healthy_refused, 'request')} "
            "that ended well. `hopguard replay` shows which."
        )
    if evidence.lost:
        yield f"Spans are missing from {counted(evidence.lost, 'request')}, so a list may be short."
    if evidence.handoffs_only:
        yield (
            'Under spans="handoffs" the traces show no tools or prompts. Every agent after the '
            'first will get the user\'s words, unless its table says verbatim = "withhold".'
        )
    if evidence.constraints:
        ids = ", ".join(map(mention, sorted(evidence.constraints)[:20]))
        yield f"Traces don't hold constraints. Copy yours into this file, among them {ids}."


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in wrap(printable(text), 98, break_long_words=False)]
