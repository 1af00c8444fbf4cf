"""The configs that a study tries: a sweep's combinations, or draws from a search space."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from crossfuse.models.options import effective_keys
from crossfuse.pipeline.config.file import parse_value
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.errors import InputError

MOST_RUNS = 10_000
# A study's runs are compared on the same rows, and on one set of machines.
_HELD_OUT = (
    "valid",
    "test",
    "label",
    "other_labels",
    "task",
    "positive",
    "weight",
    "time",
    "group",
    "filter",
    "valid_days",
    "test_days",
)
_SHARED = (
    *("name", "version", "cluster", "checkpoint", "tracking", "nightly", "checks", "gate"),
    *("train.seed", "train.monitor", "model.type"),
    *(f"data.{key}" for key in _HELD_OUT),
)

Space = Mapping[str, Sequence[Any]]

_FACTORS = {
    "train.learning_rate": [0.3, 0.5, 1, 2, 3],
    "train.table_learning_rate": [0.25, 0.5, 1, 2, 4],
    # Small or noisy data can do best with a hundred times the default.
    "train.table_l2": [0.1, 1, 10, 30, 100],
}
_MODEL_SPACE: Space = {
    "hidden_layers": [
        [128, 128],
        [256, 128, 64],
        [256, 256, 256],
        [512, 256, 128],
        [400, 400, 400],
    ],
    "dropout": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6],
    "cross_layers": [1, 2, 3, 4, 6],
    "cin_layers": [[32, 32], [32, 32, 32], [64, 64, 64], [128, 128, 128]],
    "residual_unit": ["plain", "bottleneck", "inception"],
    "product": ["inner", "outer", "both"],
    "structure": ["parallel", "stacked"],
    "rank": [16, 32, 64],
    "pretrain_epochs": [1, 2, 4],
    "second_layers": [[64], [128], [256, 128]],
    "filters": [50, 100, 200],
    "kernel_sizes": [[1, 2, 3], [2, 3, 4], [3, 4, 5]],
    "state_dim": [64, 128, 256],
}


@dataclass(frozen=True)
class Combination:
    """Some keys' values, each as the text of an override."""

    values: dict[str, str]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Combination":
        return cls({key: _as_text(value) for key, value in values.items()})

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items()]


def parse_sweeps(sweeps: Sequence[str]) -> dict[str, list[Any]]:
    """Each is `KEY=A,B` or `KEY=[A,B]`. Lists as values are written `KEY=[1],[1,1]`."""
    space: dict[str, list[Any]] = {}
    for sweep in sweeps:
        key, _, text = sweep.partition("=")
        values = parse_value(key, f"[{text}]")
        if len(values) == 1 and isinstance(values[0], list):
            (values,) = values
        if not key or not values or key in space:
            raise InputError(f"--sweep {sweep!r}: give a key once, with its values: KEY=A,B,C.")
        if key.startswith(_SHARED):
            raise InputError(f"{key} can't be swept. Give it as KEY=VALUE, for all of the runs.")
        space[key] = values
    return space


def combinations(space: Space, each: int) -> list[Combination]:
    """Every combination of the space's values. `each` is the number of runs that one takes."""
    if (runs := each * int(np.prod([len(v) for v in space.values()], dtype=float))) > MOST_RUNS:
        raise InputError(f"That makes {runs:,} runs, and the limit is {MOST_RUNS:,}.")
    return [Combination.of(dict(zip(space, own, strict=True))) for own in product(*space.values())]


def default_space(config: Config) -> dict[str, Sequence[Any]]:
    """The search space for a config: rates and the penalty around its own, and model keys."""
    keys = effective_keys(config.model)
    space: dict[str, Sequence[Any]] = {
        key: [float(f"{factor * getattr(config.train, key[6:]):.3g}") for factor in factors]
        for key, factors in _FACTORS.items()
    }
    if "embedding_dim" in keys:
        width = keys["embedding_dim"]
        space["model.embedding_dim"] = [-(-width // 2), width, 2 * width]
    elif "field_widths" not in keys:
        del space["train.table_l2"]
    return space | {f"model.{key}": values for key, values in _MODEL_SPACE.items() if key in keys}


def draws(space: Space, seed: int) -> Iterator[Combination]:
    """Random combinations. Each key goes through all of its values before it repeats one."""
    random = np.random.default_rng(seed)
    decks: dict[str, list[Any]] = {key: [] for key in space}
    while True:
        for key, deck in decks.items():
            deck += [] if deck else [space[key][n] for n in random.permutation(len(space[key]))]
        yield Combination.of({key: deck.pop() for key, deck in decks.items()})


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_text, value))}]"
    is_plain = isinstance(value, str) and value.replace(".", "").replace("_", "").isalnum()
    return value if is_plain else json.dumps(value)
