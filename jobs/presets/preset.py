"""The presets that `init` writes into a config: column layouts, splits and papers' settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.errors import InputError, did_you_mean

FOLDER = Path(__file__).parent
DAY_FOLDER = re.compile(r"[=/]\d{4}-?\d\d-?\d\d$")


@dataclass(frozen=True)
class Preset:
    """`kinds` lists the columns of each kind. `model` and `train` are sections of a config."""

    label: str | None = None
    ignore: list[str] = field(default_factory=list)
    kinds: dict[str, list[str]] = field(default_factory=dict)
    number_encoding: str | None = None
    defaults: int | None = None
    needs_text: bool = False
    splits_by_day: bool = False
    model: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)


def combined(names: Sequence[str]) -> Preset:
    """Merges the named presets. Where two set the same key, the later one wins."""
    known = sorted(path.stem for path in FOLDER.glob("*.yaml"))
    keys: dict[str, Any] = {}
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" Choose from {', '.join(known)}."
            raise InputError(f"There is no preset called {name!r}.{hint}")
        keys |= yaml.safe_load((FOLDER / f"{name}.yaml").read_bytes())
    return Preset(**keys)


def day_splits(dataset: Dataset) -> dict[str, list[str]]:
    """Each split's folders, at the first level at which the files differ."""
    paths = [file.path.split("/")[:-1] for file in dataset.files]
    depth = next((n for n, names in enumerate(zip(*paths, strict=False)) if len(set(names)) > 1), 0)
    days = sorted({"/".join(path[: depth + 1]) for path in paths})
    if len(days) < 3 or not all(DAY_FOLDER.search(day) for day in days):
        raise InputError(
            f"The preset `days` needs {dataset.name} to have three or more folders such as "
            "date=2026-01-31 or dt=20260131."
        )
    return {"train": days[:-2], "valid": days[-2:-1], "test": days[-1:]}
