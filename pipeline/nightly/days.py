"""Finds the days of a partitioned data set, and tells which are ready."""

import hashlib
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from pyarrow.fs import FileInfo

from crossfuse.pipeline.config.nightly import names_one_day
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.sources.dataset import Dataset, dataset_of
from crossfuse.pipeline.data.sources.listing import Listing, is_hidden, list_files, list_table
from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.errors import InputError, NoRowsError
from crossfuse.pipeline.storage.locations import Folder, lists_subfolders, locate
from crossfuse.pipeline.train.datasets import read_as_configured

NO_MARKER = "none"
DAY, HOUR = timedelta(days=1), timedelta(hours=1)


@dataclass(frozen=True)
class Day:
    """`stamp` changes with any of its files. `awaits` says why it is not ready, if it isn't.

    A lake table's day has its `table_files`, and the table's version in place of its folders.
    """

    date: date
    folders: tuple[str, ...]
    stamp: str
    awaits: str | None
    table_files: tuple[StoredFile, ...] = ()

    def open(self, config: Config) -> Dataset:
        # Stored nights know a file by every partition folder above it.
        files = self.table_files or list_files(self.folders, named=None).files
        name = f"{self.date} in {self.folders[0]}" if self.table_files else ", ".join(self.folders)
        return read_as_configured(dataset_of(name, files, config.data.filter), config)

    def is_empty(self, config: Config) -> bool:
        """Whether it is ready, and none of its folders has a row."""
        for folder in self.folders:
            try:
                replace(self, folders=(folder,)).open(config)
            except NoRowsError:
                continue
            except InputError:
                pass
            return False
        return self.awaits is None

    def is_named_in(self, text: str) -> bool:
        places = [file.path for file in self.table_files] or [f"{own}/" for own in self.folders]
        return any(place in text for place in places)


