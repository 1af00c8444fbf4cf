"""A table is stored as rectangles that say where they belong, so any plan can read it back."""

from typing import NamedTuple

WEIGHTS = "weights"
ROW_SCALES, COLUMN_SCALES = "row_scales", "column_scales"
TOWERS_FILE = "towers.safetensors"
TABLE_FILES = "tables-"


class Block(NamedTuple):
    """Identifies a rectangle of a table's weights or optimizer `state`, by its top left corner."""

    state: str
    table: int
    first_row: int
    first_column: int

    @property
    def key(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def from_key(cls, key: str) -> "Block":
        state, *numbers = key.split(".")
        return cls(state, *map(int, numbers))


def stored_width(width: int) -> int:
    """Rounds a width up to the multiple of 4 that FBGEMM needs. The padding is never used."""
    return -(-width // 4) * 4
