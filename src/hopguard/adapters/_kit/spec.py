"""An adapter's declaration: what it accepts, which versions it knows, and what it patches.

Code is named by strings, so that a declaration can be read before its framework is imported.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any

from hopguard._api.guard import Guard
from hopguard._callables.signatures import Slot, signature_of
from hopguard._runtime.context import FRAMES
from hopguard.adapters._kit.marks import marks_of
from hopguard.adapters._kit.patching import (
    PatchedCall,
    Replacements,
    Wrapper,
    lack,
    locate,
    wrapped,
)
from hopguard.adapters._kit.versions import check_version, unsupported
from hopguard.core.errors import ConfigurationError

Code = str | Callable[..., Any]
"""A function, or its name as ``"package.module:function"``. A leading dot is the adapter's home."""

BEFORE_INSTRUMENT: list[Callable[[Any, Guard], None]] = []
"""Told of each app and guard that a program instruments. The launcher listens here."""


@dataclass(frozen=True)
class Patch:
    """Declares a wrapper for one of a framework's functions, named ``"module:Class.method"``.

    Inside a guarded run, calls go to ``wrapper(call, frame)``. Outside one, they go straight to
    the framework.
    """

    target: str
    wrapper: Code
    _: KW_ONLY
    why: str
    """Why no public hook will do."""
    reads: tuple[str, ...] = ()
    """The parameters that the wrapper reads or changes. A version without them is refused."""
    entry: bool = False
    """The function can start a run, so every call goes to ``wrapper(call)``."""
    raw: bool = False
    """The wrapper is a decorator: given the attribute, such as a property, it returns another."""
    optional: bool = False
    """Older versions lack the target, and with it the feature that there is to guard."""

    @property
    def is_private(self) -> bool:
        """Whether the target, or a module on the way to it, is named as an internal."""
        parts = self.target.replace(":", ".").split(".")
        return any((p.startswith("_") and not p.endswith("__")) or "internal" in p for p in parts)


