"""`crossfuse init`"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from crossfuse.jobs.presets.preset import Preset, combined, day_splits
from crossfuse.pipeline.data.features.column_types import with_types
from crossfuse.pipeline.data.features.roles import Role, check_columns
from crossfuse.pipeline.data.features.target import Target, find_target, usual_loss
from crossfuse.pipeline.data.loader.holdout import sample_times, start_of_latest
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.data.profile.column_profile import ColumnProfile
from crossfuse.pipeline.data.profile.columns import profile_columns
from crossfuse.pipeline.data.profile.task_setup import Found
from crossfuse.pipeline.data.sources.dataset import Dataset, open_dataset
from crossfuse.pipeline.data.sources.listing import refuse_as_output
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.catalog import Task
from crossfuse.pipeline.storage.local_files import atomic_output
from crossfuse.pipeline.storage.locations import absolute
from crossfuse.pipeline.train.splits import usual_half_life


@dataclass(frozen=True)
class InitResult:
    """`features` gives each column's kind, and `left_out` the reason for each other column."""

    config: str
    rows: int
    task: str
    positive: str | None
    features: dict[str, str]
    left_out: dict[str, str]
    time: str | None = None
    group: str | None = None


def init(
    data: str | Path,
    label: str | Sequence[str],
    output: str | Path,
    *,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    text: Sequence[str] = (),
    task: Task | Sequence[Task] | None = None,
    positive: str | None = None,
    weight: str | None = None,
    time: str | None = None,
    group: str | None = None,
    presets: Sequence[str] = (),
    force: bool = False,
) -> InitResult:
    """Profiles a sample of a Parquet data set, and writes a config that is ready to train.

    `label` may list several, or none if a preset names it. `task` may then list theirs in order.
    """
    preset = combined(presets)
    labels = [label] if isinstance(label, str) else [*label] or [*filter(None, [preset.label])]
    if not labels or (preset.needs_text and not text):
        raise InputError(f"Name a column with {'--text' if labels else '--label'}.")
    for column in labels:
        if column in (weight, time, group) or labels.count(column) > 1:
            raise InputError(f"The label {column!r} is also the weight, time, group or a label.")
    if preset.splits_by_day and time:
        raise InputError("The preset `days` makes the split, so --time has no effect. Remove it.")
    tasks: list[Task | None] = [task] if isinstance(task, str) else [*(task or ())]
    if not set(tasks) <= set(get_args(Task)) or len(tasks) > len(labels):
        raise InputError("--task is classification or regression, once at most for each label.")
    tasks += [None] * (len(labels) - len(tasks))
    if tasks[0] == "regression" and positive is not None:
        raise InputError("--positive has no effect in a regression. Remove it.")
    dataset = open_dataset(data)
    refuse_as_output((file.path for file in dataset.files), output)
    splits = day_splits(dataset) if preset.splits_by_day else {}
    dataset = open_dataset(splits["train"]) if splits else dataset
    given: dict[str | None, Role] = {weight: "weight", time: "time"}
    given |= {
        c: "numeric label" if t == "regression" else "label"
        for c, t in zip(labels, tasks, strict=True)
    }
    dataset = with_types(dataset, {column: role for column, role in given.items() if column})
    further = zip(labels[1:], tasks[1:], strict=True)
    others = [find_target(dataset, name, task=kind, may_be_null=True) for name, kind in further]
    target = replace(
        find_target(dataset, labels[0], positive, weight, tasks[0], others), group=group
    )
    check_columns(dataset, target.roles)
    if weight is not None or any(each.is_regression for each in target.each):
        # Reading them refuses the weights and numeric labels that training would.
        count_split(dataset, target)
    if time is not None:
        start_of_latest(sample_times(dataset, time), 0.1, time, dataset.name)
    # The rows that validate come after those that train, so their hours or weekdays may be new.
    left_out = [*ignore, *preset.ignore, *([time] if time and time not in keep else [])]
    kinds: dict[str, Any] = {c: kind for kind, columns in preset.kinds.items() for c in columns}
    kinds = {c: kinds[c] for c in kinds if c not in (*left_out, *labels)}
    kinds |= dict.fromkeys(text, "text")
    found = profile_columns(dataset, target, left_out, kinds, keep, finds_task=True, time=time)
    dataset = found.typed
    profiles, grouped = found.columns, Found(group, "as chosen") if group else found.group
    timed = Found(time, "as chosen") if time else None if splits else found.time
    for feature in (profile.feature for profile in profiles):
        if feature and feature["kind"] == "number" and preset.defaults:
            feature.pop("min_count", None)
        if feature and feature["kind"] == "number" and preset.number_encoding:
            feature["encoding"] = preset.number_encoding
    location = absolute(os.fspath(data))
    half_life = usual_half_life(dataset, timed.column) if timed and not preset.defaults else None
    lines = _data_lines(location, splits, dataset, target, timed)
    lines += _task_lines(timed, grouped, half_life)
    contents = _config_text(location, lines, profiles, preset)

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
        timed.column if timed else None,
        grouped.column if grouped else None,
    )


