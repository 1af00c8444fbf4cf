"""A table is stored as rectangles that say where they belong, so any plan can read it back."""

from typing import NamedTuple

WEIGHTS = "weights"
ROW_SCALES, COLUMN_SCALES = "row_scales", "column_scales"
TOWERS_FILE = "towers.safetensors"
TABLE_FILES = "tables-"


class Block(NamedTuple):
    """The top left corner of a rectangle of a table's weights, or of one optimizer `state`."""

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
    """A fused kernel's width must be a multiple of 4. The extra columns are never used."""
    return -(-width // 4) * 4
