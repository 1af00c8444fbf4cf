"""The sections of the config that only `nightly` reads. docs/config.md explains each key."""

import re
from contextlib import suppress
from datetime import date, datetime
from typing import Annotated, Literal
from zoneinfo import available_timezones

import pydantic

from crossfuse.pipeline.config.defaults import FINE_TUNING_FACTORS
from crossfuse.pipeline.config.section import Section, one_or_more
from crossfuse.pipeline.errors import did_you_mean

Check = Literal["schema", "rows", "label_rate", "label_signal", "nulls", "unseen", "drift"]
Columns = Annotated[list[str], one_or_more]
Share = Annotated[float, pydantic.Field(gt=0, le=1)]
Factor = Annotated[float, pydantic.Field(gt=1)]


class NightlyConfig(Section):
    pattern: str = "date=%Y-%m-%d"
    marker: str = pydantic.Field(default="_SUCCESS", pattern=r"^[^/]+$")
    time_zone: str = "UTC"
    label_delay_hours: float = pydantic.Field(default=0, ge=0, le=24 * 366)
    wait_minutes: pydantic.NonNegativeFloat = 0
    first_day: date | None = None
    epochs: pydantic.PositiveInt = 1
    table_rate_factor: pydantic.PositiveFloat = FINE_TUNING_FACTORS["table_learning_rate"]
    table_l2_factor: pydantic.NonNegativeFloat = FINE_TUNING_FACTORS["table_l2"]
    window_days: int = pydantic.Field(default=28, ge=1, le=36_600)
    full_every_days: pydantic.NonNegativeInt = 28
    on_rewrite: Literal["retrain", "ignore"] = "retrain"
    keep_versions: pydantic.PositiveInt = 30
    lock_seconds: float = pydantic.Field(default=120, ge=5)

    @pydantic.field_validator("pattern")
    @classmethod
    def _names_one_day(cls, pattern: str) -> str:
        pattern, moment = pattern.strip("/"), datetime(2031, 11, 28)
        with suppress(ValueError, re.error):
            has_hours = "%H" in pattern
            whole = datetime.strptime(moment.strftime(pattern), pattern) == moment
            if whole and (not has_hours or "%H" in pattern.rpartition("/")[2]):
                return pattern
        raise ValueError(
            "give the folders under data.train with %Y, %m and %d, and %H in the last if each hour "
            "has a marker: dt=%Y%m%d, %Y/%m/%d or date=%Y-%m-%d/hour=%H"
        )

    @pydantic.field_validator("time_zone")
    @classmethod
    def _known_zone(cls, zone: str) -> str:
        if zone != "UTC" and zone not in (known := available_timezones()):
            raise ValueError(f"give a zone such as Europe/Paris.{did_you_mean(zone, known)}")
        return zone


class ChecksConfig(Section):
    rows: Factor = 3.0
    label_rate: Factor = 1.5
    nulls: Share = 0.3
    unseen: Share = 0.6
    drift: Share = 0.4
    warn_only: Annotated[list[Check], one_or_more] = []  # noqa: RUF012
    ignore: Columns = []  # noqa: RUF012

    @pydantic.field_validator("warn_only")
    @classmethod
    def _can_be_trained_on(cls, checks: list[Check]) -> list[Check]:
        if "schema" in checks:
            raise ValueError("schema always stops, as such a day can't be read")
        return checks


class GateConfig(Section):
    share: float = pydantic.Field(default=0.2, gt=0, le=0.5)
    max_rows: pydantic.PositiveInt = 2_000_000
    slices: Columns = []  # noqa: RUF012
    group: str | None = None
    require_gain: bool = False
    min_auc: float | None = pydantic.Field(default=None, ge=0, le=1)
    max_logloss: pydantic.PositiveFloat | None = None
    max_rmse: pydantic.PositiveFloat | None = None
    max_calibration_error: pydantic.PositiveFloat | None = None
