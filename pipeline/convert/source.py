"""One text file, as blocks of whole lines."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

import pyarrow as pa

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import locate, store_errors
from crossfuse.pipeline.system import limits

BLOCK_CHARACTERS = 1 << 21
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_NOT_TEXT = {
    ".parquet": "It is Parquet already",
    **dict.fromkeys([".zip", ".xz", ".7z", ".tar", ".tgz"], "Unpack it first"),
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "Save it as CSV first"),
}


@dataclass
class Source:
    """`position` is how many of its stored bytes have been read."""

    path: str
    encoding: str
    position: int = 0

    def blocks(self) -> Iterator[str]:
        """Every kind of line end becomes a line feed, and a byte-order mark is dropped."""
        suffixes = [suffix.lower() for suffix in PurePath(self.path).suffixes[-2:]]
        codec = CODECS.get(suffixes.pop()) if suffixes and suffixes[-1] in CODECS else None
        if suffixes and suffixes[-1] in _NOT_TEXT:
            raise InputError(f"{self.path} is no text file. {_NOT_TEXT[suffixes[-1]]}.")
        filesystem, path = locate(self.path)
        try:
            with store_errors(self.path), filesystem.open_input_file(path) as stored:
                text = io.TextIOWrapper(pa.input_stream(stored, codec), self.encoding)
                block = text.read(BLOCK_CHARACTERS).removeprefix("\ufeff")
                while block:
                    rest = text.readline(limits.LINE_BYTES)
                    if len(rest) == limits.LINE_BYTES:
                        raise InputError(f"{self.path} has a line over the limit of 16 MB.")
                    self.position = stored.tell()
                    yield block + rest
                    block = text.read(BLOCK_CHARACTERS)
        except UnicodeError as error:
            raise self.encoding_error(str(error).rpartition(": ")[2]) from None
        except OSError as error:
            raise InputError(f"{self.path} can't be read to its end: {error}") from None

    def encoding_error(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} is not {self.encoding} text ({cause}). Name its encoding, as in "
            f"--encoding cp1252 or utf-16. If it is compressed, end its name in {'/'.join(CODECS)}."
        )
