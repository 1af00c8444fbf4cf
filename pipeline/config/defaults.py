"""The config's `defaults`: 1 keeps the first release's values for the keys that are left out.

Stored runs and models that lack the key mean 1.
"""

from typing import Any

LATEST = 2
# Keys whose default has changed, or that are new, with the value that trains as defaults 1 did.
FIRST_TRAIN = {"validations_per_epoch": 1, "averaging": 0.0}
FIRST_NUMBER_ENCODING = "bins"
# Keys that the first release lacked, with the value that leaves them without effect.
_ADDED = FIRST_TRAIN | {"loss_weight": 1.0, "transformer": False}
_ADDED_AS_NULL = (
    *("table_l2_rows", "start_from", "group", "loss", "given", "target", "pretrained"),
    *("train_days", "valid_days", "test_days", "half_life_days"),
)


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
    unused = _ADDED | dict.fromkeys(_ADDED_AS_NULL) | {"loss": "squared"}

    def is_used(name: str, value: Any) -> bool:
        return name not in unused or value not in (None, unused[name])

    return {k: without_added_keys(v) for k, v in keys.items() if is_used(k.rpartition(".")[2], v)}
