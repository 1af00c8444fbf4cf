"""What every section of the config has in common."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def idle_keys(self) -> dict[str, str]:
        """The keys that the other keys' values leave without effect, each with the reason."""
        return {}

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        for key, reason in self.idle_keys().items():
            if key in self.model_fields_set:
                raise ValueError(f"{key} has no effect {reason}; remove it, or set it to null")
        return self

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, keys: Any) -> Any:
        """That lets an override take back a key that the file sets."""
        if not isinstance(keys, dict):
            return keys
        return {k: v for k, v in keys.items() if v is not None or k not in cls.model_fields}
