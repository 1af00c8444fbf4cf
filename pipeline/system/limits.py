"""The largest inputs that are accepted. docs/limits.md states each."""

COLUMNS = 10_000
CELL_BYTES = 1 << 20
LINE_BYTES = 16 << 20
LIST_ITEMS = 100_000
VECTOR_LENGTH = 4096
NESTING = 32
CONFIG_BYTES, CONFIG_VALUES = 2 << 20, 200_000
REQUEST_ROWS = 100_000
