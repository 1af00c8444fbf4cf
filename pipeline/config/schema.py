"""The whole config, and the rules that hold between its sections."""

import logging
from typing import Any, Self

import pydantic

from crossfuse.models.dlrm import DLRMOptions
from crossfuse.models.options import ModelOptions, SequenceOptions, effective_keys
from crossfuse.pipeline.config.defaults import (
    FIRST_NIGHTS,
    LATEST,
    train_defaults,
    with_first_encoding,
    with_model_defaults,
)
from crossfuse.pipeline.config.model import ModelConfig
from crossfuse.pipeline.config.nightly import ChecksConfig, GateConfig, NightlyConfig
from crossfuse.pipeline.config.section import Section
from crossfuse.pipeline.config.training import (
    CheckpointConfig,
    ClusterConfig,
    DataConfig,
    SpeedConfig,
    TrackingConfig,
    TrainConfig,
)
from crossfuse.pipeline.data.features.derived import Derived
from crossfuse.pipeline.data.features.fields import input_fields
from crossfuse.pipeline.data.features.kinds import FeatureConfig, Sharding
from crossfuse.pipeline.errors import did_you_mean

log = logging.getLogger(__name__)


class Config(Section):
    version: int = 1
    defaults: int = pydantic.Field(LATEST, ge=1, le=LATEST)
    name: str
    data: DataConfig
    features: dict[str, FeatureConfig] | None = None
    model: ModelConfig = pydantic.Field(default={}, validate_default=True)
    train: TrainConfig = pydantic.Field(default={}, validate_default=True)
    cluster: ClusterConfig = ClusterConfig()
    speed: SpeedConfig = SpeedConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    nightly: NightlyConfig = pydantic.Field(default=NightlyConfig(), validate_default=True)
    checks: ChecksConfig = ChecksConfig()
    gate: GateConfig = pydantic.Field(default=GateConfig(), validate_default=True)

    def resolved(self) -> dict[str, Any]:
        """Every key that has an effect, with its value: a config that repeats this run."""
        tree = self.model_dump(mode="json")
        sections = [(self.data, tree["data"]), (self.train, tree["train"])]
        sections += [(entry, tree["features"][c]) for c, entry in (self.features or {}).items()]
        for section, values in sections:
            for key in section.idle_keys():
                values.pop(key, None)
        return tree

    def warn_of_ignored_keys(self) -> None:
        """Stored configs hold these keys, so they can't be refused. A default gets no warning."""
        ignored, features = [], self.features or {}
        if isinstance(self.model, SequenceOptions):
            usual = FeatureConfig.model_fields["ngrams"].default
            ignored += [f"features.{c}.ngrams" for c in features if features[c].ngrams != usual]
        if not self.model.has_embeddings:
            changed = self.train.model_dump(exclude_defaults=True)
            keys = [key for key in ("table_l2", "table_l2_rows") if key in changed]
            ignored += [f"train.{key}" for key in keys]
            ignored += [f"features.{c}.transformer" for c in features if features[c].transformer]
        is_scaled = any(f.encoding in ("log", "standard") for f in features.values())
        if isinstance(self.model, DLRMOptions) and self.model.has_own_bottom and not is_scaled:
            log.warning("model.bottom_layers has no effect without a log or standard number.")
        if self.data.time and self.data.valid and not self.data.counts_days:
            log.warning("data.time has no effect with data.valid.")
        for key in ignored:
            log.warning(f"{key} has no effect with model.type {self.model.type}.")

    def input_fields(self) -> tuple[dict[str, FeatureConfig], tuple[Derived, ...]]:
        return input_fields(self.features or {}, self.model, self.cluster.sharding)

    @property
    def has_sequences(self) -> bool:
        kinds = {feature.kind for feature in (self.features or {}).values()}
        attends = "sequence" in kinds and self.model.has_embeddings
        return attends or isinstance(self.model, SequenceOptions)

    @pydantic.field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != 1:
            raise ValueError(f"this release reads format 1, not {version}; upgrade crossfuse")
        return version

    @pydantic.field_validator("name")
    @classmethod
    def _fits_a_model_uri(cls, name: str) -> str:
        if not (0 < len(name) <= 200 and name[0].isalnum()) or any(
            not (character.isalnum() or character in "._-") for character in name
        ):
            raise ValueError("use up to 200 letters, digits, '.', '_' and '-', not a symbol first")
        return name

    @pydantic.field_validator("train", mode="before")
    @classmethod
    def _model_sets_defaults(cls, keys: Any, known: pydantic.ValidationInfo) -> Any:
        if not isinstance(keys, dict) or "model" not in known.data:
            return keys
        keys = {k: v for k, v in keys.items() if v is not None or k not in TrainConfig.model_fields}
        usual = {key: field.default for key, field in TrainConfig.model_fields.items()}
        return train_defaults(keys, usual, known.data["model"], known.data.get("defaults")) | keys

    @pydantic.field_validator("model", mode="wrap")
    @classmethod
    def _model_defaults(
        cls, keys: Any, parse: pydantic.ValidatorFunctionWrapHandler, known: pydantic.ValidationInfo
    ) -> ModelOptions:
        model = parse(keys)
        given = [k for k in keys if keys[k] is not None] if isinstance(keys, dict) else vars(model)
        return with_model_defaults(model, given, known.data.get("defaults"))

    @pydantic.field_validator("gate")
    @classmethod
    def _gate_group(cls, gate: GateConfig, known: pydantic.ValidationInfo) -> GateConfig:
        group = gate.group or getattr(known.data.get("data"), "group", None)
        return gate.model_copy(update={"group": group})

    @pydantic.field_validator(*FIRST_NIGHTS)
    @classmethod
    def _night_defaults(cls, section: Section, known: pydantic.ValidationInfo) -> Section:
        first = FIRST_NIGHTS[str(known.field_name)] if known.data.get("defaults") == 1 else {}
        unset = first.keys() - section.model_fields_set
        return section.model_copy(update={key: first[key] for key in unset})

    @pydantic.field_validator("features", mode="before")
    @classmethod
    def _drop_switched_off(cls, features: Any, known: pydantic.ValidationInfo) -> Any:
        if not isinstance(features, dict):
            return features
        kept = {column: feature for column, feature in features.items() if feature is not None}
        if not kept:
            raise ValueError("list at least one column")
        if known.data.get("defaults") == 1:
            return {column: with_first_encoding(feature) for column, feature in kept.items()}
        return kept

    @pydantic.model_validator(mode="after")
    def _label_is_no_input(self) -> Self:
        labels = self.data.labels
        for label in labels:
            if label in (self.features or {}):
                raise ValueError(
                    f"the label {label!r} is also listed under features; remove it there"
                )
            if label in (self.data.weight, self.data.time, self.data.group):
                raise ValueError(f"the label {label!r} can't also be data.weight, time or group")
            if labels.count(label) > 1:
                raise ValueError(f"the label {label!r} is listed twice")
        for place, other in enumerate(self.data.other_labels, 1):
            if other.given not in (None, *labels[:place]):
                raise ValueError(f"the `given` of {other.label!r} must be a label listed before it")
        if self.data.group in (self.features or {}):
            raise ValueError(
                f"data.group, {self.data.group!r}, can't be a feature; remove it there"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _shared_tables_exist(self) -> Self:
        features = self.features or {}
        ids = {c: f for c, f in features.items() if f.kind in ("id", "ids")}
        owners = [c for c, f in ids.items() if not (f.table or f.separator)]
        for column, feature in features.items():
            if feature.table is not None and feature.table not in owners:
                raise ValueError(
                    f"features.{column}.table must name another feature of ids that has its own "
                    f"table, not {feature.table!r}.{did_you_mean(feature.table, owners)}"
                )
            singles = [c for c, f in ids.items() if f.kind == "id"]
            if feature.target is not None and feature.target not in singles:
                raise ValueError(
                    f"features.{column}.target must name a feature of kind id, not "
                    f"{feature.target!r}.{did_you_mean(feature.target, singles)}"
                )
        return self

    @pydantic.model_validator(mode="after")
    def _sharding_can_work(self) -> Self:
        for key, sharding in self.chosen_shardings().items():
            if sharding == "column_wise" and self.train.table_optimizer == "rowwise_adagrad":
                raise ValueError(
                    f"{key} column_wise would give each slice of a row its own rowwise_adagrad "
                    "state, and so train another model. Use row_wise, or plain adagrad"
                )
        for column, feature in (self.features or {}).items():
            if feature.gpu_cache and (feature.sharding or self.cluster.sharding) == "data_parallel":
                raise ValueError(f"features.{column}.gpu_cache needs a table that is not copied")
        return self

    @pydantic.model_validator(mode="after")
    def _speed_suits_the_model(self) -> Self:
        has_cin = len(effective_keys(self.model).get("cin_layers", ())) >= 2
        for key in ("triton", "fused_cin"):
            if getattr(self.speed, key) and not has_cin:
                raise ValueError(f"speed.{key} has no effect without a CIN of two layers or more")
        for key in ("compile", "cuda_graphs"):
            if getattr(self.speed, key) and self.has_sequences:
                raise ValueError(
                    f"speed.{key} needs batches of one shape; sequences vary in length"
                )
        return self

    def chosen_shardings(self) -> dict[str, Sharding]:
        """The shardings that the user set and the planner must follow, by config key."""
        chosen = {f"features.{c}.sharding": f.sharding for c, f in (self.features or {}).items()}
        chosen["cluster.sharding"] = self.cluster.sharding
        return {key: value for key, value in chosen.items() if value and value != "auto"}
