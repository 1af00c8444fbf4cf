import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import catalog_config, click_config, clicks, make_setup, write

from crossfuse.pipeline.data.features import fitters, key_index
from crossfuse.pipeline.data.features.encoders import (
    NULL_ROW,
    UNSEEN_ROW,
    BinsEncoder,
    VocabularyEncoder,
)
from crossfuse.pipeline.data.features.fitting import fit_encoders
from crossfuse.pipeline.data.features.ids import id_keys
from crossfuse.pipeline.data.features.key_index import KeyIndex
from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.model_spec import ModelSpec


@pytest.fixture
def fit(tmp_path):
    def fit(values, max_rows=10**9, **feature):
        path = write(tmp_path / "x", {"x": values, "y": [0] * len(values)}, row_group_size=100)
        split = count_split(open_dataset(path), Target("y", "1", "0"))
        return fit_encoders(split, {"x": FeatureConfig(**feature)}, max_rows).all[0]

    return fit


def encode(encoder, values, dtype=None):
    return encoder.encode(pa.array(values, dtype)).to_pylist()


def test_rare_and_unseen_ids_share_a_row_and_null_has_its_own(fit):
    encoder = fit(["a", "a", "a", "", "", "once", None, None], kind="id")
    a, empty, *others = encode(encoder, ["a", "", "once", "new", None])
    assert {a, empty} == {2, 3}
    assert others == [UNSEEN_ROW, UNSEEN_ROW, NULL_ROW]
    assert encoder.frequencies[[a, empty, UNSEEN_ROW, NULL_ROW]].tolist() == [
        3 / 8,
        2 / 8,
        1 / 8,
        2 / 8,
    ]


def test_a_full_vocabulary_keeps_the_commonest_ids_and_says_so(fit, caplog):
    encoder = fit([n for n in range(10) for _ in range(2 + n)], kind="id", size=5)
    assert [row != UNSEEN_ROW for row in encode(encoder, range(10))] == [False] * 7 + [True] * 3
    assert "features.x.size" in caplog.text


def test_hashing_fills_the_table_evenly_and_needs_no_vocabulary(fit):
    encoder = fit([1, 2, None], kind="id", encoding="hash", size=12)
    counts = np.bincount(encode(encoder, range(10_000)))
    assert counts[:2].tolist() == [0, 0]
    assert counts[2:].tolist() == pytest.approx([1000] * 10, rel=0.15)
    assert encode(encoder, [None, 5]) == encode(encoder, [None, "5"])
    assert encoder.frequencies.sum() == pytest.approx(1)


def test_lists_keep_their_items_and_an_empty_one_is_null(fit):
    encoder = fit([["a", "b"], ["a", "b", None], [], None], kind="ids")
    (a, b), *rest = encode(encoder, [["a", "b"], None, [], ["new", None, "a"]])
    assert rest == [[NULL_ROW], [NULL_ROW], [UNSEEN_ROW, NULL_ROW, a]]
    assert encoder.encode(pa.array([["a"], ["b"]])[1:]).to_pylist() == [[b]]
    assert encode(encoder, [None]) == [[NULL_ROW]]


def test_bins_hold_equal_shares_and_a_common_value_has_its_own(fit):
    spread = np.random.default_rng(0).lognormal(size=8000)
    encoder = fit([*spread, *[0.1] * 20], kind="number", bins=8)
    assert np.bincount(encode(encoder, spread))[3:].tolist() == pytest.approx([1000] * 8, abs=25)
    assert encode(encoder, [0.1, 0.1001, None, np.nan, -np.inf, 1e300]) == [2, 3, 1, 1, 3, 10]
    assert encode(encoder, [0.1], pa.float32()) == [2]


def test_scaled_numbers_are_standardised_and_limited(fit):
    standard = fit([1.0, 3.0, None, np.inf], kind="number", encoding="standard")
    assert encode(standard, [1, 3, 1e300, -np.inf]) == [-1, 1, 10, -10]
    assert np.isnan(encode(standard, [None])).all()
    log = fit([-np.e + 1, np.e - 1], kind="number", encoding="log")
    assert encode(log, [0, np.e**2 - 1]) == pytest.approx([0, 2])


@pytest.mark.parametrize("encoding", ["bins", "log", "standard"])
@pytest.mark.parametrize("value", [None, 0.1])
def test_a_column_with_one_value_or_none_still_encodes(fit, encoding, value):
    encoder = fit(pa.array([value] * 30, pa.float64()), kind="number", encoding=encoding)
    assert max(map(abs, encode(encoder, [0.1, 0.2]))) < 5


