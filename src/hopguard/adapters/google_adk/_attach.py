"""Google ADK: ``hopguard.instrument(runner, guard)``, or the same with an ``App``."""

from __future__ import annotations

from typing import Any

from google.adk.apps import App
from google.adk.runners import Runner

from hopguard import ConfigurationError, Guard
from hopguard.adapters import require_same_guard
from hopguard.adapters.google_adk._hooks import install
from hopguard.adapters.google_adk._runs import Guarded, guard_of


def instrument(obj: Any, guard: Guard) -> Any:
    """Guard a runner in place, or every runner of an app."""
    if not isinstance(obj, (Runner, App)):
        raise ConfigurationError(
            "For Google ADK, instrument the Runner or the App that runs your agents: "
            "runner = hopguard.instrument(Runner(...), guard)"
        )
    known = guard_of(obj)
    require_same_guard(f"This {type(obj).__name__}", known, guard)
    install()
    if known is guard:
        return obj
    if isinstance(obj, Runner):
        obj.plugin_manager.register_plugin(Guarded(guard))
    else:
        obj.plugins = [*obj.plugins, Guarded(guard)]
    return obj
