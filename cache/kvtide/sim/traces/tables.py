"""Traces in CSV: Azure's, BurstGPT's and Vidur's, told apart by their headers."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kvtide.errors import InputError
from kvtide.sim.traces.rows import AZURE, BURSTGPT, MOONCAKE, VIDUR, TraceFormat, TraceRow, blocks_of, open_text
from kvtide.sim.traces.times import parse_time

MAX_CELL_CHARS = 1 << 24  # a long prompt's block ids are more than csv's own limit


class _Columns(NamedTuple):
    time: str
    prompt: str
    output: str
    ids: str = "hash_ids"
    block_size: str = "block_size"


_COLUMNS = {
    AZURE: _Columns("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    BURSTGPT: _Columns("Timestamp", "Request tokens", "Response tokens"),
    VIDUR: _Columns("arrived_at", "num_prefill_tokens", "num_decode_tokens", "block_hash_ids"),
    MOONCAKE: _Columns("timestamp", "input_length", "output_length"),
}


class _Header(NamedTuple):
    format: TraceFormat
    line: int
    delimiter: str
    width: int
    places: dict[str, int]  # of the format's columns that it has


def read_table(path: Path) -> Iterator[TraceRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    with open_text(path) as lines:
        header = _find_header(path, lines)
        rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
        try:
            for cells in rows:
                if "".join(cells).strip():
                    yield _row(header, cells, f"{path}, line {header.line + rows.line_num}")
        except (InputError, csv.Error) as error:
            raise InputError(f"{path}, line {header.line + rows.line_num}: {error}.") from error


def _find_header(path: Path, lines: Iterator[str]) -> _Header:
    """Read past any title to the header."""
    for number, line in enumerate(islice(lines, 20), 1):
        for delimiter in ",;\t|":
            names = [_plain(name) for name in line.split(delimiter)]
            for trace_format, columns in _COLUMNS.items():
                places = {name: names.index(_plain(name)) for name in columns if names.count(_plain(name)) == 1}
                has_time = columns.time in places or (trace_format is VIDUR and not _timed(names))
                if has_time and columns.prompt in places and columns.output in places:
                    return _Header(trace_format, number, delimiter, len(names), places)
    known = "; or ".join(", ".join(columns[:3]) for columns in _COLUMNS.values())
    raise InputError(f"{path}, line 1: found no header that names once each of {known}.")


def _timed(names: list[str]) -> bool:
    """Whether a column seems to hold times. Vidur also publishes lengths alone."""
    return any(re.search("time|arriv|start|date", name) for name in names)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _row(header: _Header, cells: list[str], where: str) -> TraceRow:
    if "".join(cells[header.width :]).strip():  # as when 1,396 is not quoted, which shifts the columns
        raise InputError(f"the row has {len(cells)} cells and the header {header.width}")
    columns = _COLUMNS[header.format]
    text = {name: cells[place].strip() if place < len(cells) else "" for name, place in header.places.items()}
    time = None
    if columns.time in text:
        # Spreadsheets separate cells with semicolons where the comma is the decimal mark.
        written = text[columns.time].replace(",", ".") if header.delimiter == ";" else text[columns.time]
        try:
            time = parse_time(written)
        except InputError as error:
            raise InputError(f"{columns.time} {error}") from None
    blocks = None
    if ids := text.get(columns.ids):
        block_tokens = _count(columns.block_size, text) if text.get(columns.block_size) else None
        blocks = blocks_of(_ids(columns.ids, ids), block_tokens)
    return TraceRow(header.format, where, time, _count(columns.prompt, text), _count(columns.output, text), blocks)


def _count(column: str, text: dict[str, str]) -> int:
    # "374.0" is how data frames write counts. "2.000" is two thousand in half the world, so it is refused.
    if match := re.fullmatch(r"(\d{1,9})(\.00?)?", text[column]):
        return int(match[1])
    # numpy's savetxt writes 1.313000e+03, which has all its digits. A spreadsheet's 1.31E+03 has lost one.
    match = re.fullmatch(r"\d\.(\d+)e\+0([0-8])", text[column], re.IGNORECASE)
    if match and len(match[1]) >= int(match[2]) and float(match[0]).is_integer():
        return int(float(match[0]))
    raise InputError(f"{column} is {text[column][:40]!r}. Write a whole number, with no separators")


def _ids(column: str, cell: str) -> list[int]:
    try:
        return [int(block_id) for block_id in re.split(r"[\[\],|\s]+", cell) if block_id]
    except ValueError:
        raise InputError(f"{column} is {cell[:40]!r}. Write a list of whole numbers, like [1, 2, 3]") from None
