"""Test metrics on a ranking log, from `init`'s config with 28 days each to validate and to test.

python tests/benchmarks/logs.py ORDERS [--seeds 3]

ORDERS has daily folders with the labels `bought` and `spend`, an `item` and its `history`.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import mean

import pandas as pd

import crossfuse
from crossfuse.pipeline.cluster.session import ray_session

DAYS = 28
SPLIT = [f"data.valid_days={DAYS}", f"data.test_days={DAYS}"]
METRICS = "auc", "logloss", "group_auc", "ndcg"


def show(title, figures):
    print("|", " | ".join([title, *(f"{figure:.4f}" for figure in figures)]), "|", flush=True)


def compared(config, models, seeds, *overrides):
    for entry in crossfuse.compare(
        config, [*SPLIT, *overrides], models=models, seeds=seeds
    ).entries:
        show(" ".join([entry.name, *overrides]), [entry.metrics[name].value for name in METRICS])


def with_spend(orders, folder, seeds):
    crossfuse.init(orders, ["bought", "spend"], config := folder / "both.yaml")
    runs = [crossfuse.train(config, [*SPLIT, f"train.seed={seed}"]) for seed in range(seeds)]
    show("dcn, with spend", [mean(run.metrics[f"test_{name}"] for run in runs) for name in METRICS])
    rows = pd.read_parquet(orders)
    rows = rows[rows["time"] >= rows["time"].max().floor("D") - pd.Timedelta(days=DAYS - 1)]
    for run in runs:
        spend = crossfuse.load(run.model_uri).predict(rows)["score_spend"]
        show("spend: least, mean, true mean", [spend.min(), spend.mean(), rows["spend"].mean()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orders")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ray_session(1):
        os.environ["CROSSFUSE_HOME"] = scratch
        config = Path(scratch, "orders.yaml")
        crossfuse.init(options.orders, "bought", config, ignore=["spend"])
        compared(config, ["dcn", "drim", "trees"], options.seeds)
        with_spend(options.orders, Path(scratch), options.seeds)
        compared(config, ["dcn"], options.seeds, "features.history.kind=sequence")


if __name__ == "__main__":
    main()
