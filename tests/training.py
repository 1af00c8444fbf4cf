"""Runs the training loop on plain processes, and brings back what it did."""

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from process_group import on_ranks

from crossfuse.pipeline.metrics import sigmoid
from crossfuse.pipeline.train import sharding
from crossfuse.pipeline.train.learner import Learner
from crossfuse.pipeline.train.loop import evaluation_reader, run_training


class Trained(NamedTuple):
    events: list
    scores: np.ndarray
    step_weights: list

    @property
    def outcome(self):
        return self.events[-1]


def train_rank(job, row_wise, device_type):
    if row_wise:
        sharding.MIN_ROWS_PER_SHARD = 0
        sharding.TableSharder.sharding_types = lambda *_: ["row_wise"]
    device = torch.device("cpu") if device_type == "cpu" else torch.device("cuda", dist.get_rank())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    events, weights, step = [], [], Learner.step
    Learner.step = lambda *call: weights.extend(call[1].weights.tolist()) or step(*call)
    learner = run_training(job, device, events.append)
    reader = evaluation_reader(job.test or job.valid, job.folder.read_blueprint().encoders)
    logits = torch.cat([learner.logits(batch) for batch in reader.batches()])
    return events, sigmoid(logits.numpy()), weights


def train(job, workers=1, row_wise=False, device="cpu"):
    backend = "gloo" if device == "cpu" else "nccl"
    ranks = on_ranks(workers, train_rank, job, row_wise, device, backend=backend)
    events, scores, weights = zip(*ranks, strict=True)
    return Trained(events[0], np.concatenate(scores), [w for rank in weights for w in rank])
