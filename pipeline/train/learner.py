"""One worker's model and optimizers: a training step, an evaluation, and their state."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from crossfuse.models.network import Network, table_width
from crossfuse.pipeline.data.batch import Batch
from crossfuse.pipeline.metrics import Scores
from crossfuse.pipeline.serve.blueprint import Blueprint
from crossfuse.pipeline.train.events import Evaluation
from crossfuse.pipeline.train.feed import Fed, Feed
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.machine import group_hardware
from crossfuse.pipeline.train.penalty import TablePenalty
from crossfuse.pipeline.train.process import keep_freed_memory
from crossfuse.pipeline.train.pulse import PULSE
from crossfuse.pipeline.train.sharded_tables import ShardedTables
from crossfuse.pipeline.train.sharding import EPSILON
from crossfuse.pipeline.train.speed import agreed_precision, training_forward
from crossfuse.pipeline.train.tables import describe_tables, fitted_rows
from crossfuse.pipeline.train.traffic import Traffic

_TOWER_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "adagrad": torch.optim.Adagrad,
}


class Learner:
    def __init__(self, job: Job, blueprint: Blueprint, device: torch.device) -> None:
        self._config = config = job.config.train
        self._options = blueprint.options
        self.device = device
        if device.type == "cuda":
            # Convolutions would use TF32, and score unlike the exported model.
            torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
        keep_freed_memory()
        self.hardware = group_hardware(device)
        tables = describe_tables(job.config, fitted_rows(blueprint.encoders))
        speed = job.config.speed
        sent_as = speed.collectives if self.hardware.workers > 1 else "float32"
        self.traffic = traffic = Traffic(device, getattr(torch, sent_as))
        self.tables = ShardedTables(tables, config, job.batch_size, self.hardware, device, traffic)
        overlap = device.type == "cpu" if speed.overlap is None else speed.overlap
        self.feed = Feed(self.tables, traffic, device, overlap)
        self.tables.earlier_steps = job.warm_start.table_steps if job.warm_start else 0

        torch.manual_seed(config.seed)
        self.network = Network(blueprint.encoders.shape, blueprint.options).to(device)
        self.precision, self.has_native_precision = agreed_precision(config.precision, device)
        self.network.trains_in_bfloat16 = self.precision == "bfloat16"
        self._forward = training_forward(self.network, speed, traffic, job.batch_size)
        positives = job.train.positive_weight
        # Dropping negatives raises the odds by this much. Only the loss adds it, so the network
        # learns the true odds.
        self._sampling_shift = -math.log(job.train.keep_negatives)
        odds = positives / (job.train.weight - positives)
        self.network.prior.fill_(math.log(odds) - self._sampling_shift)
        towers = list(self.network.trainable().values())
        self._optimizer = _TOWER_OPTIMIZERS[config.optimizer](towers, eps=EPSILON)
        # Not DistributedDataParallel: it regroups the gradients after its first step, so a resumed
        # run would add them up in another order, and round them differently.
        sizes = [parameter.numel() for parameter in towers]
        self._gradient = torch.zeros(sum(sizes), device=device)
        for parameter, gradient in zip(towers, self._gradient.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)

        batch_rows = min(job.batch_size, job.train.rows)
        self._penalty = TablePenalty(blueprint.encoders, batch_rows, config.table_l2, device)
        # A full batch's weight, also for the short last one: every row counts the same.
        self._batch_weight = batch_rows * job.train.weight / job.train.rows

    def step(self, fed: Fed, number: int, rate_factor: float) -> Tensor:
        """Trains step `number`, from 1. Gives this worker's summed loss, weight and rows."""
        self._seed_dropout(number)
        table_rate = self._config.table_learning_rate * rate_factor
        self.tables.set_rate(table_rate)
        batch, looked_up = fed.batch, self.tables.look_up(fed, table_width(self._options))
        sums = looked_up.sums.detach().requires_grad_()
        logits = self._forward(sums, batch.bag_sizes, batch.numbers)
        loss = F.binary_cross_entropy_with_logits(
            logits + self._sampling_shift, batch.labels, batch.weights, reduction="sum"
        )

        # TorchRec averages gradients over the workers, and these are parts of a sum.
        workers, width = self.hardware.workers, self._options.embedding_dim
        (loss * (workers / self._batch_weight)).backward()
        if looked_up.sent and sums.grad is not None:
            decays = self._penalty.decays(batch)[..., None]
            sums.grad[..., :width].addcmul_(decays, sums.detach()[..., :width], value=workers)
            with self.traffic.timed():
                looked_up.sums.backward(sums.grad)
        finish_averaging = self.traffic.start_averaging(self._gradient)
        looked_up.update_rows()
        finish_averaging()
        self.tables.update_copies(table_rate, number)
        self._update_towers(self._config.learning_rate * rate_factor)
        return torch.stack([loss.detach(), batch.weights.sum(), loss.new_full((), batch.rows)])

    def _seed_dropout(self, step: int) -> None:
        """The masks follow from the seed, the worker and the step, so no state needs saving."""
        generator = torch.default_generator
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.device.index]
        seeds = np.random.SeedSequence([self._config.seed, dist.get_rank(), step])
        generator.manual_seed(int(seeds.generate_state(1)[0]))

    def _update_towers(self, rate: float) -> None:
        if limit := self._config.clip_norm:
            self._gradient *= (limit / self._gradient.norm()).clamp(max=1)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._gradient.zero_()

    @torch.no_grad()
    def logits(self, fed: Fed) -> Tensor:
        self.network.eval()
        with self.traffic.unrounded():
            sums = self.tables.look_up(fed, table_width(self._options)).sums
        logits = self.network(sums, fed.batch.bag_sizes, fed.batch.numbers)
        self.network.train()
        return logits.cpu()

    def evaluate(self, batches: Iterable[Batch]) -> Evaluation:
        own = Scores()
        for fed in self.feed(PULSE.reading(batches)):
            scored = self.logits(fed), fed.batch.labels, fed.batch.weights
            own.update(*(values.cpu().numpy() for values in scored))
        own.totals()
        everyone = [own] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        scores = Scores.merged(everyone)
        return Evaluation(
            scores.rows, scores.metrics(), scores.roc_curve(), scores.calibration_curve()
        )

    def optimizer_state(self) -> dict[str, Tensor]:
        """The towers' optimizer's, as `PARAMETER.NAME`."""
        return {
            f"{place}.{name}": values
            for place, state in self._optimizer.state_dict()["state"].items()
            for name, values in state.items()
        }

    def load_optimizer_state(self, saved: Mapping[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, values in saved.items():
            place, name = key.split(".")
            state.setdefault(int(place), {})[name] = values
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
