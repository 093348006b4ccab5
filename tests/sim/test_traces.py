import bz2
import gzip
import json
import lzma
import tarfile

import numpy as np
import pytest

from kvtide.errors import InputError
from kvtide.sim.traces import load_trace, read_trace

VOCAB = 100_000
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 23:59:59.5000000,374,44\n2023-11-17 00:00:01.0000000,1396,0\n"
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens,block_hash_ids,block_size\n"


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


def lines(**columns):
    """JSON Lines with these values, and lengths of 100 and 9 unless they are given. None leaves a key out."""
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    given = ({key: value for key, value in row.items() if value is not None} for row in rows)
    return "".join(json.dumps({"input_length": 100, "output_length": 9} | row) + "\n" for row in given)


def load(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text)
    return load_trace(tmp_path / name, **options)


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
        HEADER + "2023/11/16 23:59:59.5,374,44\n2023/11/17 0:00:01,1396,0\n",
        HEADER + "1701011200500,374,44\n1701011202000,1396,0\n",
        "Timestamp,Model,Request tokens,Response tokens,Log Type\n5,m,374,44,API log\n6,m,0,0,API log\n6.5,m,1396,0,",
        "arrived_at;num_prefill_tokens;num_decode_tokens\n0,5;374;44\n2;1396;0\n",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n9.5e+00,374,44\n1.100e+01,1396,0\n",
        "timestamp,input_length,output_length\n500,374,44\n2000,1396,0\n",
        "id,Generated Tokens,context_tokens,Timestamp\n1,44,374,2023-11-16T23:59:59.5Z\n2,0,1396,2023-11-17 00:00:01",
    ],
)
def test_a_table_reads_the_same_in_every_format_however_it_was_saved(tmp_path, text):
    assert summary(read(tmp_path, "t.csv", text)) == [(0, 374, 44), (1.5, 1396, 1)]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("xz", lzma), ("bz2", bz2)])
def test_a_compressed_trace_reads_as_the_plain_one(tmp_path, suffix, module):
    for name, text in {"t.csv": AZURE, "t.jsonl": lines(timestamp=[0, 7]), "t.json": weka(turn(0, 70, [1]))}.items():
        assert read(tmp_path, f"{name}.{suffix}", module.compress(text.encode())) == read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("columns", "stated", "unit", "last_s"),
    [
        ({"timestamp": [0, 3]}, None, "ms", 0.003),
        ({"timestamp": [0, 3]}, "s", "s", 3),
        ({"timestamp": [0, 30], "chat_id": [0, 1]}, None, "s", 30),
        ({"timestamp": [0.25, 1.75]}, None, "s", 1.5),
        ({"timestamp": [0.25, 1.75]}, "ms", "ms", 0.0015),
        ({"timestamp": [0.5, 500.5]}, None, "ms", 0.5),
        ({"timestamp": [1_700_000_000, 1_700_000_002]}, None, "s", 2),
        ({"timestamp": [1_700_000_000 * 10**9, 1_700_000_002 * 10**9]}, None, "ns", 2),
        ({"timestamp": ["2024-05-01T09:30:00Z", "2024/5/1 9:30:02"]}, None, "dates", 2),
        ({"timestamp": [None, None]}, None, None, 0),
    ],
)
def test_the_time_unit_follows_the_format_and_the_values_unless_it_is_stated(tmp_path, columns, stated, unit, last_s):
    trace = load(tmp_path, "t.jsonl", lines(**columns), time_unit=stated)
    assert (trace.time_unit, trace.requests[-1].arrival_s) == (unit, pytest.approx(last_s))


@pytest.mark.parametrize(
    ("columns", "stated", "size", "common"),
    [
        ({"hash_ids": [[1, 2, 3, 4, 5, 6, 7], [1, 2, 9, 4, 5, 6, 7]], "chat_id": [0, 1]}, None, 16, 32),
        ({"hash_ids": [[1, 2], [1, 3]]}, None, 64, 64),
        ({"hash_ids": [[1, 2], [1, 3]]}, 50, 50, 50),
        ({"hash_ids": [[1, 2], [1, 3]], "block_size": [60, 60]}, None, 60, 60),
    ],
)
def test_the_block_size_is_the_one_that_matches_the_ids_unless_it_is_stated(tmp_path, columns, stated, size, common):
    trace = load(tmp_path, "t.jsonl", lines(**columns), block_size=stated)
    first, second = (request.prompt(VOCAB) for request in trace.requests)
    assert (trace.block_size, (first == second).cumprod().sum()) == (size, common)


@pytest.mark.parametrize("wide", [2**63, 2**64 - 1, 2**200, "9f86d081884c7d65"])
def test_an_id_may_be_a_hash_of_any_width(tmp_path, wide):
    rows = [(0, 1100, 1, ids) for ids in ([7, wide, 1], [7, wide, 2], [7, 2**63 + 1, 3], [7, 0, 4])]
    first, *others = read(tmp_path, "t.jsonl", mooncake(*rows))
    assert [shared(first, other) for other in others] == [1024, 512, 512]


