"""How many workers to start, and waiting until the cluster has room for them."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group

from crossfuse.pipeline.cluster.ray_private import are_nodes_coming, free_resources, has_autoscaler
from crossfuse.pipeline.config.training import ClusterConfig
from crossfuse.pipeline.errors import RunError

QUIET_SECONDS = 5.0
GIVE_UP_SECONDS = 3600.0
# The autoscaler looks at the demand every five seconds.
AUTOSCALER_SECONDS, MOST_NODES = 12.0, 64

Resources = dict[str, float]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workers:
    count: int
    use_gpu: bool
    cpus_each: int

    @property
    def bundle(self) -> Resources:
        return {"CPU": self.cpus_each} | ({"GPU": 1} if self.use_gpu else {})

    def room_on(self, node: Resources) -> int:
        return int(min(node.get(name, 0) // amount for name, amount in self.bundle.items()))

    def sized_for(self, nodes: Sequence[Resources]) -> "Workers":
        """These workers with as many cores as the nodes allow. A GPU takes only its share."""
        shares = [node.get("CPU", 0) for node in nodes]
        if self.use_gpu:
            shares = [node.get("CPU", 0) / node["GPU"] for node in nodes if node.get("GPU")]
        most = int(max(shares, default=1))
        for cpus in range(most, 1, -1):
            workers = replace(self, cpus_each=cpus)
            if sum(map(workers.room_on, nodes)) >= self.count:
                return workers
        return replace(self, cpus_each=1)


def wants_gpu(config: ClusterConfig, gpus: int) -> bool:
    return config.device == "cuda" or (config.device == "auto" and gpus > 0)


def live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def scale_up(config: ClusterConfig, runs: int = 1, shares_nodes: bool = False) -> None:
    """Has an autoscaler add the nodes that so many runs could use, since sizes follow the nodes.

    Ray tells neither a node's size nor the most there may be. So this waits for one node, and asks
    for more like it until none is coming. Unless it `shares_nodes`, a CPU worker wants a whole one.
    """
    first, is_autoscaled = Workers(1, config.device == "cuda", 1), has_autoscaler()
    if (is_autoscaled or config.device == "auto") and not any(map(first.room_on, live_nodes())):
        wait_for_room(first, least=1, patience=0)
    one = replace(wanted_workers(config), count=1, cpus_each=1)
    node = max(nodes := live_nodes(), key=one.room_on)
    if not (is_autoscaled and one.room_on(node)):
        return
    workers = config.workers or (sys.maxsize if one.use_gpu else config.min_workers)
    each = one.room_on(node) if one.use_gpu or shares_nodes else 1
    if (count := min(-(-runs * workers // each), MOST_NODES)) <= sum(
        map(bool, map(one.room_on, nodes))
    ):
        return
    log.info(f"Asking the autoscaler for up to {count} nodes")
    with closing(Reservations()) as asked:
        asked.add({name: node[name] for name in one.bundle}, count)
        began = stirred = time.monotonic()
        while asked.granted() < count:
            stirred = time.monotonic() if are_nodes_coming() else stirred
            if time.monotonic() > min(stirred + AUTOSCALER_SECONDS, began + config.wait_seconds):
                return
            time.sleep(1)


def wanted_workers(config: ClusterConfig) -> Workers:
    nodes = live_nodes()
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    use_gpu = wants_gpu(config, gpus)
    count = config.workers or max(gpus if use_gpu else 1, config.min_workers)
    return Workers(count, use_gpu, 1).sized_for(nodes)


def wait_for_room(
    preferred: Workers, least: int, patience: float, any_cores: bool = False
) -> Workers:
    """Gives `preferred` if it fits within `patience` seconds, or else as many as fit.

    With `any_cores`, it takes fewer cores for each worker at once, unless nodes are coming.
    """
    began, is_announced = time.monotonic(), False
    with _asking_for(preferred) as request:
        while not request.wait(QUIET_SECONDS):
            waited = time.monotonic() - began
            if not is_announced:
                is_announced = True
                fewer = (
                    f" After {patience:g} s, {least} will do." if least < preferred.count else ""
                )
                log.warning(f"Waiting for room for {preferred.count} worker(s).{fewer}")
            free = free_resources()
            count = min(sum(map(replace(preferred, cpus_each=1).room_on, free)), preferred.count)
            all_fit = any_cores and count == preferred.count and not are_nodes_coming()
            if all_fit or (waited >= patience and count >= least):
                smaller = replace(preferred, count=count).sized_for(free)
                with _asking_for(smaller) as fallback:
                    if fallback.wait(QUIET_SECONDS):
                        return smaller
            if waited >= max(patience, GIVE_UP_SECONDS):
                device = "GPU" if preferred.use_gpu else "CPU"
                raise RunError(f"There was no room for {least} {device} worker(s) in an hour.")
    return preferred


@contextmanager
def _asking_for(workers: Workers) -> Iterator[Any]:
    """Requests a placement group, which drives the autoscaler until there is room for it."""
    request = placement_group([workers.bundle] * workers.count)
    try:
        yield request
    finally:
        remove_placement_group(request)


class Reservations:
    """Requests that drive the autoscaler, and hold what it adds until they are closed."""

    def __init__(self) -> None:
        self._requests: list[Any] = []

    def add(self, bundle: Resources, count: int) -> None:
        self._requests += [placement_group([bundle]) for _ in range(count)]

    def granted(self) -> int:
        tables = map(ray.util.placement_group_table, self._requests)
        return sum(table["state"] == "CREATED" for table in tables)

    def close(self) -> None:
        while self._requests:
            remove_placement_group(self._requests.pop())
