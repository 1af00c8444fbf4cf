"""`crossfuse compare`"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import inf
from pathlib import Path
from statistics import mean, median

from crossfuse.models.options import effective_keys
from crossfuse.pipeline.config.file import load_config, overridden_tree
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.metrics.catalog import LOWER_IS_BETTER, as_loss, loss_name
from crossfuse.pipeline.metrics.intervals import Interval
from crossfuse.pipeline.reports.plots import comparison_plot
from crossfuse.pipeline.storage.local_files import atomic_output, home
from crossfuse.pipeline.studies.settings import combinations, parse_sweeps
from crossfuse.pipeline.studies.statistics import held_out, measures
from crossfuse.pipeline.studies.study import Study, Trial
from crossfuse.pipeline.studies.trees import TREES, as_trees, has_trees, run_trees


@dataclass(frozen=True)
class Entry:
    """One model with one value of each swept key. `differences` are its metrics less the best's.

    `ignored_keys` are those of the config that this model lacks.
    """

    name: str
    model: str
    settings: dict[str, str]
    ignored_keys: list[str]
    metrics: dict[str, Interval]
    differences: dict[str, Interval]
    parameters: int
    rows_per_second: float
    run_ids: list[str]


@dataclass(frozen=True)
class CompareResult:
    """`entries` are in the order of their validation scores. Their metrics are those of `split`."""

    run_id: str
    split: str
    best: str
    entries: list[Entry]
    failures: dict[str, str]
    plot: str


@dataclass(frozen=True)
class _Group:
    name: str
    settings: dict[str, str]
    ignored_keys: list[str]
    trials: list[Trial]

    @property
    def finished(self) -> list[Trial]:
        return [t for t in self.trials if t.result and t.result.status == "finished"]

    def validation_loss(self) -> float:
        monitor = self.trials[0].data.monitor
        scores = [t.result.metrics[f"valid_{monitor}"] or 0 for t in self.finished if t.result]
        return as_loss(monitor, mean(scores))


def compare(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    models: Sequence[str] = (),
    seeds: int = 3,
    sweep: Sequence[str] = (),
    parallel: int | None = None,
    restart: bool = False,
) -> CompareResult:
    """Trains each model, for each value of each `sweep` (`KEY=A,B`), with so many seeds.

    A model ignores the keys of `model` that it lacks. Runs that an earlier call ended are not
    repeated, unless `restart` is set. Nothing is registered. `trees` is LightGBM, which joins the
    config's model by default if it is installed.
    """
    if min(seeds, parallel or 1) < 1 or parallel == 0:
        raise InputError("--seeds and --parallel must be at least 1.")
    models = list(dict.fromkeys([models] if isinstance(models, str) else models))
    study, groups = _plan(config, overrides, models, seeds, sweep, restart)
    from crossfuse.pipeline.studies.engine import run_trials

    # Seed by seed, so that an interrupted study has something of every model.
    trials = [group.trials[seed] for seed in range(seeds) for group in groups]
    with study.tracked():
        networks = [trial for trial in trials if trial.data.config.model.type != TREES]
        run_trials(study, networks, parallel)
        beside = next((t for g in groups if g.name != TREES for t in g.finished), None)
        for trial in trials:
            if trial.data.config.model.type == TREES:
                run_trees(study, trial, beside)
        failures = {t.title: str(t.result.reason) for t in trials if t.result and t.result.reason}
        if not (groups := [group for group in groups if group.finished]):
            raise RunError(f"Every run failed. {next(iter(failures.values()))}")
        entries = _entries(sorted(groups, key=_Group.validation_loss))
        which = zlib.crc32(" ".join(trial.folder.name for trial in trials).encode())
        split = held_out(trials[0])
        plot = home() / "compare" / f"{study.config.name}-{which:08x}.png"
        if png := _plot(entries, split):
            with atomic_output(plot) as scratch:
                scratch.write_bytes(png)
            study.put("comparison.png", png)
        result = CompareResult(
            study.run.run_id, split, entries[0].name, entries, failures, str(plot) if png else ""
        )
        study.put("comparison.json", json.dumps(asdict(result), indent=1).encode())
    return result


def _plan(
    path: str | Path,
    overrides: Sequence[str],
    models: list[str],
    seeds: int,
    sweep: Sequence[str],
    restart: bool,
) -> tuple[Study, list[_Group]]:
    space, planned, used = parse_sweeps(sweep), {}, {"model.type"}
    section = overridden_tree(path, overrides).get("model")
    given = {f"model.{key}" for key in section} if isinstance(section, dict) else set()
    with_trees = TREES in models or (not models and has_trees())
    if with_trees and not has_trees():
        raise InputError("The model `trees` needs LightGBM: pip install 'crossfuse[trees]'.")
    models = models or [load_config(path, overrides).model.type]
    for model in (model for model in models if model != TREES):
        for setting in combinations(space, len(models) * seeds):
            changes = [*overrides, f"model.type={model}", *setting.overrides]
            config = load_config(path, changes, drops_foreign_keys=True)
            used |= (own := {f"model.{key}" for key in effective_keys(config.model)})
            shown = {k: v for k, v in setting.values.items() if k in own or k[:6] != "model."}
            name = " ".join([model, *(f"{k.rpartition('.')[2]}={v}" for k, v in shown.items())])
            planned[name] = config, _Group(name, shown, sorted(given - own), [])
    for key in (*space, *(override.partition("=")[0] for override in overrides)):
        if key.startswith("model.") and key not in used:
            raise InputError(f"{key} has no effect on {', '.join(models)}. Remove it.")
    if sweep and not planned:
        raise InputError("--sweep has no effect on trees. Remove it.")
    first = next(iter(planned.values()))[0] if planned else load_config(path, overrides)
    if any(key.startswith("data.train") for key in space) and not first.data.valid:
        raise InputError("To sweep data.train, set data.valid, so that every run has the same.")
    # Last, so that a mistyped command restarts nothing.
    study = Study("compare", first, restart)
    if with_trees:
        planned[TREES] = as_trees(study.config), _Group(TREES, {}, sorted(given), [])
    for name, (config, group) in planned.items():
        for seed in range(config.train.seed, config.train.seed + seeds):
            seeded = {"train": config.train.model_copy(update={"seed": seed})}
            trial = study.trial(f"{name}, seed {seed}", config.model_copy(update=seeded))
            group.trials.append(trial)
    return study, [group for _, group in planned.values()]


def _entries(groups: Sequence[_Group]) -> list[Entry]:
    measured = [measures(group.finished) for group in groups]
    entries, best = [], measured[0]
    for group, own in zip(groups, measured, strict=True):
        results = [trial.result for trial in group.finished if trial.result]
        entries.append(
            Entry(
                group.name,
                group.trials[0].data.config.model.type,
                group.settings,
                group.ignored_keys,
                {m: own[m].interval().within(0, inf if m in LOWER_IS_BETTER else 1) for m in own},
                {metric: (own[metric] - best[metric]).interval() for metric in own},
                results[0].parameters,
                median(result.rows_per_second for result in results),
                [result.run_id for result in results],
            )
        )
    return entries


def _plot(entries: Sequence[Entry], split: str) -> bytes | None:
    loss, second = loss_name(entries[0].metrics), list(entries[0].metrics)[:2][-1]
    intervals = {f"{split} {name}": [e.metrics[name] for e in entries] for name in (second, loss)}
    intervals[f"{loss} less the best's"] = [entry.differences[loss] for entry in entries]
    sizes = {
        "parameters": [float(entry.parameters) for entry in entries],
        "rows a second": [entry.rows_per_second for entry in entries],
    }
    return comparison_plot([entry.name for entry in entries], intervals, sizes)
