"""`kvtide plan` and `kvtide simulate`."""

import json
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO

import pytest
from typer.testing import CliRunner

from kvtide.core.packing import Packing
from kvtide.errors import InputError
from kvtide.layout.architectures import KNOWN
from kvtide.layout.resolve import load_config, resolve_layout
from kvtide_service.cli import app
from model_configs import EXPECTED, model_folder
from serving import TOKEN_BYTES, kvtide, small_model


def run(command, model, flags=""):
    return CliRunner().invoke(app, [command, "--model", str(model), *flags.split()], catch_exceptions=False).stdout


@pytest.fixture
def model(tmp_path):
    return small_model(tmp_path)


def test_plan_gives_tokens_per_tier_the_budget_and_the_concurrency(model):
    flags = "--ranks 2 --device-tokens 10240 --host-size 1MiB --isl 64 --osl 960"
    plan = json.loads(run("plan", model, f"{flags} --json"))
    assert (plan["bytes_per_token"], plan["device"]["tokens"], plan["host"]["tokens"]) == (TOKEN_BYTES, 10240, 16384)
    budget = plan["host_budget"]
    assert budget["bytes"] == budget["terms"][budget["bound_by"]] == min(budget["terms"].values()) == 1 << 20
    assert plan["concurrency"] == {"at_full_length": 20, "started_together": 42, "ages_spread": 36}
    assert "36 in steady state, 42 in a burst, 20 in the worst case" in " ".join(run("plan", model, flags).split())


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "glm_moe_dsa", "qwen3_next", "mamba2"])
def test_a_count_of_tokens_is_what_fits_with_indexers_and_state(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    plan = json.loads(run("plan", tmp_path, "--ranks 3 --device-tokens 64000 --host-tokens 256000 --json"))
    for tier, asked in ("device", 64000), ("host", 256000):
        blocks = plan[tier]["bytes"] // plan["block_bytes"]
        assert asked <= plan[tier]["tokens"] == 32 * blocks <= 1.1 * asked


def test_a_hybrid_model_hits_all_the_tokens_that_its_host_tier_was_sized_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_next"}))
    prompts = [list(range(100 * at, 100 * at + 25)) for at in range(4)] * 2
    records = (
        {"timestamp": 5000 * at, "input_length": 24 * 512 + 1, "output_length": 1, "hash_ids": ids}
        for at, ids in enumerate(prompts)
    )
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = f"--trace {tmp_path}/trace.jsonl --json"
    outcome = json.loads(run("simulate", tmp_path, f"--device-tokens 12800 --host-tokens 49152 {flags}"))
    assert sum(outcome["cached_tokens"].values()) == 4 * 24 * 512
    plan = json.loads(run("plan", tmp_path, "--json"))
    assert plan["block_bytes"] == 32 * (plan["bytes_per_token"] + plan["snapshot_bytes"] / 4096)
    sweep = json.loads(run("simulate", tmp_path, f"--sweep --block-size 32 {flags}"))["sweep"]
    assert all(point["cache_bytes"] == point["cache_tokens"] // 32 * plan["block_bytes"] for point in sweep)
    assert (sweep[0]["lru"], sweep[-1]["lru"]) == (0, outcome["hit_rate"])


def test_plan_cuts_the_host_tier_up_as_a_gpu_node_does(model):
    plan = json.loads(run("plan", model, "--kv-dtype bf16 --block-size 512 --host-size 100MB --json"))
    layout = resolve_layout(load_config(str(model)), block_size=512, kv_dtype="bf16")
    packing = Packing.of(layout)
    (packed,) = packing.slot_bytes.values()
    geometry = packing.geometry(layout.page_bytes, 10**8)
    assert plan["host"]["bytes"] == geometry.capacity_bytes([*layout.page_bytes, packed])


def test_the_budget_does_not_depend_on_the_pool(model):
    plans = (json.loads(run("plan", model, f"--device-tokens {tokens} --json")) for tokens in (64, 10**9))
    small, large = (plan["host_budget"]["bytes"] for plan in plans)
    assert large == pytest.approx(small, rel=0.2)  # the machine's free memory moves between the two


def test_plan_agrees_with_the_known_layouts(tmp_path):
    flags = "--kv-dtype bf16 --device-size 4GiB --isl 100 --osl 100 --json"
    for name, expected in EXPECTED.items():
        plan = json.loads(run("plan", model_folder(name, tmp_path), flags))
        assert (plan["bytes_per_token"], plan["groups"]) == (expected["bytes_per_token_bf16"], expected["groups"]), name


def test_plan_as_a_command_prints_only_its_json(model):
    ran = kvtide("plan", "--model", model, "--device-tokens", 4096, "--json")
    assert (json.loads(ran.stdout)["device"]["bytes"], ran.stderr) == (4096 * TOKEN_BYTES, "")


def test_every_architecture_is_sized_the_same_without_torch(tmp_path):
    for name in KNOWN:
        (tmp_path / f"{name}.json").write_text(json.dumps({"model_type": name, "dtype": "float16"}))
    (tmp_path / "kimi.json").write_text('{"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}')
    script = f"""
from pathlib import Path
from kvtide.errors import InputError
from kvtide.layout.resolve import load_config, resolve_layout
def sized(path):
    try:
        return resolve_layout(load_config(str(path)), kv_dtype="fp8")
    except InputError as error:
        return error
print(*map(sized, sorted(Path({str(tmp_path)!r}).iterdir())), sep="\\n")
"""
    hidden = "from kvtide_service.commands.imports import hide_torch; hide_torch()"
    without = subprocess.run([sys.executable, "-c", hidden + script], capture_output=True, text=True, check=True)
    with redirect_stdout(here := StringIO()):
        exec(script, {})
    assert without.stdout == here.getvalue() and without.stdout.count("Layout(") > 0.9 * len(KNOWN)


def test_simulate_reports_the_run_and_draws_it(model, tmp_path):
    flags = "--ranks 2 --device-tokens 2048 --host-tokens 4096 --isl 32 --osl 224 --requests 80 --concurrency 40"
    outcome = json.loads(run("simulate", model, f"{flags} --json --plot {tmp_path}/run.png"))
    assert (outcome["finished"], outcome["refused"], outcome["recomputed_tokens"]) == (80, 0, 0)
    assert outcome["bound_steps"] == pytest.approx(80 * 224 * (32 + 223 / 2) / 4096)
    assert outcome["bound_steps"] < outcome["steps"] and outcome["suspensions"] > 0
    assert 0 < outcome["host_peak_bytes"] <= 4096 * TOKEN_BYTES
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_simulate_counts_a_traces_hits_and_says_why_it_refused(model, tmp_path):
    lines = [(0, 1024, [1, 2]), (9000, 1536, [1, 2, 3]), (9500, 4096, list(range(10, 18)))]
    records = ({"timestamp": t, "input_length": n, "output_length": 2, "hash_ids": ids} for t, n, ids in lines)
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = f"--device-tokens 2048 --host-size 0 --trace {tmp_path}/trace.jsonl"
    outcome = json.loads(run("simulate", model, f"{flags} --json"))
    assert (outcome["finished"], outcome["refused"], outcome["hit_rate"]) == (2, 1, 1024 / 2560)
    assert "4,098 tokens" in " ".join(run("simulate", model, flags).split())


def test_simulate_shows_how_it_read_a_trace_and_can_be_told(model, tmp_path):
    rows = ({"timestamp": at, "input_length": 100, "output_length": 1, "hash_ids": [1, at]} for at in (0, 9))
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = f"--device-tokens 2048 --host-size 0 --trace {tmp_path}/trace.jsonl"
    assert "times in ms and blocks of 64 tokens" in " ".join(run("simulate", model, flags).split())
    told = json.loads(run("simulate", model, f"{flags} --trace-time-unit s --trace-block-size 96 --json"))
    assert (told["trace"]["seconds"], told["trace"]["block_size"], told["hit_rate"]) == (9, 96, 96 / 200)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--isl 8 --osl 8", "--device-tokens"),
        ("--device-tokens 64 --isl 8", "both --isl and --osl"),
        ("--device-tokens 64 --isl 8 --osl 8 --plot run.txt", "what kind of image"),
        ("--device-tokens 64 --isl 8 --osl 8 --host-size 1MiB --host-tokens 64", "Set one"),
        ("--device-tokens 64 --isl 8 --osl 8 --host-tokens 16", "less than one block"),
    ],
)
def test_simulate_names_what_is_missing(model, flags, cause):
    with pytest.raises(InputError, match=cause):
        run("simulate", model, flags)


