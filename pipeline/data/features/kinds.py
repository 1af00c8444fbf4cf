"""The kinds of feature, and an entry of the config's `features`. docs/config.md has each key.

A kind has a line in `KINDS`, its accepted types in roles.py, and its fields in fields.py.
"""

from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from crossfuse.pipeline.config.section import Location, Section
from crossfuse.pipeline.system import limits

MAX_TABLE_ROWS = (1 << 31) - 1
Sharding = Literal["auto", "table_wise", "row_wise", "column_wise", "data_parallel"]
FeatureKind = Literal["id", "ids", "number", "text", "vector", "time", "sequence"]
FieldKind = Literal["id", "ids", "number"]
Encoding = Literal["vocabulary", "exact", "hash", "piecewise", "bins", "log", "standard"]
SEQUENCE_LENGTH = 50
# A number that this many sampled rows share, or groups, gets a table row of its own.
COMMON_VALUE_COUNT = 20


class KindRules(NamedTuple):
    """What its column becomes for the encoders, its encodings (default first), and its own keys."""

    field_kind: FieldKind
    encodings: tuple[str, ...]
    keys: tuple[str, ...] = ()


KINDS = {
    "id": KindRules("id", ("vocabulary", "exact", "hash"), ("table", "pretrained")),
    "ids": KindRules(
        "ids", ("vocabulary", "exact", "hash"), ("table", "pretrained", "separator", "target")
    ),
    "sequence": KindRules("ids", ("vocabulary",), ("table", "target", "length", "transformer")),
    "text": KindRules("ids", ("vocabulary", "hash"), ("ngrams",)),
    "number": KindRules("number", ("piecewise", "bins", "log", "standard")),
    "vector": KindRules("number", ("standard",), ("length",)),
    "time": KindRules("id", ("vocabulary",)),
}
_TABLE_KEYS = {"sharding", "gpu_cache"}
ENCODING_KEYS = {
    "vocabulary": {"size", "min_count", *_TABLE_KEYS},
    "exact": {"min_count", *_TABLE_KEYS},
    "hash": {"size", *_TABLE_KEYS},
    "bins": {"bins", *_TABLE_KEYS},
    "piecewise": {"bins", "min_count", *_TABLE_KEYS},
}


class FeatureConfig(Section):
    kind: FeatureKind
    encoding: Encoding = "vocabulary"
    size: int = Field(1 << 20, ge=3, le=MAX_TABLE_ROWS)
    min_count: PositiveInt = 2
    bins: int = Field(32, ge=2, le=4096)
    ngrams: int = Field(3, ge=1, le=6)
    separator: str | None = Field(None, min_length=1)
    length: int | None = Field(None, ge=1, le=limits.VECTOR_LENGTH)
    table: str | None = None
    target: str | None = None
    transformer: bool = False
    pretrained: Location | None = None
    sharding: Sharding | None = None
    gpu_cache: float | None = Field(None, gt=0, lt=1)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        value = {"kind": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        if value.get("kind") in ("number", "vector"):
            value = {
                **value,
                "encoding": value.get("encoding") or KINDS[value["kind"]].encodings[0],
            }
        if value.get("kind") == "sequence":
            return {**value, "length": value.get("length") or SEQUENCE_LENGTH}
        usual = {"exact": 1, "piecewise": COMMON_VALUE_COUNT}.get(str(value.get("encoding")))
        if usual and value.get("min_count") is None:
            return {**value, "min_count": usual}
        return value

    @model_validator(mode="after")
    def _encoding_fits_kind(self) -> Self:
        if self.encoding not in (encodings := KINDS[self.kind].encodings):
            choices = ", ".join(encodings)
            raise ValueError(f"the encoding of kind {self.kind} must be one of {choices}")
        if self.kind == "vector" and self.length is None:
            raise ValueError("a vector needs its length, as in {kind: vector, length: 16}")
        if self.kind == "sequence" and self.target is None:
            raise ValueError("a sequence needs its candidate's column, as in target: item")
        return self

    @property
    def role(self) -> FeatureKind:
        """The types that its raw column may have. A delimited list is stored as one id is."""
        return "id" if self.separator else "ids" if self.kind == "sequence" else self.kind

    @property
    def field_kind(self) -> FieldKind:
        """What its column has become when it reaches the encoders."""
        return KINDS[self.kind].field_kind

    def idle_keys(self) -> dict[str, str]:
        options = {"size", "min_count", "bins", *_TABLE_KEYS}
        foreign = {key for rules in KINDS.values() for key in rules.keys} - {*KINDS[self.kind].keys}
        foreign |= {"size", "min_count"} if self.kind == "time" else set()
        idle = dict.fromkeys(sorted(foreign), f"with kind {self.kind}")
        if self.separator and self.kind == "ids":
            idle |= dict.fromkeys(["table", "target"], "with a separator")
        if (self.table is not None and "table" not in idle) or self.kind == "sequence":
            reason = f"in the table of {self.table or self.target!r}"
            return idle | dict.fromkeys(sorted({"encoding", "pretrained", *options}), reason)
        unused = options - ENCODING_KEYS.get(self.encoding, set())
        return idle | dict.fromkeys(sorted(unused), f"with encoding {self.encoding}")
