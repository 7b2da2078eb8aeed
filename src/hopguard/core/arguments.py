"""A tool's arguments as conditions and approvers see them: typed, and made of JSON values.

CEL left alone fails open: ``"true" == true`` is false, NaN compares false, and a string is cut at
NUL. So anything that the tool could read otherwise than the condition does is `Undecidable`.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import math
import numbers
import os
import typing
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from typing import Any

import pydantic

from hopguard.core.conditions import Undecidable, whole_as
from hopguard.core.constraints import explain
from hopguard.core.errors import quote

_NO_FORM: Any = object()
_SEQUENCES = (list, tuple, set, frozenset, deque)
_ANY_CLASS = pydantic.ConfigDict(arbitrary_types_allowed=True)


def to_json(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert arguments to JSON types, leaving out objects that have no JSON form."""
    converted = {}
    for name, value in arguments.items():
        try:
            plain = _plain(value)
        except RecursionError:
            raise Undecidable(f"argument {quote(name)} is nested too deeply") from None
        except ValueError as error:
            raise Undecidable(f"argument {quote(name)} holds {error}") from None
        if plain is not _NO_FORM:
            converted[name] = plain
    return converted


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, (bytes, bytearray)):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        if "\0" in value:
            raise ValueError("a NUL character")
        return str.__str__(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, (numbers.Real, Decimal)):
        if not math.isfinite(value):
            raise ValueError("NaN or an infinity")
        return float(value)
    if isinstance(value, pydantic.RootModel):
        return _plain(value.root)
    if is_model(value):
        value = _fields(value)
    if isinstance(value, Mapping):
        pairs = ((str(_plain(key)), _plain(item)) for key, item in value.items())
        return {key: item for key, item in pairs if item is not _NO_FORM}
    if isinstance(value, _SEQUENCES):
        return [None if item is _NO_FORM else item for item in map(_plain, value)]
    if isinstance(value, Iterator):
        return _NO_FORM  # reading it would take it from the tool
    return _scalar(value)


def _scalar(value: Any) -> Any:
    """Convert a date, a UUID and the like."""
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    try:
        return _plain(to_jsonable_python(value))
    except PydanticSerializationError:
        return _NO_FORM


def is_model(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, pydantic.BaseModel)


def _fields(model: Any) -> dict[str, Any]:
    if isinstance(model, pydantic.BaseModel):
        return dict(iter(model))
    return {f.name: getattr(model, f.name, None) for f in dataclasses.fields(model)}


def holds_any(value: Any, test: Callable[[Any], bool]) -> bool:
    """Whether the value, or anything in its lists and mappings, passes the test."""
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if test(item):
            return True
        if isinstance(item, (Mapping, *_SEQUENCES)) and id(item) not in seen:
            seen.add(id(item))
            waiting += item.values() if isinstance(item, Mapping) else item
    return False


