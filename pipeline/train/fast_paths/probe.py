"""The process that trains a few real steps with a fast path and without, to compare and time them.

For each line `[paths, path]` that it reads, it answers `[what differs or null, speedup]`, or else
an error's text.
"""

import json
import math
import os
import pickle
import resource
import sys
import time
from dataclasses import replace
from itertools import count, cycle, islice
from pathlib import Path

import torch
from torch import Tensor, nn

from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.data.loader.reader import Reader
from crossfuse.pipeline.serve.blocks import WEIGHTS
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.system.hardware import join_alone
from crossfuse.pipeline.train.fast_paths.paths import Paths, precision_of
from crossfuse.pipeline.train.learner import Learner
from crossfuse.pipeline.train.training_setup import TrainingSetup

TABLE_ROWS = 4096
# Fresh tables are so near zero that a wrong product of embeddings would not show.
TABLE_STD = 0.3
# Small, so that rounding doesn't grow from step to step. They change after a graph's capture.
RATE_FACTORS = 0.02, 0.02, 0.1, 0.1
# Relative errors of a loss, and of any other value. Rounding switches a few ReLUs on or off, and
# that changes a gradient by about the root of their share.
TOLERANCES = {"float32": (1e-4, 0.02), "tf32": (2e-3, 0.15), "bfloat16": (0.01, 0.35)}
# These draw other dropout masks from the same seed.
CHANGE_DROPOUT = "bfloat16", "compile"
LAPS, LAP_SECONDS = 3, 0.2

Values = dict[str, list[Tensor]]


class _Training:
    def __init__(
        self, setup: TrainingSetup, spec: ModelSpec, device: torch.device, paths: Paths, drops: bool
    ) -> None:
        self._learner = learner = Learner(setup, spec, device, paths, TABLE_ROWS)
        for module in learner.network.modules():
            if isinstance(module, nn.Dropout) and not drops:
                module.p = 0
        random = torch.Generator().manual_seed(0)
        for block, values in learner.tables.blocks().items():
            drawn = torch.randn(values.shape, generator=random)
            values.copy_(drawn * (TABLE_STD if block.state == WEIGHTS else 0))
        learner.tables.rewritten()
        # Past any pretraining, which leaves most of the towers out.
        self._numbers = count(setup.pretraining_steps + 1)

    def values(self, batches: list[Batch]) -> Values:
        """The loss, gradients and update after some steps. Optimizer state gives the gradients."""
        learner = self._learner
        self._batches = learner.input_pipeline(cycle(batches))
        weights = list(learner.network.trainable().values())
        before = [weight.detach().clone() for weight in weights]
        losses = [self._step(factor)[:1].clone() for factor in RATE_FACTORS]
        towers, tables = learner.dense.optimizer_state(), learner.tables.blocks()
        return {
            "loss": losses,
            "towers' gradient": [v for k, v in towers.items() if k.endswith(".exp_avg")]
            or [v.sqrt() for k, v in towers.items() if k.endswith(".sum")],
            "tables' gradient": [
                v.sqrt() for b, v in tables.items() if b.state in ("sum", "exp_avg_sq")
            ],
            # Only its size: Adam turns the rounding of a gradient near zero into a whole step.
            "towers' update": [
                torch.stack(
                    [(w.detach() - b).norm() for w, b in zip(weights, before, strict=True)]
                ).norm()
            ],
        }

    def seconds_per_step(self) -> float:
        start, steps = self._finished(), 0
        while time.perf_counter() - start < LAP_SECONDS:
            self._step(RATE_FACTORS[0])
            steps += 1
        return (self._finished() - start) / steps

    def _step(self, rate_factor: float) -> Tensor:
        return self._learner.step(next(self._batches), next(self._numbers), rate_factor)

    def _finished(self) -> float:
        if self._learner.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def difference(plain: Values, fast: Values, precision: str) -> str | None:
    """Says what differs by more than this precision's rounding, if anything does."""
    for name, expected in plain.items():
        tolerance = TOLERANCES[precision][name != "loss"]
        # A tensor that is tiny beside the others of its kind may be nothing but rounding.
        floor = 0.01 * max((float(values.norm()) for values in expected), default=0)
        for wanted, found in zip(expected, fast[name], strict=True):
            error = float((found - wanted).norm()) / (max(float(wanted.norm()), floor) or 1)
            if not error <= tolerance:
                return f"the {name} differs by {error:.2%}"
    return None


def _try(
    setup: TrainingSetup,
    spec: ModelSpec,
    device: torch.device,
    batches: list[Batch],
    taken: Paths,
    path: str | None,
) -> tuple[str | None, float]:
    if "compile" in taken:
        torch.compiler.reset()
    drops = path not in CHANGE_DROPOUT
    plain = _Training(setup, spec, device, taken, drops)
    expected = plain.values(batches)
    if not all(0 < float(loss) < math.inf for loss in expected["loss"]):
        raise ArithmeticError("the plain step gives no usable loss")
    if path is None:
        return None, 1
    fast = _Training(setup, spec, device, taken | {path}, drops)
    if found := difference(expected, fast.values(batches), precision_of(taken | {path})):
        return found, 0
    laps = [(plain.seconds_per_step(), fast.seconds_per_step()) for _ in range(LAPS)]
    without, with_it = map(min, zip(*laps, strict=True))
    return None, without / with_it


def main() -> None:
    # Whatever a library prints goes to the log, and not into the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    setup, device, threads = pickle.loads(Path(sys.argv[1]).read_bytes())
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    join_alone(device)
    spec = ModelSpec.read(setup.folder.spec)
    reader = Reader(setup.train, spec.encoders, setup.batch_size, lanes=1)
    full = min(setup.train.rows // setup.batch_size, len(RATE_FACTORS))
    batches = [replace(b, ids=b.ids % TABLE_ROWS) for b in islice(reader.batches(), full)]
    for line in sys.stdin:
        taken, path = json.loads(line)
        answer: object
        try:
            answer = _try(setup, spec, device, batches, frozenset(taken), path)
        except Exception as error:
            answer = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
