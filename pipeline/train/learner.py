"""One worker's model and optimizers: a training step, an evaluation, and their state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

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
from crossfuse.pipeline.train.events import Evaluation
from crossfuse.pipeline.train.feed import Feed
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.lookups import Fed, LookedUp, Lookups
from crossfuse.pipeline.train.machine import group_hardware
from crossfuse.pipeline.train.objective import Objective
from crossfuse.pipeline.train.penalty import TablePenalty
from crossfuse.pipeline.train.process import keep_freed_memory
from crossfuse.pipeline.train.pulse import PULSE
from crossfuse.pipeline.train.sharded_tables import ShardedTables
from crossfuse.pipeline.train.sharding import EPSILON
from crossfuse.pipeline.train.speed import agreed_precision, notices, training_forward
from crossfuse.pipeline.train.tables import describe_tables, fitted_rows
from crossfuse.pipeline.train.traffic import Traffic

# As for a factorization machine by itself: the usual penalty would hold its vectors at zero.
PRETRAINING_PENALTY = 0.1
_TOWER_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "adagrad": torch.optim.Adagrad,
}


class Learner:
    def __init__(self, job: Job, blueprint: Blueprint, device: torch.device) -> None:
        self._config = config = job.config.train
        self._target, shape = blueprint.target, blueprint.shape
        self.device = device
        if device.type == "cuda":
            # Convolutions would use TF32, and score unlike the exported model.
            torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
        keep_freed_memory()
        self.hardware = group_hardware(device)
        tables = describe_tables(job.config, fitted_rows(blueprint.encoders), blueprint.widths)
        speed = job.config.speed
        sent_as = speed.collectives if self.hardware.workers > 1 else "float32"
        self.traffic = traffic = Traffic(device, getattr(torch, sent_as))
        self.tables = ShardedTables(tables, config, job.batch_size, self.hardware, device, traffic)
        overlap = device.type == "cpu" if speed.overlap is None else speed.overlap
        linear = shape.labels * blueprint.options.has_linear
        self._lookups = Lookups(self.tables.collections, tables, linear, traffic)
        self.feed = Feed(self._lookups, shape.sequences, traffic, device, overlap)
        self.tables.earlier_steps = job.warm_start.table_steps if job.warm_start else 0

        torch.manual_seed(config.seed)
        self.network = Network(shape, blueprint.options).to(device)
        self.precision, is_native = agreed_precision(config.precision, device)
        self.network.trains_in_bfloat16 = self.precision == "bfloat16"
        order = Order(job.train.stratum_rows, job.batch_size, job.config.data.lanes)
        self._forward = training_forward(self.network, speed, traffic, order)
        self.notices = [*notices(self.network, speed, traffic, is_native)]
        self._objective = Objective(job.train)
        self._objective.centre(self.network)
        self._pretraining_steps = job.pretraining_steps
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
        is_pretraining = number <= self._pretraining_steps
        if self._pretraining_steps:
            for towers in self.network.towers:
                towers.is_pretraining = is_pretraining  # type: ignore[assignment]
        batch, looked_up = fed.batch, self._lookups.finish(fed)
        sums, tokens = (values.detach().requires_grad_() for values in looked_up[:2])
        outputs = self._forward(Inputs(sums, batch.bag_sizes, batch.numbers, tokens))
        loss = self._objective.summed(outputs, batch, self.network.scale)

        # TorchRec averages gradients over the workers, and these are parts of a sum.
        (loss * (self.hardware.workers / self._batch_weight)).backward()
        self._send_back(fed, looked_up, sums, tokens, PRETRAINING_PENALTY if is_pretraining else 1)
        finish_averaging = self.traffic.start_averaging(self._gradient)
        looked_up.update_rows()
        finish_averaging()
        self.tables.update_copies(table_rate, number)
        self._update_towers(self._config.learning_rate * rate_factor)
        return torch.stack([loss.detach(), batch.weights.sum(), loss.new_full((), batch.rows)])

    def _send_back(
        self, fed: Fed, looked_up: LookedUp, sums: Tensor, tokens: Tensor, penalty: float
    ) -> None:
        """The looked-up rows' gradients, with their penalty, go to the workers that own them."""
        factor, shape = penalty * self.hardware.workers, self.network.shape
        if shape.bags:
            assert sums.grad is not None
            decays = self._penalty.decays(fed.batch)[:, : shape.bags, None]
            width = sums.shape[2] - self.network.linear_columns
            sums.grad[..., :width].addcmul_(decays, sums.detach()[..., :width], value=factor)
            with self.traffic.timed():
                looked_up.sums.backward(sums.grad)
        if shape.sequences:
            assert tokens.grad is not None
            tokens.grad.addcmul_(self._penalty.token_decays(fed), tokens.detach(), value=factor)
            with self.traffic.timed():
                looked_up.tokens.backward(tokens.grad)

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
