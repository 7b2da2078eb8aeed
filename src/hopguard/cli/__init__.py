"""The `hopguard` command."""

from hopguard.cli._main import main

__all__ = ["main"]
