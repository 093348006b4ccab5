"""Public request traces: Mooncake's, Azure's and WEKA's."""

import csv
import lzma
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from kvtide.core.arrays import NO_INTS, Ints, Tokens, spans
from kvtide.core.keys import Key
from kvtide.errors import InputError

MOONCAKE_BLOCK_TOKENS = 512
AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
FORMATS = "Mooncake's .jsonl, Azure's .csv, or WEKA's .json, alone or in a folder or a .tar.xz"
_ZERO = np.zeros(1, np.int64)


class Prefix(NamedTuple):
    """A prompt's leading blocks, by id. Within one scope, equal ids are equal tokens.

    Ids are kept as runs of consecutive numbers, since WEKA's trace has 94 million of them in few runs.
    """

    scope: int = 0
    block_tokens: int = 1
    run_starts: Ints = NO_INTS
    run_lengths: Ints = NO_INTS


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """One request. Traces publish no text, so its tokens are made on demand."""

    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    serial: int = 0  # its place in the trace, which seeds the tokens that it shares with no other request
    prefix: Prefix = field(default=Prefix(), compare=False, repr=False)

    def prompt(self, vocab_size: int) -> Tokens:
        """[prompt_tokens] token ids: the blocks that the trace names, then tokens of its own."""
        scope, block_tokens, starts, lengths = self.prefix
        named = _noise(2 * scope, spans(starts, lengths), block_tokens)[: self.prompt_tokens]
        own = _noise(2 * self.serial + 1, _ZERO, self.prompt_tokens - len(named))
        return (np.concatenate([named, own]) % np.uint64(vocab_size)).astype(np.uint32)

    def keys(self, block_size: int) -> list[Key]:
        """Stand-ins for the keys of the prompt's full blocks, which are equal where those are. No tokens are made."""
        scope, block_tokens, starts, lengths = self.prefix
        chained = np.append(
            _noise(2 * scope, spans(starts, lengths), 1), _noise(2 * self.serial + 1, _ZERO, 1)
        ).cumsum()
        ends = np.arange(block_size - 1, self.prompt_tokens, block_size)
        ids = chained[np.minimum(ends // block_tokens, len(chained) - 1)] + ends.astype(np.uint64)
        keys: list[Key] = _noise(0, ids.view(np.int64), 4).view("V32").tolist()
        return keys


def read_trace(path: Path, limit: int | None = None) -> list[TraceRequest]:
    """The requests of a trace, in order of arrival, the first at 0.

    `limit` keeps the first requests as they are stored, so of WEKA's it keeps whole conversations but for the last.
    """
    if limit is not None and limit < 1:
        raise InputError(f"a limit of {limit} leaves no request of {path}. Make it at least 1.")
    try:
        requests = list(islice(_read(path), limit))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise InputError(f"{path} is not a whole tar archive. Download it again.") from error
    if not requests:
        raise InputError(f"{path} holds no requests. A trace is {FORMATS}.")
    start_s = min(r.arrival_s for r in requests)
    numbered = (replace(r, arrival_s=r.arrival_s - start_s, serial=i) for i, r in enumerate(requests))
    return sorted(numbered, key=lambda r: r.arrival_s)


def _read(path: Path) -> Iterator[TraceRequest]:
    name = path.name.lower()
    if path.is_dir() or name.endswith((".json", ".tar", ".tar.xz", ".tar.gz")):
        return _read_weka(path)
    if name.endswith(".jsonl"):
        return _read_mooncake(path)
    if name.endswith((".csv", ".tsv")):
        return _read_azure(path)
    path.stat()  # a path that does not exist is the likelier mistake
    raise InputError(f"the name of {path} does not tell its format. A trace is {FORMATS}.")


_Time = Annotated[float, Field(allow_inf_nan=False)]
_PromptTokens = Annotated[int, Field(ge=1, lt=2**31)]
_OutputTokens = Annotated[int, Field(ge=0, lt=2**31)]
_BlockIds = list[Annotated[int, Field(ge=-(2**63), lt=2**63)]]


class _MooncakeLine(BaseModel):
    timestamp: _Time  # in milliseconds
    input_length: _PromptTokens
    output_length: _OutputTokens
    hash_ids: _BlockIds


def _read_mooncake(path: Path) -> Iterator[TraceRequest]:
    with path.open(encoding="utf-8-sig") as lines:
        for number, text in enumerate(lines, 1):
            if text.strip():
                where = f"{path}, line {number}"
                line = _parse(_MooncakeLine, text.strip(), where, "Mooncake's .jsonl has one request on each line")
                prefix = _prefix(line.hash_ids, 0, MOONCAKE_BLOCK_TOKENS, line.input_length, where)
                yield TraceRequest(line.timestamp / 1000, line.input_length, max(line.output_length, 1), prefix=prefix)


def _read_azure(path: Path) -> Iterator[TraceRequest]:
    with path.open(encoding="utf-8-sig", newline="") as lines:
        header_line, delimiter, names = _azure_header(path, lines)
        columns = [names.index(name.lower()) for name in AZURE_COLUMNS]
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        start = None
        try:
            for row in rows:
                if "".join(row[len(names) :]).strip():  # as when 1,396 is not quoted, which shifts the columns
                    raise InputError(f"the row has {len(row)} cells and the header {len(names)}")
                if "".join(row).strip():
                    cells = [row[column].strip() if column < len(row) else "" for column in columns]
                    time, prompt_tokens, output_tokens = _azure_row(*cells)
                    start = start or time
                    yield TraceRequest((time - start).total_seconds(), prompt_tokens, max(output_tokens, 1))
        except (InputError, csv.Error) as error:
            raise InputError(f"{path}, line {header_line + rows.line_num}: {error}.") from error


def _azure_header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Read past any title to the header: its line number, its delimiter and its names, in lower case."""
    for number, line in enumerate(islice(lines, 20), 1):
        for delimiter in ",;\t|":
            names = [re.sub(r"[\W_]", "", name).lower() for name in line.split(delimiter)]
            if all(names.count(name.lower()) == 1 for name in AZURE_COLUMNS):
                return number, delimiter, names
    raise InputError(f"{path}, line 1: found no header that names each of {', '.join(AZURE_COLUMNS)} once.")


def _azure_row(time: str, prompt_tokens: str, output_tokens: str) -> tuple[datetime, int, int]:
    try:
        parsed = datetime.fromisoformat(time)
    except ValueError:
        raise InputError(f"TIMESTAMP is {time[:40]!r}. Write it like 2023-11-16 18:15:46.68") from None
    aware = parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    return aware, _count("ContextTokens", prompt_tokens, 1), _count("GeneratedTokens", output_tokens, 0)


def _count(column: str, cell: str, least: int) -> int:
    # "374.0" is how data frames write counts. "2.000" is two thousand in half the world, so it is refused.
    match = re.fullmatch(r"(\d{1,9})(\.00?)?", cell)
    if not match or int(match[1]) < least:
        raise InputError(f"{column} is {cell[:40]!r}. Write a whole number from {least} up, with no separators")
    return int(match[1])


class _WekaEntry(BaseModel):
    """A request, or a subagent whose own requests are timed from its start."""

    t: _Time
    prompt_tokens: _PromptTokens | None = Field(None, alias="in")
    out: _OutputTokens | None = None
    hash_ids: _BlockIds | None = None
    requests: list["_WekaEntry"] | None = None


class _WekaFile(BaseModel):
    block_size: Annotated[int, Field(ge=1, le=2**20)]
    hash_id_scope: Literal["local", "global"] = "local"
    requests: list[_WekaEntry]


def _read_weka(path: Path) -> Iterator[TraceRequest]:
    for scope, (name, data) in enumerate(_weka_files(path), 1):
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
        file = _parse(_WekaFile, text, name, "A .json is read as one of WEKA's conversations; name Mooncake's .jsonl")
        scope = scope if file.hash_id_scope == "local" else 0
        yield from _weka_requests(file.requests, 0.0, scope, file.block_size, f"{name}: requests")


def _weka_files(path: Path) -> Iterator[tuple[str, bytes]]:
    """The name and the bytes of each conversation, one at a time."""

    def wanted(name: str) -> bool:
        return name.lower().endswith(".json") and not name.startswith(".")  # macOS adds a ._twin of every file

    if path.is_dir():
        yield from ((str(file), file.read_bytes()) for file in sorted(path.rglob("*")) if wanted(file.name))
    elif path.suffix.lower() == ".json":
        yield str(path), path.read_bytes()
    else:
        with tarfile.open(path) as archive:  # not as a stream, which takes a cut between two files for the end
            for member in archive:
                if member.isfile() and wanted(Path(member.name).name) and (file := archive.extractfile(member)):
                    yield f"{path}/{member.name}", file.read()


def _weka_requests(
    entries: list[_WekaEntry], start_s: float, scope: int, block_tokens: int, where: str
) -> Iterator[TraceRequest]:
    for index, entry in enumerate(entries):
        here, arrival_s = f"{where}.{index}", start_s + entry.t
        if entry.prompt_tokens is not None and entry.out is not None and entry.hash_ids is not None:
            prefix = _prefix(entry.hash_ids, scope, block_tokens, entry.prompt_tokens, here)
            yield TraceRequest(arrival_s, entry.prompt_tokens, max(entry.out, 1), prefix=prefix)
        elif entry.requests is None:
            raise InputError(f"{here}: an entry needs `in`, `out` and `hash_ids`, or `requests` of its own.")
        yield from _weka_requests(entry.requests or [], arrival_s, scope, block_tokens, f"{here}.requests")


_Record = TypeVar("_Record", bound=BaseModel)


def _parse(record: type[_Record], text: str, where: str, expected: str) -> _Record:
    try:
        return record.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        cause = first["msg"] if "\n" in text else first["msg"].replace("line 1 column", "column")
        raise InputError(f"{where}: {key}{': ' if key else ''}{cause}. {expected}.") from error


def _prefix(block_ids: list[int], scope: int, block_tokens: int, prompt_tokens: int, where: str) -> Prefix:
    # Mooncake gives a last, partial block an id, and WEKA does not. Any other count means another block size.
    if abs(len(block_ids) * block_tokens - prompt_tokens) >= block_tokens:
        raise InputError(
            f"{where}: {len(block_ids):,} hash_ids do not match a prompt of {prompt_tokens:,} tokens. "
            f"Give one id for each block of {block_tokens}."
        )
    ids = np.array(block_ids, np.int64)
    firsts = np.flatnonzero(np.diff(ids, prepend=ids[:1]) != 1)
    return Prefix(scope, block_tokens, ids[firsts], np.diff(firsts, append=len(ids)))


def _noise(stream: int, ids: Ints, length: int) -> NDArray[np.uint64]:
    """[len(ids) * length] random numbers, each a function of only the stream, its id and its place after that id."""
    seeds = _mix(_mix(np.array([stream], np.uint64)) + ids.view(np.uint64))
    return _mix(np.add.outer(seeds, np.arange(length, dtype=np.uint64))).ravel()


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x ^ (x >> np.uint64(31))
