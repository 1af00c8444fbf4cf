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
    """`fuxictr` is a checkout of that project. `precision` and `speed` are for our contenders."""

    folder: str
    batch_size: int
    device: str
    threads: int
    fuxictr: str | None = None
    precision: str = "float32"
    speed: dict[str, Any] = field(default_factory=dict)

    def clicks(self, split: str) -> Path:
        return Path(self.folder, f"{split}.parquet")

    @property
    def batches(self) -> Path:
        """`ids` [steps, rows, fields], `labels` [steps, rows] and the tables' `sizes`."""
        return Path(self.folder, "batches.npz")
