"""The keys, types and defaults of a training run's sections. docs/config.md explains each."""

from itertools import chain
from typing import Annotated, Any, Literal, Self

import pydantic

from crossfuse.models.options import TABLE_RATE
from crossfuse.pipeline.config.section import Location, Section, one_or_more
from crossfuse.pipeline.data.features.kinds import Sharding
from crossfuse.pipeline.metrics.catalog import MONITORS, Loss, Task
from crossfuse.pipeline.storage.locations import is_remote
from crossfuse.pipeline.system import limits

Locations = Annotated[list[Location], one_or_more, pydantic.Field(min_length=1)]
# `auto` is held as None, so that a switch is true only if the user has switched it on.
Switch = Annotated[
    bool | None,
    pydantic.BeforeValidator(lambda value: None if value == "auto" else value),
    pydantic.PlainSerializer(lambda value: "auto" if value is None else value),
]
DAY_KEYS = "train_days", "valid_days", "test_days", "half_life_days"


def _idle_in(task: Task | None) -> dict[str, str]:
    keys = {"regression": ["positive", "given"], "classification": ["loss"], None: []}[task]
    return dict.fromkeys(keys, f"in a {task}")


class OtherLabel(Section):
    label: str
    task: Task | None = None
    positive: str | None = None
    loss: Loss | None = None
    loss_weight: pydantic.PositiveFloat = 1.0
    given: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"label": value} if isinstance(value, str) else value

    def idle_keys(self) -> dict[str, str]:
        return _idle_in(self.task)


class DataConfig(Section):
    train: Locations
    valid: Locations | None = None
    test: Locations | None = None
    filter: str | None = pydantic.Field(None, min_length=1)
    max_unusable: int = pydantic.Field(0, ge=0, le=limits.UNUSABLE_VALUES)
    label: str
    other_labels: Annotated[list[OtherLabel], one_or_more] = []  # noqa: RUF012
    task: Task | None = None
    positive: str | None = None
    loss: Loss | None = None
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    train_days: pydantic.PositiveInt | None = None
    valid_days: pydantic.PositiveInt | None = None
    test_days: pydantic.PositiveInt | None = None
    half_life_days: pydantic.PositiveFloat | None = None
    valid_share: float = pydantic.Field(0.1, gt=0, lt=1)
    learn_valid: bool = False
    keep_negatives: float = pydantic.Field(1.0, gt=0, le=1)
    fit_rows: pydantic.PositiveInt = 20_000_000
    shuffle_rows: pydantic.NonNegativeInt = 524_288
    lanes: int = pydantic.Field(16, ge=1, le=4096)

    @property
    def labels(self) -> list[str]:
        return [self.label, *(other.label for other in self.other_labels)]

    @property
    def counts_days(self) -> bool:
        return any(getattr(self, key) for key in DAY_KEYS)

    def idle_keys(self) -> dict[str, str]:
        idle = {"valid_share": "with data.valid_days"} if self.valid_days else {}
        idle |= dict.fromkeys(
            ["valid_share", "valid_days"] if self.valid else [], "with data.valid"
        )
        idle |= {"test_days": "with data.test"} if self.test else {}
        return (
            idle
            | _idle_in(self.task)
            | dict.fromkeys([] if self.time else DAY_KEYS, "without data.time")
        )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _label_may_be_a_list(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and isinstance(labels := keys.get("label"), list) and labels:
            return keys | {"label": labels[0], "other_labels": labels[1:]}
        return keys


class TrainConfig(Section):
    epochs: pydantic.PositiveInt | None = None
    max_epochs: pydantic.PositiveInt = 30
    patience: pydantic.PositiveInt = 3
    validations_per_epoch: pydantic.PositiveInt | Literal["auto"] = "auto"
    monitor: Literal[*chain(*MONITORS.values())] | None = None  # type: ignore[valid-type]
    batch_size: pydantic.PositiveInt | None = None
    seed: int = pydantic.Field(default=0, ge=0, lt=1 << 32)
    optimizer: Literal["adam", "adagrad"] = "adam"
    learning_rate: pydantic.PositiveFloat = 0.001
    table_optimizer: Literal["adagrad", "rowwise_adagrad", "adam"] = "adagrad"
    table_learning_rate: pydantic.PositiveFloat = TABLE_RATE
    table_l2: pydantic.NonNegativeFloat = 0.1
    table_l2_rows: pydantic.PositiveInt | None = None
    averaging: float = pydantic.Field(0.1, ge=0, le=1)
    start_from: str | None = None
    clip_norm: pydantic.NonNegativeFloat = 100.0
    schedule: Literal["plateau", "cosine", "constant"] = "plateau"
    warmup_steps: pydantic.NonNegativeInt = 0
    precision: Literal["auto", "float32", "tf32", "bfloat16"] = "auto"

    def idle_keys(self) -> dict[str, str]:
        stopping = ["max_epochs", "patience", "validations_per_epoch"]
        return dict.fromkeys(stopping if self.epochs else [], "with train.epochs")


class ClusterConfig(Section):
    workers: pydantic.PositiveInt | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    sharding: Sharding = "auto"
    min_workers: pydantic.PositiveInt = 1
    wait_seconds: pydantic.NonNegativeFloat = 120
    stuck_seconds: pydantic.PositiveFloat = 600
    max_restarts: pydantic.NonNegativeInt = 5

    @pydantic.model_validator(mode="after")
    def _least_is_no_more_than_wanted(self) -> Self:
        if self.workers and self.min_workers > self.workers:
            raise ValueError("min_workers must not be above workers")
        return self


class SpeedConfig(Section):
    cache: Location | None = None
    overlap: Switch = None
    collectives: Literal["float32", "bfloat16"] = "float32"
    compile: Switch = None
    cuda_graphs: Switch = None
    triton: Switch = None
    fused_cin: Switch = None
    profile: bool = False

    @pydantic.field_validator("cache", mode="before")
    @classmethod
    def _is_a_local_folder(cls, cache: Any) -> Any:
        if str(cache) in ("true", "auto") or is_remote(str(cache)):
            raise ValueError("cache must be a folder on each worker's own disk")
        return None if cache == "false" else cache


class CheckpointConfig(Section):
    path: Location | None = None
    every_steps: pydantic.PositiveInt | None = None
    every_minutes: pydantic.PositiveFloat = 15
    keep: pydantic.PositiveInt = 2
    background: bool | None = None


class TrackingConfig(Section):
    wait_seconds: pydantic.NonNegativeFloat = 120
