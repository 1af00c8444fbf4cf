"""Seeded clicks in Criteo's shape: 13 counts, 26 skewed string ids, nulls and a planted signal."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from crossfuse.pipeline.data.features.ids import mix
from crossfuse.pipeline.metrics.mergeable import sigmoid

# The distinct values in each id column of Criteo's Kaggle set.
_CRITEO = (
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
)
MOST_IDS = 100_000
COUNTS = [f"I{n}" for n in range(1, 14)]
CARDINALITIES = {f"C{n}": min(count, MOST_IDS) for n, count in enumerate(_CRITEO, 1)}
GROUP_ROWS = 1 << 16
_HEX_PAIRS = np.array([f"{byte:02x}" for byte in range(256)], "S2")


def write_clicks(path: Path, rows: int, seed: int = 0, id_scale: int = 1) -> None:
    with pq.ParquetWriter(path, _clicks(1, [seed], 1).schema) as writer:
        for start in range(0, rows, GROUP_ROWS):
            writer.write_table(_clicks(min(GROUP_ROWS, rows - start), [seed, start], id_scale))


def _clicks(rows: int, seed: list[int], id_scale: int) -> pa.Table:
    random, columns, effects = np.random.default_rng(seed), {}, []
    for name in COUNTS:
        sizes = random.normal(size=rows)
        counts = np.exp(2 + 1.5 * sizes).astype(np.int64)
        columns[name] = pa.array(counts, mask=random.random(rows) < 0.2)
        effects.append(sizes)
    for place, (name, cardinality) in enumerate(CARDINALITIES.items()):
        # Zipf's law: an id's chance falls with its rank.
        ranks = ((cardinality * id_scale + 1) ** random.random(rows)).astype(np.uint64)
        codes = mix(ranks + np.uint64(place << 32)).astype("<u4")
        text = _HEX_PAIRS[codes.view(np.uint8)].view("S8")
        columns[name] = pa.array(text, pa.binary(), random.random(rows) < 0.05).cast(pa.string())
        effects.append((codes / 2**32 - 0.5) * 12**0.5)
    first, second, third = effects[len(COUNTS) : len(COUNTS) + 3]
    logits = 0.15 * sum(effects) + 0.5 * first * second * (1 + third) - 1.3
    return pa.table({"click": (random.random(rows) < sigmoid(logits)).astype(np.int8), **columns})
