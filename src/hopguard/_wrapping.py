"""The proxy that stands for a decorated callable.

A proxy, unlike an ``async def`` wrapper, runs code at the call itself and still passes
``inspect.iscoroutinefunction``.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any, Protocol, SupportsIndex

import wrapt

from hopguard._signatures import Args, Kwargs, kind_of
from hopguard.core.errors import ConfigurationError

# Frameworks run such an object through methods of its own, which would go round the guard.
_FRAMEWORK_TOOL = ("args_schema", "params_json_schema", "input_model", "function_schema")


class Site(Protocol):
    """One decorated callable."""

    fn: Callable[..., Any]
    visible: inspect.Signature | None  # its signature, if callers are to see another

    def invoke(self, args: Args, kwargs: Kwargs) -> Any: ...


class Guarded(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __iter__ = None  # wrapt 1 makes every proxy look iterable, and frameworks flatten tool lists

    def __init__(self, site: Site) -> None:
        super().__init__(site.fn, _calls(site))
        self._self_site = site

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_site.invoke(args, kwargs)  # quicker than wrapt's own way there

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        # A real method, whose __func__ is guarded too, and whose `self` is just an argument.
        if instance is None or not inspect.isfunction(self):
            return self
        return types.MethodType(self, instance)

    # wrapt refuses these. Like a function, the proxy is its own copy and pickles by name.
    def __copy__(self) -> Guarded:
        return self

    def __deepcopy__(self, memo: Any) -> Guarded:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return getattr(self, "__qualname__", None) or super().__reduce_ex__(protocol)


class _Reshaped(Guarded):
    """Hides a parameter, and lets an object's ``__call__`` show whether it is async."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("__signature__", "__annotations__", "__call__"):
            site = self._self_site
            if name == "__call__":
                if not inspect.isfunction(self):
                    return wrapt.FunctionWrapper(getattr(site.fn, name), _calls(site))
            elif site.visible is not None:
                return site.visible if name == "__signature__" else _annotations(site.visible)
        return super().__getattribute__(name)


def _calls(site: Site) -> Callable[..., Any]:
    return lambda wrapped, instance, args, kwargs: site.invoke(args, kwargs)


def _annotations(signature: inspect.Signature) -> dict[str, Any]:
    every = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    every["return"] = signature.return_annotation
    return {name: value for name, value in every.items() if value is not signature.empty}


def site_of(fn: Any) -> Any:
    return fn._self_site if issubclass(type(fn), Guarded) else None


def wrap(fn: Any, make_site: Callable[[Any, Any], Site]) -> Any:
    """Guard ``fn``. ``make_site`` gets the function, and the object that it is bound to if any."""
    if isinstance(fn, (classmethod, staticmethod)):
        return type(fn)(wrap(fn.__func__, make_site))
    if type(fn) is types.MethodType and inspect.isfunction(fn.__func__):
        return types.MethodType(_proxy(make_site(fn.__func__, fn.__self__)), fn.__self__)
    if isinstance(fn, str):
        raise ConfigurationError(f"Give the name as a keyword: name={fn!r}.")
    if not callable(fn) or any(hasattr(fn, mark) for mark in _FRAMEWORK_TOOL):
        raise ConfigurationError(
            f"A {type(fn).__name__} can't be guarded, only a function or a plain callable. Put the "
            "guard's decorator below the framework's, or use hopguard.instrument."
        )
    return _proxy(make_site(fn, None))


def _proxy(site: Site) -> Guarded:
    plain = inspect.isfunction(site.fn) or kind_of(site.fn) == "plain"
    return Guarded(site) if plain and site.visible is None else _Reshaped(site)
