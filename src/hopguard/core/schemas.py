"""A framework tool's raw arguments, read through its JSON Schema.

Frameworks convert after their hooks have run: a model's ``"true"`` reaches the tool as ``True``,
a field that was left out gets its default, and an unknown one is dropped. Others pass on what was
sent. So the arguments are read both ways, and as each member of a union that could be chosen.
"""

from __future__ import annotations

import datetime
import json
import operator
import pathlib
import uuid
from collections.abc import Callable, Mapping
from enum import Flag, auto
from functools import cache
from typing import Any

import pydantic

from hopguard.core.arguments import holds_any, is_model, to_json
from hopguard.core.conditions import Undecidable
from hopguard.core.errors import quote
from hopguard.core.readings import OneOf, Readings, one_of

_VALIDATED = "x-validated-by-pydantic"
_TYPES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_CONVERTED = {"integer": int, "number": float, "boolean": bool}
_FORMATS = {
    "date": datetime.date,
    "date-time": datetime.datetime,
    "path": pathlib.PurePath,
    "uuid": uuid.UUID,
}
_BOUNDS: dict[str, Callable[[Any, Any], Any]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    **dict.fromkeys(("minLength", "minItems", "minProperties"), operator.ge),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), operator.le),
}
_UNCHECKED = {"pattern", "format", "multipleOf", "propertyNames", "patternProperties", "not"}
# Before 2.8, pydantic took the first member that fitted, and not the one with the most fields.
_PREFERS_MOST_FIELDS = not pydantic.VERSION.startswith("2.7.")


class _Fit(Flag):
    """How a value fits a schema, at any depth. This decides between the members of a union."""

    EXACT = 0
    REFUSED = auto()  # its types fit, but a tag, a bound or a required field doesn't
    UNSURE = auto()  # the schema asks for something that isn't checked here
    CONVERTED = auto()
    FIELDS = auto()  # an object has declared fields
    UNKNOWN_FIELD = auto()  # such an object was sent an undeclared field, which it ignores
    MAPPING = auto()  # an object takes any key


class _Mismatch(Exception):
    argument: str | None = None


def validated(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Mark the schema of a tool that gets its arguments from pydantic, so ``"50"`` becomes 50."""
    return {**schema, _VALIDATED: True}


def from_schema(arguments: Any, schema: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return ``arguments`` (a mapping or its JSON) as JSON values, with defaults applied."""
    schema = schema or {}
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments or "{}")
        if not isinstance(arguments, Mapping):
            raise _Mismatch
        sent = to_json(arguments)
        # An argument that the framework has already made into a model is what the tool gets.
        if built := {name: True for name, value in arguments.items() if holds_any(value, is_model)}:
            schema = {**schema, "properties": {**(schema.get("properties") or {}), **built}}
        ways = [True] if schema.get(_VALIDATED) else [False, True]
        return Readings(sent, one_of(_Fitter(schema, way).fit(sent, schema) for way in ways))
    except (ValueError, RecursionError):
        raise Undecidable("its arguments are not JSON") from None
    except _Mismatch as error:
        if error.argument is None:
            raise Undecidable("its arguments are not a JSON object") from None
        raise Undecidable(f"argument {quote(error.argument)} has the wrong type") from None


