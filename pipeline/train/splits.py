"""Divides the config's data into the rows that train, validate and test."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from pydantic import TypeAdapter

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.config.training import DataConfig
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.loader.holdout import RowRange, last_day, sample_times, start_of_latest
from crossfuse.pipeline.data.loader.split import Recency, Split, count_split, counted
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.scans import current_answers
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.catalog import GROUP_METRICS

LEAST_HALF_LIFE = 90

log = logging.getLogger(__name__)


def count_splits(
    datasets: Mapping[str, Dataset], data: DataConfig, target: Target
) -> dict[str, Split]:
    train = datasets["train"]
    targets = {name: target.for_scoring(datasets[name]) for name in datasets if name != "train"}
    ranges, recency = _remembered_ranges(train, data)
    trained = ranges.pop("train")
    is_all = trained.low == -np.inf and trained.high == np.inf
    own = {"train": Split(target, None if is_all else trained, data.keep_negatives, recency)}
    own |= {name: Split(target, rows) for name, rows in ranges.items()}
    splits = dict(zip(own, counted(train, [*own.values()]), strict=True))
    splits |= {name: count_split(datasets[name], targets[name]) for name in targets}
    return {name: splits[name] for name in ("train", "valid", "test") if name in splits}


def _remembered_ranges(
    dataset: Dataset, data: DataConfig
) -> tuple[dict[str, RowRange], Recency | None]:
    answers, rows = current_answers(), data.time and dataset.key
    key = answers.key("ranges", rows, repr(data)) if rows else None
    if (found := answers.get(key)) is None:
        ranges = row_ranges(dataset, data)
        recency = recency_of(dataset, data, ranges["train"].high if data.counts_days else np.inf)
        found = answers.put(
            key, [{n: vars(r) for n, r in ranges.items()}, recency and vars(recency)]
        )
    return TypeAdapter(tuple[dict[str, RowRange], Recency | None]).validate_python(found)


def last_pass(
    datasets: Mapping[str, Dataset], splits: Mapping[str, Split], data: DataConfig
) -> Split | None:
    """The validation rows that train in the end. They lose negatives as the training rows do."""
    if not data.learn_valid:
        return None
    rows, dataset = splits["valid"], datasets.get("valid", datasets["train"])
    if data.keep_negatives < 1:
        rows = count_split(dataset, rows.target, rows.chosen, data.keep_negatives)
    return rows if rows.rows else None


def row_ranges(dataset: Dataset, data: DataConfig) -> dict[str, RowRange]:
    """The splits that come from `data.train`. In time, they follow each other in their order."""
    if data.time is None or (data.valid and not data.counts_days):
        edge, every = -np.inf if data.valid else data.valid_share, RowRange(None, group=data.group)
        valid = {} if data.valid else {"valid": replace(every, high=edge)}
        return {"train": replace(every, low=edge), **valid}
    end = last_day(dataset, data.time) + 1 if data.counts_days else np.inf
    spans, high = {}, np.inf
    if data.test_days:
        spans["test"] = (end := end - data.test_days), high
        high = end
    if data.valid_days:
        spans["valid"] = (end := end - data.valid_days), high
    elif not data.valid:
        sample = sample_times(dataset, data.time, data.counts_days)
        end = start_of_latest(sample[sample < high], data.valid_share, data.time, dataset.name)
        spans["valid"] = end, high
    every = RowRange(data.time, group=data.group, in_days=data.counts_days)
    every = every.with_whole_groups(dataset, [low for low, _ in spans.values()])
    spans["train"] = end - data.train_days if data.train_days else -np.inf, end
    return {name: replace(every, low=low, high=high) for name, (low, high) in spans.items()}


def recency_of(dataset: Dataset, data: DataConfig, end: float = np.inf) -> Recency | None:
    """`end` is the day at which the training rows end, if that is known."""
    if data.time is None or data.half_life_days is None:
        return None
    # Counted from the very latest row, one wrong date would take all the others' weight.
    days = sample_times(dataset, data.time, in_days=True).clip(min=0)
    end = min(end, float(np.floor(np.quantile(days, 0.99))) + 1)
    return Recency(data.time, end, data.half_life_days)


def usual_half_life(dataset: Dataset, time: str) -> int | None:
    """In days, for a log of months. Its oldest rows keep a sixteenth of their weight, or more."""
    try:
        days = sample_times(dataset, time, in_days=True)
    except InputError:
        # Any number can order the rows, but not every number is a date.
        return None
    # A few wrong dates must not count.
    span = np.ptp(np.quantile(days, [0.01, 0.99])) if np.isfinite(days).all() else 0
    return max(round(span / 4), LEAST_HALF_LIFE) if span > LEAST_HALF_LIFE else None


def check_splits(splits: Mapping[str, Split], config: Config) -> None:
    data = config.data
    source = ", ".join(data.train)
    more_rows = "Add rows, change data.valid_share, or set data.valid."
    if data.valid_days or data.test_days or data.train_days:
        more_rows = "Add rows, or change data.train_days, data.valid_days and data.test_days."
    if not all(split.rows for split in splits.values()):
        raise InputError(f"{source} has too few rows to hold some out for validation. {more_rows}")
    for name, split in splits.items():
        if not split.weight:
            raise InputError(f"The weight {data.weight!r} is 0 in every {name} row. Correct it.")
    for place, target in enumerate(splits["train"].target.each):
        if splits["train"].is_constant(place):
            raise InputError(
                f"{source}: the rows that would train have only one "
                f"{'value' if target.is_regression else 'class'} of {target.label!r}, not counting "
                f"any of weight 0 or that data.keep_negatives drops. {more_rows}"
            )
    if config.train.monitor in GROUP_METRICS and splits["valid"].target.group is None:
        raise InputError(f"train.monitor={config.train.monitor} needs data.group, to validate too.")
    if splits["valid"].is_constant(0) and not splits["valid"].target.is_regression:
        problem = f"The validation rows have only one class of {data.label!r}, so they have no AUC."
        if config.train.monitor not in (None, "logloss"):
            raise InputError(f"{problem} Set train.monitor=logloss, or validate on more rows.")
        log.warning(problem)
