"""An operator's five questions, answered from a real Prometheus, the JSON log and one recorded file."""

import json
import re
import subprocess
import sys

import httpx

from tests.support.harness import tools
from tests.support.rigs import Rig, asking
from tests.support.servers import ROOT, Process, proxy, wait_for

HEALTHY, DROPPED, RESUMED = "raw-analysis-then-final", "missing-start-between-messages", "call-token-with-no-recipient"
SHARE, BY_MODEL, LOST, LATENCY = re.findall(r"(?s)```promql\n(.*?)```", (ROOT / "docs/operating.md").read_text())
PANELS = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
ALERTS = ROOT / "deploy/alerts.yml"


def prometheus_for(front, folder):
    scrape = {"job_name": "a", "metrics_path": "/harmony-sse/metrics", "static_configs": [{"targets": [front.url[7:]]}]}
    every = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = folder / "prometheus.yml"
    config.write_text(json.dumps({"global": every, "rule_files": [str(ALERTS)], "scrape_configs": [scrape]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", "--web.listen-address=127.0.0.1:{port}"]
    return Process("prometheus", *flags, ready="/-/ready")


def query(prometheus, expression):
    reply = httpx.get(f"{prometheus.url}/api/v1/query", params={"query": expression})
    assert reply.status_code in (200, 503), reply.text
    series = reply.json()["data"]["result"] if reply.status_code == 200 else []
    return {tuple(entry["metric"].values()): float(entry["value"][1]) for entry in series}


def send(front, *names):
    for name in names:
        request = asking(f"My secret. Case {name};", tools=tools("tide_times"), stream=True)
        assert httpx.post(f"{front.url}/v1/chat/completions", json=request, headers={"x-request-id": name}).is_success


def replay(*arguments):
    command = [sys.executable, "-m", "harmony_sse", "replay", *arguments]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def check_what_is_shipped(prometheus):
    for target in (target for panel in PANELS for target in panel["targets"]):
        assert query(prometheus, target["expr"].replace("$__rate_interval", "5m")), target
    rules = httpx.get(f"{prometheus.url}/api/v1/rules").json()["data"]["groups"][0]["rules"]
    assert {(rule["health"], rule["state"]) for rule in rules} == {("ok", "inactive")}
    for rule in rules:  # each has series to look at
        assert query(prometheus, re.sub(r" > [\d.]+$", "", rule["query"])), rule["name"]


def test_the_five_questions(tmp_path):
    folder = tmp_path / "turns"
    with (
        Rig(tmp_path, "dynamo-1.6.1") as rig,
        proxy(rig.url, "--log-format", "json", "--record", folder) as front,
    ):
        send(front, HEALTHY)
        with prometheus_for(front, tmp_path) as prometheus:
            wait_for(lambda: query(prometheus, "harmony_sse_added_seconds_count"))
            send(front, *[HEALTHY] * 6, DROPPED, RESUMED)
            wait_for(lambda: set(query(prometheus, "harmony_sse_added_seconds_count").values()) == {9})

            assert 0.2 < query(prometheus, SHARE)[()] < 0.3
            assert query(prometheus, LOST) == {(): 0}
            assert query(prometheus, BY_MODEL).keys() == {("malformed_output", "gpt-oss"), ("empty_turn", "gpt-oss")}
            assert query(prometheus, LATENCY)[()] > 0
            check_what_is_shipped(prometheus)
        lines = [line for line in map(json.loads, front.log.splitlines()) if "cause" in line]
    assert [(line["request_id"], line["engine"]) for line in lines] == [(DROPPED, "dynamo"), (RESUMED, "dynamo")]

    (file,) = folder.glob(f"*{lines[0]['cause']}*")
    shown = replay("--json", file)
    assert shown["before"]["tool_calls"] == []
    assert shown["after"]["tool_calls"][0]["name"] == "tide_times"
    assert "secret" not in file.read_text()

    case = tmp_path / "case.jsonl"
    case.write_text(json.dumps(replay("--case", file)) + "\n")
    assert "<|end|><|channel|>commentary to=functions.tide_times" in case.read_text()
    subprocess.run([sys.executable, ROOT / "tests/conformance/check.py", case], check=True)
