"""`crossfuse plan`"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.encoders import RESERVED_ROWS
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.system.hardware import Hardware, local_hardware
from crossfuse.pipeline.system.versions import installed_versions
from crossfuse.pipeline.tables.description import (
    Placement,
    Table,
    check_device_options,
    describe_tables,
    fitted_rows,
)
from crossfuse.pipeline.train.prepare import check_data
from crossfuse.pipeline.train.scaling import USUAL_BATCH, gpu_batch_size


@dataclass(frozen=True)
class WorkerPlan:
    """The bytes that its tables, their optimizer and the vocabularies take, and that it has."""

    worker: int
    shards: list[Placement]
    host_bytes: int
    gpu_bytes: int
    host_capacity: int
    gpu_capacity: int


@dataclass(frozen=True)
class PlanResult:
    device: str
    hosts: int
    workers: list[WorkerPlan]


def plan(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    hosts: int | None = None,
    host_gb: float | None = None,
    gpu_gb: float | None = None,
    read_data: bool = True,
) -> PlanResult:
    """Where each table would live, on the cluster at hand or on one that is described.

    A described cluster has `cluster.workers` workers on `hosts` hosts with `host_gb` of memory
    each, and a card of `gpu_gb` for each worker. Without `read_data`, tables have their `size`.
    """
    settings = load_config(config, overrides)
    described = _described(settings, hosts, host_gb, gpu_gb)
    if read_data:
        data = check_data(settings)
        settings, batch_size, rows = data.config, data.batch_size, fitted_rows(data.fit().encoders)
        data_rows = data.rows["train"]
    else:
        batch_size, rows = settings.train.batch_size or USUAL_BATCH, _stated_rows(settings)
        data_rows = sys.maxsize
    tables = describe_tables(settings, rows)
    if described is not None:
        return _plan_on(described, settings, tables, batch_size, data_rows)
    return _plan_on_real_workers(settings, tables, batch_size, data_rows)


def _described(
    config: Config, hosts: int | None, host_gb: float | None, gpu_gb: float | None
) -> Hardware | None:
    if hosts is None and host_gb is None and gpu_gb is None:
        return None
    hosts = hosts or 1
    workers = config.cluster.workers or hosts
    if not host_gb or host_gb < 0 or hosts < 1 or (gpu_gb is not None and gpu_gb <= 0):
        raise InputError("To describe a cluster, give --host-gb, and positive numbers only.")
    if workers % hosts:
        raise InputError(f"cluster.workers={workers} can't be divided evenly among {hosts} hosts.")
    if config.cluster.device == ("cpu" if gpu_gb else "cuda"):
        raise InputError("--gpu-gb goes with cluster.device=cuda or auto, and cuda needs it.")
    each = workers // hosts
    return Hardware(workers, hosts, int(host_gb * 1e9 / each), int((gpu_gb or 0) * 1e9), each)


def _stated_rows(config: Config) -> dict[str, int]:
    if config.features is None:
        raise InputError("With --no-data, the config must list its features.")
    rows, (fields, _) = {}, config.input_fields()
    for column, feature in fields.items():
        if feature.encoding == "exact":
            raise InputError(f"Only the data can size the table of {column!r}. Drop --no-data.")
        if feature.encoding in ("vocabulary", "hash", "bins", "piecewise"):
            is_binned = feature.kind == "number"
            size = fields[feature.table or column].size
            rows[column] = RESERVED_ROWS + feature.bins if is_binned else size
    return rows


def _plan_on_real_workers(config: Config, tables: list[Table], *sizes: int) -> PlanResult:
    import ray
    import torch

    from crossfuse.pipeline.cluster.capacity import live_nodes, wanted_workers, wants_gpu
    from crossfuse.pipeline.cluster.running_ray import has_cluster
    from crossfuse.pipeline.cluster.session import check_local_machine, ray_session

    if not has_cluster():
        check_local_machine(config)
        gpus = torch.cuda.device_count()
        use_gpu = wants_gpu(config.cluster, gpus)
        count = config.cluster.workers or max(gpus if use_gpu else 1, config.cluster.min_workers)
        return _plan_on(local_hardware(count, count, use_gpu), config, tables, *sizes)
    with ray_session(None, config.model.type):
        workers = wanted_workers(config.cluster)
        rooms = sorted(map(workers.room_on, live_nodes()), reverse=True)
        if sum(rooms) < workers.count:
            raise InputError(
                f"The cluster has room for {sum(rooms)} of {workers.count} workers. To plan for "
                "another cluster, describe it with --hosts, --host-gb and --gpu-gb."
            )

        def plan_there() -> PlanResult:
            hardware = local_hardware(workers.count, min(rooms[0], workers.count), workers.use_gpu)
            return _plan_on(hardware, config, tables, *sizes)

        # On a worker's node, to see its memory, and because the head may not load TorchRec.
        task = ray.remote(num_cpus=workers.cpus_each, num_gpus=int(workers.use_gpu))(plan_there)
        try:
            return ray.get(task.remote())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None


def _plan_on(
    hardware: Hardware, config: Config, tables: list[Table], batch_size: int, data_rows: int
) -> PlanResult:
    check_device_options(config, hardware.device == "cuda")
    if problems := installed_versions().problems(use_gpu=False):
        raise RunError(problems[0])
    from crossfuse.pipeline.tables.sharding import placements, plan_tables

    if hardware.device == "cuda" and not config.train.batch_size:
        batch_size = max(batch_size, gpu_batch_size(data_rows, hardware.workers))
    chosen = plan_tables(tables, config.train, batch_size, hardware)
    placed = placements(chosen, tables, config.train.table_optimizer, hardware)
    vocabularies = sum(table.vocabulary_bytes for table in tables)
    workers = []
    for worker in range(hardware.workers):
        shards = [shard for shard in placed if shard.worker == worker]
        used = vocabularies + sum(s.host_bytes for s in shards), sum(s.gpu_bytes for s in shards)
        workers.append(WorkerPlan(worker, shards, *used, hardware.host_bytes, hardware.gpu_bytes))
    return PlanResult(hardware.device, hardware.hosts, workers)
