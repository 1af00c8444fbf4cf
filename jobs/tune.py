"""`crossfuse tune`"""

import json
import logging
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import yaml

from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.metrics.catalog import as_loss
from crossfuse.pipeline.storage.local_files import atomic_output
from crossfuse.pipeline.studies.settings import (
    MOST_RUNS,
    Combination,
    default_space,
    draws,
    parse_sweeps,
)
from crossfuse.pipeline.studies.study import Study, Trial

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tried:
    """`score` is the validation metric of its best epoch. The first trial has no `settings`."""

    settings: dict[str, str]
    status: str
    score: float | None
    reason: str | None
    run_id: str


@dataclass(frozen=True)
class TuneResult:
    """`config` is the file that was written, with the settings of `best`."""

    run_id: str
    config: str
    metric: str
    best: Tried
    trials: list[Tried]


def tune(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    output: str | Path | None = None,
    trials: int = 16,
    minutes: float | None = None,
    sweep: Sequence[str] = (),
    parallel: int | None = None,
    restart: bool = False,
) -> TuneResult:
    """Searches for the settings that do best on the validation rows, and writes them as a config.

    The first trial is the config as it stands. The others draw from `sweep` (`KEY=A,B`) or, without
    one, from the model's own space less the overridden keys. None starts after `minutes`.
    """
    if not 1 <= trials <= MOST_RUNS or any(n is not None and n <= 0 for n in (minutes, parallel)):
        raise InputError(f"--trials is 1 to {MOST_RUNS:,}. --minutes and --parallel are above 0.")
    base = load_config(config, overrides)
    base.warn_of_ignored_keys()
    path = Path(output or Path(config).with_name(f"{Path(config).stem}-tuned.yaml"))
    if path.is_file():
        header, _, body = path.read_bytes().partition(b"\n")
        if header != _header(body):
            raise InputError(f"{path} exists, and is not as `tune` wrote it. Choose another -o.")
    settings = _settings(config, overrides, base, sweep, trials)
    with atomic_output(path) as scratch:
        # The test rows decide nothing, so a data set of them is not read.
        study = Study("tune", load_config(config, [*overrides, "data.test=null"]), restart)
        planned = [
            study.trial(
                f"trial {number}",
                load_config(config, [*overrides, *setting.overrides, "data.test=null"]),
                runs_to_end=number == 0,
            )
            for number, setting in enumerate(settings)
        ]
        from crossfuse.pipeline.studies.engine import run_trials

        with study.tracked():
            run_trials(study, planned, parallel, minutes)
            tried, metric = _tried(settings, planned), f"valid_{study.data.monitor}"
            best = _best(tried, study.data.monitor)
            chosen = load_config(config, [*overrides, *Combination(best.settings).overrides])
            tree = chosen.model_dump(mode="json", exclude_unset=True)
            text = yaml.safe_dump(
                tree, sort_keys=False, allow_unicode=True, default_flow_style=None
            )
            body = f"# {metric}: {best.score:.6g}\n{text}".encode()
            scratch.write_bytes(_header(body) + b"\n" + body)
            result = TuneResult(study.run.run_id, str(path), metric, best, tried)
            study.put("best.yaml", scratch.read_bytes())
            study.put("trials.json", json.dumps(asdict(result), indent=1).encode())
    return result


def _header(body: bytes) -> bytes:
    """The tuned config's first line. Its checksum shows whether someone has edited the file."""
    return f"# Written by `crossfuse tune` ({zlib.crc32(body):08x})".encode()


def _settings(
    path: str | Path, overrides: Sequence[str], base: Config, sweep: Sequence[str], count: int
) -> list[Combination]:
    held = {override.partition("=")[0] for override in overrides}
    own = {key: values for key, values in default_space(base).items() if key not in held}
    space, settings = parse_sweeps(sweep) or own, {"": Combination({})}
    if "data.train" in space:
        raise InputError("data.train can't be tuned. `crossfuse compare` can sweep it.")
    # A small space runs out of different draws.
    for setting in islice(draws(space, base.train.seed), 20 * count):
        if len(settings) == count:
            break
        try:
            load_config(path, [*overrides, *setting.overrides])
        except InputError:
            # One of our own values may not suit a key that the user fixed.
            if sweep:
                raise
            continue
        settings.setdefault(" ".join(setting.overrides), setting)
    return list(settings.values())


def _tried(settings: Sequence[Combination], trials: Sequence[Trial]) -> list[Tried]:
    return [
        Tried(
            setting.values,
            result.status,
            result.metrics.get(f"valid_{trial.data.monitor}"),
            result.reason,
            result.run_id,
        )
        for setting, trial in zip(settings, trials, strict=True)
        if (result := trial.result)
    ]


def _best(tried: Sequence[Tried], monitor: str) -> Tried:
    """The best finished trial. A tie goes to the first, which is the unchanged config."""
    finished = [trial for trial in tried if trial.status == "finished"]
    if not finished:
        raise RunError(f"No trial finished. {tried[0].reason}")
    if tried[0].status != "finished":
        log.warning("The config as it stands failed, so the best trial was not compared with it.")
    return min(finished, key=lambda trial: as_loss(monitor, trial.score or 0))
