"""Checking a request's body against a model of its fields."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kvtide_service.gateway.errors import bad_field

Fields = TypeVar("Fields", bound=BaseModel)


def parse(model: type[Fields], body: Mapping[str, Any]) -> Fields:
    """Return the body's fields, or raise a 400 that names the first bad one. A null counts as left out."""
    try:
        return model.model_validate({name: value for name, value in body.items() if value is not None})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).removeprefix(".")
    raise bad_field(name, f"{name}: {first['msg']}.")
