"""Frozen dataclasses to and from the dicts and lists of JSON, checked against their annotations.

A field that would be a Python keyword ends in an underscore (`pass_`), which its key drops.
"""

import dataclasses
import math
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Literal


def to_plain(value: Any, other: Callable[[Any], Any] = lambda value: value) -> Any:
    """`other` is given whatever is neither a dataclass nor a tuple."""
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name.rstrip("_"): to_plain(getattr(value, name), other) for name in names}
    return [to_plain(item, other) for item in value] if isinstance(value, tuple) else other(value)


def from_plain(
    kind: Any, value: Any, others: Mapping[Any, Callable[[Any], Any]] | None = None
) -> Any:
    """`others` reads the types that JSON lacks. Raises `TypeError` for a value that does not fit.

    Keys that `kind` lacks are ignored, and fields that `value` lacks take their defaults.
    """
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if others and kind in others:
        return others[kind](value)
    if origin in (typing.Union, types.UnionType):
        return from_plain(type(value) if type(value) in options else options[0], value, others)
    if origin is tuple and isinstance(value, list):
        kinds = options[:1] * len(value) if options[-1] is ... else options
        return tuple(from_plain(*pair, others) for pair in zip(kinds, value, strict=True))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        known = ((name, key, hint) for name, key, hint in _fields(kind) if key in value)
        return kind(**{name: from_plain(hint, value[key], others) for name, key, hint in known})
    if type(value) is int:
        fits = kind in (int, float) and abs(value) < 1 << 63
    else:
        fits = type(value) is kind and (kind is not float or math.isfinite(value))
    if fits or (origin is Literal and value in options):
        return value
    raise TypeError(f"{value!r:.40} is not of type {getattr(kind, '__name__', kind)}")


@cache
def _fields(kind: type) -> list[tuple[str, str, Any]]:
    return [(name, name.rstrip("_"), hint) for name, hint in typing.get_type_hints(kind).items()]
