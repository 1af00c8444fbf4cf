"""Runs the training loop on plain processes, and brings back what it did."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from process_group import on_ranks

from crossfuse.pipeline.metrics.mergeable import sigmoid
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.train.checkpoint import files
from crossfuse.pipeline.train.events import Started
from crossfuse.pipeline.train.learner import Learner
from crossfuse.pipeline.train.loop import evaluation_reader, run_training
from crossfuse.pipeline.train.run_record import StoredRun


class Trained(NamedTuple):
    """`step_weights` has the weight of each row that was trained on, by step."""

    setup: object
    events: list
    scores: np.ndarray
    step_weights: dict

    @property
    def outcome(self):
        return self.events[-1]

    @property
    def started(self):
        return next(event for event in self.events if isinstance(event, Started))

    def export(self):
        folder = Path(tempfile.mkdtemp(dir=Path(str(self.setup.folder.root))))
        stored = StoredRun.open(str(self.setup.folder.root))
        for name, read in stored.model_files(self.outcome.checkpoint).items():
            (folder / name).write_bytes(read())
        return folder

    def stored_scores(self, split="test"):
        rows = pq.read_table(getattr(self.setup.config.data, split)[0]).combine_chunks()
        return sigmoid(Predictor(self.export()).logits(rows.to_batches()[0]))


class StoppedError(Exception):
    pass


def train_rank(setup, device_type, stop_before, set_up):
    # So that these small tables span several files, as large ones do.
    files.FILE_BYTES = 4000
    if set_up:
        set_up()
    device = torch.device("cpu") if device_type == "cpu" else torch.device("cuda", dist.get_rank())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    events, weights, step = [], {}, Learner.step

    def watched_step(learner, moved, number, rate_factor):
        if number == stop_before:
            raise StoppedError
        weights[number] = moved.batch.weights.tolist()
        return step(learner, moved, number, rate_factor)

    Learner.step = watched_step
    try:
        learner = run_training(setup, device, events.append)
    except StoppedError:
        return events, [], weights
    reader = evaluation_reader(
        setup.test or setup.valid, ModelSpec.read(setup.folder.spec).encoders
    )
    logits = torch.cat(
        [learner.outputs(moved)[:, 0] for moved in learner.input_pipeline(reader.batches())]
    )
    return events, sigmoid(logits.numpy()), weights


def train(setup, workers=1, device="cpu", stop_before=None, set_up=None):
    """Trains to the end, or leaves off before a step as a crash would."""
    backend = "gloo" if device == "cpu" else "nccl"
    ranks = on_ranks(workers, train_rank, setup, device, stop_before, set_up, backend=backend)
    events, scores, weights = zip(*ranks, strict=True)
    by_step = {step: [w for rank in weights for w in rank[step]] for step in weights[0]}
    return Trained(setup, events[0], np.concatenate(scores), by_step)


def resharded(setup, sharding):
    cluster = setup.config.cluster.model_copy(update={"sharding": sharding})
    return replace(setup, config=setup.config.model_copy(update={"cluster": cluster}))
