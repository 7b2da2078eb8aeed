"""`hopguard replay`: its options and its exit status."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from functools import partial

from hopguard import ConfigurationError, Guard
from hopguard.cli._archive import Archive
from hopguard.cli._errors import CommandError
from hopguard.cli._replay.player import Player
from hopguard.cli._replay.printing import print_result
from hopguard.cli._replay.recording import recordings
from hopguard.cli._replay.tally import ReplayTally
from hopguard.cli._sources import add_sources, nothing_found, pick_guard, read_sources, with_archive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="POLICY", help="a policy file")
    add_sources(parser)
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.add_argument(
        "--strict", action="store_true", help="also exit with 1 if any rule could not be judged"
    )


def run(args: argparse.Namespace) -> int:
    """Returns 1 if the policy would refuse a step of a healthy request."""
    try:
        player = Player(Guard.from_file(args.policy, mode="enforce"))
    except ConfigurationError as error:
        swapped = any(source.endswith(".toml") for source in args.sources)
        hint = f"{args.policy} is no policy file. The policy comes first, and then the traces."
        raise CommandError(hint if swapped else str(error)) from None
    return with_archive(partial(_replay, args, player))


def _replay(args: argparse.Namespace, player: Player, archive: Archive) -> int:
    notes = read_sources(args, archive)
    tallies: dict[str, ReplayTally] = {}
    for recording in recordings(archive, "Replaying"):
        guard = recording.chain.guard
        if guard not in tallies:
            tallies[guard] = ReplayTally(guard, player)
        if args.guard in (None, guard):
            tallies[guard].add(recording)
    if not tallies:
        raise CommandError(" ".join([nothing_found(args, archive.spans), *notes]))
    guard = pick_guard(tallies, args.guard, player.policy.name)
    if not tallies[guard].whole:
        raise CommandError("could judge nothing: no request's own span is in these traces.")
    if others := sorted(set(tallies) - {guard}):
        notes.append(f"Left out the requests of other guards: {', '.join(others)}.")
    result = tallies[guard].result()
    if args.json:
        data = {**asdict(result), "unmatched": [one._asdict() for one in result.unmatched]}
        print(json.dumps({**data, "notes": notes}, indent=2))
    else:
        print_result(result, notes)
    return int(bool(result.healthy_affected or (args.strict and result.unjudged)))
