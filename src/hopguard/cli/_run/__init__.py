"""`hopguard run`: start a command so that each Python process under it guards its frameworks."""

from hopguard.cli._run.command import add_arguments, run

__all__ = ["add_arguments", "run"]
