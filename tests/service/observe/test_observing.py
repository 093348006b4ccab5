"""Metrics, probes, logs and the operator's commands."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvtide.core.coordinator.config import CoordinatorConfig
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.rank import RankState
from kvtide.memory.budget import GIB, NodeMemory
from kvtide.memory.cgroup import Limit
from kvtide_service import InvalidRequest
from kvtide_service.commands import doctor
from kvtide_service.commands.generate import generate
from kvtide_service.coordinator.observe.watchdog import SILENT_S, Watchdog
from serving import SMALL_CONFIG, answer, logprobs, prompt, save_tokenizer, until
from simulated import LAYOUT

HOSTILE = 'id\n\x1b[2J[bold]"} 1'


def test_the_documented_metrics_are_the_served_ones(secured):
    families = text_string_to_metric_families(secured.get("/metrics"))
    served = {f.name + "_total" * (f.type == "counter"): f.samples for f in families if f.name.startswith("kvtide_")}
    manual = Path(__file__).parents[3].joinpath("docs/operations.md").read_text()
    first_cells = re.findall(r"^\| (`kvtide_[^|]+)", manual, re.MULTILINE)
    documented = set(re.findall(r"kvtide_\w+", "".join(first_cells)))
    assert {name for name, samples in served.items() if samples} <= documented <= served.keys()


def test_the_metrics_name_the_text_format_that_every_scraper_knows(secured):
    with urlopen(f"http://127.0.0.1:{secured.http_port}/metrics", timeout=30) as response:
        assert (response.headers.get_content_type(), response.headers.get_param("version")) == ("text/plain", "0.0.4")


def test_status_and_the_metrics_say_whether_the_cache_pays_off(secured, command):
    before = secured.client.status().cache.missed_tokens["never_seen"]
    hit = [secured.client.generate(prompt(61, 100), 2) for _ in range(2)][1].cached.device
    until(lambda: secured.metric("missed_tokens_total", reason="never_seen") - before == 200 - hit)
    cache = secured.client.status().cache
    assert cache.eviction == "learned" and cache.hit_tokens["device"] >= hit > 0
    assert secured.metric("estimated_hit_ratio", size="1") == cache.hit_rate > 0
    shown = " ".join(command("status").stdout.split())  # where a line wraps depends on the earlier tests' misses
    assert re.search(r"misses .*never seen before[^%]* estimated hit rate .*% at 2x", shown)


def test_metrics_count_what_happened(secured):
    def readings():
        return [
            *(secured.metric("requests_total", outcome=outcome) for outcome in ("ok", "invalid_argument")),
            *(secured.metric("prompt_tokens_total"), secured.metric("hit_tokens_total", tier="device")),
            *(secured.metric(f"{name}_seconds_count") for name in ("queue_wait", "time_to_first_token")),
            secured.metric("generated_tokens_total"),
        ]

    def after_a_scrape_that_shows(leases):
        until(lambda: secured.metric("sequences", state="leased") == leases)
        return readings()

    lease = secured.client.admit([1], 1, ttl=60)
    before = after_a_scrape_that_shows(1)
    hit = [secured.client.generate(prompt(60, 100), 7) for _ in range(2)][1].cached.device
    with pytest.raises(InvalidRequest):
        secured.client.generate([], 7)
    secured.client.release(lease)
    rises = [now - then for now, then in zip(after_a_scrape_that_shows(0), before, strict=True)]
    assert hit and rises == [2, 1, 200, hit, 2, 2, 14]
    assert secured.metric("tier_bytes", tier="host") == secured.metric("host_budget_bytes") == 4 << 20
    assert secured.metric("grant_bytes") == 4 << 20
    assert secured.metric("ranks_up") == secured.metric("ranks_expected") == 2
    with pytest.raises(HTTPError, match="404"):
        secured.get("/")


def test_a_rank_is_down_while_it_is_silent_with_work_and_not_while_it_is_idle():
    core = Coordinator(CoordinatorConfig(1), 1)
    model = core.serve("model", Footprint(LAYOUT))
    watchdog = Watchdog(core, {})
    for index in range(3):
        core.add_rank(model, index, 1, "node", 100)
        watchdog.heard(index, 0)
    core.cluster.ranks[1].state, core.cluster.ranks[2].offers[7] = RankState(running=1), 1000
    assert watchdog.ranks_up(1001) == [0, 2]
    assert watchdog.ranks_up(1001 + SILENT_S) == [0]
    watchdog.heard(1, 1001 + SILENT_S)
    assert watchdog.ranks_up(1002 + SILENT_S) == [0, 1]


def test_logs_are_json_with_request_ids_and_no_prompt_or_token(secured, client_of, secrets):
    client_of("ann").generate([917, 918, 919], 3, request_id=HOSTILE, salt="a private salt")
    lines = [json.loads(line) for line in secured.log.splitlines() if "kvtide_service" in line]
    ended = [line for line in lines if line.get("request_id") == HOSTILE][-1]
    assert (ended["tenant"], ended["outcome"], ended["generated_tokens"]) == ("ann", "ok", 3)
    for private in ("917, 918", "917 918", "a private salt", *secrets.tokens.values()):
        assert private not in secured.log


def test_top_and_the_metrics_show_a_wait_and_a_clients_text_stays_text(secured, client_of, command):
    leases = [secured.client.admit([1], 4095, ttl=120) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client_of("bob").generate, [1], 5, request_id=HOSTILE)
        until(lambda: secured.metric("waiting_requests", cause="device"))
        shown, page = command("top", "--interval", 0.1).stdout, secured.get("/metrics")
        for lease in leases:
            secured.client.release(lease)
        waiting.result()
    assert "1 waiting: 1 for room in the pool" in shown and "[bold]" in shown and "\x1b" not in shown
    assert len(re.findall(r"[#>+.]{20}", shown)) == 3
    assert "bold" not in page and "bob" not in page


def test_a_tenant_is_told_that_status_is_the_operators(command):
    ran = command("status", tenant="ann")
    (line,) = ran.stderr.splitlines()
    assert ran.returncode == 1 and "operator's token" in line and "KVTIDE_TOKEN" in line


def test_generate_streams_text_with_the_tokenizer_of_the_services_model(secured, command):
    words = Tokenizer(models.WordLevel({f"w{token}\x1b": token for token in range(SMALL_CONFIG["vocab_size"])}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(secured.client.describe().model)
    ran = command("generate", "--max-new-tokens", 6, "w5\x1b w7\x1b", tenant="ann")
    assert ran.stdout.split() == [f"w{token}" for token in answer([5, 7], 6)], ran.stderr


def test_generate_prints_a_line_of_json_for_each_tokens_logprobs(secured, tmp_path, capsys):
    folder = save_tokenizer(tmp_path / "words", [f"w{token}" for token in range(SMALL_CONFIG["vocab_size"])])
    generate(secured.client, "w5", max_new_tokens=6, logprobs=2, tokenizer_name=str(folder))
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["text"] for line in lines] == [f"w{token}" for token in answer([5], 6)]
    tops = [{entry["id"]: entry["logprob"] for entry in line["top"]} for line in lines]
    assert ([line["logprob"] for line in lines], tops) == logprobs(answer([5], 6), 2)


def test_doctor_tries_this_machine(capsys):
    doctor.doctor(1, 1 << 60, as_json=True)
    findings = {finding["check"]: finding for finding in json.loads(capsys.readouterr().out)}
    assert (findings["arena"]["verdict"], findings["budget"]["verdict"]) == ("ok", "warning")
    assert any("GB/s" in finding["observed"] for finding in findings.values())
    assert all(finding["advice"] for finding in findings.values() if finding["verdict"] != "ok")


def test_doctor_blames_the_container_for_a_budget_that_it_cuts():
    _, finding = doctor.budget(NodeMemory(512 * GIB, 400 * GIB, (Limit(16 * GIB, GIB),)), 4, 40 * GIB)
    assert (finding.verdict, finding.advice) == ("warning", "Raise the container's memory limit.")
