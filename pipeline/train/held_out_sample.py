"""Reads held-out rows, and stores some outputs, by which a study compares its runs."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
import torch.distributed as dist

from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.loader.reader import Reader
from crossfuse.pipeline.data.loader.split import Split
from crossfuse.pipeline.system.hardware import gathered
from crossfuse.pipeline.train.training_setup import SAMPLE_FILE, TrainingSetup

# The driver reads these rows too, and may be unable to import TorchRec.
if TYPE_CHECKING:
    from crossfuse.pipeline.train.learner import Learner

MOST_ROWS, ROWS_PER_WORKER = 200_000, 2048


def evaluation_reader(
    split: Split, encoders: Encoders, rank: int | None = None, workers: int | None = None
) -> Reader:
    """A reader without shuffling, in which each worker reads one lane straight through."""
    rank, workers = dist.get_rank() if rank is None else rank, workers or dist.get_world_size()
    reader = Reader(split, encoders, ROWS_PER_WORKER * workers, workers, rank=rank, workers=workers)
    return replace(reader, has_groups=split.target.has_group_metrics)


def save_sample(setup: TrainingSetup, learner: "Learner", reader: Reader) -> None:
    """Saves the outputs of a sample. Runs with the same workers get the same rows."""
    own = [sampled(reader, *scored) for scored in learner.scored(reader.batches())]
    everyone = gathered(own)
    if dist.get_rank() == 0:
        arrays = joined([piece for pieces in everyone for piece in pieces])
        arrays["threshold"] = learner.network.threshold.cpu().numpy()
        arrays["workers"] = np.array([reader.workers])
        setup.folder.root.write(SAMPLE_FILE, safetensors.numpy.save(arrays))


def sampled(
    reader: Reader, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> dict[str, np.ndarray]:
    """Every n-th row of a batch or, where the rows have groups, every n-th group."""
    stride = -(-reader.split.rows // MOST_ROWS)
    chosen = np.arange(len(weights)) % stride == 0
    columns = {"outputs": outputs[:, 0], "labels": labels[:, 0], "weights": weights}
    if reader.has_groups:
        chosen, columns["groups"] = np.where(groups, groups % stride == 0, chosen), groups
    return {name: values[chosen] for name, values in columns.items()}


def joined(pieces: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
