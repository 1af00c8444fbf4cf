"""All that we use of Ray's private API. pyproject.toml caps Ray's version for its sake."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.state import available_resources_per_node, state
from ray._private.utils import get_num_cpus
from ray._private.worker import global_worker
from ray.job_submission import JobSubmissionClient

# To connect, and then between one byte and the next.
REQUEST_SECONDS = 10, 60


class JobsClient(JobSubmissionClient):
    """Ray's own waits for ever for a head that has vanished without closing its connections."""

    def _do_request(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("timeout", REQUEST_SECONDS)
        return super()._do_request(*arguments, **options)


def free_resources() -> list[dict[str, float]]:
    """Each node's. The public function gives only the cluster's totals."""
    leaving = draining_nodes()
    return [free for node, free in available_resources_per_node().items() if node not in leaving]


def draining_nodes() -> set[str]:
    """The ids of those that have had notice of their end, and so take no new work."""
    return set(state.get_draining_nodes())


def has_autoscaler() -> bool:
    """Ray's second autoscaler, and KubeRay, give each node a type."""
    nodes = global_worker.gcs_client.get_all_node_info()  # type: ignore[attr-defined]
    return any(node.node_type_name for node in nodes.values())


def are_nodes_coming() -> bool:
    from ray.autoscaler.v2.sdk import get_cluster_status

    if not has_autoscaler():
        return False
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return bool(status.pending_launches or status.pending_nodes)


def usable_cpus() -> int:
    """This machine's, within a container's limit."""
    return int(get_num_cpus())


def create_auth_token() -> None:
    """Unless there is one, or authentication is off. Ray keeps it in `~/.ray/auth_token`."""
    ensure_token_if_auth_enabled()


@contextmanager
def loopback_only() -> Iterator[None]:
    """For a Ray that starts in this block. This process read the setting when it imported Ray."""
    was_open, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_open
