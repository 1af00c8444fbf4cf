"""The sections of the config that only `nightly` reads. docs/config.md explains each key."""

import re
from contextlib import suppress
from datetime import date, datetime
from typing import Annotated, Any, Literal, get_args
from zoneinfo import available_timezones

import pydantic

from crossfuse.pipeline.config.defaults import FINE_TUNING_FACTORS
from crossfuse.pipeline.config.section import Section, one_or_more
from crossfuse.pipeline.errors import did_you_mean

Check = Literal["schema", "rows", "label_rate", "label_signal", "nulls", "unseen", "drift"]
Weekday = Literal["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
Columns = Annotated[list[str], one_or_more]
Share = Annotated[float, pydantic.Field(gt=0, le=1)]
Factor = Annotated[float, pydantic.Field(gt=1)]


def names_one_day(pattern: str) -> bool:
    moment = datetime(2031, 11, 28)
    with suppress(ValueError, re.error):
        return datetime.strptime(moment.strftime(pattern), pattern) == moment
    return False


class NightlyConfig(Section):
    pattern: str = "date=%Y-%m-%d"
    marker: str = pydantic.Field(default="_SUCCESS", pattern=r"^[^/]+$")
    time_zone: str = "UTC"
    label_delay_hours: float = pydantic.Field(default=0, ge=0, le=24 * 366)
    wait_minutes: pydantic.NonNegativeFloat = 0
    first_day: date | None = None
    days_off: list[date | Weekday] = []  # noqa: RUF012
    epochs: pydantic.PositiveInt = 1
    table_rate_factor: pydantic.PositiveFloat = 1
    table_l2_factor: pydantic.NonNegativeFloat = FINE_TUNING_FACTORS["table_l2"]
    window_days: int = pydantic.Field(default=28, ge=1, le=36_600)
    full_every_days: pydantic.NonNegativeInt = 28
    on_rewrite: Literal["retrain", "ignore"] = "retrain"
    keep_versions: pydantic.PositiveInt = 30
    lock_seconds: float = pydantic.Field(default=120, ge=5)

    def is_day_off(self, day: date) -> bool:
        return day in self.days_off or get_args(Weekday)[day.weekday()] in self.days_off

    @pydantic.field_validator("days_off", mode="wrap")
    @classmethod
    def _are_days(cls, days: Any, parse: pydantic.ValidatorFunctionWrapHandler) -> Any:
        listed = days if isinstance(days, list) else [days]
        # A bare number would pass for a date, in seconds since 1970.
        with suppress(ValueError):
            names = [str(day).lower() for day in listed]
            return parse([date.fromisoformat(n) if n[:1].isdigit() else n for n in names])
        raise ValueError("give weekdays and dates, such as [saturday, 2026-12-25]")

    @pydantic.field_validator("pattern")
    @classmethod
    def _names_one_day(cls, pattern: str) -> str:
        pattern = pattern.strip("/")
        if names_one_day(pattern) and "%H" not in pattern.rpartition("/")[0]:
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
    min_groups: pydantic.PositiveInt = 100
    max_days: int = pydantic.Field(default=14, ge=1, le=366)
    margin: float = pydantic.Field(default=0.002, ge=0, lt=1)
    slices: Columns = []  # noqa: RUF012
    group: str | None = None
    require_gain: bool = False
    min_auc: float | None = pydantic.Field(default=None, ge=0, le=1)
    max_logloss: pydantic.PositiveFloat | None = None
    max_rmse: pydantic.PositiveFloat | None = None
    max_calibration_error: pydantic.PositiveFloat | None = None
