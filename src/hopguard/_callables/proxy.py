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

from hopguard._callables.signatures import Args, Kwargs, kind_of
from hopguard.core.errors import ConfigurationError

# Attributes that mark a framework's tool object. The framework runs such a tool through the
# object's own methods, which would bypass the guard.
_FRAMEWORK_TOOL = ("args_schema", "params_json_schema", "input_model", "function_schema")


class _Guarding(Protocol):
    def cannot_guard(self, reason: str) -> None: ...


class DecoratedCallable(Protocol):
    """One decorated callable."""

    fn: Callable[..., Any]
    visible: inspect.Signature | None  # the signature to show callers, if it differs from fn's

    @property
    def config(self) -> _Guarding: ...

    def invoke(self, args: Args, kwargs: Kwargs) -> Any: ...


# Each proxy class sets `__annotations__` to this property. Otherwise, reading the class's
# `__annotations__` gives it an empty dict, which then hides the wrapped function's annotations.
# From Python 3.12, a check against any protocol reads them.
WRAPPED_ANNOTATIONS: Any = property(
    lambda proxy: proxy.__wrapped__.__annotations__,
    lambda proxy, value: setattr(proxy.__wrapped__, "__annotations__", value),
)


class GuardedProxy(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __annotations__ = WRAPPED_ANNOTATIONS
    __iter__ = None  # wrapt 1 makes every proxy look iterable, and frameworks flatten tool lists

    def __init__(self, decorated: DecoratedCallable) -> None:
        super().__init__(decorated.fn, _calls(decorated))
        self._self_decorated = decorated

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_decorated.invoke(args, kwargs)  # faster than going through wrapt

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        # Bind as a real method, so `__func__` is guarded too and `self` is an ordinary argument.
        if instance is None or not inspect.isfunction(self):
            return self
        return types.MethodType(self, instance)

    # wrapt's proxies can't be copied or pickled. Like a function, this proxy is its own copy and
    # pickles by name.
    def __copy__(self) -> GuardedProxy:
        return self

    def __deepcopy__(self, memo: Any) -> GuardedProxy:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return getattr(self, "__qualname__", None) or super().__reduce_ex__(protocol)

    @property
    def __closure__(self) -> _Cells:
        cells = _Cells(self.__wrapped__.__closure__ or ())
        cells.decorated = self._self_decorated
        return cells


class _Cells(tuple[Any, ...]):
    """A proxy's ``__closure__``, which reports that a pickled copy would have no guard.

    cloudpickle treats a proxy as the function that it wraps, and copies that function's parts. It
    calls no hook on the proxy first, so pickling the closure is the only chance to object.
    """

    decorated: DecoratedCallable

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.decorated.config.cannot_guard(
            f"A pickled copy of {self.decorated.fn.__name__!r} would have no guard. Define it at "
            "the top of a module that the other process can import, or run it in a thread."
        )
        return tuple, (tuple(self),)


class _ReshapedProxy(GuardedProxy):
    """A proxy that can hide a parameter, and whose ``__call__`` shows if an object is async."""

    __annotations__ = WRAPPED_ANNOTATIONS

    def __getattribute__(self, name: str) -> Any:
        if name in ("__signature__", "__annotations__", "__call__"):
            decorated = self._self_decorated
            if name == "__call__":
                if not inspect.isfunction(self):
                    return wrapt.FunctionWrapper(getattr(decorated.fn, name), _calls(decorated))
            elif decorated.visible is not None:
                return (
                    decorated.visible
                    if name == "__signature__"
                    else _annotations(decorated.visible)
                )
        return super().__getattribute__(name)


def _calls(decorated: DecoratedCallable) -> Callable[..., Any]:
    return lambda wrapped, instance, args, kwargs: decorated.invoke(args, kwargs)


def _annotations(signature: inspect.Signature) -> dict[str, Any]:
    every = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    every["return"] = signature.return_annotation
    return {name: value for name, value in every.items() if value is not signature.empty}


def decorated_of(fn: Any) -> Any:
    return fn._self_decorated if issubclass(type(fn), GuardedProxy) else None


def wrap(fn: Any, decorate: Callable[[Any, Any], DecoratedCallable]) -> Any:
    """Guard ``fn``. ``decorate`` gets the function, and the object that it is bound to if any."""
    if isinstance(fn, (classmethod, staticmethod)):
        return type(fn)(wrap(fn.__func__, decorate))
    if type(fn) is types.MethodType and inspect.isfunction(fn.__func__):
        return types.MethodType(_proxy(decorate(fn.__func__, fn.__self__)), fn.__self__)
    if isinstance(fn, str):
        raise ConfigurationError(f"Give the name as a keyword: name={fn!r}.")
    if not callable(fn) or any(hasattr(fn, mark) for mark in _FRAMEWORK_TOOL):
        raise ConfigurationError(
            f"A {type(fn).__name__} can't be guarded, only a function or a plain callable. Put the "
            "guard's decorator below the framework's, or use hopguard.instrument."
        )
    return _proxy(decorate(fn, None))


def _proxy(decorated: DecoratedCallable) -> GuardedProxy:
    plain = inspect.isfunction(decorated.fn) or kind_of(decorated.fn) == "plain"
    return (
        GuardedProxy(decorated)
        if plain and decorated.visible is None
        else _ReshapedProxy(decorated)
    )
