"""One worker's model and optimizers: a training step, an evaluation, and their state."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from crossfuse.models.network import Inputs, Network
from crossfuse.pipeline.data.batch import Batch
from crossfuse.pipeline.data.order import Order
from crossfuse.pipeline.data.scorecard import Scorecard
from crossfuse.pipeline.metrics import Scores
from crossfuse.pipeline.serve.blueprint import Blueprint
from crossfuse.pipeline.train.dense_step import DenseBatch, DenseStep
from crossfuse.pipeline.train.events import Evaluation
from crossfuse.pipeline.train.fast_paths.paths import (
    Paths,
    can_capture,
    everyone_has_bfloat16,
    precision_of,
    settled_paths,
)
from crossfuse.pipeline.train.feed import Feed
from crossfuse.pipeline.train.graphed_step import GraphedStep
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.lookups import Fed
from crossfuse.pipeline.train.machine import group_hardware
from crossfuse.pipeline.train.penalty import TablePenalty
from crossfuse.pipeline.train.process import keep_freed_memory
from crossfuse.pipeline.train.pulse import PULSE
from crossfuse.pipeline.train.sharded_tables import ShardedTables
from crossfuse.pipeline.train.speed import notices, prepare_gpu, training_forward
from crossfuse.pipeline.train.tables import describe_tables, fitted_rows
from crossfuse.pipeline.train.traffic import Traffic

# Tensor cores want their matrices' sizes in multiples of this.
ROW_MULTIPLE = 8


class Learner:
    """Without `paths`, it takes the fast paths that need no check.

    `most_table_rows` shrinks the tables, for that check.
    """

    def __init__(
        self,
        job: Job,
        blueprint: Blueprint,
        device: torch.device,
        paths: Paths | None = None,
        most_table_rows: int | None = None,
    ) -> None:
        self._config = config = job.config.train
        self._target, shape, encoders = blueprint.target, blueprint.shape, blueprint.encoders
        self._pretraining_steps = job.pretraining_steps
        self.device = device
        if device.type == "cuda":
            prepare_gpu()
        keep_freed_memory()
        self.hardware = group_hardware(device)
        workers, has_bfloat16 = self.hardware.workers, everyone_has_bfloat16(device)
        self.paths = settled_paths(job.config, device, has_bfloat16) if paths is None else paths
        self.precision = precision_of(self.paths)

        tables = describe_tables(job.config, fitted_rows(encoders), blueprint.widths)
        if most_table_rows:
            tables = [replace(t, rows=min(t.rows, most_table_rows), gpu_cache=None) for t in tables]
        sent_as = job.config.speed.collectives if workers > 1 else "float32"
        self.traffic = traffic = Traffic(device, getattr(torch, sent_as))
        self.tables = ShardedTables(tables, config, job.batch_size, self.hardware, device, traffic)
        self.tables.earlier_steps = job.warm_start.table_steps if job.warm_start else 0
        has_lists = any(lookup.kind == "ids" for lookup in encoders.lookups)
        self._lookups = self.tables.lookups(shape.labels * blueprint.options.has_linear, has_lists)
        self.feed = Feed(self._lookups, traffic, device, "overlap" in self.paths)
        rows = min(job.batch_size, job.train.rows)
        self._penalty = TablePenalty(encoders, rows, config.table_l2_rows, config.table_l2, device)

        torch.manual_seed(config.seed)
        self.network = Network(shape, blueprint.options).to(device)
        self.dense = self._dense_step(job)
        self.notices = [*notices(self.network, self.paths, workers, has_bfloat16)]

    def _dense_step(self, job: Job) -> DenseStep:
        network, workers = self.network, self.hardware.workers
        order = Order(job.train.stratum_rows, job.batch_size, job.config.data.lanes)
        sizes = order.usual_shares(dist.get_rank(), workers)
        is_graphed = "cuda_graphs" in self.paths and can_capture(network, workers) and bool(sizes)
        if is_graphed:
            # Shares vary by a few rows from step to step, but a lone worker's batches are full.
            most = max(sizes) + (workers > 1) * order.share_spread(workers)
            most += -most % ROW_MULTIPLE if workers > 1 else 0
            graphed, sizes = range(1 if workers > 1 else most, most + 1), {most}
        forward = training_forward(network, self.paths, job.config.speed, self.traffic, sizes)
        arguments = job, network, forward, workers, self.precision == "tf32"
        return GraphedStep(graphed, *arguments) if is_graphed else DenseStep(*arguments)

    def step(self, fed: Fed, number: int, rate_factor: float) -> Tensor:
        """Trains step `number`, from 1. Gives this worker's summed loss and weight."""
        self._seed_dropout(number)
        table_rate = self._config.table_learning_rate * rate_factor
        self.tables.begin_step(table_rate, number)
        batch, looked_up = fed.batch, self._lookups.finish(fed)
        inputs = looked_up.sums, batch.bag_sizes, batch.numbers, looked_up.tokens
        decays = self._penalty.decays(batch), self._penalty.token_decays(fed)
        gradients = self.dense.backward(
            DenseBatch(*inputs, batch.labels, batch.weights, *decays),
            is_pretraining=number <= self._pretraining_steps,
        )
        # Waking autograd's thread for the GPU would take longer than these short passes.
        with torch.autograd.set_multithreading_enabled(False):
            looked_up.send_back(gradients.sums, gradients.tokens)
            finish_averaging = self.traffic.start_averaging(self.dense.gradient)
            looked_up.update_rows()
        finish_averaging()
        self.tables.update_copies(table_rate, number)
        self.dense.update(self._config.learning_rate * rate_factor)
        return gradients.totals

    def _seed_dropout(self, step: int) -> None:
        """The masks follow from the seed, the worker and the step, so no state needs saving."""
        generator = torch.default_generator
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.device.index]
        seeds = np.random.SeedSequence([self._config.seed, dist.get_rank(), step])
        generator.manual_seed(int(seeds.generate_state(1)[0]))

    @torch.no_grad()
    def outputs(self, fed: Fed) -> Tensor:
        self.network.eval()
        with self.traffic.unrounded():
            sums, tokens, *_ = self._lookups.finish(fed)
        outputs = self.network(Inputs(sums, fed.batch.bag_sizes, fed.batch.numbers, tokens))
        self.network.train()
        return outputs.cpu()

    def scored(self, batches: Iterable[Batch]) -> Iterator[list[np.ndarray]]:
        """Each batch's outputs, labels and weights."""
        for fed in self.feed(PULSE.reading(batches)):
            yield [
                t.cpu().numpy() for t in (self.outputs(fed), fed.batch.labels, fed.batch.weights)
            ]

    def evaluate(self, batches: Iterable[Batch], picks_thresholds: bool) -> Evaluation:
        own, card = Scorecard(self._target), Scorecard(self._target)
        for scored in self.scored(batches):
            own.update(*scored)
        own.compact()
        everyone = [own] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        for part in everyone:
            card.add(part)
        if picks_thresholds:
            self.network.threshold.copy_(torch.tensor(card.best_thresholds()))
        metrics, first = card.metrics(self.network.threshold.tolist()), card.tallies[0]
        if not isinstance(first, Scores):
            return Evaluation(card.rows, metrics, ([], []), ([], []))
        return Evaluation(card.rows, metrics, first.roc_curve(), first.calibration_curve())
