"""The metrics that can pick the best epoch or judge a candidate. mergeable.py computes them."""

from collections.abc import Container
from typing import Literal

Task = Literal["classification", "regression"]
Loss = Literal["squared", "tweedie", "log"]

TITLES = {
    "logloss": "log loss",
    "rmse": "RMSE",
    "mae": "MAE",
    "auc": "AUC",
    "group_auc": "group AUC",
    "ndcg": "NDCG@10",
    "calibration": "calibration",
}
GROUP_METRICS = "group_auc", "ndcg"
LOWER_IS_BETTER = "logloss", "rmse", "mae"
# The values of `train.monitor` for each task. The first is the default.
MONITORS = {"classification": ("logloss", "auc", *GROUP_METRICS), "regression": ("rmse", "mae")}


def loss_name(metrics: Container[str]) -> str:
    return "rmse" if "rmse" in metrics else "logloss"


def as_loss(metric: str, value: float) -> float:
    """The value with the sign that makes lower better."""
    return value if metric in LOWER_IS_BETTER else -value
