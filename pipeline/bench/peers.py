"""Other libraries' training steps, as they ship. This runs in their environment, not in ours."""

import sys
from importlib import import_module
from itertools import cycle
from pathlib import Path
from runpy import run_path
from typing import Any

import numpy as np
import torch

from crossfuse.pipeline.bench import setting as shape
from crossfuse.pipeline.bench.contender import Work
from crossfuse.pipeline.bench.setting import FUXICTR_MODELS, Setting

NAMES = [f"f{n}" for n in range(shape.FIELDS)]


def fuxictr(setting: Setting, model: str) -> Work:
    stored = _prepare(setting)
    features = import_module("fuxictr.features").FeatureMap("bench", setting.folder)
    for name, rows in zip(NAMES, stored["sizes"].tolist(), strict=True):
        features.features[name] = {"source": "", "type": "categorical", "vocab_size": rows}
    features.labels, features.num_fields = ["click"], shape.FIELDS
    features.default_emb_dim = shape.EMBEDDING_DIM
    source = Path(str(setting.fuxictr), FUXICTR_MODELS[model])
    network = run_path(str(source))[source.stem](
        features,
        gpu=0 if setting.device == "cuda" else -1,
        embedding_dim=shape.EMBEDDING_DIM,
        dnn_hidden_units=shape.HIDDEN_LAYERS[model],
        num_cross_layers=shape.CROSS_LAYERS,
        cin_hidden_units=shape.CIN_LAYERS,
        optimizer="adam",
        loss="binary_crossentropy",
        metrics=["AUC"],
        model_root=setting.folder,
        verbose=0,
    ).train()
    # Its `fit` sets this, to this default, before it calls `train_step`.
    network._max_gradient_norm = 10.0
    batches = cycle(
        dict(zip(NAMES, torch.tensor(ids.T.copy()), strict=True)) | {"click": torch.tensor(labels)}
        for ids, labels in zip(stored["ids"], stored["labels"], strict=True)
    )

    def run() -> int:
        network.train_step(next(batches)).item()
        return setting.batch_size

    return Work(run)


def deepctr(setting: Setting, model: str) -> Work:
    """Its `fit` has no step to call, so this takes the same step without its slow data loader."""
    stored = _prepare(setting)
    sparse = import_module("deepctr_torch.inputs").SparseFeat
    models = import_module("deepctr_torch.models")
    columns = [
        sparse(name, rows, shape.EMBEDDING_DIM)
        for name, rows in zip(NAMES, stored["sizes"].tolist(), strict=True)
    ]
    shared = {"dnn_hidden_units": shape.HIDDEN_LAYERS[model], "device": setting.device}
    if model == "dcn":
        network = models.DCN([], columns, cross_num=shape.CROSS_LAYERS, **shared)
    else:
        cin = {
            "cin_layer_size": shape.CIN_LAYERS,
            "cin_split_half": False,
            "cin_activation": "linear",
        }
        network = models.xDeepFM(columns, columns, **cin, **shared)
    network.compile("adam", "binary_crossentropy")
    batches = cycle(
        zip(torch.tensor(stored["ids"]).float(), torch.tensor(stored["labels"]), strict=True)
    )

    def run() -> int:
        ids, labels = (values.to(setting.device) for values in next(batches))
        network.optim.zero_grad()
        loss = network.loss_func(network(ids).squeeze(), labels, reduction="sum")
        (loss + network.get_regularization_loss()).backward()
        network.optim.step()
        return len(ids)

    return Work(run)


def _prepare(setting: Setting) -> Any:
    sys.addaudithook(_refuse_network)
    torch.backends.cuda.matmul.allow_tf32 = True
    return np.load(setting.batches)


def _refuse_network(event: str, _: tuple[Any, ...]) -> None:
    """DeepCTR-Torch asks PyPI for its latest version when it is imported."""
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("The benchmark runs without a network.")
