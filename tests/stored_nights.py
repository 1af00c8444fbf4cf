"""Archives a user's own model and the built-in one, each with a night that stopped at its gate.

    python tests/stored_nights.py NUMBER    # adds NUMBER-nights.tar.xz to tests/formats/

It uses only the public API, so PYTHONPATH may name any release.
"""

import json
import os
import re
import sys
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from archives import ARCHIVES, project, unless_never_read

import crossfuse

MODELS = {"own": "my_towers.gated:GatedOptions", "built-in": "dcn"}
DAYS = "2026-01-01", "2026-01-02"


def overrides(name):
    small = ["model.hidden_layers=[16]", "model.embedding_dim=4", "train.precision=float32"]
    return [f"name={name}", f"model.type={MODELS[name]}", "train.epochs=1", *small]


def write_documented_towers(folder):
    page = (Path(__file__).parents[1] / "docs/own-model.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)


def write_days(root):
    random = np.random.default_rng(0)
    for day in DAYS:
        site, item = random.integers(40, size=(2, 3000))
        clicks = random.logistic(size=3000) < 2 * (site % 2) + item % 3 - 2
        (folder := root / f"date={day}").mkdir(parents=True)
        pq.write_table(pa.table({"site_id": site, "item_id": item, "click": clicks}), folder / "0")
        (folder / "_SUCCESS").touch()
        # A day's stamp has its files' times, of which an archive keeps whole seconds.
        os.utime(folder / "0", (1 << 30, 1 << 30))


def main(name):
    with project(name) as root, tarfile.open(ARCHIVES / f"{name}.tar.xz", "x:xz") as archive:
        write_documented_towers(root / "code")
        sys.path.append(str(root / "code"))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        write_days(root / "days")
        crossfuse.init(root / "days", "click", "nightly.yaml")
        rows, scores = pq.read_table(root / f"days/date={DAYS[1]}/0")[:20], {}
        for model in MODELS:
            uri = crossfuse.nightly("nightly.yaml", overrides(model), date=DAYS[0]).champion
            scores[uri] = crossfuse.load(uri).predict(rows)["score"].to_pylist()
            # The gate's last check loads the candidate as MLflow would serve it.
            with suppress(SystemExit), patch("mlflow.pyfunc.load_model", side_effect=SystemExit):
                crossfuse.nightly("nightly.yaml", overrides(model), date=DAYS[1])
        (root / "expected.json").write_text(json.dumps(scores))
        archive.add(root, ".", filter=unless_never_read)


if __name__ == "__main__":
    main(f"{sys.argv[1]}-nights")
