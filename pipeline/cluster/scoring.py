"""Scores a data set's slices on Ray's workers, and gives them back in order."""

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import cycle
from typing import Any

import ray

from crossfuse.pipeline.cluster.capacity import Workers, live_nodes, scale_up, wait_for_room
from crossfuse.pipeline.config.training import ClusterConfig
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.serve.batch_scoring import Call, SliceScorer
from crossfuse.pipeline.storage.credentials import MLFLOW_VARIABLES, for_workers, values_of
from crossfuse.pipeline.system.read_ahead import read_ahead
from crossfuse.pipeline.tracking.registry import open_model

# A worker has its next slice waiting, and no more are scored ahead of the writer.
SLICES_AHEAD, RETRIES = 2, 5
WAIT_SECONDS = 10


class _Worker:
    def __init__(self, model: str, keep: Sequence[str], variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._model, self._keep = model, keep
        self._download = ExitStack()

    @cached_property
    def _scorer(self) -> SliceScorer:
        return SliceScorer(self._download.enter_context(open_model(self._model)), self._keep)

    def score(self, method: Any, *arguments: Any) -> Any:
        return method(self._scorer, *arguments)

    def close(self) -> None:
        self._download.close()


def scored_on_ray(
    model: str, calls: Sequence[Call], keep: Sequence[str], workers: int | None
) -> Generator[Any, None, None]:
    """`model` must name one version that every node can open. A lost slice is scored again."""
    most = min(len(calls), workers or len(calls))
    scale_up(ClusterConfig(workers=max(most, 1), device="cpu"), shares_nodes=True)
    cores = int(sum(node.get("CPU", 0) for node in live_nodes()))
    count = min(most, workers or max(cores, 1))
    count = wait_for_room(Workers(count, False, 1), 1, WAIT_SECONDS).count
    remote: Any = ray.remote(num_cpus=1, max_restarts=RETRIES, max_task_retries=RETRIES)(_Worker)
    variables = for_workers() | values_of([*MLFLOW_VARIABLES, "CROSSFUSE_HOME"])
    actors = [remote.remote(model, keep, variables) for _ in range(count)]
    pairs = zip(cycle(actors), calls)
    try:
        futures = (actor.score.remote(*call).future() for actor, call in pairs)
        yield from read_ahead(futures, SLICES_AHEAD * count)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InputError | RunError):
            raise cause from None
        raise RunError(f"A scoring worker failed: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.wait([each.close.remote() for each in actors], num_returns=count, timeout=WAIT_SECONDS)
        for actor in actors:
            ray.kill(actor)
