"""Reading the files that settings name. They may hold secrets, so no message quotes them."""

from pathlib import Path
from typing import Any

import yaml

from kvtide.errors import InputError

MAX_FILE_BYTES = 1 << 20


def read_file(file: Path | str) -> bytes:
    try:
        with Path(file).expanduser().open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{file} is larger than {MAX_FILE_BYTES:,} bytes, which is the limit.")
    return data


def read_yaml(file: Path, loader: type[yaml.SafeLoader | yaml.BaseLoader] = yaml.SafeLoader) -> Any:
    class UniqueKeys(loader):  # type: ignore[valid-type, misc]
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            lines: dict[str, int] = {}
            for key, _ in node.value:
                if (name := str(key.value)) in lines:
                    raise InputError(f"line {key.start_mark.line + 1} of {file} repeats the key of line {lines[name]}.")
                lines[name] = key.start_mark.line + 1
            return super().construct_mapping(node, deep)

    data = read_file(file)
    try:
        return yaml.load(data, UniqueKeys)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        advice = "Check the indentation, tabs and quotes"
        if "\N{NO-BREAK SPACE}".encode() in data:
            advice = "It has no-break spaces, as text from a web page often does. Replace them with plain spaces"
        raise InputError(f"{file} is not YAML{where}. {advice}.") from None
    except yaml.YAMLError:
        raise InputError(f"{file} is not YAML: it should be text, in UTF-8.") from None
