import json
import tarfile

import numpy as np
import pytest

from kvtide.errors import InputError
from kvtide.sim.traces import read_trace

VOCAB = 100_000
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 23:59:59.5000000,374,44\n2023-11-17 00:00:01.0000000,1396,0\n"


def read(tmp_path, name, content, limit=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(tmp_path / name, limit)


def summary(requests):
    return [(r.arrival_s, r.prompt_tokens, r.output_tokens) for r in requests]


def shared(first, second):
    """The length of two prompts' common prefix, after which they must be unrelated."""
    length = min(first.prompt_tokens, second.prompt_tokens)
    same = first.prompt(VOCAB)[:length] == second.prompt(VOCAB)[:length]
    prefix = int(same.cumprod().sum())
    assert same[prefix:].sum() <= 1
    return prefix


def mooncake(*rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return "".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows)


def turn(t, tokens, ids):
    return {"t": t, "type": "n", "in": tokens, "out": 5, "hash_ids": ids}


def weka(*entries, scope="local"):
    return json.dumps({"block_size": 64, "hash_id_scope": scope, "requests": entries})


@pytest.fixture
def conversations(tmp_path):
    folder = tmp_path / "traces"
    folder.mkdir()
    subagent = {"t": 10, "type": "subagent", "requests": [turn(0, 70, [7]), turn(4, 140, [7, 8])]}
    (folder / "a.json").write_text(weka(turn(0, 150, [1, 2]), subagent, turn(12, 200, [1, 2, 3])))
    (folder / "b.json").write_text(weka(turn(1, 151, [1, 2])))
    (folder / "._a.json").write_bytes(b"\0\5\x16\7")
    (folder / "LICENSE").write_text("Apache")
    return folder


def test_mooncake_requests_are_sorted_and_start_at_zero(tmp_path):
    text = mooncake((3500, 10, 0, [1]), (2000, 513, 7, [2, 3]))
    assert summary(read(tmp_path, "t.jsonl", text)) == [(0, 513, 7), (1.5, 10, 1)]
    assert read(tmp_path, "t.jsonl", "\ufeff" + text.replace("\n", "\r\n\r\n")) == read(tmp_path, "t.jsonl", text)


def test_mooncake_prompts_share_exactly_their_common_blocks(tmp_path):
    rows = [(0, 1100, 1, [0, 1, 2]), (1, 1600, 1, [0, 1, 9, 10]), (2, 1100, 1, [0, 1, 2]), (3, 600, 1, [-(2**63), 5])]
    first, *others = read(tmp_path, "t.jsonl", mooncake(*rows))
    assert [shared(first, other) for other in others] == [1024, 1100, 0]


def test_a_prompt_is_the_same_at_every_reading_and_spans_the_vocabulary(tmp_path):
    (once,), (again,) = (read(tmp_path, "t.jsonl", mooncake((0, 700, 1, [4, 2]))) for _ in range(2))
    prompt = once.prompt(7)
    assert (prompt.dtype, len(prompt), set(prompt)) == (np.uint32, 700, set(range(7)))
    assert np.array_equal(prompt, again.prompt(7))


def test_azure_prompts_share_nothing(tmp_path):
    assert shared(*read(tmp_path, "t.csv", AZURE)) == 0


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n"),
        AZURE.replace(",", ";").replace(".", ","),
        AZURE.replace(",", "\t").lower(),
        "Requests in November\n\n" + AZURE + ",,\n\n",
        AZURE.replace("374", '"374.0"').replace("0000,", "+01:00, "),
        "id,Generated Tokens,context_tokens,Timestamp\n1,44,374,2023-11-16T23:59:59.5Z\n2,0,1396,2023-11-17 00:00:01",
    ],
)
def test_azure_reads_the_same_however_it_was_saved(tmp_path, text):
    assert summary(read(tmp_path, "t.csv", text)) == [(0, 374, 44), (1.5, 1396, 1)]


