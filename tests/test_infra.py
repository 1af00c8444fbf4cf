"""The deployment files, by their tools' own schemas. tests/cluster checks the Compose file."""

import gzip
import os
import shlex
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parents[1]
# KubeRay's rayclusters.crd.yaml.gz and rayjobs.crd.yaml.gz.
SCHEMAS = Path(os.environ.get("KUBERAY_SCHEMAS") or ROOT.parent / "shared/kuberay")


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


@pytest.mark.parametrize("name", ["ray-cluster.yaml", "ray-job.yaml"])
def test_a_manifest_meets_kuberay_s_schema(name):
    manifest = read(f"kuberay/{name}")
    path = SCHEMAS / f"{manifest['kind'].lower()}s.crd.yaml.gz"
    if not path.exists():
        pytest.skip("KUBERAY_SCHEMAS names no folder with KubeRay's schemas")
    definition = yaml.load(gzip.decompress(path.read_bytes()), yaml.CSafeLoader)["spec"]
    versions = {f"{definition['group']}/{v['name']}": v for v in definition["versions"]}
    schema = closed(versions[manifest["apiVersion"]]["schema"]["openAPIV3Schema"])
    validator = jsonschema.Draft7Validator(schema)
    validator.validate(manifest)
    manifest["spec"].get("rayClusterSpec", manifest["spec"])["workerGroupSpecs"][0]["replica"] = 1
    assert not validator.is_valid(manifest)


@pytest.mark.parametrize("name", ["ray-cluster.yaml", "ray-job.yaml"])
def test_a_manifest_has_gpu_workers_our_ray_and_secrets_by_reference(name):
    spec = read(f"kuberay/{name}")["spec"]
    spec = spec.get("rayClusterSpec", spec)
    assert (spec["rayVersion"], spec["authOptions"]["mode"]) == (version("ray"), "token")
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    containers = [c for group in groups for c in group["template"]["spec"]["containers"]]
    assert ["nvidia.com/gpu" in c["resources"]["limits"] for c in containers] == [False, True]
    assert all("env" not in c and "secretRef" in c["envFrom"][0] for c in containers)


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
    assert [line for line in lines if line.startswith("USER")] == ["USER 1000"]
