import gc
import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import pytest
from samples import click_config, make_setup
from training import train

from crossfuse.pipeline.data.features import id_counts
from crossfuse.pipeline.serve import array_files
from crossfuse.pipeline.serve.model_spec import ENCODERS_FILE
from crossfuse.pipeline.storage import locations, mapped_files
from crossfuse.pipeline.storage.mapped_files import scratch_array, shared_on_host
from crossfuse.pipeline.tables import penalty

ASK = f"from {mapped_files.__name__} import *; print(bytes(shared_on_host('key', None)))"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_a_host_s_processes_share_one_copy_which_goes_with_its_writer(tmp_path):
    contents = shared_on_host("key", lambda path: path.write_bytes(b"first"))
    command, variables = [sys.executable, "-c", ASK], os.environ | {"TMPDIR": str(tmp_path)}
    assert subprocess.check_output(command, env=variables, text=True) == "b'first'\n"
    assert bytes(shared_on_host("other", lambda path: path.write_bytes(b"second"))) == b"second"
    del contents
    gc.collect()
    assert not [*tmp_path.rglob("*.mapped*")]


def test_what_a_killed_process_left_is_removed(tmp_path):
    held = shared_on_host("key", lambda path: path.write_bytes(b"first"))
    (left,) = tmp_path.rglob("*.mapped")
    os.utime(left, (0, 0))
    shared_on_host("other", lambda path: path.write_bytes(b"second"))
    assert not left.exists()
    assert bytes(held) == b"first"


def test_a_large_scratch_array_leaves_no_file(tmp_path):
    values = scratch_array(mapped_files.LARGE_BYTES // 4, np.float32)
    values[-1] = 3
    assert (values.flags.owndata, values[-1], [*tmp_path.iterdir()]) == (False, 3, [])


def map_everything(change=setattr):
    for module in (mapped_files, locations, array_files, penalty):
        change(module, "LARGE_BYTES", 100)
    change(id_counts, "SPILL_IDS", 10)
    change(penalty, "PIECE_ROWS", 64)


def in_a_worker(folder):
    tempfile.tempdir = folder
    map_everything()


def test_mapped_encoders_train_and_score_as_those_in_memory_do(tmp_path, monkeypatch):
    config = click_config(tmp_path, sites=300)
    options = "features.site={kind: id, encoding: exact}", "train.epochs=1"
    plain = train(make_setup(config, *options), 2)
    map_everything(monkeypatch.setattr)
    setup = make_setup(config, *options)
    trained = train(setup, 2, set_up=partial(in_a_worker, str(tmp_path)))
    assert (tmp_path / f"crossfuse-mapped-{os.getuid()}").is_dir()
    assert isinstance(setup.folder.spec.map(ENCODERS_FILE), memoryview)
    assert trained.scores.tolist() == plain.scores.tolist()
    assert np.sort(trained.stored_scores()) == pytest.approx(np.sort(plain.scores), abs=1e-5)
