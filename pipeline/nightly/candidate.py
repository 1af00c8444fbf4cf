"""One candidate: the rows that it trains on and is judged on, and the model that it starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property

from crossfuse.pipeline.config.defaults import ADDED_KEYS, without_added_keys
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.roles import Role, check_columns
from crossfuse.pipeline.data.loader.holdout import ChosenRows, RowRange
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.nightly.day_split import DaySplit, split_day
from crossfuse.pipeline.nightly.day_status import DayStatuses
from crossfuse.pipeline.nightly.gate_rows import EvidenceCount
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
    """A model to train on `days`, and judge up to `gate_day`. `full` is why it starts anew."""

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
        days = {*self.days, *self.cuts, *self._unlearnt}
        cuts = " ".join(cut.key for cut in self.cuts.values())
        inputs = [recipe(self.settings), self.parent and self.parent.version, cuts]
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
    def cuts(self) -> dict[date, DaySplit]:
        """The days that the gate takes rows from: the newest, and as many before as it needs."""
        cuts: dict[date, DaySplit] = {}
        gate, taken = self.config.gate, 0
        evidence = EvidenceCount(gate.group, gate.min_groups)
        days = (self.gate_day - timedelta(age) for age in range(gate.max_days))
        for cut in filter(None, map(self._cut, days)):
            dataset = self.statuses.open(cut.day)
            rows = cut.ranges(dataset).gate
            dataset = dataset.with_nulls_for([*rows.columns, *filter(None, [gate.group])])
            split = count_split(dataset, self.statuses.target, rows)
            if (taken := taken + split.rows) > gate.max_rows and cuts:
                break
            cuts[cut.day] = cut
            evidence.add(split)
            if evidence.is_enough:
                break
        return cuts

    def _cut(self, day: date) -> DaySplit | None:
        """How a day's rows divide, if the champion lacks some. Its own split of a day stays."""
        lineage = self.champion.lineage if self.champion else Lineage()
        if day in self.days and day not in lineage.days:
            return split_day(day, self.statuses.open(day), self.config)
        earlier = lineage.cuts.get(day)
        if earlier is None or not self.statuses.has_rows_of(earlier):
            return None
        if self.parent:
            return earlier if day == self.gate_day else replace(earlier, trains_valid=True)
        is_used = day in self.days or day == self.gate_day
        return replace(earlier, trains_valid=self.config.train.epochs == 1) if is_used else None

    def data(self) -> CheckedData:
        data, target = self.config.data, self.statuses.target
        rows = {day: cut.ranges(self.statuses.open(day)) for day, cut in self.cuts.items()}
        ranges = {day: rows[day].trained if day in rows else None for day in self.days}
        for day, old in self._unlearnt.items():
            if day not in rows:
                ranges[day] = old.ranges(self.statuses.open(day)).untrained
            elif self.cuts[day].trains_valid and not old.trains_valid:
                ranges[day] = rows[day].valid
        train, gate = self._choose(ranges), self._choose({day: rows[day].gate for day in rows})
        if self.full:
            target = with_usual_losses(target, self.config, train[0])
        recency = recency_of(self._choose({self.gate_day: None})[0], data)
        splits = {"train": count_split(train[0], target, train[1], data.keep_negatives, recency)}
        splits["valid"] = splits["test"] = count_split(gate[0], target, gate[1])
        if valid := {day: rows[day].valid for day in rows if not self.cuts[day].trains_valid}:
            dataset, chosen = self._choose(valid)
            splits["valid"] = count_split(dataset, target, chosen)
        try:
            check_splits(splits, self.config)
        except InputError:
            counts = ", ".join(f"{s.positives:,} of {s.rows:,} {n} rows" for n, s in splits.items())
            raise TooFewRowsError(f"Too few rows to train and judge. Positive: {counts}.") from None
        datasets = {"train": train[0], "valid": gate[0], "test": gate[0]}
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
        cut, *held = self.cuts.values()
        return Lineage(
            before.days | {day: self.statuses[day].fingerprint for day in [*unknown, *self.days]},
            cut,
            before.last_full or self.gate_day,
            recipe(self.settings),
            str(stored.folder.root),
            (start.table_steps if start else 0) + stored.record.outcome.steps,
            held=held,
        )

    @cached_property
    def _unlearnt(self) -> dict[date, DaySplit]:
        """The splits of the days that the parent has learnt only in part."""
        cuts = self.parent.lineage.cuts if self.parent else {}
        return {day: cut for day, cut in cuts.items() if self.statuses.has_rows_of(cut)}

    def _choose(self, ranges: Mapping[date, RowRange | None]) -> tuple[Dataset, ChosenRows]:
        """The days' files and row ranges. A column that a day lacks is read as null."""
        days = {day: self.statuses.open(day) for day in sorted(ranges)}
        chosen = ChosenRows({f.path: r for day, r in ranges.items() if r for f in days[day].files})
        gate, champion = self.config.gate, self.champion
        roles: dict[str, Role] = {c: f.role for c, f in (self.config.features or {}).items()}
        others = [*gate.slices, *filter(None, [gate.group, self.config.data.time]), *chosen.columns]
        rivals = champion.rivals.values() if champion else ()
        others += [column for rival in rivals for column in rival.encoders.roles]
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
    gate = config.gate.model_dump()
    gate = {key: gate[key] for key in gate if key not in ADDED_KEYS or gate[key] != ADDED_KEYS[key]}
    return digest([without_added_keys(keys), gate, warm])
