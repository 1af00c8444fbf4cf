"""Refuses a job whose data or checkpoint folder is on a disk that some node doesn't have."""

import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray

from crossfuse.pipeline.errors import InputError

PROBE_SECONDS = 60


def unseen(paths: list[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]


def require_visible(keys: Mapping[str, str], host: str, missing: list[str]) -> None:
    """Raises InputError for the first `missing` path. `keys` has each path's config key."""
    if not missing:
        return
    key = keys[missing[0]]
    reason = "Every worker reads its own share of the data"
    if key == "checkpoint.path":
        reason = "Each worker saves its own shards, which must outlive its node"
    raise InputError(
        f"{key} is local to the driver's node: {host} can't see {missing[0]}. {reason}. "
        f"Set {key} to s3://BUCKET/FOLDER, or to a disk that every node mounts."
    )


def check_nodes(keys: Mapping[str, str], resource: str) -> None:
    """Checks the paths from every other node that has the resource that workers need."""
    here = ray.get_runtime_context().get_node_id()
    probe: Any = ray.remote(num_cpus=0)(lambda paths: (socket.gethostname(), unseen(paths)))
    probes = [
        probe.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(list(keys))
        for node in ray.nodes()
        if keys and node["Alive"] and node["Resources"].get(resource) and node["NodeID"] != here
    ]
    # A node that doesn't answer is not the user's mistake, and its workers will look again.
    for answer in ray.wait(probes, num_returns=len(probes), timeout=PROBE_SECONDS)[0]:
        try:
            require_visible(keys, *ray.get(answer))
        except ray.exceptions.RayError:
            continue
