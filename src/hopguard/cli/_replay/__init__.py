"""Runs recorded requests through the ledger, under a policy that they never ran under."""

from hopguard.cli._replay.command import add_arguments, run

__all__ = ["add_arguments", "run"]
