"""Each benchmark runs at a toy size and fills its tables. Only those marked `engines` need a peer."""

import subprocess
import sys
from pathlib import Path

import pytest

from tiny_tokenizers import save_chat_tokenizer

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
WITH_VLLM = BENCHMARKS.parent / ".venv-vllm/bin/python"


def run(script, *arguments, python=sys.executable):
    command = [python, BENCHMARKS / script, "--toy", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=800)


def tables(script, *arguments, **options):
    """By name, the rows below each table's headings."""
    result = run(script, *arguments, **options)
    assert result.returncode == 0, result.stderr
    parts = result.stdout.strip().split("\n\n")
    return {
        title.split()[0]: [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
        for title, table in zip(parts[::2], parts[1::2], strict=True)
    }


def test_bookkeeping_fills_every_table():
    found = tables("bookkeeping.py", "--peers")
    sizes = {"requests": 4, "decode": 2, "hosted": 0, "scaling": 3, "memory": 4}
    assert {name: len(rows) for name, rows in found.items()} == sizes
    assert all(float(row[-1].replace(",", "").rstrip("x")) > 0 for rows in found.values() for row in rows)


def test_growth_times_every_call_in_every_state():
    found = tables("growth.py")
    sizes = {"library": 20, "simulator": 9, "commands": 1, "coordinator": 14, "tier": 2, "gateway": 5}
    assert {name: len(rows) for name, rows in found.items()} == sizes
    assert all(row[1].endswith("x)") and row[-1].endswith("x)") for row in found["library"])


def test_the_service_benchmark_runs_on_a_plug_in_engine():
    found = tables("service.py", "admit", "leases", "streams", "calls")
    assert [row[0] for row in found["leases"]] == 2 * ["hosted"] + 2 * ["behind connectors"]
    assert len(found["calls"]) == 14
    assert [row[0] for row in found["admit"]] == ["median", "90th percentile"]
    assert [row[0] for row in found["streams"]] == ["5 ms", "no pause"]
    assert all(int(row[2].replace(",", "")) > 0 for row in found["streams"])


def test_the_bookkeeping_of_a_lone_copy_is_timed_for_raw_and_packed_slots():
    rows = tables("before_launch.py")["copies"]
    assert len(rows) == 8 and all(int(row[3].replace(",", "")) > 0 for row in rows)


def test_an_unknown_table_is_refused_by_name():
    result = run("service.py", "latency")
    assert result.returncode == 2
    assert "there is no table 'latency'" in result.stderr


def test_the_store_benchmark_loads_from_a_folder():
    assert [row[0] for row in tables("store.py", "folder")["folder"]] == ["96"]


def test_the_supply_benchmark_loads_from_a_disk_and_from_a_peer():
    found = tables("supply.py")
    assert [rows[0][0] for rows in found.values()] == ["96", "96", "100"]
    assert all(int(found[name][0][-1].rstrip("%")) > 0 for name in ("disk", "fetch"))


def test_looking_for_prefix_breaks_is_timed_beside_hashing():
    ((length, *times),) = tables("prefix_breaks.py")["cost"]
    assert length == "1,000" and len(times) == 4 and all(int(time) > 0 for time in times)


def test_the_tokenizing_benchmark_gives_a_ratio_for_each_kind_of_conversation(tmp_path):
    rows = tables("tokenizing.py", "--model", save_chat_tokenizer(tmp_path))["turns"]
    assert len(rows) == 4 and all(float(row[-1]) > 0 for row in rows)


def test_the_records_benchmark_times_each_part_and_call():
    found = tables("requests_record.py")
    assert all(float(row[-1]) > 0 for row in found["record"])
    assert [row[1] for row in found["calls"]] == ["50", "300", "1", "1", "299"]


def test_the_coordinator_benchmark_gives_a_rate():
    ((ranks, *_, rate),) = tables("coordinator.py")["saturation"]
    assert ranks == "2" and int(rate.replace(",", "")) > 0


@pytest.mark.engines  # for its tokenizer
def test_the_gateway_benchmark_times_requests_and_chunks():
    found = tables("gateway.py")
    assert [row[0] for row in found["latency"]] == ["direct", "kvtide"]
    assert [row[2] for row in found["sizes"]] == ["kvtide"] * 3
    assert [row[2] for row in found["chunks"] if row[4]] == ["kvtide"] * 3


@pytest.mark.engines
def test_a_hosted_step_is_timed_beside_vllms_scheduler():
    rows = tables("bookkeeping.py", "hosted", "--peers", "vllm")["hosted"]
    assert [row[2] for row in rows] == ["1", "2", "1", "2"] and all(float(row[-1]) > 0 for row in rows)


@pytest.mark.engines
@pytest.mark.timeout(900)
def test_under_pressure_hosted_vllm_gives_plain_vllms_answers_and_recomputes_nothing():
    rows = tables("hosted_vllm.py", "pressure", python=WITH_VLLM)["pressure"]
    plain, offloading, kvtide = (int(row[3].replace(",", "")) for row in rows)
    assert plain > offloading >= kvtide == 0
    assert all(int(row[4]) > 0 and row[8] == "40 of 40" for row in rows)


@pytest.mark.engines
@pytest.mark.timeout(900)
def test_a_burst_is_answered_in_full_by_round_robin_and_through_the_gateway():
    """Its other figures depend on how fast the requests arrive and the copies end."""
    *ways, _ = tables("burst.py", "burst")["burst"]
    assert [row[0] for row in ways] == ["round robin", "gateway"]
    assert all(float(row[2].replace(",", "")) >= 160 for row in ways)


def test_the_agents_benchmark_sets_kvtide_beside_every_other_rule():
    found = tables("agents.py", "cases", "knee")
    gains = {row[1]: float(row[3].rstrip("x")) for row in found["cases"]}
    assert len(gains) == 6 and gains["kvtide"] > 1.3 and all(gain >= 1 for gain in gains.values())
    assert all(float(rate) > 0 for rate in found["knee"][0])


def test_the_shares_benchmark_moves_the_memory_to_the_second_model():
    before, after = tables("shares.py", "moving")["moving"]
    assert before[1].startswith("0% /") and not after[1].startswith("0% /")
