import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossfuse.pipeline.data.features.derived import Derived, with_derived
from crossfuse.pipeline.data.features.text import Texts
from crossfuse.pipeline.errors import InputError


def cut(*texts, dtype=None):
    return Texts("t", pa.array(texts, dtype or pa.string()))


def keys_of(*words):
    return [cut(word).tokens(9).to_pylist()[0][0] for word in words]


def test_words_in_spaced_and_unspaced_scripts():
    (tokens,) = cut("  Don't\tGO2 酒店很好!😀 café").tokens(99).to_pylist()
    assert tokens == keys_of("don", "'", "t", "go2", "酒", "店", "很", "好", "!", "😀", "café")
    assert len(set(tokens)) == len(tokens)
    assert cut("a b a c").tokens(3).to_pylist() == [keys_of(*"aba")]
    assert cut("a b a", "a").words().to_pylist() == [keys_of(*"ab"), keys_of("a")]


def test_the_keys_never_change():
    assert [key.hex() for key in keys_of("spam", "好")] == ["5d23045ecc21fc58", "e532aae373c076b6"]
    assert cut("ab").characters(2).to_pylist()[0][0].hex() == "6b6f5e339c4fb6ee"


@given(st.lists(st.none() | st.text("ab 好é\n😀", max_size=8), max_size=5), st.integers(1, 4))
def test_each_text_has_its_own_distinct_n_grams_whatever_stands_beside_it(texts, size):
    together = cut(*texts)
    for text, grams, words in zip(texts, together.characters(size), together.words(), strict=True):
        plain = " ".join(unicodedata.normalize("NFKD", text or "").split())
        assert len(grams) == len({plain[n : n + size] for n in range(len(plain) - size + 1)})
        assert (grams, words) == (cut(text).characters(size)[0], cut(text).words()[0])


@pytest.mark.parametrize(
    "dtype",
    [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int8(), pa.string())],
)
def test_one_text_however_it_is_spelt_or_stored(dtype):
    other = cut(None, "\uff23AFE\u0301\u00a0\r\n 1", dtype=dtype).characters(2)
    assert other == cut("", "café 1").characters(2)


def test_bytes_that_are_no_text_are_refused():
    with pytest.raises(InputError, match="'t' is not UTF-8"):
        cut(b"\xff", dtype=pa.binary())


def test_a_cross_tells_combinations_apart_in_any_stored_type():
    def crossed(first, second):
        cross = Derived("x", "cross", {"a": "id", "b": "number"})
        return with_derived({"a": pa.array(first), "b": pa.array(second)}, [cross])["x"].to_pylist()

    keys = crossed([1, 1, 2, None, 1, 1], [40, 41, 40, 40, None, 80])
    assert keys[0] == keys[1] and len(set(keys)) == 5
    assert crossed(["1"], [40.0]) == keys[:1]
