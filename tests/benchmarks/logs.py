"""What a history, a second label, the last pass and declared ids are worth to DCN.

python tests/benchmarks/logs.py [--orders FOLDER] [--movielens FOLDER] [--made-up] [--seeds 3]

The orders are daily folders with the labels `bought` and `spend`, an `item` and its `history`.
MovieLens is RecBole's ml-100k. docs/results.md has the orders' figures without these changes.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import crossfuse
from crossfuse.pipeline.cluster.session import ray_session

sys.path.append(str(Path(__file__).parents[1]))
from samples import requests

DAYS, HISTORY = 28, 50
SPLIT = [f"data.valid_days={DAYS}", f"data.test_days={DAYS}"]
METRICS = "auc", "logloss", "group_auc", "ndcg"


def show(title, figures):
    print("|", " | ".join([title, *(f"{figure:.4f}" for figure in figures)]), "|", flush=True)


def compared(title, config, seeds, overrides):
    (entry,) = crossfuse.compare(config, overrides, models=["dcn"], seeds=seeds).entries
    show(title, [entry.metrics[name].value for name in METRICS if name in entry.metrics])


def with_and_without(name, rows, label, change, folder, seeds, **options):
    """The first eight tenths of the rows train, the next validates and the last tests."""
    tenth, config = len(rows) // 10, folder / f"{name}.yaml"
    splits = {"train": rows[: 8 * tenth], "valid": rows[8 * tenth : -tenth], "test": rows[-tenth:]}
    for split, own in splits.items():
        pq.write_table(own, folder / f"{name}-{split}")
    crossfuse.init(folder / f"{name}-train", label, config, **options)
    held_out = [f"data.{split}={folder}/{name}-{split}" for split in ("valid", "test")]
    compared(name, config, seeds, held_out)
    compared(f"{name}, {change[0]}", config, seeds, [*held_out, *change])


def made_up(folder, seeds):
    rows = requests(4000).drop_columns(["time", "bought", "spend"])
    with_and_without("visits", rows, "click", ["features.visits.kind=sequence"], folder, seeds)

    random, count, columns = np.random.default_rng(0), 30_000, {}
    logits = np.full(count, -1.0)
    for codes in (300, 600, 1200, 2500, 5000):
        popularity = 1 / np.arange(1, codes + 1)
        drawn = random.choice(codes, count, p=popularity / popularity.sum())
        columns[f"c{codes}"] = (1 + random.choice(300_000, codes, replace=False))[drawn]
        logits += 0.7 * random.normal(size=codes)[drawn]
    rows = pa.table(columns | {"click": random.logistic(size=count) < logits})
    declared = [f"features.{column}=id" for column in columns]
    with_and_without("integers", rows, "click", declared, folder, seeds)


def movielens_rows(source):
    """Whether a rating is 4 or more, in time order. The history is the last of those before it."""

    def read(part):
        found = pd.read_csv(f"{source}/ml-100k.{part}", sep="\t", dtype=str)
        return found.rename(columns=lambda name: name.partition(":")[0])

    rows = read("inter").merge(read("user")).merge(read("item").drop(columns="movie_title"))
    rows = rows.astype({"timestamp": int, "age": int}).sort_values("timestamp", kind="stable")
    rows["liked"], liked, histories = rows.pop("rating").astype(float) >= 4, {}, []
    for user, item, is_liked in zip(rows["user_id"], rows["item_id"], rows["liked"], strict=True):
        histories.append(liked.setdefault(user, [])[-HISTORY:])
        liked[user] += [item] * is_liked
    rows = rows.drop(columns="timestamp").assign(history=histories)
    return pa.Table.from_pandas(rows, preserve_index=False)


def movielens(source, folder, seeds):
    change = ["features.history.kind=sequence"]
    with_and_without("movielens", movielens_rows(source), "liked", change, folder, seeds)


def orders(source, folder, seeds):
    crossfuse.init(source, ["bought", "spend"], config := folder / "both.yaml")
    runs = [crossfuse.train(config, [*SPLIT, f"train.seed={seed}"]) for seed in range(seeds)]
    show("orders, with spend", [mean(run.metrics[f"test_{m}"] for run in runs) for m in METRICS])
    rows = pd.read_parquet(source)
    rows = rows[rows["time"] >= rows["time"].max().floor("D") - pd.Timedelta(days=DAYS - 1)]
    for run in runs:
        spend = crossfuse.load(run.model_uri).predict(rows)["score_spend"]
        show("spend: least, mean, true mean", [spend.min(), spend.mean(), rows["spend"].mean()])

    crossfuse.init(source, "bought", config := folder / "orders.yaml", ignore=["spend"])
    compared("orders, as a sequence", config, seeds, [*SPLIT, "features.history.kind=sequence"])
    compared("orders, without the last pass", config, seeds, [*SPLIT, "data.learn_valid=false"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders")
    parser.add_argument("--movielens")
    parser.add_argument("--made-up", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ray_session(1):
        os.environ["CROSSFUSE_HOME"] = scratch
        if options.made_up:
            made_up(Path(scratch), options.seeds)
        if options.movielens:
            movielens(options.movielens, Path(scratch), options.seeds)
        if options.orders:
            orders(options.orders, Path(scratch), options.seeds)


if __name__ == "__main__":
    main()
