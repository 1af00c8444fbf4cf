"""Test AUC from an untouched `init` config, beside logistic regression on the same split.

python tests/benchmarks/quality.py DATA.parquet --label COL [--ignore COL] [--seeds 5]
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder

import crossfuse
from crossfuse.pipeline.train.cluster import ray_session


def write_splits(data, folder):
    """By row number modulo 10: 0 to 7 train, 8 validates and 9 tests."""
    rows = pq.read_table(data)
    place = np.arange(len(rows)) % 10
    masks = {"train": place < 8, "valid": place == 8, "test": place == 9}
    for split, mask in masks.items():
        pq.write_table(rows.filter(mask), folder / split)
    return {split: folder / split for split in masks}


def logistic_regression_auc(paths, label, initialised):
    """On one-hot ids and 32 quantile bins, with the penalty chosen on the validation rows."""
    frames = {split: pq.read_table(path).to_pandas() for split, path in paths.items()}
    for column, kind in initialised.features.items():
        if kind == "number":
            edges = np.unique(frames["train"][column].astype(float).quantile(np.arange(1, 32) / 32))
            for frame in frames.values():
                frame[column] = np.searchsorted(edges, frame[column].fillna(-np.inf), "right")
    texts = {s: frame[list(initialised.features)].map(str) for s, frame in frames.items()}
    encoder = OneHotEncoder(handle_unknown="ignore").fit(texts["train"])
    x = {split: encoder.transform(text) for split, text in texts.items()}
    y = {s: frame[label].astype(str) == initialised.positive for s, frame in frames.items()}
    fitted = [
        LogisticRegression(C=c, max_iter=1000).fit(x["train"], y["train"])
        for c in (0.01, 0.03, 0.1, 0.3, 1, 3)
    ]
    best = min(fitted, key=lambda model: log_loss(y["valid"], model.predict_proba(x["valid"])))
    return roc_auc_score(y["test"], best.decision_function(x["test"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--label", required=True)
    parser.add_argument("--ignore", action="append", default=[])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ray_session(1):
        os.environ["CROSSFUSE_HOME"] = scratch
        paths = write_splits(options.data, Path(scratch))
        config = Path(scratch, "config.yaml")
        initialised = crossfuse.init(paths["train"], options.label, config, ignore=options.ignore)
        print(f"lr: {logistic_regression_auc(paths, options.label, initialised):.4f}")
        splits = [f"data.{split}={paths[split]}" for split in ("valid", "test")]
        for model in ("dcn", "drim", "xdeepfm"):
            runs = [
                crossfuse.train(config, [*splits, f"model.type={model}", f"train.seed={seed}"])
                for seed in range(options.seeds)
            ]
            aucs = [run.metrics["test_auc"] for run in runs]
            print(f"{model}: {np.mean(aucs):.4f} ({min(aucs):.4f} to {max(aucs):.4f})", flush=True)


if __name__ == "__main__":
    main()
