"""A bug on a worker says where it is, is not retried for long, and leaves its traceback."""

import os
import subprocess
import sys

import pytest
from samples import click_config

import crossfuse
from crossfuse.pipeline.tracking.store import connect

TOWERS = """
from dataclasses import dataclass
from crossfuse.models.dnn import DNN, DNNOptions

@dataclass(frozen=True)
class Options(DNNOptions):
    fault: str = "forward"

    def build(self, shape):
        return Faulty(shape, self)

class Faulty(DNN):
    def __init__(self, shape, options):
        super().__init__(shape, options)
        self.fault = options.fault

    def forward(self, embeddings, numbers):
        if self.fault == "forward":
            return self.deep(numbers)
        logits = super().forward(embeddings, numbers)
        if self.fault == "backward":
            return logits.sigmoid().mul_(2)
        return logits[:, None] if self.fault == "column" else logits.repeat(2)
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(TOWERS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return click_config(tmp_path, rows=300)


def tracebacks(tmp_path):
    """They are in the run's folder and in MLflow alike."""
    client = connect()
    (run,) = client.search_runs([client.get_experiment_by_name("clicks").experiment_id])
    files = sorted(tmp_path.glob("home/runs/clicks/*/tracebacks/*"))
    logged = [file.path for file in client.list_artifacts(run.info.run_id, "tracebacks")]
    assert (run.info.status, logged) == ("FAILED", [f"tracebacks/{file.name}" for file in files])
    return [file.read_text() for file in files]


def test_a_bug_in_a_user_s_tower_ends_the_run_at_once_with_its_line(config, tmp_path):
    command = [sys.executable, "-m", "crossfuse", "train", config, "model.type=faulty:Options"]
    ended = subprocess.run(
        [*command, "cluster.workers=2", "--debug"], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 1
    assert "Restarting" not in ended.stderr
    last_line = ended.stderr.strip().splitlines()[-1]
    assert "RuntimeError: mat1 and mat2 shapes" in last_line
    assert f"{tmp_path}/faulty.py:19" in last_line
    (kept,) = tracebacks(tmp_path)
    assert all("return self.deep(numbers)" in text for text in (kept, ended.stderr))


@pytest.mark.parametrize(
    ("fault", "said"), [("column", r"must return \[B\].*:17"), ("backward", ":22")]
)
def test_so_does_one_that_shows_after_the_tower_has_returned(config, fault, said):
    with pytest.raises(crossfuse.RunError, match=rf"Every run failed.*{said}\)"):
        crossfuse.compare(config, [f"model.fault={fault}"], models=["faulty:Options"], seeds=1)


def test_another_bug_is_tried_once_more(config, tmp_path, caplog):
    with pytest.raises(crossfuse.RunError, match=r"network\.py:\d+\)\. Another attempt would"):
        crossfuse.train(config, ["model.type=faulty:Options", "model.fault=shape"])
    assert caplog.text.count("Restarting from the last checkpoint") == 1
    assert ["in forward" in text for text in tracebacks(tmp_path)] == [True, True]


def test_a_study_reports_the_line_too(config, tmp_path):
    with pytest.raises(crossfuse.RunError, match=r"Every run failed.*faulty\.py:19"):
        crossfuse.compare(config, models=["faulty:Options"], seeds=1)
