"""What every section of the config has in common."""

from collections.abc import Container, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from crossfuse.pipeline.storage.locations import absolute

Location = Annotated[str, Field(min_length=1), AfterValidator(absolute)]
one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def refuse_idle_keys(reasons: Mapping[str, str], given: Container[str]) -> None:
    for key, reason in reasons.items():
        if key in given:
            raise ValueError(f"{key} has no effect {reason}; remove it, or set it to null")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def idle_keys(self) -> dict[str, str]:
        """The keys that the other keys' values leave without effect, each with the reason."""
        return {}

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        refuse_idle_keys(self.idle_keys(), self.model_fields_set)
        return self

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, keys: Any) -> Any:
        """A null key takes its default, so an override can undo what the file sets."""
        if not isinstance(keys, dict):
            return keys
        return {k: v for k, v in keys.items() if v is not None or k not in cls.model_fields}
