import tempfile
import threading
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import write

from crossfuse.pipeline.data.features.encoders import Encoders, HashEncoder, ScaledEncoder
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.loader import cache
from crossfuse.pipeline.data.loader.holdout import RowRange
from crossfuse.pipeline.data.loader.reader import Reader
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.data.sources import chunk_size, parquet_file
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.errors import InputError

ENCODERS = Encoders.of([ScaledEncoder("n", log=False, mean=0, std=1)])


def numbered(folder, file_rows, group_rows, labels=None, holdout=None):
    """Each row's weight is its number, so a batch shows which rows it holds."""
    numbers = np.arange(sum(file_rows))
    labels = numbers % 2 if labels is None else labels
    for place, rows in enumerate(np.split(numbers, np.cumsum(file_rows)[:-1])):
        write(folder / f"{place:03}", {"n": rows, "y": labels[rows]}, row_group_size=group_rows)
    return count_split(open_dataset(folder), Target("y", "1", "0", weight="n"), holdout)


def global_batches(reader, workers, epoch=0, first_step=0):
    readers = [replace(reader, rank=rank, workers=workers) for rank in range(workers)]
    steps = []
    for batches in zip(*(r.batches(epoch, first_step) for r in readers), strict=True):
        assert {batch.lengths.shape[1] for batch in batches} == {max(b.rows for b in batches)}
        steps.append(sorted(int(n) for batch in batches for n in batch.weights))
    return steps


@settings(max_examples=60)
@given(
    file_rows=st.lists(st.sampled_from([0, 1, 2, 17, 150]), min_size=1, max_size=5).filter(any),
    group_rows=st.sampled_from([3, 40, 1000]),
    batch_size=st.sampled_from([3, 16, 50, 149, 1000]),
    lanes=st.sampled_from([1, 3, 16]),
    shuffle_rows=st.sampled_from([0, 1, 40, 10_000]),
    workers=st.sampled_from([2, 3, 4, 7]),
    sorted_labels=st.booleans(),
    resume_at=st.floats(0, 1),
    threads=st.sampled_from([1, 3]),
    is_cached=st.booleans(),
)
def test_every_row_once_in_batches_that_no_worker_count_or_resume_changes(
    file_rows,
    group_rows,
    batch_size,
    lanes,
    shuffle_rows,
    workers,
    sorted_labels,
    resume_at,
    threads,
    is_cached,
):
    total = sum(file_rows)
    labels = (np.arange(total) > total // 3).astype(int) if sorted_labels else None
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunk_size, "LONG_CHUNK_ROWS", 32)
        split = numbered(Path(folder), file_rows, group_rows, labels)
        reader = Reader(split, ENCODERS, batch_size, lanes, shuffle_rows, seed=7)
        steps = global_batches(reader, 1)
        assert sorted(n for step in steps for n in step) == list(range(total))
        assert all(len(step) == batch_size for step in steps[:-1])
        assert global_batches(reader, workers) == steps
        reader = replace(reader, threads=threads, cache=f"{folder}/.cache" if is_cached else None)
        step = int(resume_at * len(steps))
        assert global_batches(reader, workers + 1, first_step=step) == steps[step:]


def test_training_and_held_out_rows_make_up_the_data(tmp_path):
    train = numbered(tmp_path, [700, 0, 1, 300], 250, holdout=RowRange(None, low=0.2))
    valid = count_split(open_dataset(tmp_path), train.target, RowRange(None, high=0.2))
    readers = [Reader(split, ENCODERS, 64, 16, 100) for split in (train, valid)]
    rows = [n for reader in readers for step in global_batches(reader, 3) for n in step]
    assert sorted(rows) == list(range(1001))


def test_the_seed_and_the_epoch_choose_the_order(tmp_path):
    reader = Reader(numbered(tmp_path, [2000], 20), ENCODERS, 100, 4, 200)
    first = global_batches(reader, 1)
    assert global_batches(reader, 1) == first
    for other in (global_batches(reader, 1, epoch=1), global_batches(replace(reader, seed=1), 1)):
        assert len(set(first[0]) & set(other[0])) < 50


