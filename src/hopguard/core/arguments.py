"""A tool's arguments as conditions and approvers see them: typed, and made of JSON values.

CEL left alone fails open: ``"true" == true`` is false, NaN compares false, and a string is cut at
NUL. So anything that the tool could read otherwise than the condition does is `Undecidable`.
"""

from __future__ import annotations

import dataclasses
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

from hopguard.core.conditions import Undecidable
from hopguard.core.errors import quote

_NO_FORM: Any = object()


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
    if isinstance(value, pydantic.BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        pairs = ((str(_plain(key)), _plain(item)) for key, item in value.items())
        return {key: item for key, item in pairs if item is not _NO_FORM}
    if isinstance(value, (list, tuple, set, frozenset, deque)):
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


class Binder:
    """Binds a function's arguments to their names, and checks them against their annotations."""

    def __init__(self, signature: inspect.Signature, namespace: dict[str, Any]) -> None:
        self._signature = signature
        self._namespace = namespace
        self._validators: dict[str, Callable[[Any], Any]] = {}

    def __call__(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], only: Collection[str] | None = None
    ) -> dict[str, Any]:
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise Undecidable("its arguments don't fit its signature", str(error)) from None
        values: dict[str, Any] = {}
        for index, (name, parameter) in enumerate(self._signature.parameters.items()):
            if parameter.kind is parameter.VAR_KEYWORD:
                for key, value in given.get(name, {}).items():
                    values.setdefault(key, self._validate(parameter, value))
            elif (index == 0 and name in ("self", "cls")) or not (only is None or name in only):
                continue
            elif parameter.kind is parameter.VAR_POSITIONAL:
                values[name] = [self._validate(parameter, item) for item in given.get(name, ())]
            elif (value := given.get(name, parameter.default)) is parameter.default:
                values[name] = value
            else:
                values[name] = self._validate(parameter, value)
        return to_json(values)

    def _validate(self, parameter: inspect.Parameter, value: Any) -> Any:
        name = parameter.name
        if name not in self._validators:
            self._validators[name] = _validator(parameter.annotation, self._namespace)
        try:
            return self._validators[name](value)
        except Undecidable:
            raise
        except Exception as error:  # the user's own validators may raise anything
            raise Undecidable(f"argument {name!r} doesn't fit its annotation", str(error)) from None


def _validator(annotation: Any, namespace: dict[str, Any]) -> Callable[[Any], Any]:
    if annotation is inspect.Parameter.empty:
        return lambda value: value
    try:
        holder = SimpleNamespace(__annotations__={"value": annotation})
        hint = typing.get_type_hints(holder, namespace, include_extras=True)["value"]
        # In a tuple, since a model on its own refuses a config.
        adapter = pydantic.TypeAdapter(tuple[hint], config={"arbitrary_types_allowed": True})  # type: ignore[valid-type]
        adapter.validator.title  # noqa: B018 - fails if a forward reference is unresolved
    except Exception:
        # A name that is imported only for type checkers, or a type that can't be checked.
        return lambda value: value

    def validate(value: Any) -> Any:
        try:
            (valid,) = adapter.validate_python((value,), strict=True)
        except pydantic.ValidationError as error:
            plain = _plain(value)
            if plain is _NO_FORM and error.errors()[0]["type"] == "is_instance_of":
                return value  # such as a stand-in for a connection; no condition can read it
            # A loop that passes the model's JSON straight on gives "red" for an enum.
            (valid,) = adapter.validate_json(json.dumps([plain]), strict=True)
        if isinstance(valid, Iterator) and not isinstance(value, Iterator):
            valid = list(valid)  # pydantic checks an Iterable only as it is read
        return _with_defaults(value, valid)

    return validate


def _with_defaults(given: Any, valid: Any) -> Any:
    """Return what the tool will get, and the defaults of any model that it is annotated with."""
    if isinstance(given, dict) and isinstance(valid, (dict, pydantic.BaseModel)):
        filled = dict(valid)
        return {**filled, **{k: _with_defaults(v, filled.get(k, v)) for k, v in given.items()}}
    if isinstance(given, list) and isinstance(valid, list) and len(given) == len(valid):
        return list(map(_with_defaults, given, valid))
    return valid if isinstance(valid, Decimal) else given
