"""Distributed training for click-through and other tabular models.

The names in `__all__` are the public Python API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crossfuse.jobs.bench import bench
    from crossfuse.jobs.champion import promote, rollback, status
    from crossfuse.jobs.compare import compare
    from crossfuse.jobs.convert import convert
    from crossfuse.jobs.demos.adult import demo
    from crossfuse.jobs.demos.week import demo_nightly
    from crossfuse.jobs.doctor import doctor
    from crossfuse.jobs.embeddings import embeddings
    from crossfuse.jobs.evaluate import evaluate
    from crossfuse.jobs.explain import explain
    from crossfuse.jobs.export import export
    from crossfuse.jobs.init import init
    from crossfuse.jobs.job import follow_job, job_status, stop_job
    from crossfuse.jobs.load import Model, load
    from crossfuse.jobs.nightly import nightly
    from crossfuse.jobs.plan import plan
    from crossfuse.jobs.predict import predict
    from crossfuse.jobs.serve import serve
    from crossfuse.jobs.submit import submit
    from crossfuse.jobs.train import train
    from crossfuse.jobs.tune import tune
    from crossfuse.jobs.ui import ui
    from crossfuse.pipeline.errors import InputError, RunError

__version__ = "0.1.0"
# Each public name is in `jobs.NAME`, unless it is listed with another module here.
_MODULES = {
    **dict.fromkeys(["InputError", "RunError"], "pipeline.errors"),
    **dict.fromkeys(["follow_job", "job_status", "stop_job"], "jobs.job"),
    **dict.fromkeys(["promote", "rollback", "status"], "jobs.champion"),
    "Model": "jobs.load",
    "demo": "jobs.demos.adult",
    "demo_nightly": "jobs.demos.week",
}
__all__ = [
    "InputError", "Model", "RunError", "bench", "compare", "convert", "demo", "demo_nightly",
    "doctor", "embeddings", "evaluate", "explain", "export", "follow_job", "init", "job_status",
    "load", "nightly", "plan", "predict", "promote", "rollback", "serve", "status", "stop_job",
    "submit", "train", "tune", "ui",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # Loaded on first use: torch, Ray and MLflow take seconds to import.
    if name not in __all__:
        raise AttributeError(f"module 'crossfuse' has no attribute {name!r}")
    module = _MODULES.get(name, f"jobs.{name}")
    return getattr(import_module(f"crossfuse.{module}"), name)
