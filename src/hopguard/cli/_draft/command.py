"""`hopguard report --policy`."""

from __future__ import annotations

import argparse
import io
import sys
from functools import partial
from itertools import chain

from hopguard._api.policy_file import MAX_BYTES
from hopguard.cli._archive import Archive
from hopguard.cli._draft.evidence import Evidence
from hopguard.cli._draft.rules import draft_rules
from hopguard.cli._draft.spelling import Patterns
from hopguard.cli._draft.trial import try_out
from hopguard.cli._draft.writing import DraftFile
from hopguard.cli._errors import CommandError
from hopguard.cli._replay.recording import recordings
from hopguard.cli._sources import nothing_found, pick_guard, read_sources, with_archive

_OUTCOMES = {
    "finished": "finished after a broken rule or an agent's error",
    "paused": "paused after a broken rule or an agent's error",
    "cancelled": "cancelled",
    "stopped": "stopped by the guard",
    "last_answer": "ended by the fallback message",
    "failed": "failed",
    "incomplete": "without the request's own span",
}


def print_draft(args: argparse.Namespace) -> int:
    return with_archive(partial(_draft, args))


def _draft(args: argparse.Namespace, archive: Archive) -> int:
    notes = read_sources(args, archive)
    found: dict[str, Evidence] = {}
    for recording in recordings(archive, "Drafting"):
        guard = recording.chain.guard
        if guard not in found:
            found[guard] = Evidence(guard)
        found[guard].add(recording)
    if not found:
        raise CommandError(" ".join([nothing_found(args, archive.spans), *notes]))
    evidence = found[pick_guard(found, args.guard)]
    if not evidence.healthy:
        raise CommandError(_why_nothing(evidence))
    agents = (agent for agent, _ in evidence.has_list)
    patterns = Patterns(chain(agents, evidence.runs, evidence.repeated, *evidence.lists.values()))
    rules = draft_rules(evidence)
    trial = try_out(evidence, rules, patterns, recordings(archive, "Testing the draft"))
    text = DraftFile(evidence, rules, patterns).text(trial, notes)
    if len(text.encode()) > MAX_BYTES:
        raise CommandError(
            f"the draft would pass a policy file's limit of {MAX_BYTES:,} bytes. "
            "Does the app put an ID in each agent's or tool's name?"
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as TOML must be, whatever the locale
    sys.stdout.write(text)
    return 0


def _why_nothing(evidence: Evidence) -> str:
    ends = [f"{n:,} {_OUTCOMES[outcome]}" for outcome, n in sorted(evidence.outcomes.items())]
    return (
        f"drafted nothing, since no request was healthy ({', '.join(ends) or 'none was opened'}). "
        'Record some that end well, with mode="observe".'
    )
