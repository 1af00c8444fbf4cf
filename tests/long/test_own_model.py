"""The tower of docs/own-model.md, from its own package to a server that has neither that nor us."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from samples import click_config
from stored_nights import write_documented_towers

import crossfuse
from crossfuse.pipeline.tracking.store import tracking_uri

CLIENT = """
import json, sys
sys.modules.update(crossfuse=None, my_towers=None)
import mlflow, pandas as pd
print(mlflow.pyfunc.load_model(sys.argv[1]).predict(pd.read_parquet(sys.argv[2]))["score"].tolist())
"""


def test_it_trains_registers_and_serves(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/own-model.md").read_text()
    write_documented_towers(tmp_path / "code")
    config, test = click_config(tmp_path), tmp_path / "test.parquet"
    overrides = [*re.search(r"crossfuse train \S+ (.*)", page)[1].split(), "train.epochs=3"]
    with pytest.raises(crossfuse.InputError, match=r"can't be imported.*PYTHONPATH"):
        crossfuse.train(config, overrides)

    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri()}
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "code"), prepend=os.pathsep)
    result = crossfuse.train(config, overrides)
    assert result.metrics["test_auc"] > 0.8
    monkeypatch.setattr("my_towers.gated.Gated.parts", None)
    crossfuse.predict(result.model_uri, test, tmp_path / "scores.parquet")
    served = subprocess.check_output(
        [sys.executable, "-c", CLIENT, result.model_uri, test], env=environment
    )
    assert json.loads(served) == pytest.approx(
        pd.read_parquet(tmp_path / "scores.parquet")["score"].tolist()
    )
    explained = crossfuse.explain(result.model_uri, test, tmp_path / "e.html", rows=20)
    assert explained.towers.keys() == {"gated", "linear term"}
