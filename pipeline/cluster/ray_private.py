"""All that we use of Ray's private API. pyproject.toml caps Ray's version for its sake."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.state import available_resources_per_node
from ray._private.utils import get_num_cpus


def free_resources() -> list[dict[str, float]]:
    """Each node's. The public function gives only the cluster's totals."""
    return list(available_resources_per_node().values())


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