class _Fitter:
    """Reads a value as pydantic would if ``converts``, and otherwise only adds defaults."""

    def __init__(self, root: Mapping[str, Any], converts: bool) -> None:
        self._root = root
        self._converts = converts
        self.how = _Fit.EXACT

    def fit(self, value: Any, schema: Any) -> Any:
        if not isinstance(schema, Mapping) or not schema:
            return value
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = self._root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            value = self.fit(value, target)
        parts = schema.get("allOf") or ()
        for part in parts:
            # With several parts, drop no field: one that this part doesn't know may be another's.
            shared = len(parts) > 1 and isinstance(part, Mapping)
            value = self.fit(value, {"additionalProperties": True, **part} if shared else part)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            value = _each(value, lambda one: self._fit_any(one, options))
        return _each(value, lambda one: self._fit_own(one, schema))

    def _fit_own(self, value: Any, schema: Mapping[str, Any]) -> Any:
        value = self._fit_type(value, schema)
        self._check(value, schema)
        if isinstance(value, dict) and schema.keys() & {"type", "properties"}:
            return self._fit_object(value, schema)
        if isinstance(value, list):
            leading = schema.get("prefixItems") or ()
            value = [
                self.fit(item, leading[index] if index < len(leading) else schema.get("items"))
                for index, item in enumerate(value)
            ]
            if self._converts and schema.get("uniqueItems"):
                return list({repr(item): item for item in value}.values())
        return value

    def _fit_type(self, value: Any, schema: Mapping[str, Any]) -> Any:
        wanted = schema.get("type")
        if not wanted or (value is None and schema.get("nullable")):
            return value
        names = [name.lower() for name in ([wanted] if isinstance(wanted, str) else wanted)]
        kinds: list[type] = [_CONVERTED[name] for name in names if name in _CONVERTED]
        if not set(names).isdisjoint(_TYPES[type(value)]):
            kind = _FORMATS.get(schema.get("format", "")) if isinstance(value, str) else None
            return _convert(value, [kind], value) if kind and self._converts else value
        self.how |= _Fit.CONVERTED
        if isinstance(value, float) and value.is_integer() and int in kinds:
            return int(value)
        if self._converts and (converted := _convert(value, kinds, None)) is not None:
            return converted
        raise _Mismatch

    def _check(self, value: Any, schema: Mapping[str, Any]) -> None:
        if value != schema.get("const", value) or value not in (schema.get("enum") or [value]):
            self.how |= _Fit.REFUSED
        size = len(value) if isinstance(value, (str, list, dict)) else value
        for keyword in schema.keys() & _BOUNDS.keys():
            comparable = {type(size), type(schema[keyword])} <= {int, float}
            if comparable and not _BOUNDS[keyword](size, schema[keyword]):
                self.how |= _Fit.REFUSED
        if schema.keys() & _UNCHECKED:
            self.how |= _Fit.UNSURE

    def _fit_object(self, value: dict[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
        properties = schema.get("properties") or {}
        others = schema.get("additionalProperties")
        closed = "properties" in schema and others in (None, False)
        self.how |= _Fit.FIELDS if closed else _Fit.MAPPING
        fitted = {
            name: part["default"]
            for name, part in properties.items()
            if isinstance(part, Mapping) and "default" in part
        }
        for name in set(schema.get("required") or ()) - value.keys() - fitted.keys():
            # OpenAI's strict schemas require every field, and hide a default of None or a factory.
            hidden = others is False and _may_hide_default(properties.get(name))
            self.how |= _Fit.UNSURE if hidden else _Fit.REFUSED
        for name, item in value.items():
            if name in fitted and item is None and fitted[name] is None:
                continue
            if closed and name not in properties:
                self.how |= _Fit.UNKNOWN_FIELD
                if self._converts and ("title" in schema or _VALIDATED in self._root):
                    continue  # pydantic gives each of its classes a title
            try:
                fitted[name] = self.fit(item, properties.get(name, others))
            except _Mismatch as error:
                error.argument = name
                raise
        return fitted

    def _fit_any(self, value: Any, options: list[Any]) -> Any:
        members = []
        for option in options:
            fitter = _Fitter(self._root, self._converts)
            try:
                members.append((fitter.fit(value, option), fitter.how))
            except _Mismatch:
                continue
        if not members:
            raise _Mismatch
        members = [member for member in members if _Fit.REFUSED not in member[1]] or members
        chosen = []
        for index, (fitted, how) in enumerate(members):
            beaten = (_beats(rival, how, at < index) for at, (_, rival) in enumerate(members))
            # A Decimal's schema is that of `float | str`, so "1.5" may well become a number.
            decimal = isinstance(value, str) and isinstance(fitted, float)
            if decimal or not any(beaten):
                chosen.append(fitted)
                self.how |= how
        return one_of(chosen)


def _beats(one: _Fit, other: _Fit, comes_first: bool) -> bool:
    """Whether pydantic is sure to prefer one member of a union to another."""
    if one is _Fit.FIELDS:
        return _Fit.UNKNOWN_FIELD in other and (comes_first or _PREFERS_MOST_FIELDS)
    return one is _Fit.EXACT and _Fit.CONVERTED in other


def _may_hide_default(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    parts = schema.get("anyOf") or [schema]
    return any(isinstance(p, Mapping) and p.get("type") in ("null", "array") for p in parts)


def _each(value: Any, fit: Callable[[Any], Any]) -> Any:
    return one_of(map(fit, value.options)) if isinstance(value, OneOf) else fit(value)


def _convert(value: Any, kinds: list[type], otherwise: Any) -> Any:
    for kind in kinds:
        try:
            return to_json({"value": _adapter(kind).validate_python(value)})["value"]
        except (pydantic.ValidationError, Undecidable):  # Undecidable is for "nan"
            continue
    return otherwise


@cache
def _adapter(kind: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)
