"""Distributed training for click-through and other tabular models.

The names in `__all__` are the public Python API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crossfuse.jobs.demo import demo
    from crossfuse.jobs.doctor import doctor
    from crossfuse.jobs.evaluate import evaluate
    from crossfuse.jobs.init import init
    from crossfuse.jobs.job import follow_job, job_status, stop_job
    from crossfuse.jobs.plan import plan
    from crossfuse.jobs.predict import predict
    from crossfuse.jobs.submit import submit
    from crossfuse.jobs.train import train
    from crossfuse.jobs.ui import ui
    from crossfuse.pipeline.errors import InputError, RunError

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "RunError",
    "demo",
    "doctor",
    "evaluate",
    "follow_job",
    "init",
    "job_status",
    "plan",
    "predict",
    "stop_job",
    "submit",
    "train",
    "ui",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use: torch, Ray and MLflow take seconds to import.
    if name not in __all__:
        raise AttributeError(f"module 'crossfuse' has no attribute {name!r}")
    module = "pipeline.errors" if name.endswith("Error") else f"jobs.{name}"
    module = "jobs.job" if "job" in name else module
    return getattr(import_module(f"crossfuse.{module}"), name)
