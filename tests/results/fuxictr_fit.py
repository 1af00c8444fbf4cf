"""One run of FuxiCTR's own `fit`, for parity.py. This runs in the peers' environment."""

import json
import sys
from pathlib import Path
from runpy import run_path

import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.dataloaders.npz_dataloader import NpzDataLoader
from fuxictr.pytorch.torch_utils import seed_everything


def main():
    source, found, task = Path(*sys.argv[1:3]), Path(sys.argv[3]), json.loads(sys.argv[4])
    # Products of embeddings that the penalty has shrunk would crawl as denormals.
    torch.set_flush_denormal(True)
    seed_everything(task["seed"])
    features = FeatureMap(found.stem, str(found.parent))
    for place, rows in enumerate(task["sizes"]):
        features.features[f"f{place}"] = {"source": "", "type": "categorical", "vocab_size": rows}
    features.labels, features.num_fields = ["label"], len(task["sizes"])
    features.default_emb_dim = task["embedding_dim"]
    features.set_column_index()
    (found.parent / found.stem).mkdir(exist_ok=True)
    model = run_path(str(source))[source.stem](
        features,
        embedding_dim=task["embedding_dim"],
        dnn_hidden_units=task["hidden_layers"],
        num_cross_layers=task.get("cross_layers"),
        cin_hidden_units=task.get("cin_layers"),
        net_dropout=task["dropout"],
        batch_norm=True,
        embedding_regularizer=float(task["penalty"]),
        optimizer="adam",
        loss="binary_crossentropy",
        metrics=["logloss", "AUC"],
        monitor={"AUC": 1, "logloss": -1},
        model_root=str(found.parent),
        verbose=0,
    )
    rows = {
        split: NpzDataLoader(
            features, str(found.with_name(split)), task["batch_size"], split == "train", 0
        )
        for split in ("train", "valid", "test")
    }
    model.fit(rows["train"], epochs=100, validation_data=rows["valid"])
    found.write_text(json.dumps({s: model.evaluate(rows[s]) for s in ("valid", "test")}))


if __name__ == "__main__":
    main()
