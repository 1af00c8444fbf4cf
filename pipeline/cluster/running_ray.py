"""Tells whether there is a Ray to run on, without the seconds that importing it takes."""

import os
import sys


def has_cluster() -> bool:
    ray = sys.modules.get("ray")
    return bool(os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()))
