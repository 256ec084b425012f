"""The files in cluster/, checked without a cluster: against their schemas, the code and each other."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml

from app.cli.config_file import read_config_file
from app.errors import HTTP_STATUS
from app.metrics import FAMILIES, Meter, to_prometheus
from app.protocol.headers import CLIENT_TIMEOUT_S
from tests.servers import ROOT, shipped

MONITORING = ROOT / "cluster/monitoring"
SERVICE = shipped("cluster/rayservice.yaml")["spec"]
CLUSTER = SERVICE["rayClusterConfig"]
GROUPS = {"head": CLUSTER["headGroupSpec"]} | {g["groupName"]: g for g in CLUSTER["workerGroupSpecs"]}
RAY_UP = shipped("cluster/ray-up.yaml")
ALERTS = shipped("cluster/monitoring/alerts.yaml")["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


def pod(group):
    return GROUPS[group]["template"]["spec"]


def container(group):
    return pod(group)["containers"][0]


def environment(group):
    return {entry["name"]: entry.get("value") or entry["valueFrom"] for entry in container(group)["env"]}


def metric_names(queries):
    return set(re.findall(r"roundhouse_\w+", " ".join(queries)))


def promtool(*arguments):
    run = subprocess.run(["promtool", *arguments], cwd=MONITORING, capture_output=True, text=True, timeout=60)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize(
    ("text", "setup", "names"),
    [
        (SERVICE["serveConfigV2"], " ".join(pod("head")["initContainers"][0]["command"]), {"large"}),
        ((ROOT / "cluster/serve_config.yaml").read_text(), RAY_UP["head_setup_commands"][0], set()),
    ],
    ids=["kuberay", "ray-up"],
)
def test_the_serve_configs_are_valid_on_a_new_volume(tmp_path, monkeypatch, text, setup, names):
    monkeypatch.chdir(ROOT)
    for folder in re.findall(r"/shared/(\w+)", setup):
        (tmp_path / folder).mkdir()
    path = tmp_path / "config.yaml"
    path.write_text(text.replace("/shared/", f"{tmp_path}/"))
    file = read_config_file(path)
    config = file.models["roundhouse"]
    assert file.warnings == []
    assert set(config.owners) == {"chat", "sql", "json", "embed", "auto"} | names
    chat = config.generators["chat"]
    assert {Path(f).parent for f in (config.state_dir, chat.adapter_dir, chat.disk_cache.path)} == {tmp_path}


@pytest.mark.parametrize("group", GROUPS)
def test_every_pod_has_the_volume_both_keys_and_time_to_drain(group):
    claim, variables = shipped("cluster/volume.yaml"), environment(group)
    [volume] = pod(group)["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert container(group)["volumeMounts"] == [{"name": volume["name"], "mountPath": "/shared"}]
    assert variables["HF_HOME"].startswith("/shared/")
    assert variables["ROUNDHOUSE_API_KEY"]["secretKeyRef"]["key"] == "api-key"
    assert variables["ROUNDHOUSE_ADMIN_KEY"]["secretKeyRef"]["key"] == "admin-key"
    assert variables["ROUNDHOUSE_SERVER_ID"] == environment("head")["ROUNDHOUSE_SERVER_ID"]  # for upgrades
    assert "RAY_gcs_rpc_server_reconnect_timeout_s" not in variables  # KubeRay gives workers the longer one
    drain = int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert drain < pod(group)["terminationGracePeriodSeconds"]
    assert drain <= SERVICE["rayClusterDeletionDelaySeconds"]


def test_the_worker_groups_can_hold_every_model_at_its_largest():
    [application] = yaml.safe_load(SERVICE["serveConfigV2"])["applications"]
    wanted = dict.fromkeys(GROUPS, 0)
    for deployment in application["deployments"]:
        options = deployment["ray_actor_options"]
        group = "gpu" if options.get("num_gpus") else options["label_selector"]["pool"]
        limits = container(group)["resources"]["limits"]
        assert GROUPS[group]["labels"] == {"pool": group}
        assert options["num_cpus"] <= int(limits["cpu"])
        assert options.get("num_gpus", 0) <= int(limits.get("nvidia.com/gpu", 0))
        replicas = deployment.get("autoscaling_config", {}).get("max_replicas")
        wanted[group] += options["num_cpus"] * (replicas or deployment.get("num_replicas", 1))
    assert wanted.pop("head") == 0
    for group, cpus in wanted.items():
        assert cpus <= GROUPS[group]["maxReplicas"] * int(container(group)["resources"]["limits"]["cpu"])


def test_the_ray_version_is_the_images():
    assert f"ray=={CLUSTER['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


def test_the_ray_up_file_fits_rays_schema_and_deploys_its_config():
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(RAY_UP, schema)
    [(remote, local)] = RAY_UP["file_mounts"].items()
    assert (ROOT / local / "serve_config.yaml").is_file()
    assert f"serve deploy {remote}/serve_config.yaml" in RAY_UP["head_start_ray_commands"]


def test_ray_up_and_kuberay_set_serve_up_alike():
    given = dict(re.findall(r"--env (RAY_SERVE_\w+)=(\S+)", " ".join(RAY_UP["docker"]["run_options"])))
    assert given == {name: value for name, value in environment("head").items() if "RAY_SERVE_" in name}
    assert float(given["RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S"]) == CLIENT_TIMEOUT_S


def test_the_build_context_is_what_the_dockerfile_copies():
    copies = re.findall(r"^COPY (.+) \S+$", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE)
    copied = set(" ".join(copies).split())
    assert copied == set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert [name for name in copied if not (ROOT / name).exists()] == []


def test_alerts_and_panels_use_only_metrics_that_the_server_gives():
    meter = Meter()
    for family, (kind, _) in FAMILIES.items():
        (meter.observe if kind == "histogram" else meter.add)(family, 1, model="chat")
    given = set(re.findall(r"^roundhouse_\w+", to_prometheus(meter.samples).decode(), re.MULTILINE))
    for queries in (QUERIES, [alert["expr"] for alert in ALERTS]):
        assert metric_names(queries)
        assert metric_names(queries) - given == set()


def test_alerts_watch_every_outcome_that_is_not_the_clients_fault():
    patterns = re.findall(r'outcome=~"(.+?)"', " ".join(alert["expr"] for alert in ALERTS))
    outages = {code for status, code in HTTP_STATUS.values() if status == 429 or status >= 500}
    outages.remove("rate_limit_exceeded")  # a key that is over its own rate says nothing about the server
    assert set("|".join(patterns).split("|")) == outages | {"internal_error", "remote_error"}


def test_every_alert_has_a_case_that_fires_it():
    tests = shipped("cluster/monitoring/alerts_test.yaml")["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case["exp_alerts"]}
    assert fired == {alert["alert"] for alert in ALERTS}


@needs_promtool
def test_alerts_fire_when_they_should():
    promtool("test", "rules", "alerts_test.yaml")


@needs_promtool
def test_prometheus_accepts_the_scrape_config_and_the_panels_queries(tmp_path):
    promtool("check", "config", "--syntax-only", "prometheus.yaml")
    rules = [
        {"record": f"panel:{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(QUERIES)
    ]
    path = tmp_path / "panels.yaml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", path)


def test_the_head_keeps_its_state_in_the_redis_that_we_ship():
    service, store = yaml.safe_load_all((ROOT / "cluster/redis.yaml").read_text())
    options, [redis] = CLUSTER["gcsFaultToleranceOptions"], store["spec"]["template"]["spec"]["containers"]
    assert options["redisAddress"] == f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert options["redisPassword"]["valueFrom"] == redis["env"][0]["valueFrom"]
    assert service["spec"]["selector"] == store["spec"]["template"]["metadata"]["labels"]


def test_the_grpc_service_has_the_configs_port_and_the_pods_of_the_ingress():
    service = shipped("cluster/grpc.yaml")["spec"]
    [application] = yaml.safe_load(SERVICE["serveConfigV2"])["applications"]
    [ingress] = [each for each in application["deployments"] if each["name"] == "ingress"]
    group = GROUPS[ingress["ray_actor_options"]["label_selector"]["pool"]]
    assert [port["port"] for port in service["ports"]] == [application["args"]["grpc_port"]]
    assert service["selector"] == group["template"]["metadata"]["labels"]
