"""Records to and from plain data, for test reports and JSON files."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, TypeVar

Record = TypeVar("Record")

_field_types = functools.cache(typing.get_type_hints)


def to_plain(value: Any) -> Any:
    """Built-in containers and scalars only. Anything else becomes its repr."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: to_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(to_plain(item) for item in value)
    if isinstance(value, str):
        return "".join(value)
    return float(value) if isinstance(value, float) else repr(value)


def from_plain(kind: type[Record], data: Any) -> Record:
    """Rebuild a record. Raises TypeError where the data does not have the record's form."""
    return typing.cast(Record, _convert(kind, data))


def _convert(kind: Any, data: Any) -> Any:
    if type(data) is kind or kind is Any or (kind is float and type(data) is int):
        return data
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Records use `X | None` only.
        return None if data is None else _convert(arguments[0], data)
    if origin is Literal and data in arguments:
        return data
    if origin is tuple and isinstance(data, (list, tuple)):
        return tuple(_convert(arguments[0], item) for item in data)
    if origin is dict and isinstance(data, dict):
        return {key: _convert(arguments[1], item) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints = _field_types(kind)
        return kind(**{key: _convert(hints.get(key, Any), item) for key, item in data.items()})
    raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {data!r:.60}")
