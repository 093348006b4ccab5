"""Checks of messages, derived from the annotations of their fields."""

from collections.abc import Callable, Mapping
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic_core import CoreSchema, SchemaValidator, ValidationError
from pydantic_core import core_schema as core

from kvtide.errors import BadMessage
from kvtide_service.net.wire import ARRAY_TYPES, is_message

Check = Callable[[Any], None]  # raises BadMessage

NOT_NEGATIVE = range(1 << 63)
_STRICT = core.CoreConfig(strict=True)  # a typed dict does not inherit it
_SCALARS: dict[object, CoreSchema] = {
    bool: core.bool_schema(),
    str: core.str_schema(),
    bytes: core.bytes_schema(),
    NoneType: core.none_schema(),
    float: core.float_schema(ge=0, allow_inf_nan=False),
}


class Schema:
    """Builds the check of an annotation once, so that no annotation is read while messages flow.

    `ranges` bounds the integers anywhere within a field, by message and field name. Others must not be negative.
    `relations` has a further check for a message, or for any other annotation, that runs once its types are right.
    """

    def __init__(self, ranges: Mapping[type, Mapping[str, range]], relations: Mapping[object, Check]) -> None:
        self._ranges = ranges
        self._relations = relations

    def check_of(self, hint: Any) -> Check:
        validate = SchemaValidator(self._schema(hint, NOT_NEGATIVE), _STRICT).validate_python

        def check(value: object) -> None:
            try:
                validate(value)
            except ValidationError as error:
                first = error.errors(include_url=False, include_input=False)[0]
                place = ".".join(part for part in first["loc"] if isinstance(part, str))
                raise BadMessage(f"{place!r:.200}: {first['msg'].removeprefix('Value error, ')}") from None

        return check

    def _schema(self, hint: Any, allowed: range) -> CoreSchema:
        schema = self._type_schema(hint, allowed)
        if hint in self._relations:
            return core.no_info_after_validator_function(partial(_passed, self._relations[hint]), schema)
        return schema

    def _type_schema(self, hint: Any, allowed: range) -> CoreSchema:
        origin = get_origin(hint)
        if hint is int:
            return core.int_schema(ge=allowed.start, lt=allowed.stop)
        if hint in _SCALARS:
            return _SCALARS[hint]
        if hint in ARRAY_TYPES:
            return core.no_info_plain_validator_function(partial(_array, ARRAY_TYPES[hint], allowed))
        if origin is Literal:
            return core.literal_schema(list(get_args(hint)))
        if is_message(hint):
            ranges = self._ranges.get(hint, {})
            fields = {
                name: core.typed_dict_field(self._schema(field, ranges.get(name, NOT_NEGATIVE)))
                for name, field in get_type_hints(hint).items()
            }
            schema = core.typed_dict_schema(fields, config=_STRICT)
            return core.no_info_wrap_validator_function(partial(_message, hint), schema)
        parts = [self._schema(part, allowed) for part in get_args(hint) if part is not ...]
        if origin in (Union, UnionType):
            choices = dict(zip(map(_class_name, get_args(hint)), parts, strict=True))
            return core.tagged_union_schema(choices, lambda value: type(value).__name__)
        if origin is dict:
            return core.dict_schema(*parts, fail_fast=True)
        if origin is list:
            return core.list_schema(*parts, fail_fast=True)
        if origin is tuple:
            return core.tuple_schema(parts, variadic_item_index=0 if ... in get_args(hint) else None, fail_fast=True)
        raise TypeError(f"a field that is annotated {hint!r} cannot be checked")


def _class_name(hint: Any) -> str:
    """Return the name of the class of the values that an annotation allows."""
    if get_origin(hint) is Literal:
        return type(get_args(hint)[0]).__name__
    return "ndarray" if hint in ARRAY_TYPES else str((get_origin(hint) or hint).__name__)


def _passed(check: Check, value: object) -> object:
    check(value)
    return value


def _array(dtype: type, allowed: range, values: Any) -> object:
    if type(values) is not np.ndarray or values.dtype != dtype:
        raise BadMessage(f"expected an array of {dtype.__name__}")
    for value in (values.item(values.argmin()), values.item(values.argmax())) if len(values) else ():
        if value not in allowed:
            raise BadMessage(f"{value:,} is not from {allowed[0]:,} to {allowed[-1]:,}")
    return values


def _message(kind: Any, message: Any, check_fields: Callable[[object], object]) -> object:
    if type(message) is not kind:
        raise BadMessage(f"expected {kind.__name__}, got {type(message).__name__}")
    check_fields(message._asdict())
    return message
