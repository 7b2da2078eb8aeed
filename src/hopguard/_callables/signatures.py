"""What the decorators need to know of a callable: its kind, name and parameters."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

from hopguard.core.errors import ConfigurationError
from hopguard.core.formats.base import field
from hopguard.core.records import HandoffPackage

Kind = Literal["plain", "coroutine", "generator", "async_generator"]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
ABSENT: Any = inspect.Parameter.empty
_PROMPTS = ("prompt", "task", "messages")
_PACKAGE = re.compile(
    r"""['"]?(?:(?:\w+\.)?(?:Optional|Annotated)\[|None *\| *)?['"]?(?:\w+\.)*HandoffPackage\b"""
)


def _unbound(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def code_of(fn: Any) -> Any:
    fn = _unbound(fn)
    return fn if inspect.isroutine(fn) or inspect.iscoroutinefunction(fn) else fn.__class__.__call__


def kind_of(fn: Callable[..., Any]) -> Kind:
    code = code_of(fn)
    if inspect.iscoroutinefunction(code):
        return "coroutine"
    if inspect.isasyncgenfunction(code):
        return "async_generator"
    return "generator" if inspect.isgeneratorfunction(code) else "plain"


def name_of(fn: Any) -> str:
    inner = _unbound(fn)
    name = getattr(fn, "__name__", None) or getattr(inner, "__name__", inner.__class__.__name__)
    if name == "<lambda>":
        raise ConfigurationError("A lambda has no name of its own. Give it one with name=.")
    return str(name)


def doc_of(fn: Any) -> str | None:
    return inspect.getdoc(_unbound(fn))


def namespace_of(fn: Any) -> dict[str, Any]:
    """Return the globals in which the annotations of ``fn`` are resolved."""
    return getattr(inspect.unwrap(code_of(fn)), "__globals__", {})


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        if sys.version_info >= (3, 14):  # an annotation may name what isn't defined yet
            from annotationlib import Format

            return inspect.signature(fn, annotation_format=Format.FORWARDREF)
        return inspect.signature(fn)
    except ValueError:  # some built-ins have none
        return inspect.signature(lambda *args, **kwargs: None)


def wants_package(annotation: Any, namespace: dict[str, Any]) -> bool:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        # Not evaluated: the name may be imported for type checkers only.
        return bool(_PACKAGE.match(annotation)) or namespace.get(annotation) is HandoffPackage
    if typing.get_origin(annotation) in (typing.Union, types.UnionType, typing.Annotated):
        return any(wants_package(part, namespace) for part in typing.get_args(annotation))
    return annotation is HandoffPackage


class Slot:
    """Reads and replaces one argument of a call, without the cost of binding them all."""

    def __init__(self, signature: inspect.Signature, name: str, option: str) -> None:
        self.name = name
        self._index: int | None = None
        self._default = ABSENT
        parameter = signature.parameters.get(name)
        if parameter is None or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            spread = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
            if parameter is not None or not spread:
                raise ConfigurationError(
                    f"{option}={name!r} is not one of the function's named parameters: "
                    f"{', '.join(signature.parameters) or 'it has none'}."
                )
            return
        if parameter.kind is not parameter.KEYWORD_ONLY:
            self._index = list(signature.parameters).index(name)
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            self._default = parameter.default

    def get(self, args: Args, kwargs: Kwargs) -> Any:
        if self._index is not None and self._index < len(args):
            return args[self._index]
        return kwargs.get(self.name, self._default)

    def put(self, args: Args, kwargs: Kwargs, value: Any) -> tuple[Args, Kwargs]:
        if (index := self._index) is not None and index < len(args):
            return (*args[:index], value, *args[index + 1 :]), kwargs
        return args, {**kwargs, self.name: value}


class DottedArgument:
    """Reads a value such as ``"thread.id"`` from the arguments of a call."""

    def __init__(self, slot: Slot | None, path: str) -> None:
        """With no ``slot``, the path starts at the object that is called."""
        self.path = path
        self._slot = slot
        self._fields = path.split(".")[1:]

    def get(self, called: Any, args: Args, kwargs: Kwargs) -> tuple[Any, str]:
        """Return the value or ``ABSENT``, and a phrase that names the last object looked in."""
        value = called if self._slot is None else self._slot.get(args, kwargs)
        holder = "this call"
        for name in self._fields:
            holder, value = f"its {type(value).__name__}", field(value, name)
        return ABSENT if self._fields and value is None else value, holder


def prompt_slot(signature: inspect.Signature, prompt: str | None) -> Slot | None:
    if prompt is None:
        parameters = signature.parameters.values()
        named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        prompt = next((name for name in _PROMPTS if name in named), None)
    return None if prompt is None else Slot(signature, prompt, "prompt")
