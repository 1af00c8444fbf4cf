"""What all the contenders share. Peers import this too, so it needs only the standard library."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FIELDS, EMBEDDING_DIM = 39, 16
CIN_LAYERS, CROSS_LAYERS = [200, 200, 200], 6
HIDDEN_LAYERS = {"dcn": [1024, 1024], "xdeepfm": [400, 400], "drim": [400, 400]}
FUXICTR_MODELS = {
    "dcn": "model_zoo/DCN/DCN_torch/src/DCN.py",
    "xdeepfm": "model_zoo/xDeepFM/src/xDeepFM.py",
}


@dataclass(frozen=True)
class Setting:
    """`fuxictr` is a checkout of that project. `precision` and `speed` are for our contenders.

    `fast_paths` has, for each model that has been checked, what those two come to.
    """

    folder: str
    batch_size: int
    device: str
    threads: int
    fuxictr: str | None = None
    precision: str = "float32"
    speed: dict[str, Any] = field(default_factory=dict)
    fast_paths: dict[str, list[str]] = field(default_factory=dict)

    def paths(self, model: str) -> frozenset[str]:
        stated = [self.precision, *(key for key, value in self.speed.items() if value is True)]
        return frozenset(self.fast_paths.get(model, stated))

    def clicks(self, split: str) -> Path:
        return Path(self.folder, f"{split}.parquet")

    @property
    def batches(self) -> Path:
        """`ids` [steps, rows, fields], `labels` [steps, rows] and the tables' `sizes`."""
        return Path(self.folder, "batches.npz")
