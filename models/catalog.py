"""The models, by `model.type`."""

import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from crossfuse.models.dcn import DCNOptions
from crossfuse.models.dcn_v2 import DCNV2Options
from crossfuse.models.deep_crossing import DeepCrossingOptions
from crossfuse.models.deepfm import DeepFMOptions
from crossfuse.models.dlrm import DLRMOptions
from crossfuse.models.dnn import DNNOptions
from crossfuse.models.drim import DRIMOptions
from crossfuse.models.experts import MMoEOptions, PLEOptions
from crossfuse.models.ffm import FFMOptions
from crossfuse.models.final_mlp import FinalMLPOptions
from crossfuse.models.fm import FMOptions
from crossfuse.models.fnn import FNNOptions
from crossfuse.models.lr import LROptions
from crossfuse.models.lstm import LSTMOptions
from crossfuse.models.options import ModelOptions
from crossfuse.models.pnn import PNNOptions
from crossfuse.models.textcnn import TextCNNOptions
from crossfuse.models.wide_deep import WideDeepOptions
from crossfuse.models.xdeepfm import XDeepFMOptions

CATALOG: dict[str, type[ModelOptions]] = {
    "lr": LROptions,
    "fm": FMOptions,
    "ffm": FFMOptions,
    "dnn": DNNOptions,
    "fnn": FNNOptions,
    "pnn": PNNOptions,
    "wide_deep": WideDeepOptions,
    "deepfm": DeepFMOptions,
    "deep_crossing": DeepCrossingOptions,
    "xdeepfm": XDeepFMOptions,
    "dcn": DCNOptions,
    "dcn_v2": DCNV2Options,
    "drim": DRIMOptions,
    "final_mlp": FinalMLPOptions,
    "dlrm": DLRMOptions,
    "mmoe": MMoEOptions,
    "ple": PLEOptions,
    "textcnn": TextCNNOptions,
    "lstm": LSTMOptions,
}
# A registered model carries a user's own package here, inside its copy of this one.
BUNDLED = "own"


def own_package(model_type: str) -> str | None:
    """The top-level name in a type like `package.module:Options`."""
    found = re.fullmatch(r"([^\W\d]\w*)(\.\w+)*:\w+", model_type)
    return found[1] if found else None


def own_options(model_type: str) -> type[ModelOptions]:
    module, _, name = model_type.partition(":")
    prefix = f"{__package__}.{BUNDLED}." if Path(__file__).with_name(BUNDLED).is_dir() else ""
    try:
        found = getattr(import_module(prefix + module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"{model_type} can't be imported ({error}). Install it, or put it on PYTHONPATH"
        ) from None
    if not (isinstance(found, type) and issubclass(found, ModelOptions)):
        raise ValueError(f"{model_type} must be a subclass of ModelOptions")
    return found


def package_path(name: str) -> Path:
    """A package's folder, or a lone module's file."""
    module = import_module(name)
    return Path(next(iter(getattr(module, "__path__", [module.__file__]))))


def code_to_ship(model_types: Iterable[str]) -> list[str]:
    """What a cluster's workers need: this package, and those of the user's own models."""
    own = sorted(set(filter(None, map(own_package, model_types))))
    return [str(package_path(name)) for name in ("crossfuse", *own)]
