"""Defaults that depend on the workers, for the keys that the user has left out."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from crossfuse.pipeline.config.schema import Config

SCALED_KEYS = (
    "train.batch_size",
    "train.learning_rate",
    "train.warmup_steps",
    "train.table_l2_rows",
    "data.shuffle_rows",
    "data.lanes",
)
# The default rates were chosen with batches of up to this size.
USUAL_BATCH = 4096
FULL_CARD_ROWS = 8192
# A batch and an epoch's steps grow alike with the data: 4,096 and 244 at a million rows.
ROWS_PER_ROOT = 4
LARGEST_RATE_FACTOR = 4
WARMUP_STEPS, WARMUP_SHARE = 200, 0.1
SHUFFLED_BATCHES = 32
LANES_PER_WORKER = 2


def unset_keys(config: Config) -> list[str]:
    def is_set(section: str, key: str) -> bool:
        values = getattr(config, section)
        return key in values.model_fields_set and getattr(values, key) is not None

    return [key for key in SCALED_KEYS if not is_set(*key.split("."))]


def gpu_batch_size(rows: int, cards: int) -> int:
    """A batch size that fills the cards, unless that would leave an epoch too few steps."""
    return min(2 ** round(math.log2(ROWS_PER_ROOT * math.sqrt(rows))), FULL_CARD_ROWS * cards)


def scaled_values(
    config: Config, unset: Collection[str], batch_size: int, rows: int, workers: int, use_gpu: bool
) -> dict[str, Any]:
    """New values for the `unset` keys that these workers change. `batch_size` is a CPU's."""
    values: dict[str, Any] = {}
    if LANES_PER_WORKER * workers > config.data.lanes:
        values["data.lanes"] = min(LANES_PER_WORKER * workers, 4096)
    batch_size = max(batch_size, gpu_batch_size(rows, workers))
    if use_gpu and "train.batch_size" in unset and batch_size > USUAL_BATCH:
        values["train.batch_size"], values["train.table_l2_rows"] = batch_size, USUAL_BATCH
        values["data.shuffle_rows"] = max(config.data.shuffle_rows, SHUFFLED_BATCHES * batch_size)
        values["train.warmup_steps"] = min(WARMUP_STEPS, int(WARMUP_SHARE * rows / batch_size))
        # Adagrad's steps shrink with their number, so fewer and larger batches need no new rate.
        if config.train.optimizer == "adam":
            factor = min(math.sqrt(batch_size / USUAL_BATCH), LARGEST_RATE_FACTOR)
            values["train.learning_rate"] = float(f"{config.train.learning_rate * factor:.3g}")
    return {key: value for key, value in values.items() if key in unset}


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    for dotted, value in values.items():
        section, key = dotted.split(".")
        changed = getattr(config, section).model_copy(update={key: value})
        config = config.model_copy(update={section: changed})
    return config
