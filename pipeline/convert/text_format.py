"""What a user can say about text files, where they are ambiguous."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from crossfuse.pipeline.errors import InputError


@dataclass(frozen=True)
class TextFormat:
    """`columns` names those of a file with no header, and `text` those to keep as they are."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: bool = True
    header_line: int | None = None
    columns: Sequence[str] = ()
    decimal: str | None = None
    date_format: str | None = None
    text: Sequence[str] = ()

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(
                f"There is no encoding {self.encoding!r}. Try cp1252, utf-16 or gb18030."
            ) from None
        if self.delimiter == r"\t":
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(r"--delimiter is one character, such as ';', or \t for a tab.")
        if self.decimal not in (None, ".", ","):
            raise InputError("--decimal is '.' or ','.")
        if self.header_line is not None and (self.header_line < 1 or self.columns):
            raise InputError("--header-line counts from 1, and --columns is for no header at all.")
