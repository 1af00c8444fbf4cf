"""One worker's model and optimizers: a training step, an evaluation, and their state."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from crossfuse.models.catalog import own_package
from crossfuse.models.network import Network
from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.data.loader.order import Order
from crossfuse.pipeline.data.loader.reader import Reader
from crossfuse.pipeline.metrics.grouped import GroupMetrics
from crossfuse.pipeline.metrics.mergeable import BinaryMetrics
from crossfuse.pipeline.metrics.scorecard import Scorecard
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.system.hardware import exchanged, gathered, group_hardware
from crossfuse.pipeline.system.heartbeat import ACTIVITY
from crossfuse.pipeline.system.process import keep_freed_memory
from crossfuse.pipeline.tables.collectives import Collectives
from crossfuse.pipeline.tables.description import describe_tables, fitted_rows
from crossfuse.pipeline.tables.input_pipeline import InputPipeline
from crossfuse.pipeline.tables.lookups import DeviceBatch
from crossfuse.pipeline.tables.penalty import TablePenalty
from crossfuse.pipeline.tables.sharded_tables import ShardedTables
from crossfuse.pipeline.train.averaging import TRAINED, WeightAverage
from crossfuse.pipeline.train.dense_step import DenseBatch, DenseStep
from crossfuse.pipeline.train.events import Evaluation
from crossfuse.pipeline.train.fast_paths.forward import notices, prepare_gpu, training_forward
from crossfuse.pipeline.train.fast_paths.paths import (
    Paths,
    can_capture,
    everyone_has_bfloat16,
    precision_of,
    settled_paths,
)
from crossfuse.pipeline.train.graphed_step import GraphedStep
from crossfuse.pipeline.train.trace import noting_forward_calls
from crossfuse.pipeline.train.training_setup import TrainingSetup

# Tensor cores want their matrices' sizes in multiples of this.
ROW_MULTIPLE = 8

Key = TypeVar("Key")


class Learner:
    """One worker's tables, towers and optimizers.

    Without `paths`, it takes the fast paths that need no check. `most_table_rows` shrinks the
    tables, for that check.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        spec: ModelSpec,
        device: torch.device,
        paths: Paths | None = None,
        most_table_rows: int | None = None,
    ) -> None:
        self._config = config = setup.config.train
        self._tasks, shape, encoders = spec.target.tasks, spec.shape, spec.encoders
        self._pretraining_steps = setup.pretraining_steps
        self.device, self._is_own_model = device, bool(own_package(spec.options.type))
        if device.type == "cuda":
            prepare_gpu()
        keep_freed_memory()
        self.hardware = group_hardware(device)
        workers, has_bfloat16 = self.hardware.workers, everyone_has_bfloat16(device)
        self.paths = settled_paths(setup.config, device, has_bfloat16) if paths is None else paths
        self.precision = precision_of(self.paths)

        tables = describe_tables(setup.config, fitted_rows(encoders), spec.widths)
        if most_table_rows:
            tables = [replace(t, rows=min(t.rows, most_table_rows), gpu_cache=None) for t in tables]
        sent_as = setup.config.speed.collectives if workers > 1 else "float32"
        self.collectives = collectives = Collectives(device, getattr(torch, sent_as))
        self.tables = ShardedTables(
            tables, config, setup.batch_size, self.hardware, device, collectives
        )
        self.tables.earlier_steps = setup.warm_start.table_steps if setup.warm_start else 0
        has_lists = any(lookup.kind == "ids" for lookup in encoders.lookups)
        linear = shape.labels if spec.options.has_linear else 0
        self._lookups = self.tables.lookups(linear, has_lists)
        overlap = "overlap" in self.paths
        self.input_pipeline = InputPipeline(self._lookups, collectives, device, overlap)
        rows = min(setup.batch_size, setup.train.rows)
        # The penalty would soon wear pretrained vectors away.
        pretrained = [
            name for name, field in setup.config.input_fields()[0].items() if field.pretrained
        ]
        self._penalty = TablePenalty(
            encoders, rows, config.table_l2_rows, config.table_l2, device, pretrained
        )

        torch.manual_seed(config.seed)
        self.network = Network(shape, spec.options).to(device)
        self.dense = self._dense_step(setup)
        self.average = WeightAverage([*self.network.trainable().values()], config.averaging)
        self.notices = [*notices(self.network, self.paths, workers, has_bfloat16)]

    def _dense_step(self, setup: TrainingSetup) -> DenseStep:
        network, workers = self.network, self.hardware.workers
        order = Order(setup.train.stratum_rows, setup.batch_size, setup.config.data.lanes)
        sizes = order.usual_shares(dist.get_rank(), workers)
        is_graphed = "cuda_graphs" in self.paths and can_capture(network, workers) and bool(sizes)
        if is_graphed:
            # Shares vary by a few rows from step to step, but a lone worker's batches are full.
            least = most = max(sizes)
            if workers > 1:
                least, most = 1, most + order.share_spread(workers)
                most += -most % ROW_MULTIPLE
            graphed, sizes = range(least, most + 1), {most}
        forward = training_forward(network, self.paths, setup.config.speed, self.collectives, sizes)
        arguments = setup, network, forward, workers, self.precision == "tf32"
        return GraphedStep(graphed, *arguments) if is_graphed else DenseStep(*arguments)

    def step(self, moved: DeviceBatch, number: int, rate_factor: float) -> Tensor:
        """Trains step `number`, from 1. Gives this worker's summed loss and weight."""
        self._seed_dropout(number)
        table_rate = self._config.table_learning_rate * rate_factor
        self.tables.begin_step(table_rate, number)
        batch, looked_up = moved.batch, self._lookups.finish(moved)
        decays = self._penalty.decays(batch), self._penalty.token_decays(moved)
        dense_batch = DenseBatch(*looked_up.inputs, batch.labels, batch.weights, *decays)
        with noting_forward_calls() if number == 1 and self._is_own_model else nullcontext():
            gradients = self.dense.backward(dense_batch, number <= self._pretraining_steps)
        # Waking autograd's thread for the GPU would take longer than these short passes.
        with torch.autograd.set_multithreading_enabled(False):
            looked_up.send_back(gradients.sums, gradients.tokens)
            finish_averaging = self.collectives.start_averaging(self.dense.gradient)
            looked_up.update_rows()
        finish_averaging()
        self.tables.update_copies(table_rate, number)
        self.dense.update(self._config.learning_rate * rate_factor)
        self.average.update(number)
        return gradients.totals

    def tower_state(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Copies on the host: of the model's weights, and of all else that training needs."""
        with self.average.applied():
            weights = on_host(self.network.state_dict())
        return weights, on_host(self.dense.optimizer_state() | self.average.state())

    def load_tower_state(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict(weights)
        self.average.load(state)
        if optimizer := {k: v for k, v in state.items() if not k.endswith(f".{TRAINED}")}:
            self.dense.load_optimizer_state(optimizer)

    def _seed_dropout(self, step: int) -> None:
        """Seeds dropout from the seed, the worker and the step, so no state needs saving."""
        generator = torch.default_generator
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.device.index]
        seeds = np.random.SeedSequence([self._config.seed, dist.get_rank(), step])
        generator.manual_seed(int(seeds.generate_state(1)[0]))

    @torch.no_grad()
    def outputs(self, moved: DeviceBatch) -> Tensor:
        self.network.eval()
        with self.collectives.unrounded():
            inputs = self._lookups.finish(moved).inputs
        outputs = self.network.predict(inputs)
        self.network.train()
        return outputs.cpu()

    def scored(self, batches: Iterable[Batch]) -> Iterator[list[np.ndarray]]:
        """Each batch's outputs from the averaged weights, and its labels, weights and groups."""
        with self.average.applied():
            for moved in self.input_pipeline(ACTIVITY.reading(batches)):
                tensors = self.outputs(moved), moved.batch.labels, moved.batch.weights
                yield [*(values.cpu().numpy() for values in tensors), moved.batch.groups]

    def evaluate(self, reader: Reader, picks_thresholds: bool) -> Evaluation:
        grouped = GroupMetrics(reader.split.rows, reader.workers) if reader.has_groups else None
        own, card = Scorecard(self._tasks, grouped), Scorecard(self._tasks)
        for scored in self.scored(reader.batches()):
            own.update(*scored)
        own.finish(self._exchanged)
        for part in gathered(own):
            card.add(part)
        if picks_thresholds:
            self.network.threshold.copy_(torch.tensor(card.best_thresholds()))
        metrics, first = card.metrics(self.network.threshold.tolist()), card.per_label[0]
        if not isinstance(first, BinaryMetrics):
            return Evaluation(card.rows, metrics, ([], []), ([], []))
        return Evaluation(card.rows, metrics, first.roc_curve(), first.calibration_curve())

    def _exchanged(self, pieces: list[np.ndarray]) -> np.ndarray:
        ACTIVITY.beat()
        return exchanged(pieces, self.device)


def on_host(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    return {key: values.detach().to("cpu", copy=True) for key, values in tensors.items()}
