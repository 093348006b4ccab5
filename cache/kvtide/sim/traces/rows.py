"""What every format's reader shares: opening a file, and the rows that it yields before their units are known."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Sequence
from datetime import datetime
from hashlib import blake2b
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from kvtide.errors import InputError
from kvtide.sim.traces.request import TraceBlocks

TimeUnit = Literal["s", "ms", "us", "ns"]

Time = Annotated[float, Field(allow_inf_nan=False)]
PromptTokens = Annotated[int, Field(ge=1, lt=2**31)]
OutputTokens = Annotated[int, Field(ge=0, lt=2**31)]
BlockTokens = Annotated[int, Field(ge=1, le=2**20)]
_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}


class TraceFormat(NamedTuple):
    name: str
    time_unit: TimeUnit | None  # None where its publisher writes dates
    block_tokens: int = 512
    ids_cover_answer: bool = False


MOONCAKE = TraceFormat("Mooncake or AIPerf", "ms")
BAILIAN = TraceFormat("Bailian", "s", 16)
WEKA = TraceFormat("WEKA", "s")
AZURE = TraceFormat("Azure", None)
BURSTGPT = TraceFormat("BurstGPT", "s")
VIDUR = TraceFormat("Vidur", "s", 16, ids_cover_answer=True)


class SessionTurn(NamedTuple):
    """A request's place in one of AIPerf's sessions, or one of WEKA's conversations."""

    session: str
    delay: float | None  # after the answer before it, in the trace's time unit
    has_history: bool  # its prompt already holds the earlier turns
    record: str | None = None  # WEKA: the session that it is stored with. That is its own, unless it is a subagent's


class TraceRow(NamedTuple):
    format: TraceFormat
    where: str  # the file and the line, for messages
    time: float | datetime | None
    prompt_tokens: int
    output_tokens: int
    blocks: TraceBlocks | None = None  # its block_tokens is 0 unless the file states it
    turn: SessionTurn | None = None


def blocks_of(ids: Sequence[int | str], block_tokens: int | None, scope: int = 0) -> TraceBlocks | None:
    """The blocks that these ids name. An id may be a hash of any width, as a number or as text."""
    if not ids:
        return None
    try:
        array = np.array(ids, np.int64)
    except (OverflowError, ValueError):
        array = np.array([_int64(block_id) for block_id in ids], np.int64)
    return TraceBlocks.of(array, block_tokens or 0, scope)


def _int64(block_id: int | str) -> int:
    if isinstance(block_id, int) and -(2**63) <= block_id < 2**63:
        return block_id
    return int.from_bytes(blake2b(str(block_id).encode(), digest_size=8).digest(), signed=True)


_Record = TypeVar("_Record", bound=BaseModel)


def parse_json(record: type[_Record], text: str, where: str, expected: str) -> _Record:
    """Parse one record. `expected` describes the format, for a text that does not look like it."""
    try:
        return record.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])).removesuffix(".float")  # pydantic names the member of a union
        cause = first["msg"] if "\n" in text else first["msg"].replace("line 1 column", "column")
        hint = f" {expected}." if not key or first["type"] == "missing" else ""  # it may be another format
        raise InputError(f"{where}: {key}{': ' if key else ''}{cause}.{hint}") from error


def inner_suffix(path: Path) -> str:
    """The suffix that tells the format: `.csv` for `trace.csv` and for `trace.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def open_text(path: Path) -> IO[str]:
    opener = _OPENERS.get(path.suffix.lower(), Path.open)
    stream: IO[str] = opener(path, "rt", encoding="utf-8-sig", newline="")
    return stream
