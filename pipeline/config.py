"""The config's keys, types and defaults. docs/config.md explains each."""

from dataclasses import asdict
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from crossfuse.models.catalog import CATALOG
from crossfuse.models.dcn import DCNOptions
from crossfuse.models.options import ModelOptions
from crossfuse.pipeline.errors import did_you_mean

Locations = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def idle_keys(self) -> dict[str, str]:
        """The keys that the other keys' values leave without effect, each with the reason."""
        return {}

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        for key, reason in self.idle_keys().items():
            if key in self.model_fields_set:
                raise ValueError(f"{key} has no effect {reason}; remove it, or set it to null")
        return self

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, keys: Any) -> Any:
        """That lets an override take back a key that the file sets."""
        if not isinstance(keys, dict):
            return keys
        return {k: v for k, v in keys.items() if v is not None or k not in cls.model_fields}


class DataConfig(Section):
    train: Locations
    valid: Locations | None = None
    test: Locations | None = None
    label: str
    positive: str | None = None
    weight: str | None = None
    time: str | None = None
    valid_share: float = Field(0.1, gt=0, lt=1)
    fit_rows: PositiveInt = 20_000_000
    shuffle_rows: NonNegativeInt = 524_288
    lanes: int = Field(16, ge=1, le=4096)

    def idle_keys(self) -> dict[str, str]:
        return dict.fromkeys(["valid_share", "time"] if self.valid else [], "with data.valid")


ENCODINGS = {
    "id": ("vocabulary", "hash"),
    "ids": ("vocabulary", "hash"),
    "number": ("bins", "log", "standard"),
}
ENCODING_KEYS = {"vocabulary": {"size", "min_count"}, "hash": {"size"}, "bins": {"bins"}}


class FeatureConfig(Section):
    kind: Literal["id", "ids", "number"]
    encoding: Literal["vocabulary", "hash", "bins", "log", "standard"]
    size: int = Field(1 << 20, ge=3, lt=1 << 31)
    min_count: PositiveInt = 2
    bins: int = Field(32, ge=2, le=4096)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        value = {"kind": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        default = "bins" if value.get("kind") == "number" else "vocabulary"
        return {**value, "encoding": value.get("encoding") or default}

    @model_validator(mode="after")
    def _encoding_fits_kind(self) -> Self:
        if self.encoding not in ENCODINGS[self.kind]:
            choices = " or ".join(ENCODINGS[self.kind])
            raise ValueError(f"the encoding of kind {self.kind} must be {choices}")
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = {"size", "min_count", "bins"} - ENCODING_KEYS.get(self.encoding, set())
        return dict.fromkeys(sorted(idle), f"with encoding {self.encoding}")


def model_options_class(model_type: object) -> type[ModelOptions]:
    if not isinstance(model_type, str) or model_type not in CATALOG:
        hint = did_you_mean(str(model_type), CATALOG)
        raise ValueError(f"type must be one of {', '.join(CATALOG)}, not {model_type!r}.{hint}")
    return CATALOG[model_type]


def _parse_model(value: Any) -> ModelOptions:
    if isinstance(value, ModelOptions):
        return value
    if not isinstance(value, dict):
        raise ValueError("this is a section of keys; set model.type to choose a model")
    value = {key: option for key, option in value.items() if option is not None}
    options = model_options_class(value.get("type", DCNOptions.type))
    return TypeAdapter(options).validate_python(value)


ModelConfig = Annotated[ModelOptions, PlainValidator(_parse_model), PlainSerializer(asdict)]


class TrainConfig(Section):
    epochs: PositiveInt | None = None
    max_epochs: PositiveInt = 30
    patience: PositiveInt = 3
    monitor: Literal["logloss", "auc"] = "logloss"
    batch_size: PositiveInt | None = None
    seed: int = Field(default=0, ge=0, lt=1 << 32)
    optimizer: Literal["adam", "adagrad"] = "adam"
    learning_rate: PositiveFloat = 0.001
    table_optimizer: Literal["adagrad", "adam"] = "adagrad"
    table_learning_rate: PositiveFloat = 0.02
    table_l2: NonNegativeFloat = 0.1
    clip_norm: NonNegativeFloat = 100.0
    schedule: Literal["plateau", "cosine", "constant"] = "plateau"
    warmup_steps: NonNegativeInt = 0

    def idle_keys(self) -> dict[str, str]:
        return dict.fromkeys(["max_epochs", "patience"] if self.epochs else [], "with train.epochs")


class ClusterConfig(Section):
    workers: PositiveInt | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"


class Config(Section):
    version: int = 1
    name: str
    data: DataConfig
    features: dict[str, FeatureConfig] | None = None
    model: ModelConfig = DCNOptions()
    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()

    def resolved(self) -> dict[str, Any]:
        """Every key that has an effect, with its value: a config that repeats this run."""
        tree = self.model_dump(mode="json")
        sections = [(self.data, tree["data"]), (self.train, tree["train"])]
        sections += [
            (entry, tree["features"][name]) for name, entry in (self.features or {}).items()
        ]
        for section, values in sections:
            for key in section.idle_keys():
                del values[key]
        return tree

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != 1:
            raise ValueError(f"this release reads format 1, not {version}; upgrade crossfuse")
        return version

    @field_validator("name")
    @classmethod
    def _fits_a_model_uri(cls, name: str) -> str:
        if not (0 < len(name) <= 200 and name[0].isalnum()) or any(
            not (character.isalnum() or character in "._-") for character in name
        ):
            raise ValueError(
                "use up to 200 letters, digits, '.', '_' and '-', a letter or digit first"
            )
        return name

    @field_validator("features", mode="before")
    @classmethod
    def _drop_switched_off(cls, features: Any) -> Any:
        if not isinstance(features, dict):
            return features
        kept = {column: feature for column, feature in features.items() if feature is not None}
        if not kept:
            raise ValueError("list at least one column")
        return kept

    @model_validator(mode="after")
    def _label_is_no_input(self) -> Self:
        label = self.data.label
        if label in (self.features or {}):
            raise ValueError(f"the label {label!r} is also listed under features; remove it there")
        if label in (self.data.weight, self.data.time):
            raise ValueError(f"the label {label!r} can't also be data.weight or data.time")
        return self