def validates_calls(fn: Any) -> bool:
    """Whether it is under ``pydantic.validate_call``, which leaves this attribute on it."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return hasattr(fn, "raw_function")


class Binder:
    """Binds a function's arguments to their names, and checks them against their annotations.

    If the function ``converts`` them with pydantic, the result is what pydantic makes of them.
    """

    def __init__(
        self, signature: inspect.Signature, namespace: dict[str, Any], converts: bool = False
    ) -> None:
        self._signature = signature
        self._namespace = namespace
        self._converts = converts
        self._validators: dict[str, Callable[[Any], Any]] = {}

    def __call__(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], only: Collection[str] | None = None
    ) -> dict[str, Any]:
        # Converting an iterator would take its items from the tool.
        if not self._converts or holds_any([args, kwargs], _is_stream):
            return self._bind(args, kwargs, only, self._validate)
        # Convert twice, and leave out what differs: a default such as a fresh UUID will be
        # different again when the tool runs.
        first, second = (self._bind(*self._convert(args, kwargs), only, _read) for _ in range(2))
        return dict(_common(first, second))

    def _bind(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        only: Collection[str] | None,
        read: Callable[[inspect.Parameter, Any], Any],
    ) -> dict[str, Any]:
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise Undecidable("its arguments don't fit its signature", str(error)) from None
        values: dict[str, Any] = {}
        for index, (name, parameter) in enumerate(self._signature.parameters.items()):
            if parameter.kind is parameter.VAR_KEYWORD:
                for key, value in given.get(name, {}).items():
                    values.setdefault(key, read(parameter, value))
            elif (index == 0 and name in ("self", "cls")) or not (only is None or name in only):
                continue
            elif parameter.kind is parameter.VAR_POSITIONAL:
                values[name] = [read(parameter, item) for item in given.get(name, ())]
            elif (value := given.get(name, parameter.default)) is parameter.default:
                values[name] = value
            else:
                values[name] = read(parameter, value)
        return to_json(values)

    def _validate(self, parameter: inspect.Parameter, value: Any) -> Any:
        name = parameter.name
        if name not in self._validators:
            self._validators[name] = _validator(_hint(parameter, self._namespace))
        try:
            return self._validators[name](value)
        except Undecidable:
            raise
        except Exception as error:  # the user's own validators may raise anything
            raise _misfit(parameter, error) from None

    def _convert(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        try:
            return self._twin(*args, **kwargs)
        except Exception as error:  # the user's own validators may raise anything
            raise Undecidable("pydantic refuses its arguments", explain(error)) from None

    @functools.cached_property
    def _twin(self) -> Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]:
        """A function with the same parameters, which returns what pydantic passes to it."""

        def twin(*args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
            return args, kwargs

        parameters = self._signature.parameters
        twin.__signature__ = self._signature  # type: ignore[attr-defined]
        twin.__annotations__ = {name: _hint(p, self._namespace) for name, p in parameters.items()}
        return pydantic.validate_call(config=_ANY_CLASS)(twin)


def _is_stream(value: Any) -> bool:
    return isinstance(value, Iterator)


def _read(parameter: inspect.Parameter, value: Any) -> Any:
    """Turn the iterator that pydantic makes of an Iterable into a list. The tool gets its own."""
    try:
        return list(value) if _is_stream(value) else value
    except pydantic.ValidationError as error:
        raise _misfit(parameter, error) from None


def _misfit(parameter: inspect.Parameter, error: Exception) -> Undecidable:
    name = parameter.name
    return Undecidable(f"argument {name!r} doesn't fit its annotation", explain(error, name))


def _common(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        pairs = ((key, _common(item, second.get(key, _NO_FORM))) for key, item in first.items())
        return {key: item for key, item in pairs if item is not _NO_FORM}
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return [None if item is _NO_FORM else item for item in map(_common, first, second)]
    return first if first == second else _NO_FORM


def _hint(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    try:
        holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except Exception:
        return Any  # such as a name that is imported only for type checkers


def _validator(hint: Any) -> Callable[[Any], Any]:
    if hint is Any:
        return lambda value: value
    try:
        # In a tuple, since a model on its own refuses a config.
        adapter = pydantic.TypeAdapter(tuple[hint], config=_ANY_CLASS)
        adapter.validator.title  # noqa: B018 - fails if a forward reference is unresolved
    except Exception:
        return lambda value: value  # a type that can't be checked

    def validate(value: Any) -> Any:
        try:
            (valid,) = adapter.validate_python((value,), strict=True)
        except pydantic.ValidationError as error:
            plain = _plain(value)
            if plain is _NO_FORM and error.errors()[0]["type"] == "is_instance_of":
                return value  # such as a stand-in for a connection; no condition can read it
            valid = _from_json(adapter, plain)
        return _with_defaults(value, valid)

    return validate


def _from_json(adapter: pydantic.TypeAdapter[Any], plain: Any) -> Any:
    """Validate a value as JSON. An app may pass on a model's "red" for an enum, or 50.0 for 50."""
    text = json.dumps([plain])
    try:
        adapter.validate_json(text, strict=True)
    except pydantic.ValidationError:
        adapter.validate_json(json.dumps([whole_as(int, plain)]), strict=True)
    # Strict mode only rejects "50" for 50. Lax mode picks a union's member as the tool would.
    return adapter.validate_json(text)[0]


def _with_defaults(given: Any, valid: Any) -> Any:
    """Return the value that the tool will get, with the defaults of its annotated model added."""
    if isinstance(valid, pydantic.RootModel) and not is_model(given):
        valid = valid.root
    if isinstance(valid, Iterator) and not isinstance(given, Iterator):
        valid = list(valid)  # pydantic checks an Iterable only as it is read
    if isinstance(given, Mapping) and (isinstance(valid, Mapping) or is_model(valid)):
        filled = _fields(valid) if is_model(valid) else dict(valid)
        return {**filled, **{k: _with_defaults(v, filled.get(k, v)) for k, v in given.items()}}
    ordered = (list, tuple, deque)
    if isinstance(given, ordered) and isinstance(valid, ordered) and len(given) == len(valid):
        return list(map(_with_defaults, given, valid))
    whole = type(given) is float and type(valid) is int and given == valid
    return valid if whole or isinstance(valid, Decimal) else given
