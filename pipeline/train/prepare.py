"""The driver's work before any worker starts: check the data, count it, fit the encoders."""

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from crossfuse.pipeline.config.defaults import with_first_encoding
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.config.training import DataConfig
from crossfuse.pipeline.data.features.derived import Derived, sources_of
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.features.fitting import fit_encoders
from crossfuse.pipeline.data.features.growth import grow_encoders
from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.features.pretrained import Pretrained
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.features.shape import row_shape
from crossfuse.pipeline.data.features.spellings import find_spellings
from crossfuse.pipeline.data.features.target import Target, find_target, usual_loss
from crossfuse.pipeline.data.loader.split import Split
from crossfuse.pipeline.data.profile.columns import profile_columns
from crossfuse.pipeline.data.sources.dataset import Dataset, RowGroups
from crossfuse.pipeline.data.sources.parquet_file import RowGroup
from crossfuse.pipeline.data.sources.scans import current_answers
from crossfuse.pipeline.data.sources.schema import column_families
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.catalog import MONITORS
from crossfuse.pipeline.serve.model_spec import (
    ENCODERS_FILE,
    MANIFEST,
    ModelSpec,
    encoder_files,
    lookup_widths,
    read_encoders,
)
from crossfuse.pipeline.storage.checksummed import digest
from crossfuse.pipeline.train.checkpoint.warm_start import WarmStart
from crossfuse.pipeline.train.datasets import open_splits, with_pins
from crossfuse.pipeline.train.scaling import USUAL_BATCH
from crossfuse.pipeline.train.splits import check_splits, count_splits, last_pass
from crossfuse.pipeline.train.training_setup import monitor_of

# Encoders are kept for a rerun only where fitting takes a while.
REMEMBERED_ROWS, REMEMBERED_GROUPS = 1_000_000, 500
HUGE_GROUP_ROWS = 2_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedData:
    """The counted data sets. `config` has its features, task and positive class filled in.

    `last_pass` has the validation rows as they train, with `data.learn_valid`. `pins` has the
    version that each lake table's location stood for.
    """

    config: Config
    datasets: dict[str, Dataset]
    splits: dict[str, Split]
    warm_start: WarmStart | None = None
    least_batch: int = 0
    last_pass: Split | None = None
    pins: Mapping[str, str] = field(default_factory=dict)

    @property
    def monitor(self) -> str:
        return monitor_of(self.config, self.splits["train"])

    @cached_property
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
    def layouts(self) -> dict[str, str]:
        """Like `fingerprints`, but a repair of some feature's values leaves these as they are."""
        sizes = {
            name: [(f.identity, f.group_rows) for f in d.files] for name, d in self.datasets.items()
        }
        return {name: digest([sizes[name], own[-8:]]) for name, own in self.fingerprints.items()}

    @property
    def folder_counts(self) -> dict[str, tuple[int, int]]:
        """The rows and positives in each folder of `data.train`. A copy of it has the same."""
        rows, positives = Counter[str](), Counter[str]()
        for file in self.datasets["train"].files:
            rows[file.path.rpartition("/")[0]] += sum(file.group_rows)
        for part in (part for split in self.splits.values() for part in split.parts):
            positives[part.file.path.rpartition("/")[0]] += part.positives
        return {folder: (rows[folder], positives[folder]) for folder in rows}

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
        roles = sources_of({column: f.field_kind for column, f in fields.items()}, derived)
        spellings = find_spellings(self._trained_files, roles) if config.defaults > 1 else {}
        if self.warm_start is None:
            return self.spec(_remembered_fit(train, fields, most, derived, spellings))
        earlier = self.warm_start.read_spec()
        grown = self.spec(grow_encoders(earlier.encoders, train, fields, most, derived, spellings))
        return grown if config.model.can_change_fields() else replace(grown, widths=earlier.widths)

    @property
    def _trained_files(self) -> Dataset:
        return Dataset("train", (*dict.fromkeys(part.file for part in self.splits["train"].parts),))

    def spec(self, encoders: Encoders) -> ModelSpec:
        options, rows = self.config.model, [lookup.table_rows for lookup in encoders.lookups]
        widths = lookup_widths(options, encoders.shape, rows)
        train, stored = self.splits["train"], self._trained_files
        text_ids = tuple(
            column
            for column, role in encoders.roles.items()
            if role in ("id", "ids")
            and column_families(stored, column).keys() <= {"text", "list of text"}
        )
        return ModelSpec(options, encoders, train.target, widths, text_ids, self.config.defaults)


def _remembered_fit(
    train: Split,
    fields: Mapping[str, FeatureConfig],
    most: int,
    derived: Sequence[Derived],
    spellings: Mapping[str, str],
) -> Encoders:
    """An earlier run's encoders, if they were fitted on these very rows."""
    fit = partial(fit_encoders, train, fields, most, derived, spellings)
    keys = [RowGroup(part.file, part.group).key for part in train.parts]
    is_open = any(feature.pretrained for feature in fields.values()) or None in keys
    if is_open or (train.rows < REMEMBERED_ROWS and len(keys) < REMEMBERED_GROUPS):
        return fit()
    answers, rules = current_answers(), [train.rules_for(part.file) for part in train.parts]
    key = answers.key("encoders", repr([keys, rules, fields, most, derived, spellings]))
    files = answers.files("encoders", key, lambda: encoder_files(fit()))
    return read_encoders(json.loads(bytes(files[MANIFEST])), files[ENCODERS_FILE])


