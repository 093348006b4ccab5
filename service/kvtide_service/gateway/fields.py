"""Checking a request's body against a model of its fields."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from kvtide_service.gateway.errors import bad_field

Fields = TypeVar("Fields", bound=BaseModel)
Item = TypeVar("Item")
# A list whose check ends at the first bad item. An error for each would take hundreds of times the body's size.
Items = Annotated[list[Item], Field(fail_fast=True)]


def parse(model: type[Fields], body: Mapping[str, Any]) -> Fields:
    """Return the body's fields, or raise a 400 that names the first bad one. A null counts as left out."""
    try:
        return model.model_validate({name: value for name, value in body.items() if value is not None})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).removeprefix(".")
    raise bad_field(name, f"{name}: {first['msg']}.")
