"""Marks a runner or an app, and makes one request of each call of a runner."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.adk.apps import App
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from opentelemetry import trace

from hopguard import ConfigurationError, Guard
from hopguard.adapters import PatchedCall, cannot_guard, mark, relay
from hopguard.adapters.google_adk.frames import FRAMES, AdkFrame, AdkRunState, Events, within
from hopguard.adapters.google_adk.spec import ADAPTER
from hopguard.adapters.google_adk.streams import AdkStream


class MarkPlugin(BasePlugin):
    """Carries the mark, so that a runner that is built from another's plugins is guarded too."""

    def __init__(self) -> None:
        super().__init__("hopguard")


def attach(app: Any, guard: Guard) -> Any:
    """Guard a runner in place, or every runner of an app."""
    if not isinstance(app, (Runner, App)):
        raise ConfigurationError(
            "For Google ADK, instrument the Runner or the App that runs your agents: "
            "runner = hopguard.instrument(Runner(...), guard)"
        )
    if (plugin := _plugin_of(app)) is None:
        plugin = MarkPlugin()
        if isinstance(app, Runner):
            app.plugin_manager.register_plugin(plugin)
        else:
            app.plugins = [*app.plugins, plugin]
    mark(plugin, guard, what=f"This {type(app).__name__}")
    return app


def _plugin_of(app: Runner | App) -> MarkPlugin | None:
    plugins = app.plugins if isinstance(app, App) else app.plugin_manager.plugins + app.app.plugins
    return next((plugin for plugin in plugins if isinstance(plugin, MarkPlugin)), None)


def _inherited_guard() -> Guard | None:
    """A runner that is called inside a guarded run, as AgentTool's is, comes under its guard."""
    if (frame := FRAMES.get()) is None:
        return None
    if frame.sync_runner is not None:
        return frame.state.inherited
    # Not `Run.is_current`, which is false in a plugin's callback and under a tool's own request.
    return None if frame.state.closed else frame.state.guard


def _new_state(call: PatchedCall) -> AdkRunState | None:
    inherited = _inherited_guard()
    if (guard := ADAPTER.guard_for(_plugin_of(call.instance), inherited)) is None:
        return None
    return AdkRunState(guard, inherited, call.instance, call["new_message"], call["session_id"])


def run(call: PatchedCall) -> Any:
    """Tie ``Runner.run`` to its caller's request, though it calls ``run_async`` on a new thread."""
    events = call.proceed()
    if (state := _new_state(call)) is None:
        return events
    frame = AdkFrame(state, sync_runner=call.instance)
    return relay(events, step=lambda: FRAMES.at(frame))


def run_async(call: PatchedCall) -> Any:
    events, outer = call.proceed(), FRAMES.get()
    if outer and outer.sync_runner is call.instance and not outer.state.streaming:
        return AdkStream(outer.state, events)
    state = _new_state(call)
    return _apart(events) if state is None else AdkStream(state, events)


def run_live(call: PatchedCall) -> Any:
    if (guard := ADAPTER.guard_for(_plugin_of(call.instance), _inherited_guard())) is not None:
        cannot_guard(
            guard,
            "hopguard can't guard Runner.run_live: a live connection has no one request to count "
            "hops for. Give it a Runner that is not instrumented.",
        )
    return _apart(call.proceed())


def _apart(events: Events) -> Events:
    """Hide a finished run from an unguarded run, whose task may have inherited its context."""
    return events if FRAMES.get() is None else within(lambda: FRAMES.at(None), events)


async def before_run(call: PatchedCall, frame: AdkFrame) -> Any:
    frame.state.open(call["invocation_context"])
    return await call.proceed()


@contextmanager
def workflow_span(call: PatchedCall, frame: AdkFrame) -> Iterator[Any]:
    state, callers = frame.state, trace.get_current_span()
    with call.proceed() as scope:
        # ADK gives the span's context, alone or in a tuple. Before 2.12 the span is current.
        span = trace.get_current_span(scope[0] if isinstance(scope, tuple) else scope)
        state.span = None if span is callers else span  # older releases open none for a Workflow
        if callers.is_recording() and span.get_span_context() == callers.get_span_context():
            state.parent_span = callers
        try:
            yield scope
        except BaseException as error:
            state.close(error)
            raise
        state.close(None)
