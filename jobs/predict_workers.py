"""Scores a data set's pieces on Ray's workers, and gives them back in order."""

import os
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from crossfuse.pipeline.credentials import MLFLOW_VARIABLES, for_workers, values_of
from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.serve.pieces import Piece, PieceScorer, pieces_of
from crossfuse.pipeline.train.capacity import Workers, live_nodes, wait_for_room

# A worker has its next piece waiting, and no more are scored ahead of the writer.
PIECES_AHEAD, RETRIES = 2, 5
WAIT_SECONDS = 10


class _Worker:
    def __init__(
        self, model: str, schema: pa.Schema, keep: Sequence[str], variables: dict[str, str]
    ) -> None:
        os.environ.update(variables)
        self._setting, self._download = (model, schema, keep), ExitStack()
        self._scorer: PieceScorer | None = None

    def score(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        from crossfuse.pipeline.tracking.registry import open_model

        if self._scorer is None:
            model, *output = self._setting
            self._scorer = PieceScorer(self._download.enter_context(open_model(model)), *output)
        return self._scorer.score(piece)

    def close(self) -> None:
        self._download.close()


def scored_on_ray(
    model: str, dataset: Dataset, schema: pa.Schema, keep: Sequence[str], workers: int | None
) -> Generator[tuple[pa.Table, np.ndarray], None, None]:
    """`model` names one version, in a way that every node can open. A lost piece is redone."""
    cores = int(sum(node.get("CPU", 0) for node in live_nodes()))
    count = sum(1 for _ in islice(pieces_of(dataset), workers or max(cores, 1)))
    count = wait_for_room(Workers(count, False, 1), 1, WAIT_SECONDS).count
    remote: Any = ray.remote(num_cpus=1, max_restarts=RETRIES, max_task_retries=RETRIES)(_Worker)
    variables = for_workers() | values_of([*MLFLOW_VARIABLES, "CROSSFUSE_HOME"])
    actors = [remote.remote(model, schema, keep, variables) for _ in range(count)]
    pending: deque[Any] = deque()
    try:
        for actor, piece in zip(cycle(actors), pieces_of(dataset)):
            pending.append(actor.score.remote(piece))
            if len(pending) == PIECES_AHEAD * count:
                yield ray.get(pending.popleft())
        while pending:
            yield ray.get(pending.popleft())
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InputError | RunError):
            raise cause from None
        raise RunError(f"A scoring worker failed: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.wait(
            [actor.close.remote() for actor in actors], num_returns=count, timeout=WAIT_SECONDS
        )
        for actor in actors:
            ray.kill(actor)