def simulated_with_planned_host(model, flags, more=""):
    """The outcomes with the host tier that `plan` asks for, and with half of it."""
    needed = json.loads(run("plan", model, f"{flags} --json"))["host_needed"]["bytes"]
    return [json.loads(run("simulate", model, f"{flags} {more} --host-size {needed // n}B --json")) for n in (1, 2)]


@pytest.mark.parametrize(("count", "ranks", "isl", "osl"), [(40, 1, 64, 448), (60, 2, 128, 512), (24, 1, 400, 200)])
def test_the_host_tier_planned_for_a_concurrency_starts_all_the_requests_together(count, ranks, isl, osl, model):
    flags = f"--ranks {ranks} --device-tokens 10240 --isl {isl} --osl {osl} --concurrency {count}"
    enough, half = simulated_with_planned_host(model, flags, f"--requests {count}")
    assert enough["queue_wait_s"]["max"] < 1 < half["queue_wait_s"]["max"]
    assert enough["recomputed_tokens"] == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_host_tier_planned_for_agents_keeps_their_contexts(ranks, model):
    flags = f"--ranks {ranks} --device-tokens 2048 --isl 500 --osl 8 --agents 24"
    enough, half = simulated_with_planned_host(model, flags, "--max-turns 4 --max-think-s 3 --order arrival")
    assert enough["missed_tokens"]["evicted"] < half["missed_tokens"]["evicted"] / 10
    assert (enough["finished"], enough["conversations"]) == (192, 48)


