"""An entry of the config's `features`. docs/config.md explains each key."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from crossfuse.pipeline.config_section import Section

MAX_TABLE_ROWS = (1 << 31) - 1
Sharding = Literal["auto", "table_wise", "row_wise", "column_wise", "data_parallel"]
ENCODINGS = {
    "id": ("vocabulary", "exact", "hash"),
    "ids": ("vocabulary", "exact", "hash"),
    "text": ("vocabulary", "hash"),
    "number": ("bins", "log", "standard"),
}
_TABLE_KEYS = {"sharding", "gpu_cache"}
ENCODING_KEYS = {
    "vocabulary": {"size", "min_count", *_TABLE_KEYS},
    "exact": {"min_count", *_TABLE_KEYS},
    "hash": {"size", *_TABLE_KEYS},
    "bins": {"bins", *_TABLE_KEYS},
}


class FeatureConfig(Section):
    kind: Literal["id", "ids", "number", "text"]
    encoding: Literal["vocabulary", "exact", "hash", "bins", "log", "standard"] = "vocabulary"
    size: int = Field(1 << 20, ge=3, le=MAX_TABLE_ROWS)
    min_count: PositiveInt = 2
    bins: int = Field(32, ge=2, le=4096)
    ngrams: int = Field(3, ge=1, le=6)
    table: str | None = None
    sharding: Sharding | None = None
    gpu_cache: float | None = Field(None, gt=0, lt=1)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        value = {"kind": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        if value.get("kind") == "number":
            return {**value, "encoding": value.get("encoding") or "bins"}
        if value.get("encoding") == "exact" and value.get("min_count") is None:
            return {**value, "min_count": 1}
        return value

    @model_validator(mode="after")
    def _encoding_fits_kind(self) -> Self:
        if self.encoding not in ENCODINGS[self.kind]:
            choices = ", ".join(ENCODINGS[self.kind])
            raise ValueError(f"the encoding of kind {self.kind} must be one of {choices}")
        return self

    @property
    def field_kind(self) -> Literal["id", "ids", "number"]:
        """A text reaches the encoders as lists of ids."""
        return "ids" if self.kind == "text" else self.kind

    def idle_keys(self) -> dict[str, str]:
        options = {"size", "min_count", "bins", *_TABLE_KEYS}
        foreign = {"text": ["table"], "number": ["table", "ngrams"]}.get(self.kind, ["ngrams"])
        idle = dict.fromkeys(foreign, f"with kind {self.kind}")
        if self.table is not None and "table" not in idle:
            return idle | dict.fromkeys(
                sorted({"encoding", *options}), f"in the table of {self.table!r}"
            )
        unused = options - ENCODING_KEYS.get(self.encoding, set())
        return idle | dict.fromkeys(sorted(unused), f"with encoding {self.encoding}")
