import pyarrow as pa
import pytest

from crossfuse.pipeline.data.features.lists import latest_items, matches

LISTS = pa.array([["1", "2", "1", "3"], ["2", None], None, ["1", None]])


@pytest.mark.parametrize(
    "items", [pa.array([*"111", None]).dictionary_encode(), pa.array([1.0, 1, 1, float("nan")])]
)
def test_a_candidate_is_found_in_its_history_whatever_its_type(items):
    found = {name: own.to_pylist() for name, own in matches("l", LISTS, "i", items).items()}
    assert found == {"matches": [2, 0, 0, None], "recency": [1, None, None, None]}


def test_the_latest_items_come_first():
    assert latest_items(LISTS, 3).to_pylist() == [["3", "1", "2"], [None, "2"], [], [None, "1"]]
