"""Waits for a framework to be imported, and only then loads hopguard.

Every Python process under the launcher runs this, so it imports next to nothing, and nothing of
hopguard's at the top.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, NoReturn

POLICY = "HOPGUARD_POLICY"
# How `hopguard run` configures the processes under it. These aren't settings for users.
MODE = "_HOPGUARD_MODE"
RECORD = "_HOPGUARD_RECORD"
NOTES = "_HOPGUARD_NOTES"  # the file where they report SEEN or REFUSED to the launcher
SEEN, REFUSED = "seen", "refused"
REFUSAL_STATUS = 2
STARTUP = os.path.join(os.path.dirname(__file__), "startup")

# The module whose presence shows that a framework is in use, and its adapter.
FRAMEWORKS = {
    "agents": "openai_agents",
    "langgraph.pregel": "langgraph",
    "agent_framework": "agent_framework",
    "praisonaiagents": "praisonai",
    "google.adk": "google_adk",
    "crewai": "crewai",
    "pydantic_ai": "pydantic_ai",
    "strands": "strands",
}
# The same for other libraries, each with the function of `hooks` that attaches to it.
_LIBRARIES = {
    "hopguard._api.guard": "own_guards",
    "uvicorn.config": "uvicorn",
    "celery.app.base": "celery",
    "httpx": "httpx",
    "httpx2": "httpx",
    "opentelemetry.instrumentation.auto_instrumentation": "otel_launcher",
}
# An adapter imports much of its framework, so it must wait until none of these is half loaded.
_PACKAGES = (
    *("agents.", "langgraph.", "langchain.", "agent_framework.", "praisonaiagents."),
    *("google.adk.", "crewai.", "pydantic_ai.", "strands."),
    *("hopguard.", "uvicorn.", "celery.", "httpx.", "httpx2."),
    "opentelemetry.instrumentation.auto_instrumentation.",
)
# An app may have its own package with one of these names. Only the framework has all these files.
_SIGNS = {
    "agents": ("run.py", "run_context.py", "guardrail.py", "model_settings.py"),
    "strands": ("event_loop", "hooks", "tools"),
}


class ImportWatcher:
    """A ``sys.meta_path`` entry that finds no module itself, and only watches imports."""

    is_hopguards = True

    def __init__(self) -> None:
        self._waiting = {**FRAMEWORKS, **_LIBRARIES}
        self._busy: set[int] = set()  # the threads that are inside a watched import

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        self._after(lambda: None)  # some may have been imported already

    def stop(self) -> None:
        self._waiting.clear()
        sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (name + ".").startswith(_PACKAGES) or get_ident() in self._busy:
            return None
        # Another finder may itself ask every finder, including this one.
        self._busy.add(get_ident())
        try:
            finders = (f for f in sys.meta_path[:] if hasattr(f, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._busy.discard(get_ident())
        if spec and hasattr(spec.loader, "exec_module") and not _is_a_namesake(name, spec):
            spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def _after(self, load: Any) -> None:
        """Call ``load``, and then attach to each watched library that has now been imported."""
        self._busy.add(get_ident())
        try:
            load()
        finally:  # an app may catch an ImportError, and go on with the part that did load
            try:
                while arrived := [name for name in list(self._waiting) if _has_arrived(name)]:
                    if use := self._waiting.pop(arrived[0], None):
                        _attach(arrived[0], use)
            finally:
                self._busy.discard(get_ident())


class _WatchedLoader:
    def __init__(self, loader: Any, watcher: ImportWatcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher._after(lambda: self._loader.exec_module(module))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _has_arrived(name: str) -> bool:
    return sys.modules.get(name) is not None and not _is_a_namesake(name, None)


def _is_a_namesake(name: str, spec: ModuleSpec | None) -> bool:
    package = name.partition(".")[0]
    if package not in _SIGNS:
        return False
    if spec is None or package != name:
        spec = getattr(sys.modules.get(package), "__spec__", None)
    folder = os.path.dirname(getattr(spec, "origin", None) or "")
    return not (folder and all(os.path.exists(os.path.join(folder, f)) for f in _SIGNS[package]))


def _attach(name: str, use: str) -> None:
    try:
        hooks = import_module("hopguard._launch.hooks")
    except Exception as error:  # an older Python can't even parse hopguard
        if name in FRAMEWORKS:
            report = say if os.environ.get(MODE) == "observe" else refuse
            report(
                f"{sys.executable} imports {name}, which can't be guarded there ({error}). "
                "Install hopguard in that environment."
            )
        return
    try:
        if name in FRAMEWORKS:
            hooks.framework(use)
        else:
            getattr(hooks, use)(sys.modules[name])
    except Exception as error:
        refuse(str(error))


def put_first(variables: Any) -> None:
    """Make the Python processes that get these environment variables load our sitecustomize."""
    others = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    variables["PYTHONPATH"] = os.pathsep.join([STARTUP, *(p for p in others if p != STARTUP)])


def say(message: str) -> None:
    """Print one line, whatever the app has done to its logging or to ``sys.stderr``."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
    if sys.__stderr__ is not None:
        print("hopguard: " + line, file=sys.__stderr__, flush=True)


def note(event: str) -> None:
    """Report an event to the launcher, unless it has exited, as when the app daemonizes."""
    if os.access(path := os.environ.get(NOTES, ""), os.W_OK):
        with open(path, "a", encoding="ascii") as notes:
            notes.write(event + "\n")


def refuse(message: str) -> NoReturn:
    """End this process. An exception won't do: loaders and apps catch it, and run unguarded."""
    try:
        say(message)
        note(REFUSED)
        sys.stdout.flush()
    finally:
        os._exit(REFUSAL_STATUS)
