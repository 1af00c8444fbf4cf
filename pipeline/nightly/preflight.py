"""Refuses a config that no night could work with, and finds the label's classes."""

from collections.abc import Mapping
from datetime import date

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.config.training import DataConfig, OtherLabel
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.nightly.days import Day
from crossfuse.pipeline.nightly.lineage import Champion
from crossfuse.pipeline.train.prepare import as_configured, check_task, target_in

NEARBY_DAYS = 14


def check_config(config: Config, night: date) -> None:
    data, first_day = config.data, config.nightly.first_day
    if data.valid or data.test:
        raise InputError(
            "`nightly` validates and judges on the newest day's rows, so it has no use for "
            "data.valid and data.test. Remove them, or add data.valid=null data.test=null."
        )
    for key in ("train_days", "valid_days", "test_days"):
        if getattr(data, key):
            raise InputError(f"`nightly` chooses its own days. Add data.{key}=null.")
    if config.train.start_from:
        raise InputError(
            "`nightly` starts from the champion. Remove train.start_from, and `promote` that model."
        )
    if len(data.train) > 1 or "*" in data.train[0]:
        raise InputError("For `nightly`, data.train is the one folder that holds the days.")
    if config.features is None:
        raise InputError(
            "`nightly` needs the config to list its features, so that a new column never slips "
            "in. `crossfuse init` writes them."
        )
    config.input_fields()
    config.warn_of_ignored_keys()
    if config.gate.share + data.valid_share >= 1:
        raise InputError("gate.share and data.valid_share leave no rows to train on. Lower one.")
    if first_day and night < first_day:
        raise InputError(f"{night} is before nightly.first_day, {first_day}.")
    for column in set(config.checks.ignore) - config.features.keys():
        hint = did_you_mean(column, config.features)
        raise InputError(f"checks.ignore names {column!r}, which is not a feature.{hint}")


def check_column_names(config: Config, ready: Mapping[date, Day], night: date) -> None:
    """Refuses a column that no nearby day has. If only some days lack it, it is null there."""
    keys = dict.fromkeys(config.features or {}, "features")
    keys |= dict.fromkeys(config.gate.slices, "gate.slices")
    others = {config.gate.group: "gate.group", config.data.time: "data.time"}
    others |= {config.data.group: "data.group"}
    keys |= dict.fromkeys(config.data.labels[1:], "data.other_labels")
    others |= {config.data.weight: "data.weight", config.data.label: "data.label"}
    keys |= {column: key for column, key in others.items() if column}
    seen, faults = set[str](), []
    for day in _nearest(ready, night):
        try:
            seen.update(day.open(config).columns)
        except InputError as error:
            if "data.filter" in str(error) and not str(error).startswith("No row"):
                faults.append(error)
        if keys.keys() <= seen:
            return
    if faults and not seen:
        raise faults[0]
    for column in keys:
        if seen and column not in seen:
            raise InputError(
                f"{keys[column]} names {column!r}, and no day near {night} has that column."
                + (did_you_mean(column, seen) or " Remove it from the config.")
            )


def target_of(
    config: Config, champion: Champion | None, ready: Mapping[date, Day], night: date
) -> Target:
    target = _find_target(config, champion, ready, night)
    check_task(config, target)
    for key in ["max_logloss", "max_calibration_error"] if target.is_regression else ["max_rmse"]:
        if getattr(config.gate, key) is not None:
            raise InputError(f"gate.{key} has no effect in a {target.task}. Remove it.")
    return target


def _find_target(
    config: Config, champion: Champion | None, ready: Mapping[date, Day], night: date
) -> Target:
    """The labels and their classes: the champion's, so that a day can't swap which is positive."""
    data = config.data
    if champion is not None:
        target = champion.predictor.target
        wanted: list[DataConfig | OtherLabel] = [data, *data.other_labels]
        if [each.label for each in target.each] != data.labels or any(
            own.task not in (None, each.task)
            or (own.positive and not each.is_positive(own.positive))
            for each, own in zip(target.each, wanted, strict=True)
        ):
            scored = (
                repr(t.label) if t.is_regression else f"{t.label!r} = {t.positive!r}"
                for t in target.each
            )
            raise InputError(
                f"The champion scores {' and '.join(scored)}, and this config predicts something "
                "else. Give it another `name`."
            )
        return as_configured(target, data)
    errors = []
    for day in _nearest(ready, night):
        try:
            return target_in(day.open(config), config)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _nearest(ready: Mapping[date, Day], night: date) -> list[Day]:
    return sorted(ready.values(), key=lambda day: abs(day.date - night))[:NEARBY_DAYS]
