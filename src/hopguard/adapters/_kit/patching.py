"""Attaching to a framework: wrapping its functions, and refusing what can't be guarded."""

from __future__ import annotations

import inspect
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, SupportsIndex, TypeVar
from weakref import WeakKeyDictionary

import wrapt

from hopguard._api.guard import Guard
from hopguard.core.errors import ConfigurationError
from hopguard.telemetry._failures import logger

T = TypeVar("T")
Wrapper = Callable[..., Any]

_patched: WeakKeyDictionary[Any, set[tuple[str, Wrapper]]] = WeakKeyDictionary()
_lock = threading.Lock()


def require(package: str, owner: Any, *names: str, parameters: Iterable[str] = ()) -> None:
    """Refuse a version of ``package`` whose class, module or object lacks one of ``names``.

    Each must also take the ``parameters``, if any are given.
    """
    wanted = set(parameters)
    for name in names:
        if not hasattr(owner, name):
            lack = name
        elif wanted and (gone := wanted - set(inspect.signature(getattr(owner, name)).parameters)):
            lack = f"{name}({min(gone)}=...)"
        else:
            continue
        raise ConfigurationError(
            f"This version of {package} has no {getattr(owner, '__name__', type(owner).__name__)}."
            f"{lack}, which hopguard needs. docs/frameworks.md lists the supported versions."
        )


def patch(package: str, hooks: Sequence[tuple[Any, str, Wrapper]]) -> None:
    """For each ``(owner, name, wrapper)``, send calls to ``wrapper(original, *args, **kwargs)``.

    The owner is a class or a module, and a method's ``self`` is the first of ``args``. No wrapper
    is put on twice, and none at all if `require` refuses a name.
    """
    for owner, name, _ in hooks:
        require(package, owner, name)
    with _lock:
        for owner, name, wrapper in hooks:
            done = _patched.setdefault(owner, set())
            if (name, wrapper) not in done:
                setattr(owner, name, _wrapped(owner, name, wrapper))
                done.add((name, wrapper))


def _wrapped(owner: Any, name: str, wrapper: Wrapper) -> Any:
    declared = inspect.getattr_static(owner, name)
    if type(declared) in (classmethod, staticmethod):
        return type(declared)(_Patched(declared.__func__, wrapper))
    return _Patched(getattr(owner, name), wrapper)


class _Patched(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Unlike an ``async def``, it runs at the call and still passes ``iscoroutinefunction``.

    Unlike wrapt's own wrapper, it binds, copies and pickles as a function does.
    """

    def __init__(self, original: Callable[..., Any], wrapper: Wrapper) -> None:
        super().__init__(original)
        self._self_wrapper = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_wrapper(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __copy__(self) -> _Patched:
        return self

    def __deepcopy__(self, memo: Any) -> _Patched:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.__qualname__


def require_same_guard(what: str, known: Guard | None, guard: Guard) -> None:
    """Refuse to put ``what`` under ``guard`` if it is ``known`` to be under another."""
    if known is not None and known is not guard:
        raise ConfigurationError(
            f"{what} is already under the guard {known.name!r}, and takes only one guard. Give it, "
            "and all that runs with it, the same guard."
        )


def cannot_guard(guard: Guard, reason: str) -> None:
    """Report work that no hook would see. Raises ``ConfigurationError``, or warns if observing."""
    if guard.mode == "enforce":
        raise ConfigurationError(reason)
    logger.warning("Guard %r only observes, so this runs unguarded: %s", guard.name, reason)


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set ``variable`` for a block, which may be in a coroutine or generator that is dropped."""
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # collected in another context, where it was never set
            variable.reset(token)
