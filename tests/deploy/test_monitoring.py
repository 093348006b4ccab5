"""The dashboard and the alerts, against what the real service exports."""

import json
import re

import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from deploy.charts import ROOT, run
from kvtide_service.gateway.observe import Observer
from serving import serve_checking

pytestmark = pytest.mark.deploy

ALERTS = ROOT / "deploy/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"].replace("$__rate_interval", "1m") for panel in PANELS for target in panel["targets"]]

# Series in promtool's notation, START+STEP, where a step is a minute.
HEALTHY = {
    "up{}": "1+0",
    "kvtide_ready{}": "1+0",
    "kvtide_stalled_seconds{}": "1+0",
    "kvtide_ranks_up{}": "4+0",
    "kvtide_ranks_expected{}": "4+0",
    'kvtide_host_tier_up{node="a",}': "1+0",
    'kvtide_waiting_requests{cause="device",}': "50+0",
    'kvtide_faults{part="disk",}': "0+0",
    "kvtide_store_shares_epochs{}": "1+0",
    "kvtide_queue_limit{}": "100+0",
    'kvtide_requests_total{outcome="ok",}': "0+100",
    'kvtide_requests_total{outcome="unavailable",}': "0+1",
    'kvtide_generated_tokens_total{rank="0",}': "0+1000",
    'kvtide_recomputed_tokens_total{rank="0",}': "0+10",
    'kvtide_failed_copies_total{rank="0",}': "3+0",
    "kvtide_gateway_file_faults{}": "0+0",
    'kvtide_gateway_requests_total{status="200",}': "0+100",
    'kvtide_gateway_requests_total{status="400",}': "0+50",
    'kvtide_gateway_requests_total{status="502",}': "0+1",
    'kvtide_gateway_requests_without_lease_total{reason="service_down",}': "7+0",
}
FAULTS = {
    "KvtideUnreachable": {"up{}": "0+0"},
    "KvtideNotReady": {"kvtide_ready{}": "0+0", "kvtide_ranks_up{}": "0+0"},
    "KvtideStalled": {"kvtide_stalled_seconds{}": "0+60"},
    "KvtideRankDown": {"kvtide_ranks_up{}": "3+0"},
    "KvtideHostTierDown": {'kvtide_host_tier_up{node="a",}': "0+0"},
    "KvtidePartFailed": {'kvtide_faults{part="disk",}': "1+0"},
    "KvtideStoreNotShared": {"kvtide_store_shares_epochs{}": "0+0"},
    "KvtideQueueNearlyFull": {'kvtide_waiting_requests{cause="batch",}': "40+0"},
    "KvtideRequestsFailing": {'kvtide_requests_total{outcome="internal",}': "0+10"},
    "KvtideRecomputing": {'kvtide_recomputed_tokens_total{rank="0",}': "0+200"},
    "KvtideCopiesFailing": {'kvtide_failed_copies_total{rank="0",}': "0+1"},
    "KvtideGatewayFailing": {'kvtide_gateway_requests_total{status="504",}': "0+10"},
    "KvtideGatewayCannotReload": {"kvtide_gateway_file_faults{}": "1+0"},
    "KvtideGatewayWithoutLeases": {'kvtide_gateway_requests_without_lease_total{reason="service_down",}': "0+5"},
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    flags = "--metrics-listen", "127.0.0.1:0", "--device-tokens", 256, "--host-size", "8MiB", "--tenant-metrics"
    with serve_checking(*flags, "--store", tmp_path_factory.mktemp("store").as_uri()) as served:
        served.client.generate([1, 2], 3)
        (gateway := Observer(every_request=False)).report_files([])
        return served.get("/metrics"), generate_latest(gateway.registry).decode()


def test_promtool_accepts_the_metrics(exported):
    for text in exported:
        run("promtool", "check", "metrics", input=text)


def test_promtool_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    rules = [{"record": f"panel:query{index}", "expr": query} for index, query in enumerate(QUERIES)]
    (tmp_path / "queries").write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    run("promtool", "check", "rules", ALERTS, tmp_path / "queries")


def test_every_metric_and_label_that_a_query_names_exists(exported):
    samples = [sample for family in text_string_to_metric_families("".join(exported)) for sample in family.samples]
    for query in QUERIES + [rule["expr"] for rule in RULES]:
        for group, name, matchers in re.findall(r"(?:by \((\w+)\) \((?:rate\()?)?(kvtide_\w+)(\{.*?\})?", query):
            if name == "kvtide_model_host_bytes":  # it has series only behind connectors
                assert f"# TYPE {name} gauge" in exported[0]
                continue
            found = [sample for sample in samples if sample.name == name]
            labels = {pair for sample in found for pair in sample.labels.items()}
            assert found and group in ("", "job", *dict(labels)), query
            for label, values in re.findall(r'(\w+)=~?"([\w|]+)"', matchers):
                assert {(label, value) for value in values.split("|")} <= labels, query


@pytest.mark.parametrize("alert", [None, *(rule["alert"] for rule in RULES)])
def test_each_fault_fires_its_alert_and_no_other(alert, tmp_path):
    series = HEALTHY | (FAULTS[alert] if alert else {})
    inputs = [
        {"series": name.replace("}", 'job="ns/kvtide"}'), "values": f"{values}x30"} for name, values in series.items()
    ]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (tmp_path / "test").write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test")
