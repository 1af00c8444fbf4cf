"""Stores some held-out rows' outputs, so that a study can compare its runs row by row."""

import numpy as np
import safetensors.numpy
import torch.distributed as dist

from crossfuse.pipeline.data.loader.reader import Reader
from crossfuse.pipeline.system.hardware import gathered
from crossfuse.pipeline.train.learner import Learner
from crossfuse.pipeline.train.training_setup import SAMPLE_FILE, TrainingSetup

MOST_ROWS = 200_000


def save_sample(setup: TrainingSetup, learner: Learner, reader: Reader) -> None:
    """Saves every n-th row's output. Runs with the same workers get the same rows."""
    stride = -(-reader.split.rows // MOST_ROWS)
    own = [
        np.stack([outputs[::stride, 0], labels[::stride, 0], weights[::stride]])
        for outputs, labels, weights in learner.scored(reader.batches())
    ]
    everyone = gathered(own)
    if dist.get_rank() == 0:
        columns = np.concatenate([piece for pieces in everyone for piece in pieces], axis=1)
        arrays = dict(zip(("outputs", "labels", "weights"), columns, strict=True))
        arrays["threshold"] = learner.network.threshold.cpu().numpy()
        setup.folder.root.write(SAMPLE_FILE, safetensors.numpy.save(arrays))
