"""What the model looks up, given the config's features and its model."""

from collections.abc import Mapping
from dataclasses import replace

from crossfuse.models.options import ModelOptions, SequenceOptions
from crossfuse.pipeline.data.features.derived import Derived
from crossfuse.pipeline.data.features.kinds import FeatureConfig, Sharding
from crossfuse.pipeline.data.features.roles import Role
from crossfuse.pipeline.errors import InputError, did_you_mean

CROSS = FeatureConfig.model_validate({"kind": "id", "size": 1 << 22})
MATCH = FeatureConfig.model_validate("number")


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
    # Without embeddings there is nothing to attend to, and a sequence is an averaged list.
    attends = model.has_embeddings
    histories = {c: f for c, f in features.items() if f.kind == "sequence"}
    histories = {column: _in_shared_table(f, features) for column, f in histories.items()}
    for column, feature in features.items():
        if column in histories:
            items = 1 if attends else feature.length or 1
            add(Derived(f"{column}:latest", "latest", {column: "ids"}, items), histories[column])
        elif feature.kind == "time":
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
        if feature.target:
            for match in ("matches", "recency"):
                sources: dict[str, Role] = {column: "ids", feature.target: "id"}
                add(Derived(f"{column}:{match}", match, sources), MATCH)
    for cross in getattr(model, "crosses", ()):
        for column in cross:
            if column not in features or features[column].kind not in ("id", "number"):
                hint = "" if column in features else did_you_mean(column, features)
                raise InputError(
                    f"model.crosses: {column!r} is no feature of kind id or number.{hint}"
                )
        add(Derived("×".join(cross), "cross", {c: features[c].kind for c in cross}), CROSS)
    if attends:
        _check_histories(histories, features, model, sharding)
        for column, feature in histories.items():
            size, target = feature.length or 1, feature.target or ""
            made = Derived(f"{column}:sequence", "sequence", {column: "ids"}, size, target=target)
            add(replace(made, has_transformer=feature.transformer), feature)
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


def _in_shared_table(
    feature: FeatureConfig, features: Mapping[str, FeatureConfig]
) -> FeatureConfig:
    """A sequence's table is its target's, unless it names another."""
    target = feature.target or ""
    return feature.model_copy(update={"table": feature.table or features[target].table or target})


def _check_histories(
    histories: Mapping[str, FeatureConfig],
    features: Mapping[str, FeatureConfig],
    model: ModelOptions,
    sharding: Sharding,
) -> None:
    owners = {feature.table or "" for feature in histories.values()}
    for owner in owners:
        if (features[owner].sharding or sharding) == "data_parallel":
            raise InputError(
                f"A sequence's table can't be copied. Set features.{owner}.sharding=auto."
            )
    owners |= {features[f.target].table or f.target for f in histories.values() if f.target}
    if len(owners) > 1 and getattr(model, "field_widths", None) == "paper":
        raise InputError("With field_widths paper, all sequences and targets need the same table.")


def _of_time(feature: FeatureConfig) -> FeatureConfig:
    return feature.model_copy(update={"size": 32, "min_count": 1})
