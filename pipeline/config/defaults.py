"""Defaults that depend on other keys, above all on `defaults`: 1 keeps the first release's values.

Stored runs and models that lack that key mean 1.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from crossfuse.models.catalog import CATALOG
from crossfuse.models.options import DeepOptions, ModelOptions

LATEST = 2
# Keys whose default has changed, or that are new, with the value that trains as defaults 1 did.
FIRST_TRAIN = {"validations_per_epoch": 1, "averaging": 0.0}
FIRST_NIGHTS: dict[str, dict[str, float]] = {
    "gate": {"max_days": 1},
    "nightly": {"table_rate_factor": 0.25},
}
FIRST_NUMBER_ENCODING = "bins"
# For the catalog's models that take these keys' defaults from `DeepOptions`.
LATEST_DEEP = {"hidden_layers": (256, 128, 64), "dropout": 0.2, "linear_gain": 4}
# Keys that the first release lacked, with the value that leaves them without effect.
ADDED_KEYS = FIRST_TRAIN | {"loss_weight": 1.0, "transformer": False, "linear_gain": 1}
ADDED_KEYS |= {"learn_valid": False, "min_groups": 100, "max_days": 1, "margin": 0.002}
_ADDED_AS_NULL = (
    *("table_l2_rows", "start_from", "group", "loss", "given", "target", "pretrained", "filter"),
    *("train_days", "valid_days", "test_days", "half_life_days"),
)
# A trained table would lose what it knows under a new one's rate and penalty.
FINE_TUNING_FACTORS = {"table_learning_rate": 0.25, "table_l2": 0.1}


def train_defaults(
    given: Collection[str], usual: Mapping[str, Any], model: ModelOptions, version: int | None
) -> dict[str, Any]:
    """The defaults of `train` that differ from the `usual` ones, beside the `given` keys."""
    defaults: dict[str, Any] = (FIRST_TRAIN if version == 1 else {}) | model.training_defaults()
    if "start_from" in given:
        for key, factor in FINE_TUNING_FACTORS.items():
            defaults[key] = factor * defaults.get(key, usual[key])
    if "epochs" in given:
        defaults.pop("validations_per_epoch", None)
    elif "patience" in given:
        # Those who set it alone mean epochs.
        defaults["validations_per_epoch"] = 1
    return defaults


def with_model_defaults(
    model: ModelOptions, given: Collection[str], version: int | None
) -> ModelOptions:
    if not isinstance(model, DeepOptions):
        return model
    changes: dict[str, Any] = {}
    if version == 1:
        changes = {"batch_norm": True} if model.has_default_norm else {}
    elif model.type in CATALOG:
        inherited = {field.name for field in set(fields(model)) & set(fields(DeepOptions))}
        changes = {key: LATEST_DEEP[key] for key in LATEST_DEEP.keys() & inherited - {*given}}
    # A given key may suit only the earlier layers, as 128 heads do.
    with suppress(ValueError):
        return replace(model, **{k: v for k, v in changes.items() if k not in model.idle_keys()})
    return model


def with_first_encoding(feature: Any) -> Any:
    """An entry of `features`, with the first release's encoding if it is a number without one."""
    entry = {"kind": feature} if isinstance(feature, str) else feature
    if isinstance(entry, dict) and entry.get("kind") == "number" and not entry.get("encoding"):
        return entry if entry.get("min_count") else entry | {"encoding": FIRST_NUMBER_ENCODING}
    return feature


def without_added_keys(keys: Any) -> Any:
    """Drops the keys that the first release lacked, unless they are in use.

    Nights store hashes of their settings, which a new key must not change.
    """
    if isinstance(keys, list):
        return [*map(without_added_keys, keys)]
    if not isinstance(keys, dict):
        return keys
    unused = ADDED_KEYS | dict.fromkeys(_ADDED_AS_NULL) | {"loss": "squared"}

    def is_used(name: str, value: Any) -> bool:
        return name not in unused or value not in (None, unused[name])

    return {k: without_added_keys(v) for k, v in keys.items() if is_used(k.rpartition(".")[2], v)}
