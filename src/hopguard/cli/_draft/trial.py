"""How far to trust a draft, found by replaying the requests that it was drafted from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from hopguard.cli._draft.evidence import Evidence
from hopguard.cli._draft.needs import needs_of
from hopguard.cli._draft.rules import DraftRules, draft_rules
from hopguard.cli._draft.spelling import Patterns
from hopguard.cli._replay.player import Player
from hopguard.cli._replay.recording import Recording


@dataclass
class Trial:
    surprises: int = 0  # healthy requests that a draft from all the others would refuse a step of
    # How often each rule was the first to refuse one.
    rules: Counter[str] = field(default_factory=Counter)
    partly_judged: int = 0
    healthy_refused: int = 0  # healthy requests that the full draft refuses
    other_refused: int = 0


def try_out(
    evidence: Evidence, rules: DraftRules, patterns: Patterns, recordings: Iterable[Recording]
) -> Trial:
    trial, player = Trial(), Player(rules.guard(patterns))
    for recording in recordings:
        if recording.chain.guard != evidence.guard or recording.outside:
            continue
        refused = player.replay(recording).changes_the_run
        if not recording.healthy:
            trial.other_refused += refused
            continue
        trial.healthy_refused += refused
        if evidence.healthy > 1:
            others = draft_rules(evidence, without=needs_of(recording))
            replayed = Player(others.guard(patterns)).replay(recording)
            trial.partly_judged += bool(replayed.gaps)
            if first := next((one for one in replayed.decisions if one.changes_the_run), None):
                trial.surprises += 1
                trial.rules[first.rule] += 1
    return trial
