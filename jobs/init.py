"""`crossfuse init`"""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from crossfuse.pipeline.data.dataset import Dataset, open_dataset
from crossfuse.pipeline.data.holdout import choose_holdout
from crossfuse.pipeline.data.profile import ColumnProfile, profile_columns
from crossfuse.pipeline.data.split import count_split
from crossfuse.pipeline.data.target import Target, Task, find_target
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.files import atomic_output
from crossfuse.pipeline.storage import absolute


@dataclass(frozen=True)
class InitResult:
    """`features` gives each column's kind, and `left_out` the reason for each other column."""

    config: str
    rows: int
    task: str
    positive: str | None
    features: dict[str, str]
    left_out: dict[str, str]


def init(
    data: str | Path,
    label: str | Sequence[str],
    output: str | Path,
    *,
    ignore: Sequence[str] = (),
    text: Sequence[str] = (),
    task: Task | None = None,
    positive: str | None = None,
    weight: str | None = None,
    time: str | None = None,
    force: bool = False,
) -> InitResult:
    """Profiles a sample of a Parquet data set, and writes a config that is ready to train."""
    first, *others = labels = [label] if isinstance(label, str) else list(label)
    for column in labels:
        if column in (weight, time) or labels.count(column) > 1:
            raise InputError(
                f"The label {column!r} can't also be the weight, the time or another label."
            )
    if task not in (None, *get_args(Task)) or (task == "regression" and positive is not None):
        raise InputError("--task is classification or regression, which takes no --positive.")
    dataset = open_dataset(data)
    dataset.refuse_as_output(output)
    target = find_target(dataset, first, positive, weight, task, others)
    if weight is not None or any(each.is_regression for each in target.each):
        # Reading them refuses the weights and amounts that training would.
        count_split(dataset, target)
    if time is not None:
        choose_holdout(dataset, 0.1, time)
    profiles = profile_columns(dataset, target, [*ignore, time] if time else ignore, text)
    contents = _config_text(os.fspath(data), dataset, target, time, profiles)

    path = Path(output)
    if path.is_file() and not force and path.read_bytes() != contents.encode():
        raise InputError(f"{path} exists. Choose another name, or add --force to replace it.")
    with atomic_output(path) as scratch:
        scratch.write_text(contents, encoding="utf-8")
    return InitResult(
        str(path),
        dataset.rows,
        target.task,
        target.positive,
        {p.column: str(p.feature["kind"]) for p in profiles if p.feature},
        {p.column: p.note for p in profiles if not p.feature},
    )


def _config_text(
    data: str, dataset: Dataset, target: Target, time: str | None, profiles: list[ColumnProfile]
) -> str:
    location = absolute(data)
    held_out = "the latest 10% of the rows" if time else "a stable 10% of the rows"
    lines = [
        "# Change any key here, or when you train: crossfuse train CONFIG model.type=drim",
        "version: 1",
        f"name: {_scalar(_model_name(location))}  # the MLflow experiment and registered model",
        "",
        "data:",
        f"  train: {_scalar(location)}  # {dataset.rows:,} rows",
        f"  # valid: PATH  # without it, {held_out} validate",
        "  # test: PATH",
        f"  label: {_scalar(target.label)}",
        f"  positive: {_scalar(target.positive)}  # the other class is {_scalar(target.negative)}"
        if target.positive is not None and target.negative is not None
        else "  task: regression",
        *(["  other_labels:"] if target.others else []),
        *(f"    - {_scalar(other.label)}  # {other.task}" for other in target.others),
        *([f"  weight: {_scalar(target.weight)}"] if target.weight else []),
        *([f"  time: {_scalar(time)}"] if time else []),
        "",
        "# Kinds: id, ids (a list of them), number and text. `size` is a table's most rows.",
        "features:",
        *(_feature_line(profile) for profile in profiles),
        "",
        "model:",
        "  type: dcn  # or drim, deepfm, lr and more; `crossfuse compare` tries several",
        "  # embedding_dim: 16",
        "",
        "train:",
        "  seed: 0",
        "  # epochs: 3  # without it, training stops when validation stops improving",
        "",
        "cluster:",
        "  device: auto  # or cpu, cuda",
        "  # workers: 2  # without it, one for each GPU, or one on the CPU",
    ]
    return "\n".join(lines) + "\n"


def _feature_line(profile: ColumnProfile) -> str:
    if profile.feature is None:
        return f"  # {_scalar(profile.column)} is left out: {profile.note}"
    entry = ", ".join(f"{key}: {value}" for key, value in profile.feature.items())
    return f"  {_scalar(profile.column)}: {{{entry}}}  # {profile.note}"


def _scalar(text: str) -> str:
    """Users' text as one line of YAML that reads back as the same text."""
    if re.fullmatch(r"[\w/][\w/.=-]*", text) and text != "null":
        return text
    return '"' + "".join(_escaped(character) for character in text) + '"'


def _escaped(character: str) -> str:
    if character.isprintable():
        return json.dumps(character, ensure_ascii=False)[1:-1]
    return f"\\U{ord(character):08x}"


def _model_name(location: str) -> str:
    """The last part of the path that says what the data is."""
    for part in reversed(location.split("/")):
        name = re.sub(r"[\W_]+", "-", part.removesuffix(".parquet")).strip("-")[:100]
        if name and not re.search(r"[*?\[=]|^(train|data|part-.*)(\.parquet)?$", part):
            return name
    return "model"
