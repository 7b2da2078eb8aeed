"""Wrapping a framework's functions, and taking the wrappers off again."""

from __future__ import annotations

import inspect
import pkgutil
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex
from weakref import WeakKeyDictionary

import wrapt

from hopguard._callables.proxy import WRAPPED_ANNOTATIONS
from hopguard._callables.signatures import ABSENT, Args, Kwargs, Slot, signature_of
from hopguard.core.errors import ConfigurationError

Wrapper = Callable[..., Any]


class PatchedCall:
    """One call of a patched function, as its wrapper gets it.

    Read an argument with ``call[name]``, and call the original with `proceed`. Arguments that the
    wrapper doesn't name are passed on unchanged.
    """

    __slots__ = ("_slots", "args", "kwargs", "original")

    def __init__(
        self, original: Callable[..., Any], args: Args, kwargs: Kwargs, slots: Mapping[str, Slot]
    ) -> None:
        self.original = original
        self.args = args
        self.kwargs = kwargs
        self._slots = slots

    @property
    def instance(self) -> Any:
        """A method's ``self`` or ``cls``."""
        return self.args[0]

    def __getitem__(self, name: str) -> Any:
        """Return an argument that the patch ``reads``, however it was passed, or its default."""
        value = self._slots[name].get(self.args, self.kwargs)
        if value is ABSENT:
            # If the caller left the argument out, this raises Python's usual TypeError.
            signature_of(self.original).bind(*self.args, **self.kwargs)
            raise ConfigurationError(
                f"hopguard can't find the argument {name!r} of {self.original!r}. If your code "
                "wraps that function, put functools.wraps on the wrapper."
            )
        return value

    def get(self, name: str, default: Any = None) -> Any:
        """Like ``call[name]``, but return ``default`` if the argument can't be found.

        Use it for an optional argument, whose own default another wrapper may hide.
        """
        value = self._slots[name].get(self.args, self.kwargs)
        return default if value is ABSENT else value

    def proceed(self, /, **changes: Any) -> Any:
        """Call the original, with new values for some of its arguments."""
        args, kwargs = self.args, self.kwargs
        for name, value in changes.items():
            if name in self._slots:
                args, kwargs = self._slots[name].put(args, kwargs, value)
            else:
                kwargs = {**kwargs, name: value}
        return self.original(*args, **kwargs)


def locate(target: str) -> tuple[Any, str]:
    """Split ``"module:Class.name"`` into the owner (``None`` if it is missing) and the name."""
    module, _, path = target.partition(":")
    classes, _, name = path.rpartition(".")
    try:
        return pkgutil.resolve_name(f"{module}:{classes}"), name
    except (ImportError, AttributeError):
        return None, name


def lack(owner: Any, name: str, parameters: Iterable[str] = ()) -> str | None:
    """Name what is missing: ``owner.name`` or one of its ``parameters``. ``None`` if nothing is."""
    where = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    if not hasattr(owner, name):
        return where
    if wanted := set(parameters):
        takes = signature_of(getattr(owner, name)).parameters
        kinds = {parameter.kind for parameter in takes.values() if parameter.name != "self"}
        # A wrapper that takes only (*args, **kwargs) hides which parameters this version has.
        # `PatchedCall` checks those when it reads an argument.
        hidden = kinds == {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
        if not hidden and (gone := wanted - set(takes)):
            return f"{where}({min(gone)}=...)"
    return None


def require(package: str, owner: Any, *names: str, parameters: Iterable[str] = ()) -> None:
    """Refuse a version of ``package`` whose class, module or object lacks one of ``names``.

    Each must also take the ``parameters``, if any are given.
    """
    wanted = tuple(parameters)
    for name in names:
        if missing := lack(owner, name, wanted):
            raise ConfigurationError(
                f"This version of {package} has no {missing}, which hopguard needs. "
                "docs/frameworks.md lists the supported versions."
            )


def patch(package: str, hooks: Sequence[tuple[Any, str, Wrapper]]) -> None:
    """For each ``(owner, name, wrapper)``, send calls to ``wrapper(original, *args, **kwargs)``.

    The owner is a class or a module, and a method's ``self`` is the first of ``args``. No wrapper
    is put on twice, and none at all if `require` refuses a name.
    """
    for owner, name, _ in hooks:
        require(package, owner, name)
    for owner, name, wrapper in hooks:
        _UNDECLARED.wrap(owner, name, wrapper)


class _Replaced(NamedTuple):
    before: Any  # the original attribute, or ABSENT if the owner only inherited it
    after: Any


class Replacements:
    """The attributes that one adapter has replaced."""

    def __init__(self) -> None:
        self._made: WeakKeyDictionary[Any, dict[tuple[str, Hashable], _Replaced]]
        self._made = WeakKeyDictionary()
        self._lock = threading.RLock()

    def replace(self, owner: Any, name: str, key: Hashable, make: Callable[[Any], Any]) -> None:
        """Set the attribute to ``make(attribute)``, once for each ``key``."""
        with self._lock:
            made = self._made.setdefault(owner, {})
            if (name, key) not in made:
                after = make(inspect.getattr_static(owner, name))
                made[name, key] = _Replaced(vars(owner).get(name, ABSENT), after)
                setattr(owner, name, after)

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        self.replace(owner, name, wrapper, lambda _: wrapped(owner, name, lambda _: wrapper))

    def undo(self) -> None:
        """Restore the original attributes, except those that another library has since wrapped.

        Restoring one of those would remove that library's wrapper too.
        """
        with self._lock:
            for owner, made in list(self._made.items()):
                for (name, key), (before, after) in reversed(list(made.items())):
                    if vars(owner).get(name) is not after:
                        continue
                    del made[name, key]
                    if before is ABSENT:
                        delattr(owner, name)
                    else:
                        setattr(owner, name, before)


_UNDECLARED = Replacements()


def wrapped(owner: Any, name: str, wrapper_for: Callable[[Callable[..., Any]], Wrapper]) -> Any:
    """Return a stand-in for a function or any kind of method, which calls a wrapper made for it."""
    declared = inspect.getattr_static(owner, name)
    if type(declared) in (classmethod, staticmethod):
        return type(declared)(_PatchedFunction(declared.__func__, wrapper_for(declared.__func__)))
    # This classmethod is inside another library's proxy, which must still be called.
    if isinstance(declared, classmethod):

        def through_proxy(_: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return declared.__get__(None, cls)(*args, **kwargs)

        unbound = _PatchedFunction(declared.__func__, through_proxy)
        return classmethod(_PatchedFunction(unbound, wrapper_for(unbound)))
    function = getattr(owner, name)
    patched = _PatchedFunction(function, wrapper_for(function))
    return staticmethod(patched) if isinstance(declared, staticmethod) else patched


class _PatchedFunction(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a patched function, which sends each call to a wrapper.

    Unlike an ``async def``, it runs at the call and still passes ``iscoroutinefunction``. Unlike
    wrapt's own wrapper, it binds, copies and pickles as a function does.
    """

    __annotations__ = WRAPPED_ANNOTATIONS

    def __init__(self, original: Callable[..., Any], wrapper: Wrapper) -> None:
        super().__init__(original)
        self._self_wrapper = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_wrapper(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __copy__(self) -> _PatchedFunction:
        return self

    def __deepcopy__(self, memo: Any) -> _PatchedFunction:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.__qualname__
