"""The driver's work before any worker starts: check the data, count it, fit the encoders."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from crossfuse.pipeline.config.schema import Config, DataConfig
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.features.fitting import fit_encoders
from crossfuse.pipeline.data.features.growth import grow_encoders
from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.features.target import Target, find_target
from crossfuse.pipeline.data.loader.holdout import choose_holdout
from crossfuse.pipeline.data.loader.split import Split, count_split
from crossfuse.pipeline.data.profile.columns import profile_columns
from crossfuse.pipeline.data.sources.dataset import Dataset, open_dataset
from crossfuse.pipeline.data.sources.schema import column_families
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.catalog import MONITORS
from crossfuse.pipeline.serve.model_spec import ModelSpec, lookup_widths
from crossfuse.pipeline.train.checkpoint.warm_start import WarmStart
from crossfuse.pipeline.train.scaling import USUAL_BATCH
from crossfuse.pipeline.train.training_setup import monitor_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedData:
    """The counted data sets. `config` has its features, task and positive class filled in."""

    config: Config
    datasets: dict[str, Dataset]
    splits: dict[str, Split]
    warm_start: WarmStart | None = None
    least_batch: int = 0

    @property
    def monitor(self) -> str:
        return monitor_of(self.config, self.splits["train"])

    @property
    def fingerprints(self) -> dict[str, str]:
        """A hash of each data set's files and labels. Labels can change under one footer."""
        checksums = {name: split.labels_crc32 for name, split in self.splits.items()}
        if "valid" not in self.datasets:
            checksums["train"] ^= checksums["valid"]
        return {
            name: f"{dataset.fingerprint}{checksums[name]:08x}"
            for name, dataset in self.datasets.items()
        }

    @property
    def rows(self) -> dict[str, int]:
        return {name: split.rows for name, split in self.splits.items()}

    @property
    def batch_size(self) -> int:
        """Unless set, the power of two nearest to 50 steps an epoch. GPUs may take a larger one."""
        sizes = [2**power for power in range(4, USUAL_BATCH.bit_length())]
        nearest = min(sizes, key=lambda size: abs(size - self.splits["train"].rows / 50))
        return self.config.train.batch_size or max(nearest, self.least_batch)

    def fit(self) -> ModelSpec:
        """Fits the encoders on the training rows, or grows those of a warm start."""
        config, train = self.config, self.splits["train"]
        (fields, derived), most = config.input_fields(), config.data.fit_rows
        doing = "Looking for new ids in" if self.warm_start else "Fitting encoders on"
        log.info(f"{doing} {train.rows:,} training rows")
        if self.warm_start is None:
            return self.spec(fit_encoders(train, fields, most, derived))
        earlier = self.warm_start.read_spec()
        grown = self.spec(grow_encoders(earlier.encoders, train, fields, most, derived))
        return grown if config.model.can_change_fields() else replace(grown, widths=earlier.widths)

    def spec(self, encoders: Encoders) -> ModelSpec:
        options, rows = self.config.model, [lookup.table_rows for lookup in encoders.lookups]
        widths = lookup_widths(options, encoders.shape, rows)
        train = self.splits["train"]
        stored = Dataset("train", tuple(part.file for parts in train.strata for part in parts))
        text_ids = tuple(
            column
            for column, role in encoders.roles.items()
            if role in ("id", "ids")
            and column_families(stored, column).keys() <= {"text", "list of text"}
        )
        return ModelSpec(options, encoders, train.target, widths, text_ids)


def check_data(config: Config) -> CheckedData:
    """Refuses what the footers and the label, weight and time columns show to be wrong."""
    data = config.data
    locations = {"train": data.train, "valid": data.valid, "test": data.test}
    datasets = {name: open_dataset(paths) for name, paths in locations.items() if paths}
    if config.features is not None:
        _check_features(datasets, config.features)
    target = target_in(datasets["train"], data)
    check_task(config, target)
    features = config.features
    if features is None:
        ignored = [data.time] if data.time else []
        profiles = profile_columns(datasets["train"], target, ignored)
        for left_out in (profile for profile in profiles if not profile.feature):
            log.info(f"Left out {left_out.column!r}: {left_out.note}.")
        used = [profile for profile in profiles if profile.feature]
        features = {p.column: FeatureConfig.model_validate(p.feature) for p in used}
        _check_features(datasets, features)

    splits = _count_splits(datasets, data, target)
    check_splits(splits, config)
    data = data.model_copy(update={"positive": target.positive, "task": target.task})
    config = config.model_copy(update={"features": features, "data": data})
    config.input_fields()
    return CheckedData(config, datasets, splits)


def target_in(dataset: Dataset, data: DataConfig) -> Target:
    others = [find_target(dataset, o.label, o.positive, task=o.task) for o in data.other_labels]
    return find_target(dataset, data.label, data.positive, data.weight, data.task, others)


def check_task(config: Config, target: Target) -> None:
    """Refuses the keys that don't suit these labels."""
    if config.data.keep_negatives < 1 and (target.is_regression or target.others):
        raise InputError("data.keep_negatives needs one label, with two classes. Remove it.")
    if (monitor := config.train.monitor) and monitor not in MONITORS[target.task]:
        raise InputError(f"train.monitor can't be {monitor} in a {target.task}. Remove it.")


def _check_features(datasets: Mapping[str, Dataset], features: Mapping[str, FeatureConfig]) -> None:
    for dataset in datasets.values():
        check_columns(dataset, {column: feature.role for column, feature in features.items()})


def _count_splits(
    datasets: Mapping[str, Dataset], data: DataConfig, target: Target
) -> dict[str, Split]:
    train = datasets["train"]
    targets = {name: target.for_scoring(datasets[name]) for name in datasets if name != "train"}
    holdout = None if data.valid else choose_holdout(train, data.valid_share, data.time)
    splits = {"train": count_split(train, target, holdout, keep_negatives=data.keep_negatives)}
    if holdout is not None:
        splits["valid"] = count_split(train, target, holdout, held_out=True)
    return splits | {name: count_split(datasets[name], targets[name]) for name in targets}


def check_splits(splits: Mapping[str, Split], config: Config) -> None:
    data = config.data
    source = ", ".join(data.train)
    more_rows = "Add rows, change data.valid_share, or set data.valid."
    if not splits["valid"].rows or not splits["train"].rows:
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
    if splits["valid"].is_constant(0) and not splits["valid"].target.is_regression:
        problem = f"The validation rows have only one class of {data.label!r}, so they have no AUC."
        if config.train.monitor == "auc":
            raise InputError(f"{problem} Set train.monitor=logloss, or validate on more rows.")
        log.warning(problem)
