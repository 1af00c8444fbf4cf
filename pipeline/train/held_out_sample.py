"""Stores some held-out rows' outputs, so that a study can compare its runs row by row."""

import numpy as np
import safetensors.numpy
import torch.distributed as dist

from crossfuse.pipeline.data.reader import Reader
from crossfuse.pipeline.train.job import SAMPLE_FILE, Job
from crossfuse.pipeline.train.learner import Learner

MOST_ROWS = 200_000


def save_sample(job: Job, learner: Learner, reader: Reader) -> None:
    """Every so many rows of the reader's. With the same workers, they are the same rows."""
    stride = -(-reader.split.rows // MOST_ROWS)
    own = [
        np.stack([outputs[::stride, 0], labels[::stride, 0], weights[::stride]])
        for outputs, labels, weights in learner.scored(reader.batches())
    ]
    everyone = [own] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    if dist.get_rank() == 0:
        columns = np.concatenate([piece for pieces in everyone for piece in pieces], axis=1)
        arrays = dict(zip(("outputs", "labels", "weights"), columns, strict=True))
        arrays["threshold"] = learner.network.threshold.cpu().numpy()
        job.folder.root.write(SAMPLE_FILE, safetensors.numpy.save(arrays))
