"""Sizes, counts and lists in settings. A value that most likely means something else is refused."""

import re
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, ByteSize, GetCoreSchemaHandler, PositiveInt
from pydantic_core import core_schema
from pydantic_settings import NoDecode

A_SIZE = "a size, such as 40GiB, 40GB, 40Gi or 40000000000"
LEAST_BARE_BYTES = 1_000_000  # a smaller number with no unit was meant as gigabytes or megabytes

_NUMBER = r"\d*\.?\d+"
_GROUPED_DIGITS = re.compile(r"\d{1,3}([.,' ]\d{3})+")
_TWO_GROUPS = re.compile(r"(?<!\d)(\d{1,3})(?=[, ](\d{3})(?!\d))")


class Size(ByteSize):
    """Also takes Kubernetes' `40Gi`, and nothing after the unit."""

    byte_sizes = ByteSize.byte_sizes | {
        unit[:2]: size for unit, size in ByteSize.byte_sizes.items() if unit.endswith("ib")
    }
    byte_string_pattern = rf"^\s*({_NUMBER})\s*([A-Za-z]+)?\s*$"
    byte_string_re = re.compile(byte_string_pattern)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[Any], handler: GetCoreSchemaHandler) -> Any:
        schema = super().__get_pydantic_core_schema__(source, handler)
        return core_schema.no_info_before_validator_function(_with_unit, schema)


def _with_unit(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"it should be {A_SIZE}")
    text = str(value).strip()
    if not isinstance(value, Size) and re.fullmatch(_NUMBER, text) and 0 < float(text) < LEAST_BARE_BYTES:
        raise ValueError(f"with no unit that is {text} bytes. Add the unit, as in {text}GiB or {text}MiB")
    return value


def check_count(value: object) -> None:
    """Refuse 8.000, which would be read as 8, and the other ways of grouping digits."""
    if isinstance(value, str) and _GROUPED_DIGITS.fullmatch(value.strip()):
        raise ValueError("it should be a whole number with no thousands separator")


def _windows(value: object) -> object:
    if isinstance(value, str):
        if not value.startswith("["):
            _check_separate(value)
        value = value.replace(",", " ").strip("[]").split()
    elif isinstance(value, int):
        value = [value]
    for window in value if isinstance(value, list) else []:
        check_count(window)
        if isinstance(window, bool):
            raise ValueError("it should be a list of numbers")
        if re.fullmatch(r"0\d\d", str(window)):
            raise ValueError(f"{window} seems to follow a thousands separator. Write each window as plain digits")
    return value


def _check_separate(text: str) -> None:
    """Refuse neighbours that could be one number, as 32,768 and 2,500 could. Only round pairs like 128,256 pass."""
    for first, second in _TWO_GROUPS.findall(text):
        if int(first) % 16 or int(second) % 16 or int(first + second) % 1024 == 0:
            raise ValueError(
                f"{first},{second} looks like one number with a thousands separator. "
                f"Write {first}{second} for one window, or put a comma and a space between two"
            )


Windows = Annotated[tuple[PositiveInt, ...] | None, NoDecode, BeforeValidator(_windows)]


class NumbersAsWritten(yaml.SafeLoader):
    """Leaves as text the numbers that YAML would change: it reads 0100 as 64, 1:30 as 90, and 8.000 as 8."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_number = node.tag in ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
        if is_number and (re.match(r"0\d|.*:", node.value) or _GROUPED_DIGITS.fullmatch(node.value)):
            return node.value
        return super().construct_object(node, deep)
