"""The config's `model`, whose keys are the fields of its type's options."""

from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from crossfuse.models.catalog import CATALOG, own_options, own_package
from crossfuse.models.dcn import DCNOptions
from crossfuse.models.options import ModelOptions, effective_keys
from crossfuse.pipeline.config.section import refuse_idle_keys
from crossfuse.pipeline.errors import did_you_mean


def model_options_class(model_type: object) -> type[ModelOptions]:
    if isinstance(model_type, str) and own_package(model_type):
        return own_options(model_type)
    if not isinstance(model_type, str) or model_type not in CATALOG:
        hint = did_you_mean(str(model_type), CATALOG)
        raise ValueError(f"type must be one of {', '.join(CATALOG)}, not {model_type!r}.{hint}")
    return CATALOG[model_type]


def _parse_model(value: Any) -> ModelOptions:
    if isinstance(value, ModelOptions):
        return value
    if not isinstance(value, dict):
        raise ValueError("this is a section of keys; set model.type to choose a model")
    value = {key: option for key, option in value.items() if option is not None}
    options = model_options_class(value.get("type", DCNOptions.type))
    parsed = TypeAdapter(options).validate_python(value)
    refuse_idle_keys(parsed.idle_keys(), value)
    return parsed


ModelConfig = Annotated[
    ModelOptions,
    PlainValidator(_parse_model),
    PlainSerializer(effective_keys),
]