@pytest.mark.parametrize("group_rows", [2000, 100_000])
@pytest.mark.parametrize("rate", [0.01, 0.3])
def test_rows_sorted_by_label_and_time_are_mixed_with_a_small_buffer(tmp_path, group_rows, rate):
    labels = (np.arange(100_000) >= 100_000 * (1 - rate)).astype(int)
    reader = Reader(numbered(tmp_path, [100_000], group_rows, labels), ENCODERS, 1000, 16, 2000)
    for step in global_batches(reader, 2):
        assert labels[step].mean() == pytest.approx(rate, abs=0.002)
        assert np.mean(step) == pytest.approx(50_000, abs=4000)


@pytest.mark.parametrize(("workers", "most"), [(2, 0.52), (3, 0.40), (8, 0.14)])
def test_a_worker_decodes_about_its_share(tmp_path, monkeypatch, workers, most):
    split = numbered(tmp_path, [10_000, 10_007], 100)
    read, opened = parquet_file.DataFile.read, []
    monkeypatch.setattr(
        parquet_file.DataFile, "read", lambda *call: opened.append(call) or read(*call)
    )
    for rank in range(workers):
        opened.clear()
        batches = Reader(split, ENCODERS, 250, 16, 1000, 0, rank, workers).batches()
        assert sum(batch.rows for batch in batches) == pytest.approx(20_007 / workers, rel=0.05)
        assert 0 < len(opened) <= most * 201 + 16 / workers


def test_leaving_early_stops_the_prefetch_thread(tmp_path):
    batches = Reader(numbered(tmp_path, [1000], 100), ENCODERS, 10, 2, threads=2).batches()
    next(batches)
    batches.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("reader")]


@pytest.mark.parametrize("dtype", [pa.string(), pa.large_binary(), pa.string_view()])
@pytest.mark.parametrize("page_bytes", [64, 1 << 20], ids=["overflowed", "whole"])
def test_a_file_s_dictionaries_give_the_rows_of_its_text(tmp_path, dtype, page_bytes):
    texts = pa.array([f"id{n % 37}" if n % 5 else None for n in range(3000)]).cast(dtype)
    columns = {"a.b": texts, "y": ["no", "yes"] * 1500}
    path = write(
        tmp_path / "x",
        columns,
        row_group_size=1100,
        dictionary_pagesize_limit=page_bytes,
        write_batch_size=8,
    )
    encoder = HashEncoder("a.b", "id", np.empty(0), 1000)
    split = count_split(open_dataset(path), Target("y", "yes", "no"))
    (batch,) = Reader(split, Encoders.of([encoder]), 3000, lanes=1).batches()
    assert batch.ids.tolist() == encoder.lookup(texts).tolist()
    assert batch.labels[:, 0].tolist() == [0, 1] * 1500


@pytest.mark.parametrize(("room", "is_held"), [(12 * 300, True), (12 * 299, False)])
def test_rows_that_fit_in_memory_are_read_once(tmp_path, monkeypatch, room, is_held):
    monkeypatch.setattr(cache, "MEMORY_BYTES", room)
    plain = Reader(numbered(tmp_path, [100, 200], 40), ENCODERS, 16, 3, 50, threads=3)

    def epoch(reader, *place):
        return [batch.weights.tolist() for batch in reader.batches(*place)]

    expected, reader = epoch(plain, 2), replace(plain, is_reread=True)
    assert [epoch(reader, 0, 7), epoch(reader, 1)] == [epoch(plain, 0, 7), epoch(plain, 1)]
    (tmp_path / "001").unlink()
    with nullcontext() if is_held else pytest.raises(InputError, match="can't be opened"):
        assert epoch(reader, 2) == expected
