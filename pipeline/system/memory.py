"""This host's memory."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def host_memory() -> tuple[int, int]:
    """The total and the free bytes, within a container's limit."""
    memory = psutil.virtual_memory()
    with suppress(OSError, ValueError):
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(limit, memory.total), min(limit - int(usage["anon"]), memory.available)
    return memory.total, memory.available
