"""The public data sets as three splits and a config, and scikit-learn's baselines on them."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

import crossfuse
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.metrics.intervals import labelled_rows
from crossfuse.pipeline.metrics.mergeable import BinaryMetrics
from crossfuse.pipeline.storage.local_files import atomic
from crossfuse.pipeline.studies.statistics import estimates, over_seeds
from crossfuse.pipeline.train.prepare import check_data

SPLITS = {"train": range(8), "valid": [8], "test": [9]}


@dataclass(frozen=True)
class Source:
    title: str
    label: str
    options: dict = field(default_factory=dict)


SOURCES = {
    "adult": Source("Adult", "income"),
    "credit": Source("Credit default", "default_payment_next_month", {"ignore": ["ID"]}),
    "criteo": Source("Criteo sample", "label"),
    "lending": Source("Lending Club", "int_rate", {"ignore": ["sub_grade", "Class"]}),
    "sms": Source("SMS spam", "label", {"text": ["text"]}),
    "hotels": Source("Hotel reviews", "label", {"text": ["review"]}),
    "retail": Source("Retail orders", "bought", {"ignore": ["spend"]}),
}
TABLES, TEXTS, LOGS = ("adult", "credit", "criteo"), ("sms", "hotels"), ("retail",)
HELD_OUT_DAYS = 28


class Log:
    """Daily folders. The last days test, and as many before them validate."""

    def __init__(self, name, path, folder):
        self.name, self.source, self.folder = name, SOURCES[name], Path(folder, name)
        self.config = self.folder / "config.yaml"
        crossfuse.init(path, self.source.label, self.config, force=True, **self.source.options)
        self.overrides = [f"data.{split}_days={HELD_OUT_DAYS}" for split in ("valid", "test")]

    @property
    def test_rows(self):
        return check_data(load_config(self.config, self.overrides)).rows["test"]


class DataSet:
    """By row number modulo 10: 0 to 7 train, 8 validates and 9 tests."""

    def __init__(self, name, path, folder):
        self.name, self.source, self.folder = name, SOURCES[name], Path(folder, name)
        self.folder.mkdir(parents=True, exist_ok=True)
        rows, self.config, self.frames = pq.read_table(path), self.folder / "config.yaml", {}
        for split, places in SPLITS.items():
            own = rows.filter(np.isin(np.arange(len(rows)) % 10, places))
            pq.write_table(own, self.folder / split)
            self.frames[split] = own.to_pandas()
        self.found = crossfuse.init(
            self.folder / "train", self.source.label, self.config, force=True, **self.source.options
        )
        self.overrides = [f"data.{split}={self.folder / split}" for split in ("valid", "test")]

    @property
    def test_rows(self):
        return len(self.frames["test"])

    def baselines(self, seeds):
        """Measures by name, which are kept for a rerun."""
        kept = self.folder / f"baselines-{seeds}.pickle"
        if not kept.exists():
            with atomic(kept) as scratch:
                scratch.write_bytes(pickle.dumps(self._baselines(seeds)))
        return pickle.loads(kept.read_bytes())

    def _baselines(self, seeds):
        """Each picks its penalty, or its number of trees, on validation."""
        columns = list(self.found.features)
        if "text" in self.found.features.values():
            words = TfidfVectorizer(
                analyzer="char", ngram_range=(1, 3), min_df=2, sublinear_tf=True
            )
            texts = {split: frame[columns[0]].fillna("") for split, frame in self.frames.items()}
            words.fit(texts["train"])
            x = {split: words.transform(text) for split, text in texts.items()}
            return {"TF-IDF and logistic regression": self._linear(x, [1, 10, 100, 1000])}
        linear = "ridge regression" if self.found.positive is None else "logistic regression"
        return {
            linear: self._linear(self._one_hot(), [0.01, 0.03, 0.1, 0.3, 1, 3]),
            "boosted trees": self._measured({seed: self._trees(seed) for seed in range(seeds)}),
        }

    def rows(self, split):
        labels, positive = self.frames[split][self.source.label], self.found.positive
        labels = labels if positive is None else labels.astype(str) == positive
        return labelled_rows(positive is None, labels.to_numpy(), np.ones(len(labels)))

    def _one_hot(self):
        """Numbers fall into 32 quantile bins."""
        frames = {s: frame[list(self.found.features)].copy() for s, frame in self.frames.items()}
        for column in (c for c, kind in self.found.features.items() if kind == "number"):
            edges = np.unique(frames["train"][column].astype(float).quantile(np.arange(1, 32) / 32))
            for frame in frames.values():
                values = frame[column].astype(float).fillna(-np.inf)
                frame[column] = np.searchsorted(edges, values, "right")
        encoder = OneHotEncoder(handle_unknown="ignore").fit(frames["train"].map(str))
        return {split: encoder.transform(frame.map(str)) for split, frame in frames.items()}

    def _linear(self, x, strengths):
        def outputs(c):
            is_numeric = self.found.positive is None
            model = Ridge(1 / c) if is_numeric else LogisticRegression(C=c, max_iter=2000)
            model.fit(x["train"], self.rows("train").labels)
            score = model.predict if is_numeric else model.decision_function
            return {split: score(x[split]) for split in ("valid", "test")}

        valid = self.rows("valid")
        return self._measured(
            {0: min(map(outputs, strengths), key=lambda o: valid.loss(o["valid"]).value)}
        )

    def _trees(self, seed):
        """Ids become their cross-fitted mean label."""
        ids = [column for column, kind in self.found.features.items() if kind == "id"]
        is_numeric, y = self.found.positive is None, self.rows("train").labels
        folds = KFold(5, shuffle=True, random_state=seed)
        encoder, x = TargetEncoder(target_type="continuous", cv=folds), {}
        for split, frame in self.frames.items():
            texts = frame[ids].map(str)
            means = np.empty((len(frame), 0))
            if ids:
                means = (
                    encoder.fit_transform(texts, y.astype(float))
                    if split == "train"
                    else encoder.transform(texts)
                )
            numbers = frame[[c for c in self.found.features if c not in ids]].astype(float)
            x[split] = pd.DataFrame(np.hstack([means, numbers]))
        kind = HistGradientBoostingRegressor if is_numeric else HistGradientBoostingClassifier
        trees = kind(
            learning_rate=0.05,
            max_iter=2000,
            max_features=0.7,
            early_stopping=True,
            random_state=seed,
        )
        trees.fit(x["train"], y, X_val=x["valid"], y_val=self.rows("valid").labels)
        score = trees.predict if is_numeric else trees.decision_function
        return {split: score(x[split]) for split in ("valid", "test")}

    def _measured(self, by_seed):
        found, valid = {}, self.rows("valid")
        for seed, outputs in by_seed.items():
            threshold, scores = 0.0, BinaryMetrics()
            if self.found.positive is not None:
                scores.update(outputs["valid"], valid.labels, valid.weights)
                threshold = scores.best_threshold()
            for metric, estimate in estimates(
                self.rows("test"), outputs["test"], threshold
            ).items():
                found.setdefault(metric, {})[seed] = estimate
        return {metric: over_seeds(own) for metric, own in found.items()}
