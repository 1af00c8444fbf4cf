"""Contenders that need little but torch: the bare towers, and the plain ways to do our work."""

import time
from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from crossfuse.models.cin import CIN
from crossfuse.models.cross import CrossTower
from crossfuse.models.options import RowShape
from crossfuse.pipeline.bench import setting as shape
from crossfuse.pipeline.bench.contender import Work
from crossfuse.pipeline.bench.setting import Setting
from crossfuse.pipeline.system.process import keep_freed_memory

MATRIX_SIZE = {"cpu": 2048, "cuda": 8192}


def matrix_product(setting: Setting, precision: str) -> Work:
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    size, dtype = MATRIX_SIZE[setting.device], getattr(torch, precision, torch.float32)
    matrix = torch.randn(size, size, dtype=dtype, device=setting.device)
    return Work(lambda: len(matrix @ matrix))


def tower(setting: Setting, kind: str, is_fast: bool) -> Work:
    """Forward and backward."""
    x0 = torch.randn(setting.batch_size, shape.FIELDS, shape.EMBEDDING_DIM, device=setting.device)
    module: CIN | CrossTower = CIN(shape.FIELDS, shape.CIN_LAYERS)
    if kind == "cross":
        x0 = x0.flatten(1)
        module = CrossTower(x0.shape[1], shape.CROSS_LAYERS)
    form: Callable[[Tensor], Tensor] = (
        module.to(setting.device) if is_fast else module.to(setting.device).reference
    )
    paths = frozenset({"tf32"})
    if is_fast:
        from crossfuse.pipeline.train.fast_paths.forward import prepare_gpu, use_kernels

        paths = setting.paths("dcn" if kind == "cross" else "xdeepfm")
        keep_freed_memory()
        prepare_gpu()
        if isinstance(module, CIN):
            use_kernels(module, paths)
    # As in training, a CIN on torch's tiles stays uncompiled.
    is_compiled = "compile" in paths and (kind == "cross" or "triton" in paths)
    form = torch.compile(form) if is_compiled else form
    is_rounded = "bfloat16" in paths
    torch.backends.cuda.matmul.allow_tf32 = "tf32" in paths

    def run() -> int:
        module.zero_grad()
        with torch.autocast(setting.device, torch.bfloat16, enabled=is_rounded):
            logits = form(x0.detach().requires_grad_())
        logits.sum().backward()
        return len(x0)

    return Work(run, is_compiled=is_compiled)


def decoding(setting: Setting) -> Work:
    import pyarrow.parquet as pq

    from crossfuse.pipeline.bench.workload import long_clicks

    keep_freed_memory()
    path = long_clicks(setting)

    def run() -> int:
        return sum(map(len, pq.ParquetFile(path).iter_batches(use_threads=False)))

    return Work(run, time.process_time)


def eager_torchrec(setting: Setting, model: str) -> Work:
    """TorchRec's fused tables under the papers' forms of the towers, with torch's Adam."""
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.distributed import DistributedModelParallel

    from crossfuse.models.inputs import Inputs
    from crossfuse.models.network import Network
    from crossfuse.pipeline.bench.ours import join_group
    from crossfuse.pipeline.bench.workload import config_tree
    from crossfuse.pipeline.config.schema import Config
    from crossfuse.pipeline.tables.sharding import TableSharder

    torch.backends.cuda.matmul.allow_tf32 = True
    device, stored = join_group(setting), np.load(setting.batches)
    config = Config.model_validate(config_tree(setting, model))
    names = [f"f{n}" for n in range(shape.FIELDS)]
    width = shape.EMBEDDING_DIM + config.model.has_linear
    tables = [
        EmbeddingBagConfig(int(rows), width + -width % 4, name, feature_names=[name])
        for name, rows in zip(names, stored["sizes"], strict=True)
    ]
    sharder = TableSharder(config.train)
    sharder.sharding_types = lambda _: ["table_wise"]  # type: ignore[method-assign, assignment]
    bags = DistributedModelParallel(
        EmbeddingBagCollection(tables, device=torch.device("meta")),
        device=device,
        sharders=[sharder],
    )
    network = Network(
        RowShape(shape.FIELDS, 0, widths=(shape.EMBEDDING_DIM,) * shape.FIELDS), config.model
    ).to(device)
    for module in network.modules():
        if isinstance(module, CIN | CrossTower):
            module.forward = module.reference  # type: ignore[method-assign]
    optimizer = torch.optim.Adam(network.trainable().values())
    batches = cycle(zip(torch.tensor(stored["ids"]), torch.tensor(stored["labels"]), strict=True))

    def run() -> int:
        ids, labels = (values.to(device) for values in next(batches))
        lengths = torch.ones_like(ids)
        pooled = bags(KeyedJaggedTensor(names, ids.T.flatten(), lengths=lengths.flatten())).values()
        sums = pooled.view(*ids.shape, -1)[..., :width]
        none = sums.new_zeros(len(ids), 0, 2)
        logits = network(Inputs(sums, lengths, none, none))[:, 0]
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
        return len(ids)

    return Work(run)
