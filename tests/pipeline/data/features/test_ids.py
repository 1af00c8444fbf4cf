from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossfuse.pipeline.data.features.ids import distinct_ids, id_keys
from crossfuse.pipeline.errors import InputError


def keys(values):
    ids, places = distinct_ids("x", values)
    found = zip(id_keys(ids).tolist(), ids.to_pylist(), strict=True)
    by_id = [None if text is None else key for key, text in found]
    return [by_id[place] for place in places]


def plain_key(text):
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    words = [int.from_bytes(text[n : n + 8], "little") for n in range(0, len(text) or 1, 8)]
    total = sum(mix((word + n * 0x9E3779B97F4A7C15) % 2**64) for n, word in enumerate(words, 1))
    return mix((total + len(text)) % 2**64)


@given(st.lists(st.binary(max_size=40)), st.integers(0, 3))
def test_the_vectorised_hash_equals_its_definition(ids, offset):
    sliced = pa.array(ids, pa.large_binary())[offset:]
    assert id_keys(sliced).tolist() == [plain_key(text) for text in ids[offset:]]


def test_keys_never_change():
    assert keys(pa.array(["", "42", "a rather long id, über 8 bytes"])) == [
        5197578548964807871,
        623732529800955391,
        2886057199312354431,
    ]


@pytest.mark.parametrize(
    "values",
    [
        *(
            pa.array([42, None, -7, 0], dtype)
            for dtype in (pa.int8(), pa.int32(), pa.int64(), pa.float32(), pa.float64())
        ),
        pa.array([42.0, np.nan, -7.0, -0.0]),
        pa.array([Decimal("42.00"), None, Decimal("-7.00"), Decimal("0.00")]),
        *(
            pa.array(["42", None, "-7", "0"], dtype)
            for dtype in (pa.large_string(), pa.string_view(), pa.binary())
        ),
        pa.array(["42", None, "-7", "0"]).dictionary_encode(),
    ],
    ids=lambda values: str(values.type),
)
def test_an_id_has_one_key_however_it_is_stored(values):
    assert keys(values) == [plain_key(b"42"), None, plain_key(b"-7"), plain_key(b"0")]


def test_all_64_bits_and_leading_zeros_count():
    assert keys(pa.array([2**64 - 1], pa.uint64())) == keys(pa.array([str(2**64 - 1)]))
    assert len(set(keys(pa.array([2**62, 2**62 + 1])))) == 2
    assert len(set(keys(pa.array(["7", "07", "7\0"])))) == 3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pa.array([2.0**53]), "rounded"),
        (pa.array([2.0**24], pa.float32()), "rounded"),
        (pa.array([1.5]), "holds 1.5"),
        (pa.array([Decimal("1.5")]), "fractions"),
    ],
)
def test_numbers_that_are_no_exact_id_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        keys(values)
