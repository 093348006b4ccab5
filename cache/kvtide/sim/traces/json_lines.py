"""Traces in JSON Lines: Mooncake's, AIPerf's and Bailian's, with one request on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from kvtide.errors import InputError
from kvtide.sim.traces import rows
from kvtide.sim.traces.times import parse_time
from kvtide.sim.traces.weka import conversation_rows


class _Line(BaseModel):
    model_config = ConfigDict(extra="allow")

    timestamp: rows.Time | str | None = None
    input_length: rows.PromptTokens = Field(
        validation_alias=AliasChoices("input_length", "input_tokens", "prompt_tokens")
    )
    output_length: rows.OutputTokens = Field(
        validation_alias=AliasChoices("output_length", "output_tokens", "completion_tokens")
    )
    hash_ids: list[Annotated[int | str, Field(union_mode="left_to_right")]] | None = None
    block_size: rows.BlockTokens | None = None
    chat_id: Any = None  # only Bailian has it
    session_id: str | int | None = None
    delay: Annotated[rows.Time, Field(ge=0)] | None = None
    context_mode: str | None = None

    @model_validator(mode="after")
    def _has_no_misspelled_key(self) -> Self:
        """Most keys are optional, so `Timestamp` or `hashIds` would otherwise be left out without a word."""
        for key in self.model_extra or ():
            if known := _KEYS.get("".join(filter(str.isalnum, key)).lower()):
                raise ValueError(f"write the key {key!r} as {known}")
        return self


_KEYS = {key.replace("_", ""): key for key in _Line.model_fields}


def read_json_lines(path: Path) -> Iterator[rows.TraceRow]:
    with rows.open_text(path) as lines:
        for number, line in enumerate(lines, 1):
            text = line.strip()
            where = f"{path}, line {number}"
            if '"requests"' in text and '"in"' in text:
                yield from conversation_rows(text, where, number)
            elif text:
                yield _row(rows.parse_json(_Line, text, where, "A .jsonl has one request on each line"), where)


def _row(line: _Line, where: str) -> rows.TraceRow:
    try:
        time = parse_time(line.timestamp) if isinstance(line.timestamp, str) else line.timestamp
    except InputError as error:
        raise InputError(f"{where}: timestamp {error}.") from None
    turn = None
    if line.session_id is not None:
        has_history = (line.context_mode or "").startswith("message_array")
        turn = rows.SessionTurn(str(line.session_id), line.delay, has_history)
    blocks = rows.blocks_of(line.hash_ids or [], line.block_size)
    trace_format = rows.MOONCAKE if line.chat_id is None else rows.BAILIAN
    return rows.TraceRow(trace_format, where, time, line.input_length, line.output_length, blocks, turn)