@dataclass(eq=False, repr=False, kw_only=True)
class Adapter:
    """Declares how one framework is guarded. docs/adapters.md has an example."""

    distribution: str
    tested: str = ""
    """The versions that it was tested on, such as ``">=1.2,<1.5"``."""
    companions: Mapping[str, str] = field(default_factory=dict)
    """The same for other distributions that it patches or relies on, where they are installed."""
    accepts: Callable[[Any], bool]
    attach: Code
    """``attach(app, guard, **options)`` marks the app, and returns what to use in its place."""
    patches: Sequence[Patch] = ()
    needs: Sequence[str] = ()
    """What it uses and doesn't patch, where a version without that would fail only in a run."""
    home: str | None = None
    """The package in which names with a leading dot are found."""

    def __post_init__(self) -> None:
        self.default_guard: Guard | None = None
        self.default_options: Mapping[str, Any] = {}
        self._attach: Callable[..., Any] | None = None  # set once it is installed
        self._replacements = Replacements()
        self._lock = threading.RLock()

    def instrument(self, app: Any, guard: Guard, **options: Any) -> Any:
        """Guard ``app``, and return what to use in its place."""
        for listener in BEFORE_INSTRUMENT:
            listener(app, guard)
        attach = self._install()
        try:
            signature_of(attach).bind(app, guard, **options)
        except TypeError as error:
            raise ConfigurationError(f"instrument() for a {type(app).__name__}: {error}") from None
        if self.patches and guard._config.fallback is not None:
            guard._config.warn_once(
                "`fallback` applies only in guard.run, and not to a framework's app. To end a "
                "stopped run with an answer there, set `fallback_message`."
            )
        return attach(app, guard, **options)

    def install(self, default_guard: Guard | None = None, **options: Any) -> None:
        """Apply the patches. Apps that have no guard of their own then run under ``default_guard``.

        ``options`` are for those apps. An adapter reads the ones that it knows.

        Raises:
            ConfigurationError: The framework is too old, or lacks something that is declared.
        """
        self._install()
        self.default_guard, self.default_options = default_guard, options

    def uninstall(self) -> None:
        """Remove the patches. No app of this framework is guarded after that."""
        with self._lock:
            self._replacements.undo()
            self._attach = self.default_guard = None
            self.default_options = {}

    def guard_for(self, app: Any, inherited: Guard | None = None) -> Guard | None:
        """Return the app's own guard, or else that of the run around it, or else the default."""
        marks = marks_of(app)
        return marks[0].guard if marks else inherited or self.default_guard

    def patch_class(self, owner: type | ModuleType, *patches: Patch) -> None:
        """Patch a class that you only meet during a run. Each target names an attribute of it."""
        for apply in [self._prepare(patch, owner, patch.target) for patch in patches]:
            apply()

    def require(self, owner: Any, *names: str) -> None:
        """Raise `ConfigurationError` if the object ``owner`` lacks one of these fields.

        Use it for fields that exist only on instances, which ``needs`` can't check.
        """
        for name in names:
            if missing := lack(owner, name):
                raise self._unsupported(type(owner).__module__, missing)

    def _install(self) -> Callable[..., Any]:
        with self._lock:
            if self._attach is None:
                for name, tested in {self.distribution: self.tested, **self.companions}.items():
                    check_version(name, tested)
                for target in self.needs:
                    owner, name = locate(target)
                    if missing := target if owner is None else lack(owner, name):
                        raise self._unsupported(target, missing)
                ready = [self._prepare(patch, *locate(patch.target)) for patch in self.patches]
                attach = self._load(self.attach)
                for apply in ready:  # only now that nothing is missing
                    apply()
                self._attach = attach
            return self._attach

    def _prepare(self, patch: Patch, owner: Any, name: str) -> Callable[[], None]:
        """Check a patch, and return the function that puts it on."""
        if patch.optional and not hasattr(owner, name):
            return lambda: None
        if missing := patch.target if owner is None else lack(owner, name, patch.reads):
            raise self._unsupported(patch.target, missing)
        wrapper = self._load(patch.wrapper)

        def make(attribute: Any) -> Any:
            if patch.raw:
                return wrapper(attribute)
            return wrapped(owner, name, functools.partial(self._dispatcher, patch, wrapper))

        return lambda: self._replacements.replace(owner, name, patch, make)

    def _dispatcher(self, patch: Patch, wrapper: Wrapper, function: Callable[..., Any]) -> Wrapper:
        slots = {name: Slot(signature_of(function), name, "reads") for name in patch.reads}

        def always(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(PatchedCall(original, args, kwargs, slots))

        def in_a_run(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if (frame := FRAMES.get().get(self)) is None:
                return original(*args, **kwargs)
            return wrapper(PatchedCall(original, args, kwargs, slots), frame)

        return always if patch.entry else in_a_run

    def _load(self, code: Code) -> Callable[..., Any]:
        if not isinstance(code, str):
            return code
        module, _, name = code.partition(":")
        try:
            function: Callable[..., Any] = getattr(import_module(module, self.home), name)
        except ImportError as error:
            raise self._unsupported(
                error.name or "", f"name that hopguard imports ({error})"
            ) from error
        return function

    def _unsupported(self, module: str, missing: str) -> ConfigurationError:
        """Blame the companion that ``module`` belongs to, if there is one."""
        package = module.replace(":", ".").partition(".")[0].replace("_", "-")
        if package in self.companions:
            return unsupported(package, self.companions[package], f"has no {missing}")
        return unsupported(self.distribution, self.tested, f"has no {missing}")


def made_by(*packages: str) -> Callable[[Any], bool]:
    """Return an ``accepts`` for objects and classes that descend from a class of ``packages``."""
    prefixes = tuple(f"{package}." for package in packages)

    def accepts(app: Any) -> bool:
        bases = (app if isinstance(app, type) else type(app)).__mro__
        return any(f"{base.__module__}.".startswith(prefixes) for base in bases)

    return accepts
