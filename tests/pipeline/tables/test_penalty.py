import numpy as np
import pyarrow as pa
import pytest
import torch

from crossfuse.pipeline.data.features.encoded_rows import EncodedRows
from crossfuse.pipeline.data.features.encoders import Encoders, VocabularyEncoder
from crossfuse.pipeline.data.loader.batch import make_batch
from crossfuse.pipeline.tables.penalty import TablePenalty


@pytest.mark.parametrize("lists", [[[1], [2]], [[0, 1], [2]]], ids=["single ids", "a list"])
def test_each_lookup_pays_its_share_of_its_row_s_penalty(lists):
    frequencies = np.array([[0.1, 0.2, 0.3], [0.05, 0.4, 0.9]], np.float32)
    encoders = Encoders.of([VocabularyEncoder(str(f), "ids", f, np.zeros(1)) for f in frequencies])
    columns = {"0": pa.array([2, 0], pa.int32()), "1": pa.array(lists, pa.large_list(pa.int32()))}
    batch = make_batch(EncodedRows.of(pa.record_batch(columns)), encoders.shape, padded_rows=3)
    shares = 0.5 * (1 - np.exp(-10 * frequencies)) / (10 * frequencies)
    expected = [
        [shares[0, row], shares[1, rows].mean()] for row, rows in zip([2, 0], lists, strict=True)
    ]
    decays = TablePenalty(encoders, 10, None, 0.5, torch.device("cpu")).decays(batch)
    assert decays.numpy() == pytest.approx(np.array(expected))
