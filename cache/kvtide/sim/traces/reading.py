"""From a trace's file to its requests, in seconds and tokens."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from kvtide.errors import InputError
from kvtide.sim.traces.blocks import with_block_size, with_history
from kvtide.sim.traces.conversations import Selection, in_conversations, needed_rows, select
from kvtide.sim.traces.json_lines import read_json_lines
from kvtide.sim.traces.request import TraceBlocks, TraceRequest
from kvtide.sim.traces.rows import TimeUnit, TraceRow, inner_suffix
from kvtide.sim.traces.tables import read_table
from kvtide.sim.traces.times import PER_SECOND, seconds_of, time_unit_of
from kvtide.sim.traces.weka import read_weka

FORMATS = "a .jsonl, a .csv, or WEKA's .json, alone or in a folder or a tar archive; any may be .gz, .xz or .bz2"
MAX_REQUEST_TOKENS = 1 << 25  # a simulation makes every token of a prompt, even of one that it then refuses
_READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".csv": read_table,
    ".tsv": read_table,
    ".json": read_weka,
    ".tar": read_weka,
    ".tgz": read_weka,
}


class Trace(NamedTuple):
    """A trace's requests, and how the file was read."""

    requests: list[TraceRequest]  # in order of arrival, the first at 0. With a selection, by conversation
    format: str
    time_unit: str | None  # s, ms, us, ns or dates. None if it has no times
    block_size: int | None  # the tokens that an id stands for. None if it has no ids
    skipped: int  # rows with an empty prompt, which is how BurstGPT records a failed request
    too_long: int = 0  # conversations that a selection has cut short or left out, for a turn that does not fit


def read_trace(path: Path, limit: int | None = None) -> list[TraceRequest]:
    """The requests of a trace, in order of arrival, the first at 0."""
    return load_trace(path, limit).requests


def load_trace(
    path: Path,
    limit: int | None = None,
    *,
    time_unit: TimeUnit | None = None,
    block_size: int | None = None,
    token_s: float = 0.03,
    selection: Selection | None = None,
) -> Trace:
    """Read a trace. `time_unit` and `block_size` replace what its format and its values suggest.

    `limit` keeps the first requests as they are stored, so of WEKA's it keeps whole conversations but for the last.
    `token_s` is the time of one output token, for turns that are timed from the end of the answer before them.
    With a `selection`, the requests are the turns of conversations, for `Workload.agents`.
    """
    if limit is not None and limit < 1:
        raise InputError(f"a limit of {limit} leaves no request of {path}. Make it at least 1.")
    rows, skipped = _read_rows(path.expanduser(), limit, selection)
    rows = with_block_size(rows, block_size)
    block_size = next((row.blocks.block_tokens for row in rows if row.blocks), None)
    time_unit = time_unit or time_unit_of(rows)
    arrivals_s = _arrivals_s(rows, time_unit, token_s)
    start_s = min(arrivals_s)
    rows = list(with_history(rows))
    for row in rows:
        if (tokens := row.prompt_tokens + row.output_tokens) > MAX_REQUEST_TOKENS:
            raise InputError(
                f"{row.where}: a request of {tokens:,} tokens is beyond the {MAX_REQUEST_TOKENS:,} allowed."
            )
    requests = [
        TraceRequest(
            arrival_s - start_s, row.prompt_tokens, max(row.output_tokens, 1), serial, row.blocks or TraceBlocks()
        )
        for serial, (arrival_s, row) in enumerate(zip(arrivals_s, rows, strict=True))
    ]
    requests.sort(key=lambda request: request.arrival_s)
    too_long = 0
    if selection:
        if not (block_size or any(row.turn for row in rows)):
            raise InputError(
                f"{path} has neither sessions nor block ids, so its requests form no conversations. "
                "Use --concurrency in place of --agents."
            )
        conversations = in_conversations(requests, [row.turn.session if row.turn else None for row in rows], block_size)
        requests, too_long = select(conversations, selection, [_delay_s(row, time_unit) for row in rows], token_s)
    shown_unit = "dates" if isinstance(rows[0].time, datetime) else time_unit
    return Trace(requests, rows[0].format.name, shown_unit, block_size, skipped, too_long)


def _read_rows(path: Path, limit: int | None, selection: Selection | None) -> tuple[list[TraceRow], int]:
    """The first rows that have a prompt, and how many before their end have none."""
    rows: list[TraceRow] = []
    skipped = 0
    try:
        for row in needed_rows(_rows(path), selection) if selection else _rows(path):
            if not row.prompt_tokens:
                skipped += 1
                continue
            rows.append(row)
            if len(rows) == limit:
                break
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (tarfile.TarError, lzma.LZMAError, zlib.error, EOFError) as error:
        raise InputError(f"{path} is not a whole archive. Download it again.") from error
    if not rows:
        raise InputError(f"{path} holds no requests. A trace is {FORMATS}.")
    return rows, skipped


def _rows(path: Path) -> Iterator[TraceRow]:
    if reader := read_weka if path.is_dir() else _READERS.get(inner_suffix(path)):
        return reader(path)
    path.stat()  # a path that does not exist is the likelier mistake
    raise InputError(f"the name of {path} does not tell its format. A trace is {FORMATS}.")


def _arrivals_s(rows: Sequence[TraceRow], time_unit: TimeUnit | None, token_s: float) -> list[float]:
    """When each row is sent. A turn with no time of its own is sent its delay after the answer before it."""
    answered_s: dict[str, float] = {}
    arrivals_s = []
    for row, stated_s in zip(rows, seconds_of(rows, time_unit), strict=True):
        arrival_s = stated_s or 0.0
        if row.turn:
            if stated_s is None:
                arrival_s = answered_s[row.turn.session] + (_delay_s(row, time_unit) or 0.0)
            answered_s[row.turn.session] = arrival_s + max(row.output_tokens, 1) * token_s
        arrivals_s.append(arrival_s)
    return arrivals_s


def _delay_s(row: TraceRow, time_unit: TimeUnit | None) -> float | None:
    """How long after the answer before it a turn is sent, if the trace says."""
    return row.turn.delay / PER_SECOND[time_unit or "ms"] if row.turn and row.turn.delay is not None else None
