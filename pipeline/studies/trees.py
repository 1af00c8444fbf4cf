"""`compare`'s boosted trees: LightGBM on a bounded sample, with the rows that the networks get."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from typing import Any

import numpy as np
import safetensors.numpy

from crossfuse.models.lr import LROptions
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.features.ids import as_fractions
from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.data.loader.reader import Reader
from crossfuse.pipeline.data.loader.split import Split
from crossfuse.pipeline.metrics.grouped import GroupMetrics
from crossfuse.pipeline.metrics.scorecard import Scorecard
from crossfuse.pipeline.storage.checksummed import write_checksummed
from crossfuse.pipeline.studies.study import ENDING_FILE, Study, Trial, TrialResult
from crossfuse.pipeline.tracking import store
from crossfuse.pipeline.train.events import Metrics
from crossfuse.pipeline.train.held_out_sample import evaluation_reader, joined, sampled
from crossfuse.pipeline.train.training_setup import SAMPLE_FILE

TREES = "trees"
MOST_ROWS, MOST_STOPPING_ROWS, BATCH_ROWS = 1_000_000, 200_000, 4096
# Counting takes about 40 bytes for each, so long lists shorten the sample.
MOST_IDS = 50_000_000
FOLDS, PRIOR_ROWS = 5, 20
# With no more ids than this, LightGBM splits on a field's ids themselves.
FEW_IDS = 64
SETTINGS = {"learning_rate": 0.05, "feature_fraction": 0.7, "deterministic": True, "verbose": -1}
SETTINGS |= {"force_col_wise": True}
OBJECTIVES = {"squared": "l2", "log": "l2", "tweedie": "tweedie"}
MOST_TREES, PATIENCE = 2000, 50

log = logging.getLogger(__name__)


def has_trees() -> bool:
    return find_spec("lightgbm") is not None


def as_trees(config: Config) -> Config:
    """The config whose encoders feed the trees. A scaled number keeps its order for them."""
    number = FeatureConfig.model_validate({"kind": "number", "encoding": "log"})
    features = {
        column: number
        if feature.kind == "number"
        else feature.model_copy(update={"pretrained": None})
        for column, feature in (config.features or {}).items()
    }
    return config.model_copy(update={"model": LROptions(TREES), "features": features})


def run_trees(study: Study, trial: Trial, beside: Trial | None) -> None:
    """Fits the first label on the driver, unless an earlier call did.

    Its held-out sample must line up with that of `beside`, which depends on the workers.
    """
    from lightgbm.basic import LightGBMError

    workers = _workers_of(beside) if beside else 1
    if trial.result and (beside is None or _workers_of(trial) == workers):
        return
    try:
        _fit(study, trial, workers)
    except (LightGBMError, MemoryError) as error:
        trial.result = TrialResult("failed", "", f"LightGBM failed: {error}")


def _workers_of(trial: Trial) -> int:
    sample = safetensors.numpy.load(trial.folder.read(SAMPLE_FILE))
    return int(sample.get("workers", [1])[0])


def _fit(study: Study, trial: Trial, workers: int) -> None:
    splits, seed = trial.data.splits, trial.data.config.train.seed
    encoders, began = study.encoders(trial.data), time.perf_counter()
    train = _sample(splits["train"], encoders, MOST_ROWS, seed)
    valid = _sample(splits["valid"], encoders, MOST_STOPPING_ROWS, seed)
    booster, columns = _boosted(splits["train"], encoders, seed, train, valid)
    speed = sum(batch.rows for batch in train) / (time.perf_counter() - began)

    metrics: Metrics = {}
    thresholds: list[float] = []
    for name in (name for name in ("valid", "test") if name in splits):
        if name == "test" and trial.data.last_pass:
            # The networks have learnt the validation rows too.
            train += _sample(trial.data.last_pass, encoders, MOST_STOPPING_ROWS, seed)
            trees = booster.best_iteration
            booster, columns = _boosted(splits["train"], encoders, seed, train, [], trees)
        readers = [
            evaluation_reader(splits[name], encoders, rank, workers) for rank in range(workers)
        ]
        card, sample = _scored(booster, columns, readers)
        thresholds = thresholds or card.best_thresholds()
        metrics |= {f"{name}_{k}": v for k, v in card.metrics(thresholds).items()}
    sample |= {"threshold": np.array(thresholds), "workers": np.array([workers])}
    trial.folder.write(SAMPLE_FILE, safetensors.numpy.save(sample))
    leaves = sum(tree["num_leaves"] for tree in booster.dump_model()["tree_info"])
    trial.result = TrialResult(
        "finished", _logged(study, trial, metrics), None, metrics, leaves, speed
    )
    write_checksummed(trial.folder, ENDING_FILE, trial.result)
    monitor = f"valid_{trial.data.monitor}"
    log.info(f"{trial.title}: finished, {monitor} {metrics[monitor] or 0:.4f}")


def _boosted(
    split: Split,
    encoders: Encoders,
    seed: int,
    train: list[Batch],
    valid: list[Batch],
    most_trees: int = MOST_TREES,
) -> tuple[Any, "_Columns"]:
    """The trees and their inputs. Any `valid` rows stop them early."""
    import lightgbm

    target, columns = split.target, _Columns(encoders, train)
    # Dropping negatives raised the odds of the training rows by this much.
    shift = -np.log(split.keep_negatives)
    scaled = np.log1p if target.loss == "log" else np.asarray
    sets = [
        lightgbm.Dataset(
            np.concatenate([columns.of(batch, is_training) for batch in batches]),
            scaled(np.concatenate([batch.labels[:, 0] for batch in batches])),
            weight=_relative(np.concatenate([batch.weights for batch in batches])),
            init_score=np.full(sum(b.rows for b in batches), is_training * shift)
            if shift
            else None,
            categorical_feature=columns.categorical,
        )
        for batches, is_training in ((train, True), (valid, False))
        if batches
    ]
    objective = OBJECTIVES[target.loss] if target.is_regression else "binary"
    settings = SETTINGS | {"objective": objective, "seed": seed}
    stopping: Any = [lightgbm.early_stopping(PATIENCE, verbose=False)] if valid else []
    return lightgbm.train(settings, sets[0], most_trees, sets[1:], callbacks=stopping), columns


class _Columns:
    """A field of ids becomes their frequency and their mean label, averaged over a list.

    A training row takes its means from the other folds, so that its own label stays hidden.
    """

    def __init__(self, encoders: Encoders, train: list[Batch]) -> None:
        self._encoders = encoders
        piecewise = encoders.shape.ramps
        self._fields = [n for n in range(len(encoders.lookups)) if n not in piecewise]
        self._few = [n for n in self._fields if encoders.lookups[n].table_rows <= FEW_IDS]
        self._few = [n for n in self._few if encoders.lookups[n].kind == "id"]
        self.categorical = [*range(len(self._few))]
        self._mean = np.concatenate([batch.labels[:, 0] for batch in train]).mean()
        self._known: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        for field in self._fields:
            pieces = []
            for batch in train:
                ids, rows = self._lookups(batch, field)
                pieces.append((ids, _folds(batch)[rows], batch.labels[:, 0].numpy()[rows]))
            ids, folds, labels = map(np.concatenate, zip(*pieces, strict=True))
            known = np.append(np.flatnonzero(np.bincount(ids)), np.iinfo(np.int32).max)
            cells = known.searchsorted(ids) * (FOLDS + 1) + folds
            # The last fold is empty, and is that of the rows that don't train.
            size = len(known) * (FOLDS + 1)
            own = (np.bincount(cells, w, size).reshape(len(known), -1) for w in (None, labels))
            counts, sums = (values.sum(1, keepdims=True) - values for values in own)
            self._known[field] = known, counts, sums

    def of(self, batch: Batch, is_training: bool = False) -> np.ndarray:
        folds = _folds(batch) if is_training else np.full(batch.rows, FOLDS)
        columns = [self._lookups(batch, field)[0] for field in self._few]
        for field, (known, counts, sums) in self._known.items():
            ids, rows = self._lookups(batch, field)
            at = known.searchsorted(ids)
            at[known[at] != ids] = -1
            means = (sums[at, folds[rows]] + PRIOR_ROWS * self._mean) / (
                counts[at, folds[rows]] + PRIOR_ROWS
            )
            lengths = batch.bag_sizes[:, field].numpy()
            columns += [np.bincount(rows, values) / lengths for values in (means, counts[at, -1])]
            columns += [lengths] if self._encoders.lookups[field].kind == "ids" else []
        values, is_null = batch.numbers.numpy().T
        return np.column_stack([*columns, *np.where(is_null, np.nan, values)]).astype(np.float32)

    @staticmethod
    def _lookups(batch: Batch, field: int) -> tuple[np.ndarray, np.ndarray]:
        """The field's table rows, and the batch's row that each belongs to."""
        lengths = batch.bag_sizes.numpy()
        start = int(lengths[:, :field].sum())
        rows = np.repeat(np.arange(batch.rows), lengths[:, field])
        return batch.ids.numpy()[start : start + len(rows)], rows


def _sample(split: Split, encoders: Encoders, most: int, seed: int) -> list[Batch]:
    """The first batches of a shuffled epoch, which come from all over the data."""
    reader = Reader(
        split, encoders, BATCH_ROWS, lanes=16, shuffle_rows=MOST_STOPPING_ROWS, seed=seed
    )
    batches = replace(reader, has_groups=split.target.group is not None).batches()
    sample, ids = [], 0
    for batch in islice(batches, -(-most // BATCH_ROWS)):
        sample.append(batch)
        if (ids := ids + len(batch.ids)) > MOST_IDS:
            break
    return sample


def _folds(batch: Batch) -> np.ndarray:
    """A group's rows share a fold."""
    folds = np.arange(batch.rows) % FOLDS
    if not len(batch.groups):
        return folds
    return np.where(batch.groups, (as_fractions(batch.groups) * FOLDS).astype(int), folds)