def test_a_subagents_requests_are_timed_from_its_start(conversations):
    arrivals = [(r.arrival_s, r.prompt_tokens) for r in read_trace(conversations / "a.json")]
    assert arrivals == [(0, 150), (10, 70), (12, 200), (14, 140)]


def test_weka_prompts_share_whole_blocks_and_only_within_a_file(conversations):
    first, other_file, subagent, second, subagent_again = read_trace(conversations)
    assert [shared(first, r) for r in (second, other_file, subagent)] == [128, 0, 0]
    assert shared(subagent, subagent_again) == 64


def test_ids_declared_global_are_shared_between_files(tmp_path):
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_text(weka(turn(0, 150, [1, 2]), scope="global"))
    assert shared(*read_trace(tmp_path)) == 128


def test_an_archive_reads_as_its_folder_and_a_cut_one_is_refused(tmp_path, conversations):
    path = tmp_path / "traces.tar.xz"
    with tarfile.open(path, "w:xz") as archive:
        archive.add(conversations, "traces")
    for packed, loose in zip(read_trace(path), read_trace(conversations), strict=True):
        assert packed == loose
        assert shared(packed, loose) == loose.prompt_tokens
    for size in range(40, path.stat().st_size * 3 // 4, 7):
        with pytest.raises(InputError, match="not a whole tar archive"):
            read(tmp_path, "cut.tar.xz", path.read_bytes()[:size])


def test_a_limit_stops_the_reading(tmp_path, conversations):
    (conversations / "b.json").write_text("broken")
    assert len(read_trace(conversations, limit=4)) == 4
    assert len(read(tmp_path, "t.csv", AZURE + "broken", limit=2)) == 2
    assert len(read(tmp_path, "t.jsonl", mooncake((0, 1, 1, [0])) + "broken", limit=1)) == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.jsonl", mooncake((0, 1, 1, [0])) + "\n{oops", "line 3: Invalid JSON"),
        ("t.jsonl", '{"timestamp": 0}', "line 1: input_length: Field required"),
        ("t.jsonl", mooncake((0, 0, 1, [])), "line 1: input_length"),
        ("t.jsonl", mooncake((float("nan"), 1, 1, [0])), "line 1: timestamp"),
        ("t.jsonl", mooncake((0, 64, 1, [0, 1, 2, 3])), "line 1: 4 hash_ids do not match"),
        ("t.jsonl", "", "holds no requests"),
        ("t.csv", "time,in,out\n", "no header"),
        ("t.csv", AZURE + "01/02/2024 10:00,1,1", "line 4: TIMESTAMP is '01/02/2024 10:00'"),
        ("t.csv", HEADER + "2024-01-02,2.000,1", "line 2: ContextTokens is '2.000'"),
        ("t.csv", HEADER + "2024-01-02,20", "line 2: GeneratedTokens is ''"),
        ("t.csv", HEADER + "2024-01-02,1,396,109", "line 2: the row has 4 cells and the header 3"),
        ("t.csv", AZURE.encode("utf-16"), "not UTF-8"),
        ("t.json", '{\n"block_size": 64,\n', "line 3"),
        ("t.json", mooncake((0, 1, 1, [0]), (0, 1, 1, [0])), "name Mooncake's .jsonl"),
        ("t.json", weka({"t": 0, "requests": [{"t": 0, "in": 5}]}), "requests.0.requests.0: an entry needs"),
        ("t.tar.xz", "text", "not a whole tar archive"),
        ("t.parquet", "", "does not tell its format"),
    ],
)
def test_bad_input_is_one_line_with_the_file_the_place_and_the_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError) as caught:
        read(tmp_path, name, content)
    message = str(caught.value)
    assert name in message and cause in message and "\n" not in message


@pytest.mark.parametrize("name", ["absent", "absent.csv", "absent.jsonl", "absent.json", "absent.tar.xz"])
def test_a_missing_trace_is_named(tmp_path, name):
    with pytest.raises(InputError, match=f"cannot read .*{name}: No such file"):
        read_trace(tmp_path / name)
