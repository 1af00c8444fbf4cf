"""The models, by `model.type`."""

from crossfuse.models.dcn import DCNOptions
from crossfuse.models.drim import DRIMOptions
from crossfuse.models.options import ModelOptions
from crossfuse.models.xdeepfm import XDeepFMOptions

CATALOG: dict[str, type[ModelOptions]] = {
    "dcn": DCNOptions,
    "drim": DRIMOptions,
    "xdeepfm": XDeepFMOptions,
}