def _relative(weights: np.ndarray) -> np.ndarray:
    return weights / weights.mean()


def _scored(
    booster: Any, columns: _Columns, readers: list[Reader]
) -> tuple[Scorecard, dict[str, np.ndarray]]:
    first, target = readers[0], readers[0].split.target
    grouped = GroupMetrics(first.split.rows) if first.has_groups else None
    card, pieces = Scorecard({target.label: target.task}, grouped), []
    for batch in _batches(readers):
        outputs = booster.predict(columns.of(batch), raw_score=not target.is_regression)
        outputs = np.expm1(outputs).clip(min=0) if target.loss == "log" else outputs
        outputs = outputs.astype(np.float32)[:, None]
        labels, weights = batch.labels.numpy(), batch.weights.numpy()
        card.update(outputs, labels, weights, batch.groups)
        pieces.append(sampled(first, outputs, labels, weights, batch.groups))
    return card, joined(pieces)


def _batches(readers: list[Reader]) -> Iterator[Batch]:
    return (batch for reader in readers for batch in reader.batches() if batch.rows)


def _logged(study: Study, trial: Trial, metrics: Metrics) -> str:
    tags = {"mlflow.parentRunId": study.run.run_id, store.KEY_TAG: trial.folder.name}
    run = study.client.create_run(study.run.experiment_id, tags=tags, run_name=trial.title).info
    for name, value in metrics.items():
        if value is not None:
            study.client.log_metric(run.run_id, name, value)
    study.client.set_terminated(run.run_id)
    return str(run.run_id)