@pytest.mark.parametrize("clients", ["--agents 4", "--concurrency 8"])
def test_no_host_tier_is_planned_for_what_the_pools_hold(clients, model):
    flags = f"--device-tokens 4096 --isl 500 --osl 8 {clients}"
    assert "host tier needed none," in " ".join(run("plan", model, flags).split())
    outcome = json.loads(run("simulate", model, f"{flags} --requests 80 --host-size 0 --json"))
    assert (outcome["missed_tokens"]["evicted"], outcome["suspensions"]) == (0, 0)
    assert outcome["queue_wait_s"]["max"] < 1


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--concurrency 9", "only 8 of their prompts"),
        ("--concurrency 8 --max-batch-size 7", "--max-batch-size"),
        ("--concurrency 8 --policy guaranteed_no_evict", "suspends no request"),
        ("--agents 1 --max-seq-len 599", "refused"),
    ],
)
def test_plan_says_why_no_host_tier_is_enough(flags, reason, model):
    needed = json.loads(run("plan", model, f"--device-tokens 4096 --isl 500 --osl 100 {flags} --json"))["host_needed"]
    assert needed["bytes"] is None and reason in needed["reason"]


def test_a_stated_rate_goes_before_a_gpus_estimate(model):
    flags = "--device-tokens 512 --isl 64 --osl 4 --requests 2 --json --step-ms 7"
    plain, estimated = (json.loads(run("simulate", model, flags + gpu))["cost_model"] for gpu in ("", " --gpu H100"))
    assert (plain["step_s"], plain["kv_bytes_per_s"], plain["attention_pairs_per_s"]) == (0.007, None, None)
    assert (estimated["step_s"], estimated["kv_bytes_per_s"]) == (0.007, pytest.approx(2.68e12))
