"""What earlier runs found out about files that have not changed since."""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.storage.locations import Folder

ANSWERS_FILE = "answers.json.z"
MOST_ANSWERS = 300_000
# These only save time, so losing them must not end a job.
_STORAGE_ERRORS = InputError, RunError, OSError, ValueError, zlib.error


class Answers:
    """JSON values by key. Without a `folder`, nothing is stored."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder, self._has_news = folder, False

    def key(self, *inputs: str) -> str:
        return hashlib.sha256("\0".join([_code_digest(), *inputs]).encode()).hexdigest()[:32]

    def get(self, key: str | None) -> Any:
        if key is None or key not in self._known:
            return None
        # The most recently used come last.
        return self._known.setdefault(key, self._known.pop(key))

    def put(self, key: str | None, answer: Any) -> Any:
        if key is not None:
            self._known[key], self._has_news = answer, True
        return answer

    def files(
        self, name: str, key: str | None, make: Callable[[], Mapping[str, bytes | memoryview]]
    ) -> Mapping[str, bytes | memoryview]:
        """An answer that is too large for JSON. Only the latest of each `name` is kept."""
        if self._folder is None or key is None:
            return make()
        folder = self._folder / name
        with suppress(*_STORAGE_ERRORS):
            if checksums := self.get(key):
                files = {file: folder.map(file) for file in checksums}
                if checksums == _checksums(files):
                    return files
        made = make()
        with suppress(*_STORAGE_ERRORS):
            for file, contents in made.items():
                folder.write(file, contents)
            self.put(key, _checksums(made))
        return made

    def save(self) -> None:
        if self._folder and self._has_news:
            kept = dict(islice(self._known.items(), max(len(self._known) - MOST_ANSWERS, 0), None))
            with suppress(*_STORAGE_ERRORS):
                self._folder.write(ANSWERS_FILE, zlib.compress(json.dumps(kept).encode(), 1))
            self._has_news = False

    @cached_property
    def _known(self) -> dict[str, Any]:
        with suppress(*_STORAGE_ERRORS):
            if self._folder:
                return dict(json.loads(zlib.decompress(self._folder.read(ANSWERS_FILE))))
        return {}


def _checksums(files: Mapping[str, bytes | memoryview]) -> dict[str, int]:
    return {name: zlib.crc32(contents) for name, contents in files.items()}


@cache
def _code_digest() -> str:
    """Other code might answer otherwise, so it shares no key with this."""
    code = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, code))).hexdigest()
