"""Tells what a column of strings holds, when it isn't ids: times, delimited lists or prose."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.features.lists import split_lists
from crossfuse.pipeline.data.features.times import as_timestamps
from crossfuse.pipeline.errors import InputError

SEPARATORS = "|,; "
EXAMINED = 5000
LEAST_DISTINCT, LEAST_WORDS, LONGEST_ITEM = 20, 4, 40


def are_times(texts: pa.Array) -> bool:
    if pc.all(pc.match_substring_regex(texts, r"^(\d{4}-\d\d-\d\d|$)")).as_py():
        with suppress(InputError):
            return bool(as_timestamps("", texts).null_count < len(texts))
    return False


def list_separator(distinct: pa.Array) -> str | None:
    """The separator, if the texts look like lists: of several lengths, with repeated items."""
    distinct = distinct[:EXAMINED]
    for separator in SEPARATORS:
        if pc.mean(pc.match_substring(distinct, separator)).as_py() < 0.3:
            continue
        lists = split_lists("", distinct, separator)
        items, is_space = lists.flatten(), separator == " "
        # Words are no items, unless each has a digit in it.
        if is_space and not pc.all(pc.match_substring_regex(items, r"\d")).as_py():
            continue
        uses = len(items) / max(len(items.unique()), 1)
        is_numbered = pc.all(pc.match_substring_regex(items, r"^\w*\d$")).as_py()
        is_short = (pc.mean(pc.binary_length(items)).as_py() or 0) <= LONGEST_ITEM
        if is_short and (uses >= 2 or is_numbered) and len(lists.value_lengths().unique()) > 1:
            return separator
    return None


def is_prose(distinct: pa.Array, rows: int) -> bool:
    """Whether most texts differ and have several words. Two CJK letters count as one word."""
    if len(distinct) < max(LEAST_DISTINCT, rows / 5):
        return False
    try:
        texts = distinct[:EXAMINED].cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    unspaced = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{2}"
    words = pc.count_substring_regex(texts, rf"{unspaced}|\pL[\pL\pP]*(\s|$)")
    return bool(pc.mean(words).as_py() >= LEAST_WORDS)
