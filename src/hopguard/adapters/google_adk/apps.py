"""Which of ADK's objects ``instrument`` takes."""

from __future__ import annotations

from typing import Any

from hopguard import ConfigurationError, Guard
from hopguard.adapters import made_by
from hopguard.adapters.google_adk import runs

_is_for_a2a = made_by("google.adk.a2a", "google.adk.agents.remote_a2a_agent")


def attach(app: Any, guard: Guard, **options: Any) -> Any:
    if _is_for_a2a(app):
        # Import late, since ADK's A2A modules need a package that most apps don't have.
        from hopguard.adapters.google_adk import remote

        return remote.attach(app, guard, **options)
    if options:
        raise ConfigurationError(
            f"instrument() for a {type(app).__name__}: got an unexpected keyword argument "
            f"{min(options)!r}"
        )
    return runs.attach(app, guard)
