import os
from collections import Counter

import pytest
from samples import clicks, write, write_config

from crossfuse.pipeline.cluster.preparation import prepared_on_cluster
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.data.sources import file_bytes, listing
from crossfuse.pipeline.serve.model_spec import encoder_files
from crossfuse.pipeline.train import prepare


@pytest.fixture
def opened(monkeypatch):
    """How often each file was opened, by its name."""
    counts, locate = Counter(), file_bytes.locate
    monkeypatch.setattr(
        file_bytes, "locate", lambda path: counts.update([path.rpartition("/")[2]]) or locate(path)
    )
    return counts


def prepared(config, *overrides):
    with prepared_on_cluster(settings := load_config(config, overrides)):
        data = prepare.check_data(settings)
        return data.fingerprints, data.rows, encoder_files(data.fit().encoders)


def test_a_rerun_reads_only_what_has_changed(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(prepare, "REMEMBERED_GROUPS", 1)
    for n in range(5):
        write(tmp_path / f"train/{n}", clicks(100, n))
    config = write_config(tmp_path, positive=1)
    first = prepared(config)
    opened.clear()
    assert prepared(config) == first
    # The first and the last rows show how the ids are spelled.
    assert opened.keys() == {"0", "4"}

    before = (path := tmp_path / "train/2").stat()
    write(path, clicks(100, 9))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    opened.clear()
    with prepared_on_cluster(settings := load_config(config)):
        prepare.check_data(settings)
    assert opened.keys() == {"2"}
    assert first != prepared(config) == prepared(config, f"checkpoint.path={tmp_path}/fresh")
    assert prepared(config, "data.valid_share=0.3")[1]["valid"] > 2 * first[1]["valid"]


def test_damaged_answers_are_found_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "REMEMBERED_GROUPS", 1)
    write(tmp_path / "train/0", clicks(300))
    first = prepared(config := write_config(tmp_path))
    for name in ("encoders/encoders.safetensors", "answers.json.z"):
        (path := tmp_path / "home/runs/.known-files/clicks" / name).write_bytes(
            path.read_bytes()[:-9]
        )
        assert prepared(config) == first


def test_the_encoders_do_not_depend_on_how_the_files_fall_into_tasks(tmp_path, monkeypatch):
    for n in range(7):
        write(tmp_path / f"train/{n}", clicks(100, n), row_group_size=40)
    together = prepared(config := write_config(tmp_path))
    monkeypatch.setattr(listing, "BATCH_FILES", 2)
    assert prepared(config, f"checkpoint.path={tmp_path}/fresh") == together
