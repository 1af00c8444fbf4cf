"""Tells a command's config from its overrides."""

from collections.abc import Sequence
from pathlib import Path


def split_overrides(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """The config comes first, and may be left out when a run is resumed."""
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        return words[0], words[1:]
    return None, words
