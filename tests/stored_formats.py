"""What a user stores with crossfuse, as an archive that every later release must open.

python tests/stored_formats.py    # adds this format's archive to tests/formats/
"""

import json
import os
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from archives import ARCHIVES, project, unless_never_read
from nights import Days, day
from samples import FEATURES, catalog_config, clicks, make_setup, reviews, write
from training import train
from untrained import untrained

import crossfuse
from crossfuse.models.catalog import CATALOG
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.serve.model_spec import FORMAT
from crossfuse.pipeline.train.run_record import StoredRun

EVERY_FEATURE = FEATURES | {
    "review": {"kind": "text", "ngrams": 2},
    "order": {"kind": "id", "encoding": "exact"},
    "last_site": {"kind": "id", "table": "site"},
    "path": {"kind": "ids", "separator": "|"},
    "time": "time",
    "place": {"kind": "vector", "length": 2},
    "visits": {"kind": "sequence", "target": "site", "length": 3, "transformer": True},
}


def every_kind(count, seed):
    random, rows = np.random.default_rng(seed), reviews(clicks(count, seed), seed)
    added = {
        "order": random.integers(30, size=count) + 2**60,
        "last_site": rows["site"].take(random.permutation(count)),
        "visits": [[f"site-{n}" for n in own] for own in random.integers(20, size=(count, 4))],
        "path": [f"{a}|{b}" for a, b in random.integers(5, size=(count, 2))],
        "time": pa.array(random.integers(10**9, size=count), pa.timestamp("s", "UTC")),
        "place": random.normal(size=(count, 2)).tolist(),
    }
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | added)


def store_catalog(folder):
    """A model of each type, since the names of its weights are part of the format."""
    scores = {}
    for model in CATALOG:
        config = catalog_config(folder / "scratch", model)
        untrained(config, "features.user_id.size=20").rename(folder / model)
        rows = pq.read_table(shutil.copy(folder / "scratch/test", folder / "rows.parquet"))
        scores[model] = crossfuse.load(folder / model).predict(rows[:20])["score"].to_pylist()
    shutil.rmtree(folder / "scratch")
    return scores


def store_interrupted_run(folder):
    """Gives its folder, and the scores that it would have ended with."""
    config = catalog_config(folder, "dcn", 300)
    for seed, split in enumerate(("train", "valid", "test")):
        write(folder / split, every_kind(300, seed))
    settings = yaml.safe_load(config.read_text()) | {"features": EVERY_FEATURE}
    settings["checkpoint"] = {"every_steps": 7, "background": False}
    settings["train"] |= {"epochs": 2, "batch_size": 50}
    # Random numbers may differ between releases of torch.
    settings["model"] |= {"dropout": 0}
    config.write_text(yaml.safe_dump(settings, sort_keys=False))
    scores = train(make_setup(config)).scores.tolist()
    shutil.rmtree(folder / "runs")
    started = train(setup := make_setup(config), stop_before=9).started
    stored = StoredRun.open(str(setup.folder.root))
    stored.record.started = started
    stored.folder.claim()
    stored.save()
    return {"folder": str(setup.folder.root), "scores": scores}


def store_nights(root):
    """Two days are learnt and the third is skipped. The fourth waits for a later release."""
    days, config = Days(root / "days", 6000), root / "nightly.yaml"
    for number in range(1, 5):
        for path in days.write(number).iterdir():
            # A day's stamp has its files' times, of which an archive keeps whole seconds.
            os.utime(path, (1 << 30, 1 << 30))
    crossfuse.init(days.root, "click", config)
    small = ["name=ads", "model.hidden_layers=[16]", "model.embedding_dim=4", "train.epochs=2"]
    small += ["train.batch_size=128", "train.precision=float32"]
    config.write_text(yaml.safe_dump(load_config(config, small).resolved(), sort_keys=False))
    crossfuse.nightly(config, date=day(1))
    night = crossfuse.nightly(config, date=day(2), skip=[day(3)])
    assert night.status == "promoted", night.reason
    crossfuse.export("models:/ads@champion", root / "export", onnx=False)
    crossfuse.export("models:/ads@champion", root / "int8", onnx=False, int8=True)
    rows = days.clicks(4)[:20]
    write(root / "rows.parquet", rows)
    return {
        name: crossfuse.load(name).predict(rows)["score"].to_pylist()
        for name in ("models:/ads/1", "models:/ads@champion", "export", "int8")
    }


def main():
    with project(FORMAT) as root, tarfile.open(ARCHIVES / f"{FORMAT}.tar.xz", "x:xz") as archive:
        expected = {
            "catalog": store_catalog(root / "catalog"),
            "run": store_interrupted_run(root / "run"),
            "models": store_nights(root),
        }
        (root / "expected.json").write_text(json.dumps(expected))
        archive.add(root, ".", filter=unless_never_read)


if __name__ == "__main__":
    main()
