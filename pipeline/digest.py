"""A short name for some settings. Stored folders carry it, so it must never change."""

import hashlib
import json


def digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
