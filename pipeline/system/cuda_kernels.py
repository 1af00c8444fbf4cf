"""Which cards a CUDA library has kernels for, read from the headers of its fat binaries."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# A fat binary's magic number, its version, and the size of its header.
_START = re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16))
_PTX, _ONE_CARD_ONLY = 1, 1 << 20


class Target(NamedTuple):
    capability: int
    is_ptx: bool = False
    is_exact: bool = False

    def __str__(self) -> str:
        kind, suffix = "compute" if self.is_ptx else "sm", "a" if self.is_exact else ""
        return f"{kind}_{self.capability}{suffix}"

    def runs_on(self, capability: int) -> bool:
        """The driver compiles PTX for any later card. Machine code serves one major version."""
        if self.is_exact:
            return capability == self.capability
        is_same_major = capability // 10 == self.capability // 10
        return capability >= self.capability and (self.is_ptx or is_same_major)


def kernel_targets(library: Path) -> Iterator[Target]:
    data = library.read_bytes()
    for found in re.finditer(_START, data):
        position = found.end() + 8
        end = position + struct.unpack_from("<Q", data, found.end())[0]
        while position < end:
            kind, header, body, capability, flags = struct.unpack_from(
                "<H2xIQ12xI8xQ", data, position
            )
            yield Target(capability, kind == _PTX, bool(flags & _ONE_CARD_ONLY))
            position += header + body