def _data_lines(
    location: str,
    splits: Mapping[str, list[str]],
    dataset: Dataset,
    target: Target,
    time: Found | None,
) -> list[str]:
    held_out = "the latest 10% of the rows" if time else "a stable 10% of the rows"
    lines = [
        line
        for split, folders in splits.items()
        for line in (f"  {split}:", *(f"    - {_scalar(folder)}" for folder in folders))
    ] or [
        f"  train: {_scalar(location)}  # {dataset.rows:,} rows",
        f"  # valid: PATH  # without it, {held_out} validate",
        "  # test: PATH",
    ]
    lines.append(f"  label: {_scalar(target.label)}")
    if target.positive is None or target.negative is None:
        lines += ["  task: regression", f"  loss: {usual_loss(dataset, target.label)}"]
    else:
        other = _scalar(target.negative)
        lines.append(f"  positive: {_scalar(target.positive)}  # the other class is {other}")
    lines += ["  other_labels:"] if target.others else []
    for each in target.others:
        if each.positive:
            task = f"positive: {_scalar(each.positive)}"
        else:
            task = f"task: regression, loss: {usual_loss(dataset, each.label)}"
        lines.append(f"    - {{label: {_scalar(each.label)}, {task}}}")
    return lines + ([f"  weight: {_scalar(target.weight)}"] if target.weight else [])


def _task_lines(time: Found | None, group: Found | None, half_life: int | None) -> list[str]:
    lines = []
    if group:
        lines += [
            "  # A group's rows stay in one split, and are ranked against each other.",
            f"  group: {_scalar(group.column)}  # {group.reason}",
        ]
    if time:
        lines += [
            "  # The model will score later rows than it learns from, so the latest ones validate.",
            f"  time: {_scalar(time.column)}  # {time.reason}",
            "  # test_days: 7  # the last days test,",
            "  # valid_days: 7  # and those before them validate",
            "  learn_valid: true  # they are the most like new rows, so they train in the end",
            f"  half_life_days: {half_life}  # habits change over months, so older rows weigh less"
            if half_life
            else "  # half_life_days: 90  # older rows weigh less",
        ]
    return lines


def _config_text(
    location: str, data: list[str], profiles: list[ColumnProfile], preset: Preset
) -> str:
    def keys(section: Mapping[str, Any]) -> list[str]:
        return [f"  {k}: {v if isinstance(v, str) else json.dumps(v)}" for k, v in section.items()]

    usual_model = [
        "  type: dcn  # or drim, deepfm, lr and more; `crossfuse compare` tries several",
        "  # embedding_dim: 16",
    ]
    lines = [
        "# Change any key here, or when you train: crossfuse train CONFIG model.type=drim",
        "version: 1",
        *(
            [f"defaults: {preset.defaults}  # as the paper, without our additions"]
            if preset.defaults
            else []
        ),
        f"name: {_scalar(_model_name(location))}  # the MLflow experiment and registered model",
        "",
        "data:",
        *data,
        "",
        "# Kinds: id, ids (a list), sequence, number, vector, time and text. `size` caps a table.",
        "features:",
        *(_feature_line(profile) for profile in profiles),
        "",
        "model:",
        *(keys(preset.model) or usual_model),
        "",
        "train:",
        "  seed: 0",
        *keys(preset.train),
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
    entry = ", ".join(f"{key}: {_scalar(str(value))}" for key, value in profile.feature.items())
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
