"""`crossfuse train`"""

from collections.abc import Sequence
from pathlib import Path

from crossfuse.pipeline.config.file import load_config, parse_config
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.driver import TrainResult, run_to_registry
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.tracking.registry import open_model
from crossfuse.pipeline.tracking.run import folder_of_run
from crossfuse.pipeline.tracking.store import is_embedded
from crossfuse.pipeline.train.checkpoint.warm_start import staged_model
from crossfuse.pipeline.train.datasets import with_pins
from crossfuse.pipeline.train.run_record import StoredRun


def train(
    config: str | Path | None = None, overrides: Sequence[str] = (), *, resume: str | None = None
) -> TrainResult:
    """Trains the model that a YAML config describes, and registers it under the config's name.

    Each override is `KEY=VALUE`, with a dotted key. `resume` is an earlier run's MLflow id or
    folder; the config may then be left out.
    """
    stored = _open_run(resume) if resume else None
    settings = _read_config(config, overrides, stored)
    has_begun = stored and (stored.record.outcome or staged_model(stored.folder.start))
    if has_begun or not (model := settings.train.start_from):
        return run_to_registry(settings, stored)
    with open_model(model) as start:
        if stored is None and config is not None:
            settings = load_config(config, overrides, defaults=start.spec.defaults)
        return run_to_registry(settings, stored, start)


def _open_run(resume: str) -> StoredRun:
    is_folder = "/" in resume or Path(resume).is_dir()
    stored = StoredRun.open(resume if is_folder else folder_of_run(resume))
    if night := stored.record.night:
        raise InputError(
            f"That run is a night's. `crossfuse nightly --date {night.date}` goes on with it."
        )
    if stored.record.uses_mlflow_server and is_embedded():
        raise InputError("That run is tracked on an MLflow server. Set MLFLOW_TRACKING_URI.")
    return stored


def _read_config(
    path: str | Path | None, overrides: Sequence[str], stored: StoredRun | None
) -> Config:
    if path is not None:
        defaults = stored.record.config["defaults"] if stored else None
        config = load_config(path, overrides, defaults=defaults)
    elif stored is not None:
        config = parse_config(stored.record.config, overrides, "the run's config")
    else:
        raise InputError("Give a CONFIG to train, or --resume RUN.")
    if stored is not None:
        stored.check_same_model(config)
        # Those that the run found for itself. Another release might find others.
        features = config.features or Config.model_validate(stored.record.config).features
        config = with_pins(config.model_copy(update={"features": features}), stored.record.pins)
    return config
