"""The benchmark's data and configs, which every contender is given alike."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from crossfuse.pipeline.bench import setting as shape
from crossfuse.pipeline.bench.clicks import CARDINALITIES, COUNTS, write_clicks
from crossfuse.pipeline.bench.setting import Setting
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.encoders import RESERVED_ROWS
from crossfuse.pipeline.data.loader.reader import Reader
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.train.fast_paths.paths import SWITCHES, precision_of
from crossfuse.pipeline.train.prepare import CheckedData, check_data

STEPS = {"train": 100, "valid": 5}
STORED_BATCHES = 64
# Long enough that, as in real data, each lane has several row groups.
READER_STEPS = 1000


def write_workload(setting: Setting) -> None:
    for seed, (split, steps) in enumerate(STEPS.items()):
        write_clicks(setting.clicks(split), steps * setting.batch_size, seed)
    reader = reader_of(checked_data(setting, "dcn"))
    batches = list(islice(reader.batches(), STORED_BATCHES))
    np.savez(
        setting.batches,
        ids=np.stack([batch.ids.view(shape.FIELDS, -1).T.long() for batch in batches]),
        labels=np.stack([batch.labels[:, 0] for batch in batches]),
        sizes=[encoder.table_rows for encoder in reader.encoders.tables],
    )


def long_clicks(setting: Setting, steps: int = READER_STEPS) -> Path:
    if not (path := setting.clicks(f"{steps} steps")).exists():
        write_clicks(path, steps * setting.batch_size)
    return path


def config_tree(setting: Setting, model: str, table_scale: int | None = 1) -> dict[str, Any]:
    """Hashing gives each table its full size. With no `table_scale`, ids have vocabularies."""
    features: dict[str, Any] = dict.fromkeys(COUNTS, "number") | dict.fromkeys(CARDINALITIES, "id")
    for column, ids in CARDINALITIES.items() if table_scale else ():
        size = RESERVED_ROWS + ids * (table_scale or 1)
        features[column] = {"kind": "id", "encoding": "hash", "size": size}
    options = {"type": model, "embedding_dim": shape.EMBEDDING_DIM}
    # The peers have neither by default.
    options |= {"hidden_layers": shape.HIDDEN_LAYERS[model], "batch_norm": False, "dropout": 0}
    if model == "dcn":
        options |= {"cross_layers": shape.CROSS_LAYERS, "linear": False}
    else:
        options |= {"cin_layers": shape.CIN_LAYERS}
    precision, speed = setting.precision, dict(setting.speed)
    if model in setting.fast_paths:
        precision = precision_of(paths := setting.paths(model))
        speed |= {name: name in paths for name in SWITCHES}
    if model == "dcn":
        speed |= {"triton": False, "fused_cin": False}
    return {
        # The peers have none of the later additions either.
        "defaults": 1,
        "name": "bench",
        "data": {"label": "click"} | {split: str(setting.clicks(split)) for split in STEPS},
        "features": features,
        "model": options,
        "train": {"epochs": 1, "batch_size": setting.batch_size, "precision": precision},
        "speed": speed,
        "checkpoint": {"path": str(Path(setting.folder, "runs"))},
        "cluster": {"workers": 1, "device": setting.device},
    }


def checked_data(setting: Setting, model: str, table_scale: int | None = 1) -> CheckedData:
    tree = config_tree(setting, model, table_scale)
    if table_scale and table_scale > 1:
        # With as many more ids, so that a step really touches more of the memory.
        tree["data"]["train"] = str(path := setting.clicks(f"ids ×{table_scale}"))
        write_clicks(path, STEPS["train"] * setting.batch_size, id_scale=table_scale)
    return check_data(Config.model_validate(tree))


def reader_of(data: CheckedData, other_file: Path | None = None) -> Reader:
    settings, split = data.config.data, data.splits["train"]
    split = count_split(open_dataset(other_file), split.target) if other_file else split
    sizes = data.batch_size, settings.lanes, settings.shuffle_rows
    return Reader(split, data.fit().encoders, *sizes, cache=data.config.speed.cache)