def test_vidurs_ids_run_on_over_the_answer(tmp_path):
    first, second = read(tmp_path, "t.csv", VIDUR + '0,40,30,"[1, 2, 3, 4]",16\n1,90,9,"[1, 2, 3, 4, 5, 6]",16\n')
    assert (first.prompt_tokens, shared(first, second)) == (40, 40)
    assert summary(read(tmp_path, "t.csv", "num_prefill_tokens,num_decode_tokens\n5,6\n")) == [(0, 5, 6)]


def test_a_sessions_turn_holds_the_earlier_ones_and_follows_their_answers(tmp_path):
    text = lines(
        session_id=["a", "b", "a", "a"],
        timestamp=[0, 100, None, None],
        delay=[None, None, 500, None],
        input_length=[600, 700, 100, 50],
        hash_ids=[[0, 1], [0, 5], [2], None],
    )
    first, other, second, third = load(tmp_path, "t.jsonl", text, token_s=0.1).requests
    assert np.allclose(summary([second, third]), [(1.4, 709, 9), (2.3, 768, 9)])
    assert [shared(first, other), shared(first, second), shared(second, third)] == [512, 600, 709]
    assert second.keys(32) == third.keys(32)[:22] and first.keys(32)[16] != other.keys(32)[16]


@pytest.mark.parametrize("columns", [{"hash_ids": [[1, 2], [1, 2, 3]]}, {"context_mode": ["message_array"] * 2}])
def test_a_turn_that_already_holds_its_history_does_not_get_it_twice(tmp_path, columns):
    text = lines(session_id=[1, 1], input_length=[1024, 1100], **columns)
    assert [request.prompt_tokens for request in read(tmp_path, "t.jsonl", text)] == [1024, 1100]


def test_wekas_conversations_may_be_the_lines_of_one_file(tmp_path, conversations):
    text = "\n".join((conversations / name).read_text() for name in ("a.json", "b.json"))
    for line, file in zip(read(tmp_path, "t.jsonl", text), read_trace(conversations), strict=True):
        assert line == file and shared(line, file) == file.prompt_tokens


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
        with pytest.raises(InputError, match="not a whole archive"):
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
        ("t.jsonl", mooncake(*[(0, 600, 1, [0, 1])] * 2, (0, 64, 1, [0, 1, 2, 3])), "line 3: 4 hash_ids do not match"),
        ("t.jsonl", mooncake((0, 5000, 1, [0])), "blocks of 4096 or 8192 tokens. Set --trace-block-size"),
        ("t.jsonl", lines(timestamp=[0.5, 20.5]), "seconds or milliseconds. Set --trace-time-unit"),
        ("t.jsonl", lines(timestamp=[5, None]), "line 2: this request has no timestamp"),
        ("t.jsonl", lines(timestamp=[5, "2024-01-02"]), "line 2: the trace has both dates and numbers"),
        ("t.jsonl", lines(hashIds=[[1]]), "line 1: Value error, write the key 'hashIds' as hash_ids"),
        ("t.jsonl.gz", gzip.compress(lines(timestamp=range(99)).encode())[:-20], "not a whole archive"),
        ("t.csv", HEADER + "2024-01-02,900000000,1", "line 2: a request of 900,000,001 tokens is beyond"),
        ("t.csv.gz", AZURE, "Not a gzipped file"),
        ("t.csv", HEADER + "45246.76,1,1", "line 2: the time is a number of no known unit"),
        ("t.csv", HEADER + "1.7E+09,1,1", "line 2: TIMESTAMP is '1.7E+09'"),
        ("t.csv", "time,num_prefill_tokens,num_decode_tokens\n1,1,1", "no header"),
        ("t.csv", VIDUR + "0,32,1,0-1,16", "line 2: block_hash_ids is '0-1'"),
        ("t.jsonl", "", "holds no requests"),
        ("t.csv", "time,in,out\n", "no header"),
        ("t.csv", AZURE + "01/02/2024 10:00,1,1", "line 4: TIMESTAMP is '01/02/2024 10:00'"),
        ("t.csv", HEADER + "2024-01-02,2.000,1", "line 2: ContextTokens is '2.000'"),
        ("t.csv", HEADER + "2024-01-02,20", "line 2: GeneratedTokens is ''"),
        ("t.csv", HEADER + "2024-01-02,1,396,109", "line 2: the row has 4 cells and the header 3"),
        ("t.csv", AZURE.encode("utf-16"), "not UTF-8"),
        ("t.json", '{\n"block_size": 64,\n', "line 3"),
        ("t.json", mooncake((0, 1, 1, [0]), (0, 1, 1, [0])), "on each line .jsonl"),
        ("t.json", weka({"t": 0, "requests": [{"t": 0, "in": 5}]}), "requests.0.requests.0: an entry needs"),
        ("t.tar.xz", "text", "not a whole archive"),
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


def test_a_table_that_numpy_has_saved_is_read(tmp_path):
    header = "arrived_at,num_prefill_tokens,num_decode_tokens"
    np.savetxt(tmp_path / "t.csv", [[0, 1313, 7], [2.5, 40, 0]], delimiter=",", header=header)
    requests = read_trace(tmp_path / "t.csv")
    assert [(one.arrival_s, one.prompt_tokens, one.output_tokens) for one in requests] == [(0, 1313, 7), (2.5, 40, 1)]
