"""Opens data as a config reads it: filtered, typed, and with unusable values as null."""

from collections.abc import Mapping, Sequence

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.config.training import DataConfig, OtherLabel
from crossfuse.pipeline.data.features.column_types import with_types
from crossfuse.pipeline.data.features.roles import Role, check_columns
from crossfuse.pipeline.data.features.unusable import with_unusable_as_null
from crossfuse.pipeline.data.sources.dataset import Dataset, RowGroups, open_dataset

SPLITS = "train", "valid", "test"


def open_splits(config: Config, row_groups: Mapping[str, RowGroups] = {}) -> dict[str, Dataset]:
    """The data sets that the config names. `row_groups` are theirs before a repair."""
    # The first release knew a file by every partition folder above it.
    named = None if config.defaults == 1 else roles_of(config)
    return {
        name: read_as_configured(
            open_dataset(paths, config.data.filter, named, row_groups.get(name, {})), config
        )
        for name in SPLITS
        if (paths := getattr(config.data, name))
    }


def read_as_configured(dataset: Dataset, config: Config) -> Dataset:
    dataset = with_types(dataset, roles_of(config))
    if not (config.features and config.data.max_unusable):
        return dataset
    features = {c: f for c, f in config.features.items() if c in dataset.columns}
    check_columns(dataset, {column: feature.role for column, feature in features.items()})
    return with_unusable_as_null(dataset, features, config.data.max_unusable)


def roles_of(config: Config) -> dict[str, Role]:
    data = config.data
    labels: Sequence[DataConfig | OtherLabel] = [data, *data.other_labels]
    roles: dict[str | None, Role] = {data.weight: "weight", data.time: "time", data.group: "id"}
    for each in labels:
        roles[each.label] = "numeric label" if each.task == "regression" else "label"
    roles |= {column: feature.role for column, feature in (config.features or {}).items()}
    return {column: role for column, role in roles.items() if column is not None}


def with_pins(config: Config, pins: Mapping[str, str]) -> Config:
    """The config that reads the same version of each lake table, however that moves on."""
    given = {name: paths for name in SPLITS if (paths := getattr(config.data, name))}
    pinned = {name: [pins.get(path, path) for path in paths] for name, paths in given.items()}
    if pinned == given:
        return config
    return config.model_copy(update={"data": config.data.model_copy(update=pinned)})
