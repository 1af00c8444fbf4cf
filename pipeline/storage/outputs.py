"""A command's output is made in a scratch folder, and appears only when it is whole."""

import logging
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyarrow import fs

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.storage.locations import Folder, absolute, is_remote, locate, store_errors

log = logging.getLogger(__name__)


@contextmanager
def scratch_folder(output: str) -> Iterator[Path]:
    """A scratch folder, on the disk of a local output so that publishing it is a rename."""
    parents = [] if is_remote(output) else Path(absolute(output)).parents
    nearest = next((parent for parent in parents if parent.exists()), None)
    try:
        scratch = tempfile.TemporaryDirectory(dir=nearest, prefix=".crossfuse-")
    except OSError as error:
        raise InputError(f"{output} can't be written: {error.strerror}. Choose another.") from None
    with scratch as folder:
        # Unlike the temporary folder, this one has the user's usual permissions.
        (made := Path(folder, "made")).mkdir()
        yield made


@contextmanager
def folder_of_parts(output: str) -> Iterator[Folder]:
    """A new folder that many processes write to. It is marked when whole, and removed if not."""
    folder = Folder(absolute(output))
    if not is_remote(output):
        Path(folder.location).mkdir(parents=True, exist_ok=True)
    try:
        yield folder
        folder.write("_SUCCESS", b"")
    except BaseException:
        with suppress(RunError, InputError, OSError):
            folder.remove()
        raise


def kind_of(location: str) -> str | None:
    """`file`, `folder`, or None if nothing is there or the folder is empty."""
    filesystem, path = locate(location := absolute(location))
    with store_errors(location):
        found = filesystem.get_file_info(path).type
    if found == fs.FileType.File:
        return "file"
    return "folder" if found == fs.FileType.Directory and Folder(location).names() else None


def publish(made: Path, output: str) -> None:
    """Puts a file or a folder in the place of whatever is there."""
    output = absolute(output)
    if is_remote(output):
        _replace_in_bucket(made, output)
        return
    target, old = Path(output).resolve(), made.with_name(f"{made.name}.old")
    target.parent.mkdir(parents=True, exist_ok=True)
    if made.is_dir() and target.is_dir():
        target.rename(old)
    try:
        made.replace(target)
    except BaseException:
        with suppress(FileNotFoundError):
            old.rename(target)
        raise


def _replace_in_bucket(made: Path, output: str) -> None:
    """A bucket has no rename. So the old folder stays until a whole new one lies beside it."""
    if made.is_file() or kind_of(output) is None:
        _upload(made, output)
        return
    parent, _, name = output.rpartition("/")
    if parent.endswith(":/"):
        raise InputError(f"{output} is a whole bucket. Write to a folder in it.")
    spare = f"{parent}/.{name}.{uuid.uuid4().hex[:8]}"
    _upload(made, spare)
    try:
        Folder(output).remove()
        _upload(made, output)
    except BaseException:
        log.warning(f"{output} was not replaced. The new output is whole, in {spare}.")
        raise
    with suppress(RunError, OSError):
        Folder(spare).remove()


def _upload(made: Path, output: str) -> None:
    """A folder's markers go last, and a failure takes back the rest."""
    if made.is_file():
        filesystem, path = locate(output, waits_for_writes=True)
        with store_errors(output):
            fs.copy_files(str(made), path, destination_filesystem=filesystem)
        return
    try:
        for file in sorted(filter(Path.is_file, made.rglob("*")), key=lambda f: f.name[0] == "_"):
            _upload(file, f"{output}/{file.relative_to(made)}")
    except BaseException:
        with suppress(RunError, InputError, OSError):
            Folder(output).remove()
        raise
