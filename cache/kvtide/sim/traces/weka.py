"""WEKA's conversations of coding agents: one in each JSON file."""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from kvtide.errors import InputError
from kvtide.sim.traces import rows


class _Entry(BaseModel):
    """A request, or a subagent whose own requests are timed from its start."""

    t: rows.Time
    prompt_tokens: rows.PromptTokens | None = Field(None, alias="in")
    out: rows.OutputTokens | None = None
    hash_ids: list[int] | None = None
    think_time: rows.Time | None = None
    requests: list["_Entry"] | None = None


class _Conversation(BaseModel):
    block_size: rows.BlockTokens
    hash_id_scope: Literal["local", "global"] = "local"
    requests: list[_Entry]


def read_weka(path: Path) -> Iterator[rows.TraceRow]:
    for number, (name, text) in enumerate(_files(path), 1):
        yield from conversation_rows(text, name, number)


def conversation_rows(text: str, where: str, number: int) -> Iterator[rows.TraceRow]:
    """`number`, from 1, keeps this conversation's ids apart from the others'."""
    expected = "This is read as one of WEKA's conversations; name a file with one request on each line .jsonl"
    conversation = rows.parse_json(_Conversation, text, where, expected)
    scope = number if conversation.hash_id_scope == "local" else 0
    record = f"{where}: requests"

    def rows_of(entries: list[_Entry], start: float, session: str) -> Iterator[rows.TraceRow]:
        for index, entry in enumerate(entries):
            here = f"{session}.{index}"
            time = start + entry.t
            if entry.prompt_tokens is not None and entry.out is not None and entry.hash_ids is not None:
                blocks = rows.blocks_of(entry.hash_ids, conversation.block_size, scope)
                turn = rows.SessionTurn(session, entry.think_time, has_history=True, record=record)
                yield rows.TraceRow(rows.WEKA, here, time, entry.prompt_tokens, entry.out, blocks, turn)
            elif entry.requests is None:
                raise InputError(f"{here}: an entry needs `in`, `out` and `hash_ids`, or `requests` of its own.")
            yield from rows_of(entry.requests or [], time, f"{here}.requests")

    return rows_of(conversation.requests, 0.0, record)


def _files(path: Path) -> Iterator[tuple[str, str]]:
    """The name and the text of each conversation, one at a time."""
    name = str(path)
    try:
        if path.is_dir() or rows.inner_suffix(path) == ".json":
            for file in filter(_is_conversation, sorted(path.rglob("*"))) if path.is_dir() else [path]:
                name = str(file)
                with rows.open_text(file) as stream:
                    yield name, stream.read()
        else:
            with tarfile.open(path) as archive:  # not as a stream, which takes a cut between two files for the end
                for member in archive:
                    wanted = member.isfile() and _is_conversation(Path(member.name))
                    if wanted and (data := archive.extractfile(member)):
                        name = f"{path}/{member.name}"
                        yield name, data.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def _is_conversation(file: Path) -> bool:
    return rows.inner_suffix(file) == ".json" and not file.name.startswith(".")  # macOS adds a ._twin of every file