def test_more_exact_ids_than_a_table_has_rows_are_refused(fit, monkeypatch):
    monkeypatch.setattr(fitters, "MAX_TABLE_ROWS", 500)
    with pytest.raises(InputError, match="has 1,000 ids, and a table has 498 rows"):
        fit(np.arange(1000), kind="id", encoding="exact")


def test_a_row_limit_spreads_over_the_data(fit):
    encoder = fit(np.arange(1000) // 100, max_rows=200, kind="id")
    assert [n for n in range(10) if encode(encoder, [n]) != [UNSEEN_ROW]] == [2, 7]


def test_stored_encoders_equal_the_fitted_ones(tmp_path):
    job = make_setup(click_config(tmp_path))
    fitted = fit_encoders(job.train, job.config.features, 10**9)
    raw = clicks(300, seed=5).to_batches()[0]
    stored = ModelSpec.read(job.folder.spec).encoders.encode(raw)
    assert str(stored.to_pydict()) == str(fitted.encode(raw).to_pydict())


@given(st.lists(st.none() | st.text("abé", max_size=9), min_size=1, max_size=40), st.integers(0, 3))
def test_text_finds_the_same_rows_however_it_is_stored(texts, skipped):
    known = ["a", "b", "ab", "", "ééééé"]
    keys = {text: id_keys(pa.array([text, "long" * 3], pa.large_binary()))[0] for text in known}
    encoder = VocabularyEncoder("x", "id", np.empty(0), np.sort(list(keys.values())))
    rows = {text: 2 + sorted(keys.values()).index(keys[text]) for text in known} | {None: NULL_ROW}
    plain = pa.array(texts * 2, pa.string())
    coded = [plain.dictionary_encode(), plain.dictionary_encode(null_encoding="encode")]
    for stored in [plain, plain.cast(pa.string_view()), *coded]:
        expected = [rows.get(text, UNSEEN_ROW) for text in (texts * 2)[skipped:]]
        assert encoder.lookup(stored[skipped:]).tolist() == expected


@given(
    st.lists(st.floats(allow_nan=False, width=32) | st.integers(-3, 3), max_size=30),
    st.lists(st.none() | st.floats(width=32) | st.integers(-3, 3), max_size=40),
)
def test_bins_follow_their_definition(marks, numbers):
    common, edges = np.unique(np.array(marks[::2], float)), np.unique(np.array(marks[1::2], float))

    def row(number):
        if number is None or np.isnan(number):
            return NULL_ROW
        if number in common:
            return 2 + common.tolist().index(number)
        return 2 + len(common) + sum(edges <= number)

    numbers += marks
    found = BinsEncoder("x", "number", np.empty(0), common, edges).lookup(
        pa.array(numbers, "double")
    )
    assert found.tolist() == [*map(row, numbers)]


@pytest.mark.parametrize("slot_bits", [1, key_index.MOST_SLOT_BITS])
@given(*2 * [st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 9), max_size=40)])
def test_the_key_index_equals_a_search(slot_bits, known, others):
    known, asked = sorted(set(known)), (known + others) * 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(key_index, "MOST_SLOT_BITS", slot_bits)
        index = KeyIndex(np.array(known, np.uint64))
    places, is_found = index.find(np.array(asked, np.uint64))
    assert is_found.tolist() == [key in known for key in asked]
    assert places[is_found].tolist() == [known.index(key) for key in asked if key in known]


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_whole_numbers_fall_in_the_same_bins_as_floats(dtype):
    limits = np.iinfo(dtype)
    tried = [limits.min, -2, -1, 0, 3, 7, 4094, 4095, 4096, 4097, limits.max]
    values = pa.array([None, *(n for n in tried if limits.min <= n <= limits.max)] * 9, dtype)
    encoder = BinsEncoder(
        "x", "number", np.empty(0), np.array([-1.0, 3, 4095]), np.array([0.0, 5, 4097])
    )
    floats = values.cast(pa.float64(), safe=False)
    assert encoder.lookup(values).tolist() == encoder.lookup(floats).tolist()


def test_each_field_has_a_name_a_group_and_a_source(tmp_path):
    setup = make_setup(catalog_config(tmp_path, "wide_deep", rows=100))
    shape = ModelSpec.read(setup.folder.spec).shape
    texts = ["review:1-grams", "review:2-grams", "review:words"]
    assert shape.names("lookups") == ["site", "user_id", "tags", "price", *texts]
    assert (shape.names("crosses"), shape.names("numbers")) == (["site×price"], ["age", "views"])
    assert [field.name for field in shape.named if field.source == "review"] == texts
