"""One candidate: the rows that it trains on and is judged on, and the model that it starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from crossfuse.pipeline.config.defaults import without_added_keys
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.roles import Role, check_columns
from crossfuse.pipeline.data.loader.holdout import ChosenRows, RowRange
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.nightly.day_split import DaySplit, split_day
from crossfuse.pipeline.nightly.day_status import DayStatuses
from crossfuse.pipeline.nightly.lineage import Champion, Lineage
from crossfuse.pipeline.storage.checksummed import digest
from crossfuse.pipeline.train.checkpoint.files import Checkpoint
from crossfuse.pipeline.train.checkpoint.warm_start import WarmStart
from crossfuse.pipeline.train.prepare import CheckedData, with_usual_losses
from crossfuse.pipeline.train.run_record import StoredRun, shaping_keys
from crossfuse.pipeline.train.splits import check_splits, recency_of

# A tag holds 8,000 characters.
MOST_LISTED_DAYS = 400


class TooFewRowsError(Exception):
    """The candidate can't be trained or judged on so little."""


@dataclass(frozen=True)
class Candidate:
    """A model to train on `days` and judge on `gate_day`. `full` is why it starts anew, if so."""

    night: date
    settings: Config
    statuses: DayStatuses
    champion: Champion | None
    days: Sequence[date]
    gate_day: date
    full: str | None

    @property
    def parent(self) -> Champion | None:
        return None if self.full else self.champion

    @property
    def start(self) -> str:
        return "full" if self.full else "warm"

    @cached_property
    def config(self) -> Config:
        config, statuses = self.settings, self.statuses
        folders = [*dict.fromkeys(own for day in self.days for own in statuses.ready[day].folders)]
        found = {"positive": statuses.target.positive, "task": statuses.target.task}
        data = config.data.model_copy(update={"train": folders, **found})
        train = config.train
        if self.parent:
            warm = {
                "epochs": config.nightly.epochs,
                "schedule": "cosine",
                "table_learning_rate": train.table_learning_rate * config.nightly.table_rate_factor,
                "table_l2": train.table_l2 * config.nightly.table_l2_factor,
            }
            train = train.model_copy(update=warm)
        return config.model_copy(update={"data": data, "train": train})

    @cached_property
    def key(self) -> str:
        """A hash of its inputs, by which a rerun finds its run and its verdict."""
        days = {*self.days, self.gate_day, *([self._leftover.day] if self._leftover else [])}
        inputs = [recipe(self.settings), self.parent and self.parent.version, self.day_split.key]
        inputs += [f"{day} {self.statuses[day].stamp}" for day in sorted(days)]
        return f"{self.night}-{digest(inputs)}"

    @property
    def version_tags(self) -> dict[str, str]:
        days = ",".join(map(str, self.days))
        return {
            "days": days
            if len(self.days) <= MOST_LISTED_DAYS
            else f"{self.days[0]}..{self.days[-1]}",
            "newest_day": str(self.gate_day),
            "parent": self.parent.version if self.parent else "none",
            "verdict": "pending",
        }

    @cached_property
    def day_split(self) -> DaySplit:
        """How the gate day's rows divide. If the champion was judged on it, its split stays."""
        earlier = self.champion.lineage.cut if self.champion else None
        if earlier is None or earlier.day != self.gate_day:
            return split_day(self.gate_day, self.statuses.open(self.gate_day), self.config)
        has_one_epoch = self.config.train.epochs == 1
        return earlier if self.parent else replace(earlier, trains_valid=has_one_epoch)

    def data(self) -> CheckedData:
        data, target = self.config.data, self.statuses.target
        rows = self.day_split.ranges(self.statuses.open(self.gate_day))
        ranges = {day: rows.trained if day == self.gate_day else None for day in self.days}
        if old := self._leftover:
            ranges[old.day] = old.ranges(self.statuses.open(old.day)).untrained
        train, newest = self._choose(ranges), self._choose({self.gate_day: rows.valid})
        if self.full:
            target = with_usual_losses(target, self.config, train[0])
        recency = recency_of(newest[0], data)
        splits = {
            "train": count_split(train[0], target, train[1], data.keep_negatives, recency),
            "valid": count_split(newest[0], target, newest[1]),
            "test": count_split(newest[0], target, self._choose({self.gate_day: rows.gate})[1]),
        }
        if self.day_split.trains_valid:
            splits["valid"] = splits["test"]
        try:
            check_splits(splits, self.config)
        except InputError:
            counts = ", ".join(f"{s.positives:,} of {s.rows:,} {n} rows" for n, s in splits.items())
            raise TooFewRowsError(f"Too few rows to train and judge. Positive: {counts}.") from None
        datasets = {"train": train[0], "valid": newest[0], "test": newest[0]}
        # Smaller batches than the parent's would make steps too noisy for its optimizers' state.
        least_batch = self.parent.batch_size if self.parent else 0
        return CheckedData(self.config, datasets, splits, least_batch=least_batch)

    def kept_start(self) -> WarmStart | None:
        """The parent's own checkpoint, which has the optimizers' state, if it is still there."""
        if self.parent is None or self.parent.lineage.folder is None:
            return None
        lineage, train = self.parent.lineage, self.config.train
        try:
            stored = StoredRun.open(self.parent.lineage.folder)
        except InputError:
            return None
        if (outcome := stored.record.outcome) is None:
            return None
        checkpoint = Checkpoint(stored.folder.checkpoints / outcome.checkpoint)
        earlier = stored.record.config["train"]
        return WarmStart(
            stored.folder.spec,
            stored.record.blueprint,
            checkpoint,
            lineage.table_steps if earlier["table_optimizer"] == train.table_optimizer else 0,
            earlier["optimizer"] == train.optimizer,
        )

    def lineage(self, stored: StoredRun, start: WarmStart | None) -> Lineage:
        assert stored.record.outcome is not None
        before = self.parent.lineage if self.parent else Lineage()
        unknown = [d for d in before.days if before.days[d] is None and self.statuses.is_good(d)]
        return Lineage(
            before.days | {day: self.statuses[day].fingerprint for day in [*unknown, *self.days]},
            self.day_split,
            before.last_full or self.gate_day,
            recipe(self.settings),
            str(stored.folder.root),
            (start.table_steps if start else 0) + stored.record.outcome.steps,
        )

    @cached_property
    def _leftover(self) -> DaySplit | None:
        """The rows that the parent was judged on, unless this candidate is judged on them too."""
        old = self.parent.lineage.cut if self.parent else None
        return old if old and old.day != self.gate_day and self.statuses.has_rows_of(old) else None

    def _choose(self, ranges: Mapping[date, RowRange | None]) -> tuple[Dataset, ChosenRows]:
        """The days' files and row ranges. A column that a day lacks is read as null."""
        days = {day: self.statuses.open(day) for day in sorted(ranges)}
        chosen = ChosenRows({f.path: r for day, r in ranges.items() if r for f in days[day].files})
        gate, champion = self.config.gate, self.champion
        roles: dict[str, Role] = {c: f.role for c, f in (self.config.features or {}).items()}
        others = [*gate.slices, *filter(None, [gate.group, self.config.data.time]), *chosen.columns]
        others += champion.predictor.encoders.roles if champion else []
        filled = [dataset.with_nulls_for([*roles, *others]) for dataset in days.values()]
        # Day by day: ids that change their type between days are new ids to the data checks.
        for dataset in filled:
            check_columns(dataset, roles)
        files = tuple(file for dataset in filled for file in dataset.files)
        return Dataset(self.settings.data.train[0], files), chosen


def recipe(config: Config) -> str:
    """A hash of the settings that decide what is learnt, and how it is judged."""
    keys = {key: value for key, value in shaping_keys(config).items() if key != "checkpoint.path"}
    warm = config.nightly.model_dump(include={"epochs", "table_rate_factor", "table_l2_factor"})
    return digest([without_added_keys(keys), config.gate.model_dump(), warm])
