"""The deployment files, by their tools' own schemas. tests/cluster checks the Compose file."""

import gzip
import os
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from typer.main import get_command

from crossfuse.jobs.cli.app import app
from crossfuse.pipeline.server.supervisor import FINISHING_SECONDS
from crossfuse.pipeline.tracking.nights import EXIT_STATUSES

ROOT = Path(__file__).parents[1]
# KubeRay's rayclusters.crd.yaml.gz, rayjobs.crd.yaml.gz and raycronjobs.crd.yaml.gz.
SCHEMAS = Path(os.environ.get("KUBERAY_SCHEMAS") or ROOT.parent / "shared/kuberay")
MANIFESTS = ["kuberay/ray-cluster.yaml", "kuberay/ray-job.yaml", "schedules/ray-cron-job.yaml"]


def read(name):
    return yaml.safe_load((ROOT / "infra" / name).read_text())


def closed(schema):
    """Kubernetes refuses a field that a schema doesn't list, and JSON Schema by itself doesn't."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {key: closed(part) for key, part in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


def kuberay_schema(kind):
    path = SCHEMAS / f"{kind.lower()}s.crd.yaml.gz"
    if not path.exists():
        pytest.skip("KUBERAY_SCHEMAS names no folder with KubeRay's schemas")
    definition = yaml.load(gzip.decompress(path.read_bytes()), yaml.CSafeLoader)["spec"]
    (schema,) = (v["schema"] for v in definition["versions"] if v["name"] == "v1")
    return closed(schema["openAPIV3Schema"])


def cluster_of(manifest):
    spec = manifest["spec"].get("jobTemplate", manifest["spec"])
    return spec.get("rayClusterSpec", spec)


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_meets_kuberay_s_schema(name):
    manifest = read(name)
    assert manifest["apiVersion"] == "ray.io/v1"
    validator = jsonschema.Draft7Validator(kuberay_schema(manifest["kind"]))
    validator.validate(manifest)
    cluster_of(manifest)["workerGroupSpecs"][0]["replica"] = 1
    assert not validator.is_valid(manifest)


def test_the_cron_job_has_a_valid_pod_and_retries_only_what_may_change():
    job = read("schedules/cron-job.yaml")["spec"]["jobTemplate"]["spec"]
    (rule,) = job["podFailurePolicy"]["rules"]
    final = [2, EXIT_STATUSES["rejected"], EXIT_STATUSES["bad_data"]]
    assert rule["onExitCodes"]["values"] == final
    schema = kuberay_schema("RayCluster")
    for key in ("spec", "headGroupSpec", "template"):
        schema = schema["properties"][key]
    jsonschema.Draft7Validator(schema).validate(job["template"])


def test_a_night_ends_before_the_next_and_kuberay_retries_no_verdict():
    own_cluster = read("schedules/ray-cron-job.yaml")["spec"]["jobTemplate"]
    for job in (own_cluster, read("schedules/cron-job.yaml")["spec"]["jobTemplate"]["spec"]):
        assert job["activeDeadlineSeconds"] < 24 * 3600
    assert "--exit-zero" in own_cluster["entrypoint"].split()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_timer_and_its_service(tmp_path):
    for unit in (ROOT / "infra/schedules").glob("crossfuse-nightly.*"):
        text = unit.read_text().replace("/opt/crossfuse/.venv", sys.prefix)
        (tmp_path / unit.name).write_text(text)
    units = [tmp_path / f"crossfuse-nightly.{kind}" for kind in ("service", "timer")]
    checked = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert checked.returncode == 0 and "crossfuse" not in checked.stderr, checked.stderr


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_has_gpu_workers_our_ray_and_secrets_by_reference(name):
    spec = cluster_of(read(name))
    assert (spec["rayVersion"], spec["authOptions"]["mode"]) == (version("ray"), "token")
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    containers = [c for group in groups for c in group["template"]["spec"]["containers"]]
    assert ["nvidia.com/gpu" in c["resources"]["limits"] for c in containers] == [False, True]
    assert all("env" not in c and "secretRef" in c["envFrom"][0] for c in containers)


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_worker_pod_is_a_whole_host_with_shared_memory_for_nccl(name):
    manifest = read(name)
    (group,) = cluster_of(manifest)["workerGroupSpecs"]
    pod = group["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "8"
    assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}]
    assert volume["emptyDir"]["medium"] == "Memory"
    shared = int(volume["emptyDir"]["sizeLimit"].removesuffix("Gi")) << 30
    assert shared - int(group["rayStartParams"]["object-store-memory"]) >= 8 << 30
    if entrypoint := manifest["spec"].get("jobTemplate", manifest["spec"]).get("entrypoint"):
        assert f"cluster.workers={8 * group['replicas']}" in entrypoint.split()


def test_the_vm_file_meets_ray_s_schema():
    config = prepare_config(read("ray-vms.yaml"))
    validate_config(config)
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"max_worker": 1})


def test_the_image_copies_what_its_context_holds_and_does_not_run_as_root():
    lines = (ROOT / "infra/Dockerfile").read_text().splitlines()
    copied = {p for line in lines if line.startswith("COPY") for p in shlex.split(line)[1:-1]}
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    assert copied == kept
    assert all((ROOT / path).exists() for path in copied)
    assert {"gcc", "g++"} <= set(" ".join(lines).split())
    assert "HOME=/home/crossfuse" in " ".join(lines).split()
    assert [line for line in lines if line.startswith("USER")] == ["USER 1000"]


def test_the_server_s_deployment_has_a_valid_pod_that_outlasts_its_drain():
    deployment, service, scaler = yaml.safe_load_all((ROOT / "infra/serving.yaml").read_text())
    pod, schema = deployment["spec"]["template"], kuberay_schema("RayCluster")
    for key in ("spec", "headGroupSpec", "template"):
        schema = schema["properties"][key]
    jsonschema.Draft7Validator(schema).validate(pod)
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert scaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    (container,) = pod["spec"]["containers"]
    _, name, *words = container["command"] + container["args"]
    given = get_command(app).commands[name].make_context(name, words).params
    assert given["port"] == container["ports"][0]["containerPort"]
    assert given["drain_seconds"] + FINISHING_SECONDS < pod["spec"]["terminationGracePeriodSeconds"]
