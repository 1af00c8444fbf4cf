"""One worker's model and optimizers: a training step, an evaluation, saving and restoring."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from crossfuse.pipeline.data.batch import Batch
from crossfuse.pipeline.metrics import Scores
from crossfuse.pipeline.serve.folder import Blueprint
from crossfuse.pipeline.train.job import Evaluation, Job
from crossfuse.pipeline.train.penalty import TablePenalty
from crossfuse.pipeline.train.sharded_model import ShardedModel
from crossfuse.pipeline.train.sharding import EPSILON

_TOWER_OPTIMIZERS = {"adam": torch.optim.Adam, "adagrad": torch.optim.Adagrad}


class Learner:
    def __init__(self, job: Job, blueprint: Blueprint, device: torch.device) -> None:
        config = job.config.train
        self.model = ShardedModel(job, blueprint, device)
        self.device = device
        self._folder = job.folder
        self._clip_norm = config.clip_norm
        self._embedding_dim = blueprint.options.embedding_dim
        batch_rows = min(job.batch_size, job.train.rows)
        self._penalty = TablePenalty(blueprint.encoders, batch_rows, config.table_l2, device)
        # A full batch's weight, also for the short last one: every row counts the same.
        self._batch_weight = batch_rows * job.train.weight / job.train.rows

        self._towers = [p for p in self.model.network.parameters() if p.numel()]
        towers = _TOWER_OPTIMIZERS[config.optimizer](self._towers, eps=EPSILON)
        dense_tables = list(self.model.dense_table_parameters())
        tables = (
            torch.optim.Adam(dense_tables, eps=EPSILON)
            if dense_tables
            else self.model.module.fused_optimizer
        )
        self._rates = [(towers, config.learning_rate), (tables, config.table_learning_rate)]
        self._fused = None if dense_tables else tables
        self._dense = [towers, tables] if dense_tables else [towers]

    def step(self, batch: Batch, rate_factor: float) -> Tensor:
        """Trains on a batch. Gives this worker's summed loss, weight and rows."""
        for optimizer, rate in self._rates:
            for group in optimizer.param_groups:
                group["lr"] = rate * rate_factor
        if self._fused is not None:
            # This only hands the rate to the kernel, which updates the tables during backward().
            self._fused.step()

        batch = batch.to(self.device)
        logits, sums = self.model.module(batch)
        loss = F.binary_cross_entropy_with_logits(
            logits, batch.labels, batch.weights, reduction="sum"
        )
        penalty = self._penalty(batch, sums[..., : self._embedding_dim])
        # DDP and TorchRec both average gradients over the workers, and these are parts of a sum.
        ((loss / self._batch_weight + penalty) * dist.get_world_size()).backward()
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._towers, self._clip_norm)
        for optimizer in self._dense:
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack([loss.detach(), batch.weights.sum(), loss.new_full((), batch.rows)])

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        self.model.network.eval()
        logits, _ = self.model.module(batch.to(self.device))
        self.model.network.train()
        return logits.cpu()

    def evaluate(self, batches: Iterable[Batch]) -> Evaluation:
        own = Scores()
        for batch in batches:
            own.update(self.logits(batch).numpy(), batch.labels.numpy(), batch.weights.numpy())
        own.totals()
        everyone = [own] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        scores = Scores.merged(everyone)
        return Evaluation(
            scores.rows, scores.metrics(), scores.roc_curve(), scores.calibration_curve()
        )

    def save(self) -> None:
        rank = dist.get_rank()
        if rank == 0:
            self._folder.write_towers(self.model.network.state_dict())
        if rank == 0 or self.model.sharder.is_fused:
            self._folder.write_shards(rank, self.model.shards())
        dist.barrier()

    def restore(self) -> None:
        """Takes back the weights that `save` last wrote."""
        self.model.network.load_state_dict(self._folder.read_towers())
        saved = self._folder.read_shards()
        for key, rows in self.model.shards().items():
            rows.copy_(saved[key])
