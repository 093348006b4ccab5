"""Checks and descriptions of messages, derived from the annotations of their fields."""

from collections.abc import Callable, Mapping
from functools import partial
from reprlib import repr as shortened
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.errors import BadMessage

Check = Callable[[Any], None]  # raises BadMessage

NOT_NEGATIVE = range(1 << 63)
ARRAY_TYPES: dict[object, type] = {Ints: np.int64, Tokens: np.uint32}


def is_message(hint: object) -> bool:
    return isinstance(hint, type) and hasattr(hint, "_fields")


def describe(hint: Any, tags: Mapping[type, int]) -> object:
    """Return what an annotation means on the wire. A message appears as its tag, so its name does not matter."""
    if is_message(hint):
        return tags[hint]
    if hint in ARRAY_TYPES:
        return ARRAY_TYPES[hint].__name__
    if get_origin(hint) is Literal:
        return get_args(hint)
    if get_args(hint):
        kind = "union" if _is_union(hint) else get_origin(hint).__name__
        return kind, [describe(part, tags) for part in get_args(hint)]
    return getattr(hint, "__name__", repr(hint))


class Schema:
    """Builds the check of an annotation once, so that no annotation is read while messages flow.

    `ranges` bounds the integers anywhere within a field, by message and field name. Others must not be negative.
    `relations` has a further check for a message, or for any other annotation, that runs once its types are right.
    """

    def __init__(self, ranges: Mapping[type, Mapping[str, range]], relations: Mapping[object, Check]) -> None:
        self._ranges = ranges
        self._relations = relations

    def check_of(self, hint: Any, allowed: range = NOT_NEGATIVE) -> Check:
        check = self._type_check(hint, allowed)
        return partial(_both, check, self._relations[hint]) if hint in self._relations else check

    def _type_check(self, hint: Any, allowed: range) -> Check:
        origin = get_origin(hint)
        parts = get_args(hint)
        if is_message(hint):
            ranges = dict.fromkeys(hint._fields, NOT_NEGATIVE) | dict(self._ranges.get(hint, {}))
            hints = get_type_hints(hint)
            fields = [self.check_of(hints[name], bounds) for name, bounds in ranges.items()]
            return partial(_message, hint, fields)
        if hint is int:
            return partial(_integer, allowed)
        if hint in (bool, str, bytes, NoneType):
            return partial(_is_a, hint)
        if hint is float:
            return _number
        if hint in ARRAY_TYPES:
            return partial(_array, ARRAY_TYPES[hint], allowed)
        if origin is Literal:
            return partial(_choice, parts)
        if _is_union(hint):
            return partial(_union, {_class_of(part): self.check_of(part, allowed) for part in parts})
        if origin is dict:
            return partial(_dict, self.check_of(parts[0], allowed), self.check_of(parts[1], allowed))
        if hint == list[bytes]:
            return _bytes_list
        if origin is list or (origin is tuple and parts[-1] is ...):
            return partial(_sequence, origin, self.check_of(parts[0], allowed))
        if origin is tuple:
            return partial(_tuple, [self.check_of(part, allowed) for part in parts])
        raise TypeError(f"a field that is annotated {hint!r} cannot be checked")


def _is_union(hint: object) -> bool:
    return get_origin(hint) in (Union, UnionType)


def _class_of(hint: Any) -> Any:
    """Return the class of the values that an annotation allows."""
    if get_origin(hint) is Literal:
        return type(get_args(hint)[0])
    return np.ndarray if hint in ARRAY_TYPES else get_origin(hint) or hint


def _both(first: Check, second: Check, value: object) -> None:
    first(value)
    second(value)


def _is_a(kind: type, value: object) -> None:
    if type(value) is not kind:
        raise BadMessage(f"expected {kind.__name__}, got {type(value).__name__}")


def _number(value: object) -> None:
    if not (isinstance(value, int | float) and 0 <= value < np.inf):
        raise BadMessage("expected a finite number that is not negative")


def _integer(allowed: range, value: Any) -> None:
    if type(value) is not int or value not in allowed:
        _is_a(int, value)
        raise BadMessage(f"{value:,} is not from {allowed[0]:,} to {allowed[-1]:,}")


def _array(dtype: type, allowed: range, values: Any) -> None:
    _is_a(np.ndarray, values)
    if values.dtype != dtype:
        raise BadMessage(f"expected an array of {dtype.__name__}, got one of {values.dtype}")
    if len(values):
        _integer(allowed, values.item(values.argmin()))
        _integer(allowed, values.item(values.argmax()))


def _choice(choices: tuple[object, ...], value: object) -> None:
    _is_a(type(choices[0]), value)
    if value not in choices:
        raise BadMessage(f"{shortened(value)} is none of {choices}")


def _union(checks: dict[type, Check], value: object) -> None:
    if type(value) not in checks:
        raise BadMessage(f"expected one of {', '.join(kind.__name__ for kind in checks)}, got {type(value).__name__}")
    checks[type(value)](value)


def _dict(check_key: Check, check_value: Check, values: Any) -> None:
    _is_a(dict, values)
    for key, value in values.items():
        check_key(key)
        check_value(value)


def _bytes_list(values: Any) -> None:
    """A message may have thousands of keys, so this makes no Python call for each."""
    _is_a(list, values)
    if set(map(type, values)) - {bytes}:
        raise BadMessage("expected a list of bytes")


def _sequence(kind: type, check: Check, values: Any) -> None:
    _is_a(kind, values)
    for value in values:
        check(value)


def _tuple(checks: list[Check], values: Any) -> None:
    _is_a(tuple, values)
    if len(values) != len(checks):
        raise BadMessage(f"expected {len(checks)} values, got {len(values)}")
    for check, value in zip(checks, values, strict=True):
        check(value)


def _message(kind: Any, checks: list[Check], message: Any) -> None:
    _is_a(kind, message)
    for name, check, value in zip(kind._fields, checks, message, strict=True):
        try:
            check(value)
        except BadMessage as error:
            raise BadMessage(f"{kind.__name__}.{name}: {error}") from None
