"""What the model looks up, given the config's features and its model."""

from collections.abc import Mapping

from crossfuse.models.options import ModelOptions, SequenceOptions
from crossfuse.pipeline.data.features.derived import Derived
from crossfuse.pipeline.data.features.kinds import FeatureConfig, Sharding
from crossfuse.pipeline.errors import InputError, did_you_mean

CROSS = FeatureConfig.model_validate({"kind": "id", "size": 1 << 22})


def input_fields(
    features: Mapping[str, FeatureConfig], model: ModelOptions, sharding: Sharding
) -> tuple[dict[str, FeatureConfig], tuple[Derived, ...]]:
    """Each field's encoding, and how to make the fields that aren't raw. Sequences are last."""
    fields: dict[str, FeatureConfig] = {}
    derived: list[Derived] = []

    def add(made: Derived, feature: FeatureConfig) -> None:
        if made.column in features:
            raise InputError(f"The model needs the name {made.column!r}. Rename that column.")
        fields[made.column] = feature
        derived.append(made)

    texts = {c: f for c, f in features.items() if f.kind == "text"}
    for column, feature in features.items():
        if feature.kind == "time":
            for form in ("hour", "weekday"):
                add(Derived(f"{column}:{form}", form, {column: "time"}), _of_time(feature))
        elif feature.length:
            for place in range(feature.length):
                add(Derived(f"{column}:{place}", "element", {column: "vector"}, place), feature)
        elif feature.separator:
            made = Derived(f"{column}:items", "items", {column: "id"}, separator=feature.separator)
            add(made, feature)
        elif column not in texts:
            fields[column] = feature
        elif not isinstance(model, SequenceOptions):
            for size in range(1, feature.ngrams + 1):
                made = Derived(f"{column}:{size}-grams", "characters", {column: "text"}, size)
                add(made, feature)
            add(Derived(f"{column}:words", "words", {column: "text"}), feature)
    for cross in getattr(model, "crosses", ()):
        for column in cross:
            if column not in features or features[column].kind not in ("id", "number"):
                hint = "" if column in features else did_you_mean(column, features)
                raise InputError(
                    f"model.crosses: {column!r} is no feature of kind id or number.{hint}"
                )
        add(Derived("×".join(cross), "cross", {c: features[c].kind for c in cross}), CROSS)
    if isinstance(model, SequenceOptions):
        if not texts:
            raise InputError(
                f"{model.type} reads text, and no feature is of that kind. Run `init --text COL`, "
                "or add features.COL=text."
            )
        for column, feature in texts.items():
            if (feature.sharding or sharding) == "data_parallel":
                raise InputError(
                    f"{model.type} can't copy its table. Set features.{column}.sharding=auto."
                )
            add(Derived(f"{column}:tokens", "tokens", {column: "text"}, model.max_tokens), feature)
    return fields, tuple(derived)


def _of_time(feature: FeatureConfig) -> FeatureConfig:
    return feature.model_copy(update={"size": 32, "min_count": 1})