class Calendar:
    def __init__(self, config: Config) -> None:
        self._root, self._config = Folder(config.data.train[0]), config.nightly
        self._zone = UTC if self._config.time_zone == "UTC" else ZoneInfo(self._config.time_zone)
        self._delay = timedelta(hours=self._config.label_delay_hours)

    def today(self, now: datetime) -> date:
        return now.astimezone(self._zone).date()

    def default_date(self, now: datetime) -> date:
        """Yesterday, less the label delay's whole days: a later day could never be ready."""
        return self.today(now) - DAY * (1 + self._delay.days)

    def date_of(self, folder: str) -> date | None:
        """The day that a folder or a partition belongs to, wherever it lies."""
        names = folder.removeprefix(f"{self._root}/").split("/")
        tails = ("/".join(names[start:]) for start in range(len(names)))
        return next((found[1].date() for found in map(self._match, tails) if found), None)

    def holds(self, folder: str) -> bool:
        return f"{folder}/".startswith(f"{self._root}/")

    def days(self, now: datetime, since: date | None = None) -> dict[date, Day]:
        """Every day that has a file, in order. Folders before `since` may be left out."""
        if table := list_table(self._root.location):
            return self._table_days(table, now)
        files: dict[date, list[str]] = defaultdict(list)
        markers: dict[date, dict[str, bool]] = defaultdict(dict)
        marked_hours: dict[date, set[int]] = defaultdict(set)
        listing = self._list(since or self._config.first_day)
        for path in sorted(listing):
            if found := self._match(path.rpartition("/")[0]):
                folder, moment = found
                day, info = moment.date(), listing[path]
                is_marker = path == f"{folder}/{self._config.marker}"
                markers[day][folder] = markers[day].get(folder, False) or is_marker
                marked_hours[day] |= {moment.hour} if is_marker else set()
                if not is_hidden(path):
                    files[day].append(f"{path} {info.size} {info.mtime_ns}")
        if not listing:
            raise InputError(f"{self._root} is missing or empty. Check data.train.")
        if not markers:
            raise InputError(
                f"{self._root} has no files in folders like {self._config.pattern}, but it has "
                f"others, such as {min(listing)}. Point data.train at the folder that holds the "
                "days, or set nightly.pattern."
            )
        first = self._config.first_day or date.min
        return {
            day: Day(
                day,
                tuple(f"{self._root}/{folder}" for folder in markers[day]),
                hashlib.sha256("\n".join(files[day]).encode()).hexdigest()[:32],
                self._lacks_marker(day, markers[day], marked_hours[day])
                or self._is_early(day, now),
            )
            for day in sorted(markers)
            if day >= first
        }

    def _table_days(self, table: Listing, now: datetime) -> dict[date, Day]:
        """A commit is whole, so a table needs no markers."""
        files: dict[date, list[StoredFile]] = defaultdict(list)
        for file in table.files:
            if (found := self.date_of(file.partition_path)) is None:
                raise InputError(
                    f"{file.path} is in the partition {file.partition_path or '(none)'}, which has "
                    f"no day like {self._config.pattern}. Set nightly.pattern, or partition by day."
                )
            files[found].append(file)
        days, pins = {}, (*table.pins.values(),)
        for day in sorted(day for day in files if day >= (self._config.first_day or date.min)):
            listed = [f"{f.path} {f.size} {zlib.crc32(f.deleted.data)}" for f in files[day]]
            stamp = hashlib.sha256("\n".join(listed).encode()).hexdigest()[:32]
            days[day] = Day(day, pins, stamp, self._is_early(day, now), tuple(files[day]))
        return days

    def absence(self, day: date) -> str:
        return f"{self._root}/{day.strftime(self._config.pattern)} has no files"

    def _list(self, since: date | None) -> dict[str, FileInfo]:
        try:
            if since is None or not lists_subfolders(locate(self._root.location)[0]):
                return self._root.files()
            folders = self._day_folders()
            # The newest is listed even if it is old: an empty listing would be an error.
            since = min(since, max(folders.values(), default=since))
            wanted = (folder for folder, day in folders.items() if day >= since)
            found = {f"{f}/{n}": i for f in wanted for n, i in (self._root / f).files().items()}
            return found or self._root.files()
        except OSError as error:
            raise InputError(f"{self._root} can't be listed as a folder of days: {error}") from None

    def _day_folders(self) -> dict[str, date]:
        """Goes down the pattern's levels as far as they tell the day."""
        found, levels = {"": date.min}, self._config.pattern.split("/")
        for depth in range(1, len(levels) + 1):
            pattern, above, found = "/".join(levels[:depth]), found, {}
            for parent in above:
                for name in (self._root / parent if parent else self._root).names(folders=True):
                    with suppress(ValueError):
                        folder = f"{parent}/{name}".lstrip("/")
                        found[folder] = datetime.strptime(folder, pattern).date()
            if names_one_day(pattern):
                break
        return found

    def _match(self, path: str) -> tuple[str, datetime] | None:
        folder = "/".join(path.split("/")[: self._config.pattern.count("/") + 1])
        with suppress(ValueError):
            return folder, datetime.strptime(folder, self._config.pattern)
        return None

    def _lacks_marker(self, day: date, markers: dict[str, bool], hours: set[int]) -> str | None:
        marker = self._config.marker
        if marker == NO_MARKER:
            return None
        for folder, is_marked in markers.items():
            if not is_marked:
                return f"{self._root}/{folder} has no {marker}"
        if "%H" in self._config.pattern and (absent := self._hours_of(day) - hours):
            return f"hour {min(absent):02} of {day} has no {marker}"
        return None

    def _hours_of(self, day: date) -> set[int]:
        """The day's local hours. A day on which the clocks go forward lacks one."""
        start, end = self._midnight(day), self._midnight(day + DAY)
        hours = range((end - start) // HOUR)
        return {(start + HOUR * n).astimezone(self._zone).hour for n in hours}

    def _is_early(self, day: date, now: datetime) -> str | None:
        ready_at = self._midnight(day + DAY) + self._delay
        if now >= ready_at:
            return None
        cause = "its labels settle" if self._delay else "it ends"
        return f"{cause} at {ready_at.astimezone(self._zone):%Y-%m-%d %H:%M %Z}"

    def _midnight(self, day: date) -> datetime:
        return datetime.combine(day, time(), self._zone).astimezone(UTC)
