"""`crossfuse demo`"""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from crossfuse.jobs.demos.orders import Ranking, rank_an_order
from crossfuse.jobs.init import init
from crossfuse.jobs.predict import predict
from crossfuse.jobs.train import train
from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.driver import TrainResult
from crossfuse.pipeline.storage.local_files import atomic_output, home

ADULT = Path(__file__).parent / "data" / "adult.parquet"
LABEL = "income"
WORKERS = 2
# Later epochs add about 0.001 AUC, and would double the wait.
MAX_EPOCHS = 6

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoResult:
    """`best` is the model with the lowest validation loss, and `scores` the file it wrote."""

    config: str
    runs: dict[str, TrainResult]
    best: str
    new_rows: str
    scores: str
    ranking: Ranking


def demo() -> DemoResult:
    """Trains DCN and DRIM on the Adult census data, registers both, and scores new rows.

    It then trains on a shop's orders, and ranks one customer's candidates.
    """
    folder = home() / "demo"
    paths = _write_splits(folder)
    log.info("Data: Adult (Becker and Kohavi 1996, UCI, CC BY 4.0). Who earns over $50,000?")
    config = init(paths["adult"], LABEL, folder / "adult.yaml", force=True).config
    overrides = [f"data.{split}={paths[split]}" for split in ("valid", "test")]
    # On the CPU, because a machine with one GPU can't give two workers one each.
    overrides += [f"cluster.workers={WORKERS}", "cluster.device=cpu"]
    # Left to itself, the planner may copy such small tables to both workers.
    overrides += ["cluster.sharding=table_wise"]
    overrides += [f"train.max_epochs={MAX_EPOCHS}"]
    with ray_session(WORKERS):
        runs = {kind: train(config, [*overrides, f"model.type={kind}"]) for kind in ("dcn", "drim")}
        ranking = rank_an_order(folder)
    best = min(runs, key=lambda kind: runs[kind].metrics["valid_logloss"] or 0.0)
    scored = predict(runs[best].model_uri, paths["new"], folder / "scores.parquet")
    return DemoResult(config, runs, best, str(paths["new"]), scored.output, ranking)


def _write_splits(folder: Path) -> dict[str, Path]:
    rows = pq.read_table(ADULT)
    place = np.arange(len(rows)) % 10
    splits = {"adult": rows.filter(place < 8), "valid": rows.filter(place == 8)}
    splits["test"] = rows.filter(place == 9)
    splits["new"] = splits["test"].drop_columns(LABEL)
    paths = {name: folder / f"{name}.parquet" for name in splits}
    for name, table in splits.items():
        with atomic_output(paths[name]) as scratch:
            pq.write_table(table, scratch)
    return paths