def check_data(config: Config, row_groups: Mapping[str, RowGroups] = {}) -> CheckedData:
    """Refuses what the footers and the label, weight and time columns show to be wrong.

    `row_groups` are each data set's before a repair.
    """
    datasets = open_splits(config, row_groups)
    pins = {given: pin for dataset in datasets.values() for given, pin in dataset.pins.items()}
    config = with_pins(config, pins)
    data = config.data
    if config.features is not None:
        _check_features(datasets, config.features)
    target = target_in(datasets["train"], config, [*datasets.values()][1:])
    check_task(config, target)
    features = config.features
    if features is None:
        ignored = [data.time] if data.time else []
        profiles = profile_columns(datasets["train"], target, ignored).columns
        for left_out in (profile for profile in profiles if not profile.feature):
            log.info(f"Left out {left_out.column!r}: {left_out.note}.")
        entries = {profile.column: profile.feature for profile in profiles if profile.feature}
        if config.defaults == 1:
            entries = {column: with_first_encoding(entry) for column, entry in entries.items()}
        features = {column: FeatureConfig.model_validate(entries[column]) for column in entries}
        config = config.model_copy(update={"features": features})
        datasets = open_splits(config, row_groups)
        _check_features(datasets, features)

    splits = count_splits(datasets, data, target)
    _warn_of_huge_groups(datasets["train"], data.lanes)
    check_splits(splits, config)
    data = data.model_copy(update={"positive": target.positive, "task": target.task})
    config = config.model_copy(update={"features": features, "data": data})
    _check_pretrained(config)
    return CheckedData(
        config, datasets, splits, last_pass=last_pass(datasets, splits, data), pins=pins
    )


def _warn_of_huge_groups(dataset: Dataset, lanes: int) -> None:
    rows, path = max((max(file.stored_rows), file.path) for file in dataset.files)
    if rows > max(HUGE_GROUP_ROWS, 2 * dataset.rows / lanes):
        log.warning(
            f"{path} has a row group of {rows:,} rows. Parquet can't seek within one, so each of "
            "the reader's lanes decodes it from its start. Row groups of about 100,000 rows start "
            "and resume much sooner."
        )


def target_in(dataset: Dataset, config: Config, held_out: Sequence[Dataset] = ()) -> Target:
    data = config.data
    others = [
        find_target(dataset, other.label, other.positive, task=other.task, may_be_null=True)
        for other in data.other_labels
    ]
    found = find_target(dataset, data.label, data.positive, data.weight, data.task, others)
    target = as_configured(found, data)
    check_columns(dataset, target.roles)
    return with_usual_losses(target, config, dataset, *held_out)


def with_usual_losses(target: Target, config: Config, train: Dataset, *held_out: Dataset) -> Target:
    """Gives each numeric label whose loss the config doesn't name the one that suits its rows."""
    named = [config.data.loss, *(other.loss for other in config.data.other_labels)]
    labels = [
        replace(each, loss=usual_loss(train, each.label, held_out))
        if each.is_regression and not loss and config.defaults > 1
        else each
        for each, loss in zip(target.each, named, strict=True)
    ]
    return replace(labels[0], others=tuple(labels[1:]))


def as_configured(target: Target, data: DataConfig) -> Target:
    """The target with the config's settings. Its classes stay, and a loss that isn't named."""
    others = tuple(
        replace(
            each,
            loss=keys.loss or each.loss,
            loss_weight=keys.loss_weight,
            given=keys.given,
            may_be_null=True,
        )
        for each, keys in zip(target.others, data.other_labels, strict=True)
    )
    loss = data.loss or target.loss
    return replace(target, weight=data.weight, group=data.group, loss=loss, others=others)


def check_task(config: Config, target: Target) -> None:
    """Refuses the keys that don't suit these labels."""
    if config.data.keep_negatives < 1 and target.is_regression:
        raise InputError("data.keep_negatives needs a first label with two classes. Remove it.")
    for each in target.each:
        if each.loss != "squared" and not each.is_regression:
            raise InputError(f"The label {each.label!r} has two classes. Remove its loss.")
    for places in target.conditions.items():
        if any(target.each[place].is_regression for place in places):
            label = target.each[places[0]].label
            raise InputError(f"The label {label!r} and its `given` must both have two classes.")
    if (monitor := config.train.monitor) and monitor not in MONITORS[target.task]:
        raise InputError(f"train.monitor can't be {monitor} in a {target.task}. Remove it.")


def _check_pretrained(config: Config) -> None:
    """Refuses vectors that don't fit their table, by the first few."""
    fields, derived = config.input_fields()
    lookups = [
        name for name, feature in fields.items() if feature.encoding not in ("log", "standard")
    ]
    shape = row_shape(lookups, [name for name in fields if name not in lookups], derived)
    for column, feature in fields.items():
        if feature.pretrained:
            widths = {config.model.lookup_width(rows, shape) for rows in (1, 1 << 20)}
            if len(widths) > 1 or not (width := widths.pop()):
                raise InputError(f"features.{column}.pretrained needs a model.embedding_dim.")
            next(Pretrained(feature.pretrained, column).rows(width))


def _check_features(datasets: Mapping[str, Dataset], features: Mapping[str, FeatureConfig]) -> None:
    for dataset in datasets.values():
        check_columns(dataset, {column: feature.role for column, feature in features.items()})
